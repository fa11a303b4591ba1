"""Ends a process that has run user code. It may be a fork, which must not return into its parent's code."""

import atexit
import contextlib
import ctypes
import gc
import io
import logging
import os
import signal
import sys
import threading
from typing import Any, NoReturn

from sisyphus.base import settings_files
from sisyphus.base.descendants import libc

_TIDY_UP_LIMIT_S = 5
_COMPRESSORS = ("gzip", "bz2", "lzma")
_BUFFERED = (io.TextIOWrapper, io.BufferedIOBase.__bases__[0])  # the abstract class itself is slow to test for


class Exit:
    """If made before any user code has run, it can tell later whether that has left something to finish."""

    def __init__(self) -> None:
        self._duties_before = _duties() if settings_files.start is None else None

    def after_success(self) -> NoReturn:
        """As a script ends: threads, then exit handlers, then open files."""
        has_duties = _duties() != self._duties_before
        with contextlib.suppress(Exception):
            threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        if has_duties:  # the rest takes milliseconds, which most tasks can save
            _save_open_files()
            ctypes.pythonapi.Py_Exit(0)
        flush_output()
        libc.exit(0)  # so that C libraries run their exit handlers, and write what they have buffered
        raise AssertionError("exit() returned")


def prepare_for_failure() -> None:
    """The supervisor answers a failure with SIGTERM, which must not cut the tidying up short."""
    with contextlib.suppress(ValueError):  # in a child that a thread has forked
        signal.signal(signal.SIGTERM, lambda *_: None)


def exit_promptly(status: int) -> NoReturn:
    """Waits for no thread, and only briefly for an exit handler."""
    try:
        with contextlib.suppress(ValueError):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_TIDY_UP_LIMIT_S)
        _save_open_files(close=False)
        atexit._run_exitfuncs()
        _save_open_files()
        flush_output()
        libc.fflush(None)
    finally:
        os._exit(status)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _duties() -> tuple[list[str], int, int]:
    return os.listdir("/dev/fd"), threading.active_count(), atexit._ncallbacks()


def _save_open_files(close: bool = True) -> None:
    """Python's own exit may close a file before the buffer on top of it, and then loses the data in silence."""
    for file in sorted((one for one in gc.get_objects() if issubclass(type(one), _BUFFERED)), key=_depth):
        try:
            if close and _is_compressor(file):
                file.close()  # only that completes its format
            elif not file.closed and file.writable():
                file.flush()
        except (BrokenPipeError, ValueError):
            pass  # its reader has ended, or it was detached
        except Exception as error:
            logging.warning("The task left %r open, and its rest could not be written: %s", file, error)


def _is_compressor(file: Any) -> bool:
    return type(file).__module__ in _COMPRESSORS


def _depth(file: Any) -> int:
    return 0 if isinstance(file, io.TextIOWrapper) else 1 if _is_compressor(file) else 2
