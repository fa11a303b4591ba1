"""Runs commands in throw-away copies of the benchmark setup, and measures them."""

import contextlib
import ctypes
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path(__file__).resolve().parent.parent
SIS = str(Path(sys.executable).with_name("sis"))
REPEATS = 5
REPEAT_FOR_S = 9  # slow commands get fewer repeats
TIMEOUT_S = 100

_FAILURES = ROOT / "build" / "benchmarks"
_PR_SET_CHILD_SUBREAPER = 36


class NoFigure(Exception):
    """The text stands in the table."""


class Usage(NamedTuple):
    wall_s: float
    cpu_s: float  # with the children that it waited for
    peak_mb: float  # of its largest process
    output: str


@contextlib.contextmanager
def fresh_setup(parent: str | None = None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="bench.", dir=parent, ignore_cleanup_errors=True) as folder:
        setup = Path(shutil.copytree(ROOT / "benchmarks" / "setup", Path(folder, "setup")))
        (setup / "work").mkdir()
        yield setup


def start(command: Sequence[str], setup: Path, env: Mapping[str, str], answers: str = "") -> subprocess.Popen[bytes]:
    """Its output goes to a file outside the setup. Python caches bytecode, as it does for users."""
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    (setup.parent / "input").write_text(answers)
    with open(setup.parent / "input") as stdin, open(setup.parent / "log", "w") as log:
        return subprocess.Popen(command, cwd=setup, env={**inherited, **env}, stdin=stdin, stdout=log, stderr=log)


def measure(
    command: Sequence[str], setup: Path, env: Mapping[str, str], answers: str = "", timeout_s: float = TIMEOUT_S
) -> Usage:
    began = time.perf_counter()
    process = start(command, setup, env, answers)
    timer = threading.Timer(timeout_s, kill_tree, [psutil.Process(process.pid)])
    timer.start()
    try:
        _, status, usage = os.wait4(process.pid, 0)
    finally:
        timer.cancel()
    wall_s = time.perf_counter() - began
    process.returncode = os.waitstatus_to_exitcode(status)
    if wall_s >= timeout_s:
        raise NoFigure(f"over {timeout_s:g} s")
    require(process.returncode == 0, setup, f"{' '.join(command)} exited with {process.returncode}")
    return Usage(wall_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, (setup.parent / "log").read_text())


def require(condition: object, setup: Path, fault: str) -> None:
    """A run that did not do its work yields no figure."""
    if not condition:
        _FAILURES.mkdir(parents=True, exist_ok=True)
        kept = shutil.copy(setup.parent / "log", _FAILURES / f"{setup.parent.name}.log")
        print(f"{fault}. Its output is in {kept}", file=sys.stderr)
        raise NoFigure("failed")


def medians(run: Callable[[], Sequence[float]], repeats: int = REPEATS) -> list[float]:
    """Of each figure that `run` returns."""
    deadline = time.monotonic() + REPEAT_FOR_S
    runs = [run()]
    while len(runs) < repeats and time.monotonic() < deadline:
        runs.append(run())
    return [statistics.median(figures) for figures in zip(*runs, strict=True)]


def cpu_s(pid: int) -> float:
    """Of a running process. /proc counts only in steps of 10 ms."""
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return time.clock_gettime(clock.value)


def kill_tree(root: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@contextlib.contextmanager
def ending_descendants() -> Iterator[None]:
    """For managers, whose tasks outlive them: orphans become our children, and are ended with the rest."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        while children := psutil.Process().children():
            for child in children:
                kill_tree(child)
            psutil.wait_procs(children)
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
