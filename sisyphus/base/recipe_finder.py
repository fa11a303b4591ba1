"""Makes the entries of IMPORT_PATHS importable, after everything on sys.path."""

import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from sisyphus import global_settings as gs

frozen_folder: Callable[[str], str] | None = None  # set in a task that runs a snapshot


def folders_for(name: str) -> list[str]:
    """The folders in which IMPORT_PATHS lets the top-level module `name` be found."""
    folders = []
    for entry in gs.IMPORT_PATHS:
        folder, only = os.path.split(entry)
        if only in ("", name):
            # A task runs in its job's folder, yet may still import a recipe.
            folders += [os.path.normpath(os.path.join(root, folder)) for root in (gs.BASE_DIR, os.getcwd())]
    return list(dict.fromkeys(map(frozen_folder or str, folders)))


class _RecipeFinder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, folders_for(name), target) if path is None else None


def install_recipe_finder() -> None:
    sys.meta_path.append(_RecipeFinder())
