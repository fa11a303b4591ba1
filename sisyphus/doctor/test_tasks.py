"""Checks by running real tasks: whether two nodes meet, and whether signals get through to a worker."""

import contextlib
import logging
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from sisyphus import global_constants as s
from sisyphus import global_settings as gs
from sisyphus import runtime
from sisyphus.backend.adapter import backends_of, locate
from sisyphus.backend.values import Finding, error, ok, warning
from sisyphus.base import filesystem, invocation
from sisyphus.engine import EngineBase
from sisyphus.graph import graph_for
from sisyphus.job import Job
from sisyphus.manager import events as e
from sisyphus.manager.driver import Driver
from sisyphus.manager.loop import Loop
from sisyphus.model.job_progress import tasks_of
from sisyphus.store import work_directory
from sisyphus.store.job_folder import folder_of
from sisyphus.task import Task, files_of

_CONNECT_TIMEOUT_S = 60
_LOG_LINES = 8


class RendezvousProbe(Job):
    def __init__(self, rqmt: dict[str, Any], nonce: str) -> None:
        self.rqmt = rqmt
        self.out = self.output_var("meeting")

    def tasks(self) -> Iterator[Task]:
        yield Task("run", rqmt=self.rqmt)

    def run(self) -> None:
        meeting = runtime.rendezvous()
        if meeting.node_rank:
            _call((meeting.master_addr, meeting.master_port))
            return
        family = socket.AF_INET6 if ":" in meeting.master_addr else socket.AF_INET
        with socket.create_server(("", meeting.master_port), family=family) as server:
            server.settimeout(_CONNECT_TIMEOUT_S)
            server.accept()[0].close()
        self.out.set((runtime.job_nodes(), meeting.master_addr, meeting.env.get("GLOO_SOCKET_IFNAME")))


def _call(address: tuple[str, int]) -> None:
    deadline = time.monotonic() + _CONNECT_TIMEOUT_S
    while True:
        try:
            return socket.create_connection(address, _CONNECT_TIMEOUT_S).close()
        except ConnectionRefusedError:  # the master does not listen yet
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


def check_rendezvous(engine: EngineBase, partition: str | None) -> Iterator[Finding]:
    rqmt = {"cpu": 1, "mem": 1, "time": 0.25, "nodes": 2} | ({"partition": partition} if partition else {})
    job = RendezvousProbe(rqmt, os.urandom(8).hex())
    logging.info("Waiting for a task on two nodes. Ctrl-C cancels it.")
    driver = _run(job, engine)
    if job._sis_finished():
        hosts, address, interface = job.out.get()
        yield ok(f"{' and '.join(hosts)} met, and talked over {address}{f' ({interface})' if interface else ''}.")
        _remove(job)
    elif broken := driver.scheduler.jobs[job._sis_id()].broken:
        yield error(f"The task was not submitted: {broken}", "If it is meant for another partition, use --partition.")
        _remove(job)
    else:
        files = folder_of(job).task("run", 1)
        outcome = files.history().last_outcome
        tail = filesystem.tail(files.log, _LOG_LINES) or filesystem.tail(files.engine_output() or "", _LOG_LINES)
        yield error(
            f"The task failed: {'it left no record' if outcome is None else outcome.detail}.\n{tail}".rstrip(),
            f"Its logs are in {job._sis_path()}. The nodes must see the setup and this Python, and reach each other.",
        )


def _run(job: RendezvousProbe, engine: EngineBase) -> Driver:
    driver = Driver(graph_for(job.out), engine)
    loop = Loop(driver)

    def announce(change: e.Announce) -> None:
        if change.state in (s.STATE_QUEUE, s.STATE_RUNNING):
            logging.info("Its state is %s.", change.state)

    driver.on_announce = announce
    try:
        loop.run()
    except KeyboardInterrupt:
        task = tasks_of(job)[0]
        files = files_of(task, 1)
        backend, handle = locate(engine, task, files, files.history())
        backend.cancel([handle])
        raise
    finally:
        driver.tasks.stop_engine()
    return driver


def _remove(job: Job) -> None:
    """With the folders above it that hold nothing else. A worker that is just leaving may keep it: then gc will."""
    path = folder_of(job).path
    with contextlib.suppress(OSError):
        work_directory.remove(path)
        for _ in range(job._sis_id().count("/")):
            os.rmdir(path := os.path.dirname(path))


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
_EXAMPLES = {
    "worker_wrapper": "['bash', '-c', 'source env.sh && exec \"$@\"', 'bash', *call]",
    "SIS_COMMAND": 'exec "$@"',
}


def check_wrapper(engine: EngineBase) -> Iterator[Finding]:
    if not any("srun" in backend.capabilities for backend in backends_of(engine)):
        return
    # In the setup's folder, which any container for a worker must have.
    probe = Path(gs.BASE_DIR, f".uphill-probe.{os.urandom(4).hex()}.py")
    command = gs.SIS_COMMAND.split() if isinstance(gs.SIS_COMMAND, str) else list(map(str, gs.SIS_COMMAND))
    if command and command != invocation.default_command():  # any part of it may start sis, so sis runs the probe
        code = f"exec(open({probe.name!r}).read())"
        yield _try("SIS_COMMAND", [*command, "console", "--script", "--skip_config", "-c", code], probe)
    if getattr(getattr(gs.worker_wrapper, "__code__", None), "co_filename", "") != gs.__file__:
        yield _try_wrapper(probe)


def _try_wrapper(probe: Path) -> Finding:
    job = RendezvousProbe({}, "worker_wrapper")
    call = [sys.executable, str(probe), gs.CMD_WORKER, job._sis_path(), "run"]
    try:
        command = [str(word) for word in gs.worker_wrapper(job, "run", list(call))]
    except Exception as problem:  # it may know only the setup's own jobs
        return _untried("worker_wrapper", f"it raised {problem!r}")
    if command == call:
        return warning(
            "worker_wrapper was not tried, because it left the command of a test task unchanged.",
            "Where it wraps other jobs or tasks, see that it passes SIGTERM on to the worker and waits for it. "
            f"A shell must start the worker with exec, as in: {_EXAMPLES['worker_wrapper']}",
        )
    return _try("worker_wrapper", command, probe)


def _try(setting: str, command: list[str], probe: Path) -> Finding:
    remedy = (
        "Where Slurm uses cgroups, a task that is preempted or cancelled is then killed before it can save. "
        f"Start the worker with exec, as in: {_EXAMPLES[setting]}"
    )
    with contextlib.ExitStack() as cleanup:
        probe.write_text(_PROBE)
        cleanup.callback(probe.unlink)
        try:
            trial = cleanup.enter_context(contextlib.closing(_Trial(command)))
        except OSError as problem:
            return _untried(setting, f"{command[0]}: {problem.strerror}")
        if not trial.says(_READY, _START_S):
            return _untried(setting, trial.last_line or "it started no worker")
        trial.terminate()
        if not trial.says(_HEARD, _DELIVERY_S):
            return warning(f"{setting} does not pass SIGTERM on to the worker.", remedy)
        if trial.ends_within(_SAVING_S):
            return warning(f"On SIGTERM, {setting} ends without waiting for the worker.", remedy)
    return ok(f"{setting} passes SIGTERM on to the worker, and waits for it.")


def _untried(setting: str, why: str) -> Finding:
    text = f"{setting} could not be tried on this machine: {why}"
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
