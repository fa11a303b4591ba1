"""docs/reference/limits.md: up to a limit all works, and past it the refusal is quick and names the limit."""

import contextlib
import functools
import itertools
import os
import random
import tracemalloc

import pytest
from support.in_process import Step, empty_model  # noqa: F401

from sisyphus import Task, tk
from sisyphus.backend import Request, Resources
from sisyphus.backend.adapter import backend_of
from sisyphus.base import filesystem, units
from sisyphus.base.errors import UserError
from sisyphus.base.hostlist import expand_counts, expand_hosts
from sisyphus.engines import LocalEngine, SlurmEngine
from sisyphus.engines.hosts.pool import Host, read_hostfile
from sisyphus.engines.partitions import read_partitions
from sisyphus.jobs import TrainingJob, WorkerGroup
from sisyphus.model.job_progress import tasks_of
from sisyphus.store import archive
from sisyphus.store.job_folder import folder_of
from sisyphus.store.job_records import JobRecords
from sisyphus.ui.terminal.log_stream import LogStream
from sisyphus.views import job_logs

MIB = 1 << 20


@contextlib.contextmanager
def in_less_memory_than(size):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


def saved(content):
    with open("file", "wb") as file:
        file.write(content if isinstance(content, bytes) else content.encode())
    return os.path.abspath("file")


class Endless(Step):
    def tasks(self):
        return itertools.repeat(Task("run"))


class Greedy(Step):
    def tasks(self):
        odd = []
        odd.append(odd)
        yield Task("run", rqmt={"odd": odd})


def nested(levels):
    return functools.reduce(lambda inner, _: [inner], range(levels), 0)


def cyclic():
    value = {"wide": list(range(100_000))}
    value["self"] = [value]
    return value


TOO_MUCH = {
    "cycle": (lambda: Step(cyclic()), "contains itself"),
    "nesting": (lambda: Step(nested(100_000)), "nested"),
    "range": (lambda: expand_hosts("n[0-999999999]"), "more than 100000 hosts"),
    "product": (lambda: expand_hosts("n[0-999]" * 100_000), "more than 100000 hosts"),
    "name": (lambda: expand_hosts("n" * 100_000 + "[0-999]"), "more than 255 characters"),
    "counts": (lambda: expand_counts("1(x999999)"), "more than 100000"),
    "line": (lambda: read_hostfile(saved("a\nn[0-999999999]")), r"line 2: 'n\[0-999999999\]' names more than 100000"),
    "lines": (lambda: read_hostfile(saved("a\n" + "n[1-100000]\n" * 1000)), "line 2: .* more than 100000 hosts"),
    "slots": (lambda: read_hostfile(saved("a:4096\na")), "line 2: .* more than 4096 slots"),
    "nodelist": (
        lambda: backend_of(SlurmEngine()).place(Request(Resources({"nodelist": "n[0-999999999]"}))),
        "100000 hosts",
    ),
    "rqmt": (lambda: LocalEngine().get_rqmt(tasks_of(Greedy())[0], 1), r"rqmt\['odd'\] contains itself"),
    "host file": (lambda: read_hostfile("/dev/zero"), "larger than 16 MiB"),
    "cluster file": (lambda: read_partitions("/dev/zero"), "larger than 16 MiB"),
    "brackets": (lambda: read_partitions(saved("a = " + "[" * 100_000)), "nested|recursion"),
    "args": (lambda: Task("run", args=itertools.repeat(0)), "more than 1000000 args"),
    "ids": (lambda: Task("run", parallel=10**12), "up to 1000000"),
    "no ids": (lambda: Task("run", parallel=-1), "parallel=-1"),
    "tasks": (lambda: tasks_of(Endless()), "more than 100000 tasks"),
    "nodes": (lambda: units.node_count({"nodes": 10**9}), "limit of 100000 nodes"),
    "ranks": (lambda: TrainingJob(tk.Path("/train.py"), procs_per_node=10**9), "up to 100000"),
    "workers": (lambda: WorkerGroup(["true"], 10**9), "up to 100000"),
}


