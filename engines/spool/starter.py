"""Stands in for a scheduler's daemon on one host: runs one worker of an entry, and records its end.

No worker starts until the starters of all have arrived, so a host that cannot be reached costs no attempt.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable

from sisyphus.base import descendants, filesystem, settings_files, visible_gpus
from sisyphus.base.ipc import STOP_SIGNALS, Signals
from sisyphus.base.notices import note
from sisyphus.base.process import beat_interval_s, host_name
from sisyphus.engines.spool.entries import SpoolEntry, WorkerCall, output_file

ALLOCATION_VARIABLE = "UPHILL_ALLOCATION"

_OF_MPIRUN = ("OMPI_", "PMIX_", "PMI_", "ORTE_", "PRTE_")  # a task's own MPI would take itself for part of that job
_VISIBLE_WITHIN_S = 10
_SHORT_PAUSE_S, _LONG_PAUSE_S = 0.02, 0.5
_PR_SET_PDEATHSIG = 1


def command(entry: SpoolEntry, index: int, detach: bool) -> list[str]:
    """If it does not detach, it stays until all workers of the entry have ended, unless that is elastic.

    A scheduler that has found room for fewer workers than the entry wants adds their number as a further word.
    """
    return [*settings_files.call_of_main(__name__), entry.path, str(index), "detach" if detach else "stay"]


def main() -> None:
    path, index, mode, *granted = sys.argv[1:]
    del os.environ[settings_files.FILES_VARIABLE]
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Ray blocks some, which a task would inherit
    try:
        _await_folder(os.path.dirname(path))
        entry = SpoolEntry.read(path)
        if entry is None or (call := entry.call()) is None:
            return  # it was called off
        host = entry.header.places[int(index)].host if entry.header.places else host_name()
        os.chdir(call.cwd)
        if call.umask is not None:  # a login's own would keep colleagues from continuing the task
            os.umask(call.umask)
        output = filesystem.open_for_append(output_file(call.output, host))
        if granted:
            entry.grant(int(*granted))
        if not entry.arrive(int(index), host):
            sys.exit(f"Worker {index} of {path} was started before.")
    except OSError as error:
        if filesystem.can_write(os.path.dirname(path)) and "booking" not in filesystem.listing(path):
            return  # it was removed
        sys.exit(f"{error.filename}: {error.strerror}. Each host must see the setup under this path, and write to it.")
    if mode == "detach":
        _detach()
    else:
        _end_with_parent()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.closerange(3, 1024)  # a runner waits until all that it passed on is closed
    _Starter(entry, int(index), host, call).run(stay=mode == "stay" and not entry.header.is_elastic)


def _await_folder(folder: str) -> None:
    """This host may remember that it did not exist."""
    deadline = time.monotonic() + _VISIBLE_WITHIN_S
    while not filesystem.can_write(folder) and time.monotonic() < deadline:
        time.sleep(0.2)
    os.listdir(folder)


def _detach() -> None:
    """The parent waits until the child is in a session of its own, where the runner's clean-up cannot reach it."""
    theirs, ours = os.pipe()
    if os.fork():
        os.close(ours)
        os.read(theirs, 1)
        os._exit(0)
    os.setsid()
    os.close(ours)


