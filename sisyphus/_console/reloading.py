"""Picks up edited code without leaving the console."""

import importlib
import os
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.job import created_jobs


def reload_recipes() -> None:
    """Reloads the modules that were imported from the recipe folder."""
    folder = os.path.join(gs.BASE_DIR, gs.RECIPE_PREFIX, "")
    _reload(
        name
        for name, module in sys.modules.items()
        if _is_within(name, gs.RECIPE_PREFIX) or str(getattr(module, "__dict__", {}).get("__file__")).startswith(folder)
    )


def reload_module(module: ModuleType) -> None:
    """Reloads a module, or a package with all its imported modules."""
    _reload(name for name in sys.modules if _is_within(name, module.__name__))


def _is_within(name: str, package: str) -> bool:
    return f"{name}.".startswith(f"{package}.")


def _reload(module_names: Iterable[str]) -> None:
    names = list(module_names)  # a module enters sys.modules for good after those that it imports
    importlib.invalidate_caches()
    for name in names:
        importlib.reload(sys.modules[name])
    _adopt_new_classes(set(names))


def _adopt_new_classes(module_names: set[str]) -> None:
    """Existing jobs are reused by id, and pickle refuses an object whose class has been replaced."""
    for job in created_jobs.values():
        old = type(job)
        if old.__module__ in module_names:
            new: Any = sys.modules[old.__module__]
            for name in old.__qualname__.split("."):
                new = getattr(new, name, None)
            if isinstance(new, type(old)):
                job.__class__, job._sis_task_cache, job._sis_is_set_up = new, None, False