@pytest.mark.parametrize("case", TOO_MUCH)
def test_too_much_is_refused_in_a_few_words(case):
    attempt, limit = TOO_MUCH[case]
    with pytest.raises(UserError, match=limit) as refusal:
        attempt()
    assert len(str(refusal.value)) < 600


def test_the_limits_themselves_are_accepted():
    deep = Step(nested(200))
    deep._sis_setup_directory()
    assert folder_of(deep).load_job().x == nested(200)
    assert len(expand_hosts("n[1-100000]")) == 100_000
    assert Task("run", args=range(1_000_000)).task_ids()[-1] == 1_000_000
    assert read_hostfile(saved("a" + " " * MIB + "2")) == [Host("a", 2)]


def test_a_cluster_file_in_another_encoding_is_read_or_says_so():
    text = '# Büro\n[[partition]]\nname = "cpu"\n'
    assert read_partitions.__wrapped__(saved(text.encode("cp1252")))[0].name == "cpu"
    for content in (text.replace("cpu", "büro").encode("cp1252"), text.encode("utf-16-le"), text.encode("utf-16")):
        with pytest.raises(UserError, match="not UTF-8"):
            read_partitions.__wrapped__(saved(content))
    with pytest.raises(UserError, match="'max_time' in two spellings"):
        read_partitions.__wrapped__(saved(text + "max_time = 1\nMax-Time = 2"))
    mixed = read_partitions.__wrapped__(saved(text + '[[ Partition ]]\nname = "B"\n[[partition]]\nname = "c"'))
    assert [one.name for one in mixed] == ["cpu", "B", "c"]
    with pytest.raises(UserError, match="non-breaking spaces"):
        read_partitions.__wrapped__(saved(text.replace(" =", "\xa0=")))


def log_of(size, end):
    """Sparse, so that all before `end` is one line that takes no space."""
    with open("log.run.1", "wb") as file:
        file.seek(size)
        file.write(end)
    records = JobRecords(os.getcwd())
    return records, records.logs()[0]


def test_a_log_of_10_gb_is_tailed_in_constant_memory():
    records, log = log_of(10 * 10**9, b"\nbefore\nlast\n")
    with in_less_memory_than(MIB):
        assert job_logs.tail(records, log, 2) == filesystem.tail(log.name, 2).split() == ["before", "last"]
    with in_less_memory_than(MIB):
        assert job_logs.tail_offset(records, log, 40) == log.size - 40 * MIB
    with in_less_memory_than(64 * MIB):
        assert job_logs.tail(records, log, 20_000)[-2:] == ["before", "last"]
    with in_less_memory_than(64 * MIB):
        assert filesystem.tail(log.name, 0).endswith("before\nlast")


def test_an_overlong_line_is_passed_on_in_pieces_and_nothing_is_lost():
    records, log = log_of(20 * MIB + 100_000, b"\n")
    with in_less_memory_than(8 * MIB):
        assert [len(line) for line in job_logs.lines(job_logs.read(records, log))] == [MIB] * 20 + [100_000]


def test_sis_launch_follows_a_burst_of_output_in_constant_memory(monkeypatch):
    stream = LogStream(os.getcwd(), all_ranks=False, earlier_lines=0)
    log_of(4 * MIB, b"\n")
    with open("shown", "w") as shown, in_less_memory_than(2 * MIB):
        monkeypatch.setattr("sys.stderr", shown)
        stream.copy()
    assert os.path.getsize("shown") == 4 * MIB + 1


@pytest.mark.parametrize("is_archived", [False, True])
def test_a_tail_has_exactly_the_last_lines(is_archived):
    chance = random.Random(1)
    lines = ["x" * chance.choice([0, 0, 1, 80, 40_000]) for _ in range(60)] + ["last"]
    log_of(0, "\n".join(lines).encode() + b"\n" * is_archived)
    if is_archived:
        filesystem.touch("finished")
        archive.clean_up(os.getcwd())
    records = JobRecords(os.getcwd())
    for count in (1, 2, 7, 30, 60, 61, 62):
        assert job_logs.tail(records, records.logs()[0], count) == lines[-count:]
    assert job_logs.tail(records, records.logs()[0], 0) == []
