"""The one save that a process may have under way beside its training, and all who must wait for it."""

import contextlib
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from sisyphus.base.errors import UserError
from sisyphus.training import agreement, launch

_LAST = -1000  # among the finalizers of multiprocessing


class _Save(NamedTuple):
    outcome: "Future[None]"
    on_failure: Callable[[], None]
    at_exit: multiprocessing.util.Finalize


_save: _Save | None = None


def start(write: Callable[[], None], on_failure: Callable[[], None]) -> None:
    """All ranks call it, after `wait`. `on_failure` is called when `wait` raises, so at one point on all ranks."""
    global _save
    outcome: Future[None] = Future()
    # Python joins a thread that is no daemon before atexit's handlers leave the process group.
    arguments = (write, agreement.background_group(), outcome)
    threading.Thread(target=_run, args=arguments, name="uphill-save", daemon=False).start()
    _save = _Save(outcome, on_failure, at_exit(wait))


def at_exit(finish: Callable[[], None]) -> multiprocessing.util.Finalize:
    """If it fails, so does the process."""
    # Unlike atexit, this also serves a rank that multiprocessing has started, and no child that a rank has forked.
    return multiprocessing.util.Finalize(None, _exit_if_failed, (finish,), exitpriority=_LAST)


def has_failed() -> bool:
    return _save is not None and _save.outcome.done() and _save.outcome.exception() is not None


def wait() -> None:
    """Raises the save's error, once. It needs no other rank to call it."""
    global _save
    if _save is None:
        return
    with launch.saving():
        error = _save.outcome.exception()
    save, _save = _save, None
    save.at_exit.cancel()
    if error is not None:
        save.on_failure()
        raise error


def _run(write: Callable[[], None], group: Any, outcome: "Future[None]") -> None:
    try:
        with agreement.over(group):
            write()
    except BaseException as error:
        outcome.set_exception(error)
    else:
        outcome.set_result(None)


def _exit_if_failed(finish: Callable[[], None]) -> None:
    """An exception no longer changes the status by now."""
    try:
        finish()
    except BaseException as error:
        launch.log.error("The last save failed: %s", error, exc_info=not isinstance(error, UserError))
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(1)


def _forget() -> None:
    """A forked child has no thread to wait for."""
    global _save
    _save = None


os.register_at_fork(after_in_child=_forget)
launch.before_done.append(wait)
