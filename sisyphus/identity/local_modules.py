"""Finds the local modules that a script imports, without running it. Job ids hold the result, so the rules stay."""

import ast
import functools
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

_INIT = "__init__.py"


class Imports(NamedTuple):
    """Of one file, wherever in it they stand."""

    modules: list[str]  # dotted, with leading dots if relative; the last part may be an attribute, or "*"
    exported: list[str]  # the strings in its __all__


def imports_in(tree: ast.Module) -> Imports:
    modules: set[str] = set()
    exported: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = "." * node.level + (f"{node.module}." if node.module else "")
            modules.update(start + alias.name for alias in node.names)
        elif isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            if any(isinstance(target, ast.Name) and target.id == "__all__" for target in targets):
                constants = (part.value for part in ast.walk(node) if isinstance(part, ast.Constant))
                exported.update(text for text in constants if isinstance(text, str))
    return Imports(sorted(modules), sorted(exported))


def reached_from(script: str, home: str, imports_of: Callable[[str], Imports]) -> set[str]:
    """The files of the modules, without the script. That is given by its real path. `home` is where Python searches."""
    search = _Search(home, imports_of)
    found, stack = {script}, [script]
    while stack:
        file = stack.pop()
        new = {one for module in imports_of(file).modules for one in search.files(module, file)} - found
        found |= new
        stack += sorted(new)
    return found - {script}


def top_package(folder: str) -> str | None:
    """The outermost of the packages that hold this folder or are it."""
    top = None
    while folder != top and os.path.isfile(f"{folder}/{_INIT}"):
        top, folder = folder, os.path.dirname(folder)
    return top


class _Search:
    def __init__(self, home: str, imports_of: Callable[[str], Imports]) -> None:
        self._home, self._imports_of = home, imports_of
        self._package = top_package(home)
        self._names_in = functools.cache(lambda folder: frozenset(os.listdir(folder)))

    def files(self, module: str, importer: str) -> Iterator[str]:
        """Those that importing it runs."""
        parts = module.lstrip(".").split(".")
        if level := len(module) - len(module.lstrip(".")):
            folder = os.path.normpath(os.path.join(importer, *[".."] * level))
            if self._has_file(folder, _INIT):
                yield os.path.join(folder, _INIT)
            yield from self._descend(folder, parts)
        elif parts[0] != "sisyphus":  # many setups hold a checkout of it
            beside = list(self._descend(self._home, parts))
            yield from beside
            if not beside and self._package is not None and parts[0] == os.path.basename(self._package):
                yield from self._descend(os.path.dirname(self._package), parts)

    def _descend(self, folder: str, parts: list[str]) -> Iterator[str]:
        """As in Python, a package outranks a module, and that a folder without __init__.py."""
        for part in parts:
            if part == "*" and self._has_file(folder, _INIT):
                for name in self._imports_of(os.path.join(folder, _INIT)).exported:
                    yield from self._descend(folder, [name]) if name != "*" else ()
            inner = os.path.join(folder, part)
            is_folder = part in self._names_in(folder) and os.path.isdir(inner)
            if is_folder and self._has_file(inner, _INIT):
                yield os.path.join(inner, _INIT)
            elif self._has_file(folder, f"{part}.py"):
                yield f"{inner}.py"
                return
            elif not is_folder:
                return
            folder = inner

    def _has_file(self, folder: str, name: str) -> bool:
        return name in self._names_in(folder) and os.path.isfile(os.path.join(folder, name))
