"""What the name of a config stands for. Nothing is imported to find that out, since importing runs a user's code."""

import ast
import importlib.util
import os
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from typing import Any, NamedTuple

from sisyphus import global_settings as gs
from sisyphus.base.errors import UserError

FORMS = "Give a file such as config.py or config/exp.py, or a function such as config.exp.main."


class ConfigName(NamedTuple):
    module: str
    function: str
    args: tuple[Any, ...]
    file: str | None  # the file that the name spells, if there is one
    is_path: bool  # whether it was typed as a file, and not as a module


def parse(config_name: str) -> ConfigName:
    typed, bracket, rest = config_name.partition("(")
    path = os.path.relpath(typed) if typed.startswith(("/", "./")) else typed
    name = next((path.removeprefix(e) for e in gs.IMPORT_PATHS if e.endswith("/") and path.startswith(e)), path)
    *modules, function = name.replace("/", ".").split(".")
    if not modules or not all(part.isidentifier() for part in (*modules, function)):
        raise UserError(f"{config_name!r} is not the name of a config inside this setup. {FORMS}")
    try:
        args = ast.literal_eval(f"[{rest.rstrip().removesuffix(')')}]") if bracket else []
    except (ValueError, SyntaxError):
        raise UserError(f'The arguments in {config_name!r} must be Python literals, as in f(1, "a").') from None
    if function == "py" and os.path.isfile(path):
        return ConfigName(".".join(modules), function, tuple(args), path, is_path=True)
    stem = path.removesuffix(name) + "/".join(modules)
    files = [file for file in (f"{stem}/__init__.py", f"{stem}.py") if os.path.isfile(file)]
    file = next((file for file in files if defines(file, function)), next(iter(files), None))
    is_path = "/" in typed or (function == "py" and len(modules) == 1)
    return ConfigName(".".join(modules), function, tuple(args), file, is_path)


def is_config(word: str) -> bool:
    """Whether it names a file or a function that exists. An output such as output/plot.py does not count."""
    if os.path.normpath(word).startswith((f"{gs.ALIAS_DIR}/", f"{gs.OUTPUT_DIR}/")):
        return False
    try:
        name = parse(word)
    except UserError:
        return False
    files = [file for file in (name.file, origin(name.module)) if file]
    if name.function == "py":
        return name.file is not None or (bool(files) and name.module not in sys.stdlib_module_names)
    return any(defines(file, name.function) for file in files)


def origin(module: str) -> str | None:
    """The file that importing it would give: empty for a module without one, and None if there is no such module."""
    if module in sys.modules:
        return getattr(sys.modules[module], "__file__", None) or ""
    top, *parts = module.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:  # it was made by hand, or is __main__
        return None
    for part in parts:
        spec = None if spec is None else PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    if spec is None:
        return None
    return spec.origin if spec.has_location and spec.origin else ""


def defines(file: str, function: str, seen: frozenset[str] = frozenset()) -> bool:
    """Whether the file gives the name a value, by any statement outside its functions and classes."""
    try:
        with open(file, "rb") as source:
            tree = ast.parse(source.read())
    except (SyntaxError, PermissionError):
        return not seen  # loading it will say what is wrong
    except (OSError, ValueError):
        return False
    for node in _outermost(tree):
        match node:
            case ast.ImportFrom(names=[ast.alias(name="*")]):
                other = _imported_file(node, file)
                if other and other not in seen and defines(other, function, seen | {file}):
                    return True
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                if name == function:
                    return True
            case ast.alias(name=name, asname=other_name) if (other_name or name) == function:
                return True
    return False


def _outermost(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
            yield from _outermost(child)


def _imported_file(node: ast.ImportFrom, file: str) -> str | None:
    if not node.level:
        return origin(node.module or "")
    stem = os.path.normpath(os.path.join(file, *[".."] * node.level, *(node.module or "").split(".")))
    return next(filter(os.path.isfile, (f"{stem}/__init__.py", f"{stem}.py")), None)
