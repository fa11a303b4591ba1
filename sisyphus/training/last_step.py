"""Saves the last step of a loop whose end was not known ahead: rank 0 does it in done(), or else as it exits."""

import functools
import multiprocessing.util
import os
import sys
from collections.abc import Callable
from typing import NamedTuple

from sisyphus.training import launch, saving_thread, triggers
from sisyphus.training.launch import log


class _Unsaved(NamedTuple):
    step: int
    save: Callable[[], str | None]
    at_exit: multiprocessing.util.Finalize


_unsaved: dict[str, _Unsaved] = {}  # by folder


def note(folder: str, step: int, save: Callable[[], str | None]) -> None:
    """This step is the latest, and is not saved. `save` returns why it cannot be, if so."""
    before = _unsaved.get(folder)
    at_exit = before.at_exit if before else saving_thread.at_exit(functools.partial(_save_at_exit, folder))
    _unsaved[folder] = _Unsaved(step, save, at_exit)


def forget(folder: str) -> None:
    if (found := _unsaved.pop(folder, None)) is not None:
        found.at_exit.cancel()


def _save(folder: str) -> str | None:
    """Returns a complaint if it cannot."""
    found = _unsaved.get(folder)
    forget(folder)
    if found is None or (why := found.save()) is None:
        return None
    return (
        f"The last step, {found.step}, was not saved, because {why}. So last_checkpoint is an "
        "earlier one. Give runtime.report_progress the total, or call save(step) on all ranks right after the loop."
    )


def _save_when_done() -> None:
    for folder in list(_unsaved):
        if complaint := _save(folder):
            launch.warn(complaint)


def _save_at_exit(folder: str) -> None:
    """Python does not tell the status, so this may be a failure that the job will get over."""
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    has_failed = error is not None and not (isinstance(error, SystemExit) and not error.code)
    if not has_failed and not triggers.was_asked_to_stop() and (complaint := _save(folder)):
        log.warning("%s", complaint)


os.register_at_fork(after_in_child=_unsaved.clear)
launch.before_done.append(_save_when_done)
