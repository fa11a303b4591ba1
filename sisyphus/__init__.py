"""Uphill: describe experiments as a graph of hashed, cached jobs, and let `sis manager` run them."""

import importlib as _importlib
import typing as _t

from sisyphus import global_settings as gs
from sisyphus.base import old_names, settings_files

__all__ = ["Job", "Path", "Task", "gs", "setup_path", "tk"]
__version__ = "0.1.0"

# The job model is imported at its first use, which a rank's script or `sis --help` never makes.
_HOMES = {"Job": "job", "Path": "job_path", "Task": "task", "setup_path": "toolkit"}
_MODULES = ("async_workflow", "block", "delayed_ops", "graph", "job", "job_path", "loader", "task", "toolkit", "tools")

if _t.TYPE_CHECKING:
    from sisyphus import toolkit as tk
    from sisyphus.job import Job
    from sisyphus.job_path import Path
    from sisyphus.task import Task
    from sisyphus.toolkit import setup_path
else:

    def __getattr__(name: str) -> _t.Any:
        if name in _HOMES:
            value = getattr(_importlib.import_module(f"sisyphus.{_HOMES[name]}"), name)
        elif name == "tk" or name in _MODULES:
            value = _importlib.import_module(f"sisyphus.{'toolkit' if name == 'tk' else name}")
        else:
            raise AttributeError(f"module 'sisyphus' has no attribute {name!r}")
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, *_MODULES})


old_names.install()
settings_files.install_recipe_finder()
settings_files.load_at_import()  # last, because a settings file may import any of the names above
