"""Loads configs: Python modules, and functions in them, that build the graph."""

from __future__ import annotations

import ast
import importlib
import importlib.util
import os
import sys
from collections.abc import Awaitable, Iterable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from sisyphus import _notices, block
from sisyphus import global_settings as gs
from sisyphus._errors import UserError

if TYPE_CHECKING:
    from sisyphus._async_configs import AsyncConfigs

__all__ = ["config_manager"]

_FORMS = "Give a file such as config.py or config/exp.py, or a function such as config.exp.main."


class _ConfigManager:
    def __init__(self) -> None:
        self.current_config: str | None = None
        self._loaded: list[str] = []  # the names that the user gave
        self._async: AsyncConfigs | None = None

    def load_configs(self, filenames: str | Iterable[str] | None = None) -> None:
        """Loads the named configs, in order, into the one graph. With no name, the setup's default."""
        names = [filenames] if isinstance(filenames, str) else list(filenames or ())
        self._loaded += names
        with _notices.folded():
            for name in names or [_default_name()]:
                self.load_config_file(name)

    def load_config_file(self, config_name: str) -> Any:
        module_name, function_name, args = _parse(config_name)
        self.current_config = config_name
        block.set_root_block(config_name)
        try:
            result = _call(_import(module_name, function_name, config_name), function_name, args)
            if isinstance(result, Awaitable):
                self._async_configs().start(result)
            return result
        finally:
            self.current_config = None
            block._open = ()

    def _has_unfinished(self) -> bool:
        return self._async is not None and self._async.unfinished

    def _async_configs(self) -> AsyncConfigs:
        if self._async is None:
            from sisyphus._async_configs import AsyncConfigs  # asyncio is slow to import

            self._async = AsyncConfigs()
        return self._async


def _default_name() -> str:
    if os.path.isfile(gs.CONFIG_FILE_DEFAULT):
        return gs.CONFIG_FILE_DEFAULT
    if os.path.isdir(gs.CONFIG_PREFIX):
        return gs.CONFIG_FUNCTION_DEFAULT
    raise UserError(
        f"No config was named, and {os.getcwd()} has neither {gs.CONFIG_FILE_DEFAULT} nor a folder "
        f"{gs.CONFIG_PREFIX}/. Go to your setup's folder, or create a setup with: sis init DIR"
    )


def _parse(config_name: str) -> tuple[str, str, tuple[Any, ...]]:
    name, bracket, rest = config_name.partition("(")
    if name.startswith(("/", "./")):
        name = os.path.relpath(name)
    name = next((name.removeprefix(e) for e in gs.IMPORT_PATHS if e.endswith("/") and name.startswith(e)), name)
    *modules, function = name.replace("/", ".").split(".")
    if not modules or not all(part.isidentifier() for part in (*modules, function)):
        raise UserError(f"{config_name!r} is not the name of a config inside this setup. {_FORMS}")
    try:
        args = ast.literal_eval(f"[{rest.rstrip().removesuffix(')')}]") if bracket else []
    except (ValueError, SyntaxError):
        raise UserError(f'The arguments in {config_name!r} must be Python literals, as in f(1, "a").') from None
    return ".".join(modules), function, tuple(args)


def _import(module_name: str, function_name: str, config_name: str) -> ModuleType:
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # the config exists, and itself imports something that does not
    file = module_name.replace(".", "/") + ".py"
    spec = importlib.util.spec_from_file_location(module_name, os.path.abspath(file))
    if spec is None or spec.loader is None or not os.path.isfile(file):
        wanted = file if function_name == "py" else f"module {module_name}"
        raise UserError(f"The config {config_name} does not exist: there is no {wanted} in {os.getcwd()}. {_FORMS}")
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _call(module: ModuleType, function_name: str, args: tuple[Any, ...]) -> Any:
    function = getattr(module, function_name, None)
    if callable(function):
        return function(*args)
    defined = [
        name
        for name, value in vars(module).items()
        if callable(value) and not isinstance(value, type) and getattr(value, "__module__", None) == module.__name__
    ]
    hint = f" It defines: {', '.join(defined)}. Name one, as in {module.__name__}.{defined[0]}." if defined else ""
    if function_name != "py":
        raise UserError(f"The config {module.__name__} has no function {function_name}.{hint}")
    if gs.WARNING_NO_FUNCTION_CALLED:
        _notices.warn("no function", f"it has no function py(), so it was only imported.{hint}", module.__name__)
    return None


config_manager = _ConfigManager()
