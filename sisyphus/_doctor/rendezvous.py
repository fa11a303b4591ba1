"""Runs a real task on two nodes, which meet and talk over the address that a training would use."""

import contextlib
import logging
import os
import socket
import time
from collections.abc import Iterator
from typing import Any

from sisyphus import global_constants as s
from sisyphus import runtime
from sisyphus._doctor._findings import Finding, error, ok
from sisyphus.engine import EngineBase
from sisyphus.graph import OutputTarget, SISGraph
from sisyphus.job import Job
from sisyphus.manager import _events as e
from sisyphus.manager._driver import Driver
from sisyphus.manager._loop import Loop
from sisyphus.store import _files, _work_directory
from sisyphus.task import Task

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


def check(engine: EngineBase, partition: str | None) -> Iterator[Finding]:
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
        files = job._sis_folder().task("run", 1)
        outcome = files.history().last_outcome
        tail = _files.tail(files.log, _LOG_LINES) or _files.tail(files.engine_output() or "", _LOG_LINES)
        yield error(
            f"The task failed: {'it left no record' if outcome is None else outcome.detail}.\n{tail}".rstrip(),
            f"Its logs are in {job._sis_path()}. The nodes must see the setup and this Python, and reach each other.",
        )


def _run(job: RendezvousProbe, engine: EngineBase) -> Driver:
    graph = SISGraph()
    graph.add_target(OutputTarget("sis doctor", [job.out]))
    driver = Driver(graph, engine)
    loop = Loop(driver, upkeep=False)

    def announce(change: e.Announce) -> None:
        if change.state in (s.STATE_QUEUE, s.STATE_RUNNING):
            logging.info("Its state is %s.", change.state)

    driver.on_announce = announce
    try:
        loop.run()
    except KeyboardInterrupt:
        task = job._sis_list_tasks()[0]
        engine._sis_last_used(task, task._files(1).history())._sis_cancel(task.task_name(), [1])
        raise
    finally:
        driver.stop_engine()
    return driver


def _remove(job: Job) -> None:
    """With the folders above it that hold nothing else. A worker that is just leaving may keep it: then gc will."""
    path = job._sis_folder().path
    with contextlib.suppress(OSError):
        _work_directory.remove(path)
        for _ in range(job._sis_id().count("/")):
            os.rmdir(path := os.path.dirname(path))
