"""Tries whether signals get through `worker_wrapper`. With cgroups, Slurm sends them only to the process it started."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from sisyphus import global_settings as gs
from sisyphus._doctor._findings import Finding, ok, warning
from sisyphus._doctor.rendezvous import RendezvousProbe
from sisyphus.engine import EngineBase
from sisyphus.engines import SlurmEngine

_START_S = 60  # an image may have to be unpacked
_DELIVERY_S = 5
_SAVING_S = 1
_READY, _HEARD = b"uphill probe: ready", b"uphill probe: heard"
_PROBE = f"""\
import os, signal, time
signal.signal(signal.SIGTERM, lambda *_: os.write(1, {_HEARD!r} + b"\\n"))
os.write(1, {_READY!r} + b"\\n")
time.sleep({2 * _START_S})
"""
_REMEDY = (
    "Where Slurm uses cgroups, a task that is preempted or cancelled is then killed before it can save. "
    "Start the worker with exec, as in: ['bash', '-c', 'source env.sh && exec \"$@\"', 'bash', *call]"
)


def check(engine: EngineBase) -> Iterator[Finding]:
    if not any(isinstance(member, SlurmEngine) for member in engine._sis_members().values()):
        return
    job = RendezvousProbe({}, "worker_wrapper")
    # In the setup's folder, which any container for a worker must have.
    probe = Path(gs.BASE_DIR, f".uphill-probe.{os.urandom(4).hex()}.py")
    call = [sys.executable, str(probe), gs.CMD_WORKER, job._sis_path(), "run"]
    try:
        command = [str(word) for word in gs.worker_wrapper(job, "run", list(call))]
    except Exception as problem:  # it may know only the setup's own jobs
        yield _untried(f"it raised {problem!r}")
        return
    if command == call:
        return
    probe.write_text(_PROBE)
    try:
        yield _try(command)
    finally:
        probe.unlink()


def _try(command: list[str]) -> Finding:
    try:
        trial = _Trial(command)
    except OSError as problem:
        return _untried(f"{command[0]}: {problem.strerror}")
    with contextlib.closing(trial):
        if not trial.says(_READY, _START_S):
            return _untried(trial.last_line or "it started no worker")
        trial.terminate()
        if not trial.says(_HEARD, _DELIVERY_S):
            return warning("worker_wrapper does not pass SIGTERM on to the worker.", _REMEDY)
        if trial.ends_within(_SAVING_S):
            return warning("On SIGTERM, worker_wrapper ends without waiting for the worker.", _REMEDY)
    return ok("worker_wrapper passes SIGTERM on to the worker, and waits for it.")


def _untried(why: str) -> Finding:
    text = f"worker_wrapper could not be tried on this machine: {why}"
    return warning(text, "If it works on the nodes, see that it passes SIGTERM on to the worker and waits for it.")


class _Trial:
    def __init__(self, command: list[str]) -> None:
        self._output = b""
        self._reader, writer = os.pipe()
        try:
            self._wrapper = psutil.Popen(
                command, cwd=gs.BASE_DIR, stdin=subprocess.DEVNULL, stdout=writer, stderr=writer, start_new_session=True
            )
        finally:
            os.close(writer)
        self._descendants: list[psutil.Process] = []

    @property
    def last_line(self) -> str:
        return self._output.decode(errors="replace").strip().rpartition("\n")[2]

    def says(self, words: bytes, patience_s: float) -> bool:
        deadline = time.monotonic() + patience_s
        while words not in self._output:
            is_readable = select.select([self._reader], [], [], max(0, deadline - time.monotonic()))[0]
            if not (more := os.read(self._reader, 4096) if is_readable else b""):
                return False
            self._output += more
        return True

    def terminate(self) -> None:
        with contextlib.suppress(psutil.Error):
            self._descendants = self._wrapper.children(recursive=True)  # before they are orphans
            self._wrapper.terminate()

    def ends_within(self, seconds: float) -> bool:
        with contextlib.suppress(psutil.TimeoutExpired):
            self._wrapper.wait(seconds)
            return True
        return False

    def close(self) -> None:
        for process in self._descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        with contextlib.suppress(OSError):
            os.killpg(self._wrapper.pid, signal.SIGKILL)
        self.ends_within(_DELIVERY_S)
        os.close(self._reader)
