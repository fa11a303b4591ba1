"""The logs of an attempt. They are only ever appended to."""

import contextlib
import io
import os
import shlex
import sys
from collections.abc import Sequence

from sisyphus import __version__
from sisyphus.base import filesystem
from sisyphus.base.notices import timestamp
from sisyphus.base.process import host_name
from sisyphus.store.records import Cause, Outcome
from sisyphus.store.task_files import TaskFiles

BANNER_MARK = "==== "


def run_name(attempt: int, restarts: int = 0) -> str:
    return f"attempt {attempt}, restart {restarts}" if restarts else f"attempt {attempt}"


def banner(log: str, run: str, subject: str, command: Sequence[str] = ()) -> None:
    repeated = "RETRY OR CONTINUE TASK: " if run != run_name(1) and filesystem.tail(log, 1) else ""
    line = f"{BANNER_MARK}{repeated}{subject}, {run}, host {host_name()}, {timestamp()}, Uphill {__version__}"
    filesystem.append_line(log, f"{line}\n$ {shlex.join(command)}" if command else line)


def telling_log(files: TaskFiles, outcome: Outcome | None) -> str | None:
    """The one that shows best how a run has ended."""
    if outcome is not None and outcome.cause is Cause.NEVER_STARTED:
        return files.engine_output()
    log = files.log if outcome is None or outcome.log is None else f"{files.job_folder}/{outcome.log}"
    return log if filesystem.is_visible(log) else files.engine_output()


def redirect_output(log: str | None) -> None:
    redirect_descriptors(log)
    if log is not None and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)


def redirect_descriptors(log: str | None) -> None:
    if log is None:
        return
    descriptor = filesystem.open_for_append(log)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.close(descriptor)


class Echo:
    """Copies what is appended to a log to our own output, for engines and users that read it there."""

    def __init__(self, log: str) -> None:
        self._file = open(log, "rb")
        self._file.seek(0, os.SEEK_END)
        self._is_own_output = os.path.sameopenfile(self._file.fileno(), 1)

    def advance(self) -> None:
        with contextlib.suppress(OSError):
            while not self._is_own_output and (data := self._file.read(1 << 16)):
                sys.stdout.buffer.write(data)
                sys.stdout.buffer.flush()
