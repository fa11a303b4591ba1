"""Loads configs: Python modules, and functions in them, that build the graph."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Awaitable, Generator, Iterable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from sisyphus import block
from sisyphus import global_settings as gs
from sisyphus.base import notices
from sisyphus.base.errors import UserError
from sisyphus.model.config_names import FORMS, ConfigName, defines, origin, parse

if TYPE_CHECKING:
    from sisyphus.model.async_configs import AsyncConfigs

__all__ = ["config_manager"]

_DISPLACED = "_config_"  # begins the module name of a file whose own is taken


class _Loading:
    """How far the configs have come."""

    def __init__(self) -> None:
        self.named: list[str] = []  # by the user
        self.incomplete: list[str] = []  # their loading began, and has not reached its end
        self.async_configs: AsyncConfigs | None = None

    def start_async(self, config: Awaitable[Any], config_name: str) -> None:
        if self.async_configs is None:
            from sisyphus.model.async_configs import AsyncConfigs  # asyncio is slow to import

            self.async_configs = AsyncConfigs()
        self.async_configs.start(self._to_its_end(config, config_name))

    async def _to_its_end(self, config: Awaitable[Any], config_name: str) -> None:
        """One that merely waits is not incomplete: `has_unfinished` tells of that."""
        try:
            await config
        except BaseException:
            self.incomplete.append(config_name)
            raise

    def has_unfinished(self) -> bool:
        return self.async_configs is not None and self.async_configs.unfinished


loading = _Loading()


class _ConfigManager:
    def __init__(self) -> None:
        self.current_config: str | None = None

    def load_configs(self, filenames: str | Iterable[str] | None = None) -> None:
        """Loads the named configs, in order, into the one graph. With no name, the setup's default."""
        names = [filenames] if isinstance(filenames, str) else list(filenames or ())
        if self.current_config is None:  # or a config loads them, and will again
            loading.named += names
        with notices.folded():
            for name in names or [_default_name()]:
                self.load_config_file(name)

    def load_config_file(self, config_name: str) -> Any:
        loading.incomplete.append(config_name)
        name = parse(config_name)
        self.current_config = config_name
        block.set_root_block(config_name)
        try:
            result = _call(_import(name, config_name), name)
            if isinstance(result, Generator):
                notices.warn(
                    "generator", "its function has a `yield`, so its body has not run. Remove that.", config_name
                )
                return result
            if isinstance(result, Awaitable):
                loading.start_async(result, config_name)
            loading.incomplete.remove(config_name)
            return result
        finally:
            self.current_config = None
            block.open_blocks = ()


def _default_name() -> str:
    if os.path.isfile(gs.CONFIG_FILE_DEFAULT):
        return gs.CONFIG_FILE_DEFAULT
    if os.path.isdir(gs.CONFIG_PREFIX):
        return gs.CONFIG_FUNCTION_DEFAULT
    raise UserError(
        f"No config was named, and {os.getcwd()} has neither {gs.CONFIG_FILE_DEFAULT} nor a folder "
        f"{gs.CONFIG_PREFIX}/. Go to your setup's folder, or create a setup with: sis init DIR"
    )


def _import(name: ConfigName, config_name: str) -> ModuleType:
    """Under the usual module name wherever that can be had, because the ids of its classes hold it."""
    importable = origin(name.module)
    if name.file is None:
        return _import_by_module_name(name, config_name, importable)
    if importable is None:
        return _run_file(name.file, name.module)
    if os.path.exists(importable) and os.path.samefile(importable, name.file):
        return importlib.import_module(name.module)
    is_in_file = defines(name.file, name.function)
    if name.is_path or (is_in_file and not defines(importable, name.function)):
        return _run_displaced_file(name.file, name.module, importable)
    if is_in_file:
        remedy = f"For the latter, write ./{config_name}, or rename it."
        notices.warn("two configs", f"it is taken from {importable}, and not from {name.file}. {remedy}", config_name)
    return importlib.import_module(name.module)


def _import_by_module_name(name: ConfigName, config_name: str, importable: str | None) -> ModuleType:
    file = name.module.replace(".", "/") + ".py"
    wanted = file if name.function == "py" else f"module {name.module}"
    absent = UserError(f"The config {config_name} does not exist: there is no {wanted} in {os.getcwd()}. {FORMS}")
    if name.is_path and name.function == "py" and importable is not None:
        if not importable or (name.module in sys.stdlib_module_names and not defines(importable, "py")):
            raise absent
        notices.warn("no config file", f"there is no such file, so {importable} is loaded.", config_name)
    try:
        return importlib.import_module(name.module)
    except ModuleNotFoundError as error:
        if not f"{name.module}.".startswith(f"{error.name}."):
            raise  # the config exists, and itself imports something that does not
    raise absent


def _run_file(file: str, module_name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(module_name, os.path.abspath(file))
    assert spec is not None and spec.loader is not None  # its name ends with .py
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[module_name]  # or loading it again would succeed with half of it
        raise
    return module


def _run_displaced_file(file: str, module_name: str, owner: str) -> ModuleType:
    """The other module keeps the name, since recipes, tasks and this very file may import it."""
    from sisyphus.job import Job

    own_name = _DISPLACED + file.removesuffix(".py").replace("/", "_").replace(".", "_")
    module = sys.modules.get(own_name) or _run_file(file, own_name)
    for name, value in vars(module).items():
        if isinstance(value, type) and issubclass(value, Job) and value.__module__ == own_name:
            raise UserError(
                f"{file} defines the job {name}, which no task could import: the module name {module_name} belongs to "
                f"{owner or 'another module'}. Rename {file}, or move the class to a recipe."
            )
    return module


def _call(module: ModuleType, name: ConfigName) -> Any:
    function = getattr(module, name.function, None)
    if callable(function):
        return function(*name.args)
    defined = [
        key
        for key, value in vars(module).items()
        if callable(value) and not isinstance(value, type) and getattr(value, "__module__", None) == module.__name__
    ]
    hint = f" It defines: {', '.join(defined)}. Name one, as in {name.module}.{defined[0]}." if defined else ""
    if name.function != "py" or name.args:
        raise UserError(f"The config {name.module} has no function {name.function}.{hint}")
    if gs.WARNING_NO_FUNCTION_CALLED:
        notices.warn("no function", f"it has no function py(), so it was only imported.{hint}", name.module)
    return None


config_manager = _ConfigManager()
