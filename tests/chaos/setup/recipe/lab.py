import hashlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import evidence

from sisyphus import Job, Task, gs, runtime


class Work(Job):
    def __init__(self, name, inputs, shape, seconds):
        self.name, self.inputs, self.shape, self.seconds = name, inputs, shape, seconds
        self.out = self.output_path("result")

    def tasks(self):
        for name, ids, nodes in self.shape:
            yield Task(name, resume=name, args=range(ids), rqmt={"nodes": nodes} if nodes > 1 else {})

    def prepare(self, _):
        self._work("prepare")

    def run(self, _):
        self._work("run")

    def _work(self, name):
        task, folder = f"{self.name}.{name}.{runtime.task_id()}", os.path.dirname(os.getcwd())
        run = {"task": task, "run": _run_id(), "node": runtime.node_rank()}
        markers = evidence.markers(folder, task)
        evidence.testify(gs.EVIDENCE, event="start", hosts=runtime.job_nodes(), markers=markers, **run)
        result = hashlib.sha256("".join([self.name, *(Path(one).read_text() for one in self.inputs)]).encode())
        writes = (name, runtime.task_id(), runtime.node_rank()) == ("run", 1, 0)
        if writes:
            Path(self.out).write_text("half written")
        arguments = [gs.EVIDENCE, run, self.seconds]
        if self.name.startswith("detached"):
            command = [sys.executable, "-S", evidence.__file__, json.dumps(arguments)]
            subprocess.run(command, start_new_session=True, env={}, check=True)
        else:
            evidence.work(*arguments)
        if writes:
            Path(self.out).write_text(result.hexdigest())
        evidence.testify(gs.EVIDENCE, event="end", **run)


class Source(Job):
    def __init__(self, number):
        self.out = self.output_path("data")
        self.add_alias(f"source-{number}")

    def run(self):
        Path(self.out).write_text(os.urandom(8).hex())


class Reader(Job):
    """Testifies if its input goes or changes while it runs."""

    def __init__(self, number, source):
        self.number, self.source, self.out = number, source, self.output_path("done")

    def run(self):
        found = set()
        for _ in range(200):
            try:
                found.add(Path(self.source).read_text())
            except OSError:
                found.add("")
            if len(found) > 1 or "" in found:
                evidence.testify(gs.EVIDENCE, event="input lost", job=f"reader-{self.number}")
                break
            time.sleep(0.05)
        Path(self.out).touch()


def _run_id():
    """The same on all nodes of one run."""
    if runtime.n_job_nodes() == 1:
        return os.urandom(4).hex()
    meeting = runtime.rendezvous()
    return f"{meeting.master_addr}:{meeting.master_port}"
