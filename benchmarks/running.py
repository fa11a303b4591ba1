"""Workloads that run jobs, or wait for one. They are always timed by the wall clock."""

import contextlib
import pydoc_data.topics
import shlex
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from bench import Bench, columns
from contenders import LUIGI, ORIGINAL, UPHILL, Contender
from measuring import ROOT, SIS, cpu_s, ending_descendants, fresh_setup, measure, medians, require, start
from slow_filesystem import SlowFilesystem
from table import Row, Verdict

_ARRAY_TIMEOUT_S = 1200
_IDLE_SETTLING_S = 10
_IDLE_WINDOW_S = 60  # two of the original's rounds
_IDLE_START_TIMEOUT_S = 120


def _run(one: Contender, graph: str, size: int, jobs: int) -> tuple[float, list[float]]:
    """The seconds from start to exit, and when the jobs wrote their outputs."""
    with fresh_setup() as setup:
        usage = one.do(one.run, setup, graph, size)
        written = one.output_times(setup)
        require(len(written) == jobs, setup, f"{one.name} ran {len(written)} of {jobs} jobs")
    return usage.wall_s, written


def hop(bench: Bench) -> Iterator[Row]:
    def once(one: Contender) -> list[float]:
        size = bench.size(10 if one.name == ORIGINAL else 100, least=3)  # it takes a second for each
        _, written = _run(one, "chain", size, size)
        return [1000 * (written[-1] - written[0]) / (size - 1)]

    (figures,) = columns(bench.contenders, 1, lambda one: medians(lambda: once(one), bench.repeats))
    yield Row("One hop in a chain", "ms", figures).aiming(80, ORIGINAL)
    yield Row("The same, against Luigi", "ms", figures).aiming(1 / 1.5, LUIGI, f"at most 1.5 times {LUIGI}'s")


def fan_out(bench: Bench) -> Iterator[Row]:
    def once(one: Contender) -> list[float]:
        size = bench.size(50 if one.name == ORIGINAL else 1000, least=2)
        return [size / _run(one, "fan_out", size, size + 1)[0]]

    (figures,) = columns(bench.contenders, 1, lambda one: medians(lambda: once(one), bench.repeats))
    yield Row(f"{bench.size(1000, least=2):,} independent jobs on 2 slots", "jobs/s", figures).aiming(1.3, LUIGI)


def array(bench: Bench) -> Iterator[Row]:
    """The CPU time of the manager and all its workers, less that of an array with one item."""

    def total_ms(one: Contender, size: int) -> float:
        with fresh_setup() as setup:
            usage = one.do(one.run, setup, "array", size, _ARRAY_TIMEOUT_S)
            done = len(list(setup.glob("work/bench/Array.*/output/items/*")))
            require(done == size, setup, f"{one.name} ran {done} of {size} items")
        return 1000 * usage.cpu_s

    def per_item(one: Contender) -> list[float]:
        start_ms = total_ms(one, 1)
        return [(total_ms(one, size) - start_ms) / (size - 1) for size in sizes]

    sizes = bench.size(1000, least=4), bench.size(10_000)
    small, large = columns(bench.contenders[:1], 2, per_item)
    among_few, among_many = small[UPHILL], large[UPHILL]
    met = None if isinstance(among_few, str) or isinstance(among_many, str) else among_many <= 1.2 * among_few
    yield Row(f"CPU for an item of an array of {sizes[0]:,}", "ms", small)
    yield Row(f"The same among {sizes[1]:,}", "ms", large, Verdict("at most 1.2 times that", met))


class _IdleManager:
    def __init__(self, one: Contender, setup: Path, size: int) -> None:
        self._name, self._setup = one.name, setup
        self._filesystem = SlowFilesystem(setup, delay_ms=0)
        env = {"BENCH_PROFILE": "default", "BENCH_N": str(size), "BENCH_SLEEP": "600", **self._filesystem.env}
        self._process = start([word.replace("{graph}", "idle") for word in one.run], setup, env)

    def is_starting(self) -> bool:
        return self._process.poll() is None and not any(self._setup.glob("work/bench/Sleep.*/output/started.txt"))

    def used(self) -> list[float]:
        """So far: filesystem calls and milliseconds of CPU."""
        require(not self.is_starting() and self._process.poll() is None, self._setup, f"{self._name} is not waiting")
        return [self._filesystem.calls().own.total(), 1000 * cpu_s(self._process.pid)]


def idle(bench: Bench) -> Iterator[Row]:
    """Both managers wait side by side, with default settings."""
    size, contenders = bench.size(10_000), bench.ours_and_original
    window_s = _IDLE_WINDOW_S * min(1, bench.scale)
    with contextlib.ExitStack() as setups, ending_descendants():
        managers = {one.name: _IdleManager(one, setups.enter_context(fresh_setup()), size) for one in contenders}
        deadline = time.monotonic() + _IDLE_START_TIMEOUT_S
        while any(manager.is_starting() for manager in managers.values()) and time.monotonic() < deadline:
            time.sleep(0.1)
        time.sleep(_IDLE_SETTLING_S * min(1, bench.scale))
        before = columns(contenders, 2, lambda one: managers[one.name].used())
        time.sleep(window_s)
        after = columns(contenders, 2, lambda one: managers[one.name].used())
    calls, cpu = (
        {name: _per_minute(first[name], last[name], window_s) for name in last}
        for first, last in zip(before, after, strict=True)
    )
    yield Row(f"Idle with {size:,} waiting jobs: file calls a minute", "", calls).aiming(200, ORIGINAL)
    yield Row(f"Idle with {size:,} waiting jobs: CPU a minute", "ms", cpu).aiming(30, ORIGINAL)


def _per_minute(first: float | str, last: float | str, window_s: float) -> float | str:
    return "failed" if isinstance(first, str) or isinstance(last, str) else (last - first) * 60 / window_s


def torchrun(bench: Bench) -> Iterator[Row]:
    """The main recipe's script with two ranks, from start to exit. Both use this Python, which has torch."""
    script = [str(ROOT / "recipes/language_model/scripts/train.py"), f"--text={pydoc_data.topics.__file__}"]
    script += ["--context=12", "--width=256", "--batch-size=512", "--learning-rate=0.005", "--seed=0"]
    script += [f"--steps={bench.size(900, least=3)}"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]

    def seconds(command: list[str], model: str) -> float:
        with fresh_setup() as setup:
            usage = measure(command, setup, {"BENCH_SCRIPT": shlex.join(script)})
            require((setup / model).exists(), setup, "The training wrote no model")
        return usage.wall_s

    def figures(_: Contender) -> list[float]:
        pairs = [
            (
                seconds([*launcher, "--master-port=29873", *script, "--out=."], "model.pt"),
                seconds([SIS, "manager", "-r", "config/training.py"], "output/model/model.pt"),
            )
            for _ in range(min(3, bench.repeats))
        ]
        bare, ours = map(statistics.median, zip(*pairs, strict=True))
        return [ours, ours - bare]

    whole, added = columns(bench.contenders[:1], 2, figures)
    yield Row("The main recipe's training", "s", whole)
    met = None if isinstance(more := added[UPHILL], str) else more <= 0
    yield Row("The same: time added to a bare `torchrun`", "s", added, Verdict("none", met))
