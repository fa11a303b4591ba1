"""What each process of a worker does for itself before its work: it runs settings.py and engine()."""

import importlib
import logging
import sys
from typing import Any

from sisyphus import global_settings as gs
from sisyphus import logging_format
from sisyphus.base import invocation, settings_files
from sisyphus.engine import EngineBase, members, process_engine, route
from sisyphus.job import Job
from sisyphus.job_path import Path
from sisyphus.model import frozen_code
from sisyphus.provenance import imports
from sisyphus.store.snapshots import FrozenCode

_NO_FOLDER = "<uphill>"


def load_settings() -> None:
    """The files find logging as they would at an import, so that basicConfig() works."""
    root = logging.getLogger()
    level = root.level
    root.handlers.clear()
    root.setLevel(logging.WARNING)
    try:
        settings_files.load()
    except Exception as error:
        raise settings_files.failure(error) from None
    finally:
        logging_format.log_to_stderr(level)


def warn_of_missing_settings() -> None:
    for name in settings_files.missing_files:
        logging.warning("The settings file %s does not exist, so the defaults apply.", name)


def activate_engine(name: str) -> EngineBase:
    invocation.become("worker")
    gs.ENGINE_NOT_SETUP_WARNING = False
    engine = process_engine()
    gs.active_engine = active = members(engine).get(name) or route(engine, {})[1]
    return active


# The child may find this package only on the worker's sys.path, and must import it without running settings yet.
_BOOTSTRAP = f"""
import os, sys
if {__name__!r} not in sys.modules:  # else this is only a copy, inside the task
    own_env = dict(os.environ)
    os.environ[{settings_files.FILES_VARIABLE!r}] = ""
    sys.path[:] = setup["start"]["path"]
    from {__name__} import set_up
    entry = set_up(setup, own_env)
"""


class _Entry(str):
    """In `sys.path`, it loads settings and recipe in the children that a task starts with "spawn" or "forkserver".

    Such a child is a new Python in the job's folder, with a cleaned environment. What it needs must come before the
    first function is unpickled, and must not reach other programs. Only `sys.path` does that, in multiprocessing and
    in its relatives, such as joblib's loky. So this entry has the child set itself up when it is unpickled there.
    """

    setup: dict[str, Any]  # of plain types alone

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, ("exec(code) or entry", {"code": _BOOTSTRAP, "entry": _NO_FOLDER, "setup": self.setup})


def prepare_spawned_children(job: Job, engine_name: str) -> None:
    """In the task's process, once the job is loaded."""
    assert settings_files.start is not None
    setup = {
        "start": settings_files.start._asdict(),
        "sources": settings_files.sources,
        "log_level": logging.getLogger().level,
        "engine": engine_name,
        "snapshot": frozen_code.active and frozen_code.active._asdict(),
        "recipe": type(job).__module__,
    }
    sys.path.append(_entry(setup))


def set_up(setup: dict[str, Any], own_env: dict[str, str]) -> _Entry:
    """In the child: loads as the task's process did, in the folder and with the variables that it had then."""
    own, start = settings_files.ProcessState.now()._replace(env=own_env), settings_files.ProcessState(**setup["start"])
    start.restore()
    gs.BASE_DIR = start.cwd
    settings_files.sources.update(setup["sources"])
    logging.getLogger().setLevel(setup["log_level"])
    load_settings()
    activate_engine(setup["engine"])
    if setup["snapshot"] is not None:
        frozen_code.activate(FrozenCode(**setup["snapshot"]))
    importlib.import_module(setup["recipe"])
    Path.cacheing_enabled = True
    own.restore()
    imports.watch_in_child()
    return _entry(setup)  # for the child's own children


def _entry(setup: dict[str, Any]) -> _Entry:
    entry = _Entry(_NO_FOLDER)
    entry.setup = setup
    return entry
