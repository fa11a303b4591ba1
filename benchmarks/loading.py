"""Workloads that load a graph and run one job at most."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from bench import Bench, columns
from contenders import ORIGINAL, UPHILL, Contender
from measuring import fresh_setup, medians, require
from slow_filesystem import SlowFilesystem
from table import Figures, Row, Verdict

# As the original gives them
_LAST_IDS = {10_000: "bench/Step.vOxbiGp8VEL2"}
_REAL_DIGEST = "dfb36602365a6160fee9aec636bd2e9c4d2d0c25c56b7acede674d070e276e8e"

_MOST_MANAGERS = 10

_new_jobs = itertools.count()


def imports(bench: Bench) -> Iterator[Row]:
    def seconds(one: Contender, command: list[str]) -> list[float]:
        with fresh_setup() as setup:
            one.do(command, setup, "", 0)  # writes bytecode
            return medians(lambda: [1000 * bench.seconds(one.do(command, setup, "", 0))], 3 * bench.repeats)

    (helping,) = columns(bench.contenders, 1, lambda one: seconds(one, one.help))
    yield Row("`--help`", "ms", helping).aiming(2, ORIGINAL)
    (importing,) = columns(bench.ours_and_original, 1, lambda one: seconds(one, one.importing or []))
    yield Row("`import sisyphus`", "ms", importing).aiming(2, ORIGINAL)


def _built(bench: Bench, contenders: list[Contender], size: int) -> list[Figures]:
    """Seconds and peak memory."""

    def once(one: Contender, setup: Path) -> list[float]:
        usage = one.do(one.build, setup, "layered", size, timeout_s=max(100, size / 250))
        if one in bench.ours_and_original:
            last = usage.output.partition(" last=")[2].partition("\n")[0]
            require(last and last == _LAST_IDS.setdefault(size, last), setup, f"{one.name} gave the id {last!r}")
        return [bench.seconds(usage), usage.peak_mb]

    def figures(one: Contender) -> list[float]:
        with fresh_setup() as setup:
            return medians(lambda: once(one, setup), bench.repeats)

    return columns(contenders, 2, figures)


def build(bench: Bench) -> Iterator[Row]:
    size = bench.size(10_000)
    seconds, _ = _built(bench, bench.contenders, size)
    yield Row(f"Build {size:,} jobs", "s", seconds).aiming(5.5, ORIGINAL)


def large(bench: Bench) -> Iterator[Row]:
    size = bench.size(100_000)
    seconds, memory = bench.large_build = _built(bench, bench.ours_and_original, size)
    yield Row(f"Build {size:,} jobs", "s", seconds).aiming(5.5, ORIGINAL)
    yield Row(f"Build {size:,} jobs: peak memory", "MB", memory).aiming(1 / 0.6, ORIGINAL, f"60% of {ORIGINAL}")


def million(bench: Bench) -> Iterator[Row]:
    size, ours = bench.size(100_000), bench.contenders[:1]
    smaller, larger = bench.large_build or _built(bench, ours, size), _built(bench, ours, 10 * size)
    for suffix, unit, small, big in zip(("", ": peak memory"), ("s", "MB"), smaller, larger, strict=True):
        verdict = Verdict("at most 12 times", None)
        if not (isinstance(before := small[UPHILL], str) or isinstance(after := big[UPHILL], str)):
            verdict = Verdict(f"at most 12 times; is {after / before:.1f}", after / before <= 12)
        yield Row(f"Build {10 * size:,} jobs{suffix}", unit, big, verdict)


def real(bench: Bench) -> Iterator[Row]:
    def once(one: Contender, setup: Path, function: str) -> list[float]:
        assert bench.real is not None
        usage = one.do(one.build, setup, f"real.{function}", 0, PYTHONPATH=str(bench.real / "packages"))
        require(function != "digest" or _REAL_DIGEST in usage.output, setup, f"{one.name} gave other job ids")
        own_time = re.search(r"BUILD wall=(\S+) cpu=(\S+)", usage.output)
        assert own_time is not None
        return [bench.seconds(usage), float(own_time[2 if bench.by_cpu else 1])]

    def figures(one: Contender) -> list[float]:
        with _real_setup(bench) as setup:
            once(one, setup, "digest")
            return medians(lambda: once(one, setup, "gmm"), bench.repeats)

    whole, after_imports = columns(bench.ours_and_original if bench.real else [], 2, figures)
    yield Row("Load the real graph", "s", whole).aiming(3, ORIGINAL)
    yield Row("Load the real graph: the config's function alone", "s", after_imports)


@contextlib.contextmanager
def _real_setup(bench: Bench) -> Iterator[Path]:
    with fresh_setup() as setup:
        for name in ("i6_core", "i6_experiments"):
            os.symlink(f"{bench.real}/recipe/{name}", setup / "recipe" / name)
        yield setup


def status(bench: Bench) -> Iterator[Row]:
    size, ours = bench.size(10_000), bench.contenders[0]
    with fresh_setup() as setup:
        small = _status(bench, setup, "layered", size)
    yield _against_loading(f"{size:,} new jobs", small)
    with _finished_setup(ours, size) as setup:
        for _ in range(_MOST_MANAGERS):  # each gives the search for stale jobs only a moment
            if "Not every finished job was checked" not in ours.do(ours.run, setup, "layered", size).output:
                break
        yield _against_loading(f"{size:,} finished jobs", _status(bench, setup, "layered", size))
    if bench.real is not None:
        with _real_setup(bench) as setup:
            found = _status(bench, setup, "real.gmm", 0, PYTHONPATH=str(bench.real / "packages"))
        yield _against_loading("the real graph", found)
    with fresh_setup() as setup:
        growth = (large := _status(bench, setup, "layered", 10 * size)[0]) / small[0]
    verdict = Verdict(f"at most 10 times; is {growth:.1f}", growth <= 10)
    yield Row(f"`sis status`, {10 * size:,} new jobs", "s", {UPHILL: large}, verdict)


def _status(bench: Bench, setup: Path, graph: str, size: int, **env: str) -> list[float]:
    """The seconds for an answer from the index, and for loading the config and no more."""
    ours, timeout_s = bench.contenders[0], max(100, size / 250)
    command = [ours.help[0], "status", "config.{graph}"]
    fresh = ours.do([*command, "--reload"], setup, graph, size, timeout_s, **env).output

    def answer() -> list[float]:
        usage = ours.do(command, setup, graph, size, **env)
        is_right = "BUILD" not in usage.output and usage.output.splitlines()[-1] == fresh.splitlines()[-1]
        require(is_right, setup, "sis status has loaded the config, or given another answer")
        return [bench.seconds(usage)]

    loading = medians(lambda: [bench.seconds(ours.do(ours.build, setup, graph, size, timeout_s, **env))], bench.repeats)
    return [*medians(answer, 3 * bench.repeats), *loading]


def _against_loading(subject: str, seconds: list[float]) -> Row:
    share = seconds[0] / seconds[1]
    verdict = Verdict(f"0.25 of loading; is {share:.2f}", share <= 0.25)
    return Row(f"`sis status`, {subject}", "s", {UPHILL: seconds[0]}, verdict)


def start(bench: Bench) -> Iterator[Row]:
    size = bench.size(10_000)

    def figures(one: Contender) -> list[float]:
        with _finished_setup(one, size) as setup:
            return [
                *medians(lambda: [_restart(bench, one, setup, size, "layered")], bench.repeats),
                *medians(lambda: [_restart(bench, one, setup, size, "one_new")], bench.repeats),
            ]

    finished, one_new = columns(bench.contenders, 2, figures)
    yield Row(f"Start with {size:,} finished jobs", "s", finished).aiming(6, ORIGINAL)
    yield Row("The same with one new job", "s", one_new).aiming(6, ORIGINAL)


def slow(bench: Bench) -> Iterator[Row]:
    size = bench.size(10_000)

    def once(one: Contender, setup: Path, graph: str) -> list[float]:
        filesystem = SlowFilesystem(setup)
        seconds = _restart(bench, one, setup, size, graph, **filesystem.env)
        return [seconds, sum(calls.total() for calls in filesystem.calls())]

    def figures(one: Contender) -> list[float]:
        with _finished_setup(one, size) as setup:
            return [*once(one, setup, "layered"), *once(one, setup, "one_new")]

    finished, finished_calls, one_new, one_new_calls = columns(bench.ours_and_original, 4, figures)
    yield Row(f"Slow filesystem, {size:,} finished jobs", "s", finished)
    yield Row(f"Slow filesystem, {size:,} finished jobs: calls", "", finished_calls)
    yield Row("Slow filesystem, one new job", "s", one_new)
    yield Row("Slow filesystem, one new job: calls", "", one_new_calls)


@contextlib.contextmanager
def _finished_setup(one: Contender, size: int) -> Iterator[Path]:
    with fresh_setup() as setup:
        for command in one.finish:
            one.do(command, setup, "layered", size)
        yield setup


def _restart(bench: Bench, one: Contender, setup: Path, size: int, graph: str, **env: str) -> float:
    latest = one.output_times(setup)[-1]
    usage = one.do(one.run, setup, graph, size, BENCH_NEW=str(next(_new_jobs)), **env)
    ran = sum(written > latest for written in one.output_times(setup))
    require(ran == (graph == "one_new"), setup, f"{one.name} ran {ran} jobs of {graph}")
    return bench.seconds(usage)
