"""Saves the index after a load, in a child process.

The command goes on meanwhile. And the child may call hooks ahead of their time, since it keeps what they change in
memory to itself and lets them change nothing else.
"""

import contextlib
import gc
import logging
import os
import signal
import threading
import time
import warnings
from collections.abc import Iterator

from sisyphus.base.errors import describe_exception
from sisyphus.index import index_file
from sisyphus.index.recorder import Recorder
from sisyphus.job import created_jobs

_LEAST_PATIENCE_S = 10
_PATIENCE = 3  # times as long as the load took
_MOST_JOBS_WAITED_FOR = 500  # that takes a few hundredths of a second

_waiting: list[threading.Thread] = []


@contextlib.contextmanager
def saved_afterwards(path: str, recorder: Recorder, is_reader: bool, all_arguments: bool) -> Iterator[None]:
    """Around a recorded load. A reader waits for it however large it is, since more are likely to follow."""
    began = time.monotonic()
    try:
        yield
    except (Exception, SystemExit):
        index_file.discard(path)  # or other commands might go on as if all were well
        raise
    with recorder.paused():
        if not index_file.can_write(path):
            logging.debug("No index is saved: %s cannot be written.", path)
            return
    obstacle = recorder.obstacle
    with contextlib.suppress(OSError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of threads, which the child has no need of
        if (child := os.fork()) == 0:
            recorder.obstacle = obstacle  # this fork is not the config's
            _be_the_child(path, recorder, all_arguments, time.monotonic() - began)
        reaper = threading.Thread(target=_reap, args=[child, path], name="index", daemon=True)
        reaper.start()
        if is_reader or len(created_jobs) <= _MOST_JOBS_WAITED_FOR:
            _waiting.append(reaper)


def wait() -> None:
    """At the end of a command, so that the next one finds the index."""
    while _waiting:
        _waiting.pop().join()


def _reap(child: int, path: str) -> None:
    with contextlib.suppress(ChildProcessError):  # a manager reaps all that ends below it
        if os.WIFSIGNALED(status := os.waitpid(child, 0)[1]):
            index_file.discard(path)  # or `--reload` would leave the old one in use
            why = "the hooks took too long" if os.WTERMSIG(status) == signal.SIGALRM else "its process was killed"
            logging.debug("No index is saved: %s.", why)


def _be_the_child(path: str, recorder: Recorder, all_arguments: bool, load_s: float) -> None:
    try:
        gc.disable()
        for number in (signal.SIGALRM, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, _LEAST_PATIENCE_S + _PATIENCE * load_s)
        report = _fall_silent(recorder)
        from sisyphus.index.describing import CannotDescribe, describe

        try:
            index_file.write(path, describe(recorder, all_arguments))
        except Exception as error:
            index_file.discard(path)
            why = f"the config {error}." if isinstance(error, CannotDescribe) else describe_exception(error)
            os.write(report, f"No index is saved: {why}\n".encode(errors="replace"))
    finally:
        os._exit(0)


def _fall_silent(recorder: Recorder) -> int:
    """Returns a descriptor for messages at debug level."""
    nothing, root = os.open(os.devnull, os.O_RDWR), logging.getLogger()
    report = os.dup(2) if root.isEnabledFor(logging.DEBUG) else nothing
    for descriptor in range(3):
        os.dup2(nothing, descriptor)
    root.handlers = [recorder]
    return report
