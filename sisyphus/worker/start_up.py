"""What each process of a worker does for itself before its work: it runs settings.py and engine()."""

import logging

from sisyphus import global_settings as gs
from sisyphus import logging_format
from sisyphus.base import invocation, settings_files
from sisyphus.engine import EngineBase, process_engine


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


def activate_engine(name: str) -> EngineBase:
    invocation.become("worker")
    gs.ENGINE_NOT_SETUP_WARNING = False
    engine = process_engine()
    gs.active_engine = active = engine._sis_members().get(name) or engine._sis_route({})[1]
    return active