class _Starter:
    def __init__(self, entry: SpoolEntry, index: int, host: str, call: WorkerCall) -> None:
        self._entry = entry
        self._index = index
        self._host = host
        self._call = call
        self._signals = Signals(STOP_SIGNALS)
        self._worker: subprocess.Popen[bytes] | None = None
        self._status: int | None = None
        self._stopped_because: str | None = None
        self._beats = 0
        self._beat_at = 0.0

    def run(self, stay: bool) -> None:
        descendants.inherit_orphans()
        deadline = time.monotonic() + self._call.start_timeout
        self._until(lambda: self._gate_is_decided(deadline))
        if self._entry.has_started and not self._entry.is_over:
            self._work()
            self._until(self._record_exit)
        if stay:
            self._until(self._all_have_ended)
        # A manager that chooses the hosts must learn where a worker broke down. It then removes the entry.
        if self._entry.is_over and not (self._entry.header.places and self._entry.breakdowns()):
            self._entry.remove()

    def _gate_is_decided(self, deadline: float) -> bool:
        entry = self._entry
        if entry.has_started or entry.is_over:
            return True
        filesystem.refresh(self._entry.path)
        missing = entry.workers - len(entry.arrived)
        gives_up = bool(entry.ended or self._signals.received or (missing and time.monotonic() > deadline))
        if gives_up or not missing:
            if not self._entry.decide(start=not gives_up):
                self._say(f"No worker was started. {missing} of {entry.workers} hosts had not come.")
            entry.look()
        return entry.has_started or entry.is_over

    def _work(self) -> None:
        try:
            self._worker = subprocess.Popen(
                self._call.argv,
                env=self._environment(),
                start_new_session=True,
                preexec_fn=_end_with_parent,  # noqa: PLW1509  # there are no threads
            )
        except OSError as error:
            self._say(f"Could not start {self._call.argv[0]} on {self._host}: {error.strerror}")
            self._status = 127
            return
        self._until(self._worker_is_done, _LONG_PAUSE_S)
        self._until(descendants.Shutdown(self._remaining, self._call.grace).advance)
        if self._stopped_because:
            self._say(text := f"The worker on {self._host} was stopped, because {self._stopped_because}.")
            if filesystem.is_visible(self._call.log):  # to create it would mark the task as started
                note(self._call.log, text)
        elif self._status:
            self._say(f"The worker on {self._host} ended with status {self._status}.")

    def _environment(self) -> dict[str, str]:
        entry, header = self._entry, self._entry.header
        env = {key: value for key, value in os.environ.items() if not key.startswith(_OF_MPIRUN)}
        env |= self._call.env | {"PWD": self._call.cwd}
        if not self._call.has_gpus:
            env |= visible_gpus.showing([], env)
        elif header.places:
            env.pop(visible_gpus.ROCR, None)  # slots count all GPUs of the host
            env |= visible_gpus.showing([str(slot) for slot in header.places[self._index].slots], env)
        allocation = {
            "id": entry.id,
            "task_id": header.task_id,
            "hosts": [place.host for place in header.places] or list(map(entry.host, range(entry.workers))),
            "node_name": self._host,
        }
        return env | {ALLOCATION_VARIABLE: json.dumps(allocation)}

    def _worker_is_done(self) -> bool:
        self._reap()
        if self._status is not None or self._entry.is_over or self._index in self._entry.ended:
            return True  # also if this host was given up: its slots may be another task's by now
        if not self._stopped_because and self._worker is not None and (why := self._reason_to_stop()):
            self._stopped_because = why
            descendants.terminate_worker(self._worker.pid)
        return False

    def _reason_to_stop(self) -> str | None:
        if self._entry.is_cancelled:
            return "it was cancelled"
        if self._signals.received is not None:
            return f"its starter received {self._signals.received.name}"
        # A worker that failed may never have registered, and the others would wait. They deal with lost hosts.
        statuses = self._entry.statuses()
        failed = [index for index, status in statuses.items() if status]
        if len(failed) > self._entry.header.spares and not self._entry.header.is_elastic:
            return f"the one on {self._entry.host(failed[-1])} ended with status {statuses[failed[-1]]}"
        return None

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if self._worker is not None and ended[0] == self._worker.pid:
                    self._status = self._worker.returncode = os.waitstatus_to_exitcode(ended[1])

    def _remaining(self) -> set[int]:
        self._reap()
        import psutil

        return {child.pid for child in psutil.Process().children(recursive=True)}

    def _record_exit(self) -> bool:
        if not self._entry.is_over:
            self._entry.record_exit(self._index, self._status)
            self._entry.look()
        return True

    def _all_have_ended(self) -> bool:
        self._entry.end_the_silent()
        return self._entry.is_over or self._signals.received is not None

    def _until(self, condition: Callable[[], bool], pause_s: float = _SHORT_PAUSE_S) -> None:
        """Keeps up the heartbeat while it waits. A file server's hiccup must not end healthy work."""
        while True:
            with contextlib.suppress(OSError):
                self._keep_up()
            with contextlib.suppress(OSError):
                if condition():
                    return
            self._signals.wait(min(pause_s, self._beat_at - time.monotonic()))
            pause_s = min(pause_s * 1.2, _LONG_PAUSE_S)

    def _keep_up(self) -> None:
        now = time.monotonic()
        if now >= self._beat_at:
            self._beat_at = now + beat_interval_s(self._entry.header.heartbeat_timeout)
            self._beats += 1
            with contextlib.suppress(OSError):
                self._entry.write_heartbeat(self._index, self._beats)
        self._entry.look()

    def _say(self, text: str) -> None:
        note(output_file(self._call.output, self._host), text)


def _end_with_parent() -> None:
    if sys.platform == "linux":
        descendants.libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM), 0, 0, 0)
