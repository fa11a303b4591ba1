"""Uphill: describe experiments as a graph of hashed, cached jobs, and let `sis manager` run them."""

from sisyphus import _recipe_finder, _settings
from sisyphus import global_settings as gs
from sisyphus import toolkit as tk
from sisyphus._version import VERSION as __version__  # noqa: F401
from sisyphus.job import Job
from sisyphus.job_path import Path
from sisyphus.task import Task
from sisyphus.toolkit import setup_path

__all__ = ["Job", "Path", "Task", "gs", "setup_path", "tk"]

_recipe_finder.install()
_settings.load_at_import()  # last, because a settings file may import any of the names above
