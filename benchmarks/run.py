"""Measures the figures in docs/performance.md. Usage: python benchmarks/run.py [local | slurm FOLDER]"""

import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SIS = str(Path(sys.executable).with_name("sis"))
REPEATS = 5
CHAIN_TARGET_S = 2
SLURM_HOP_TARGET_S = 1

SLURM_SETTINGS = """
JOB_AUTO_CLEANUP = False

def engine():
    from sisyphus.engines import SlurmEngine

    class CountingEngine(SlurmEngine):
        def system_call(self, command, send_to_stdin=None):
            import time
            with open("commands", "a") as file:
                print(command[0], time.time(), file=file)
            return super().system_call(command, send_to_stdin)

    return CountingEngine()
"""


@contextmanager
def fresh_setup(parent: str | None = None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as folder:
        yield Path(shutil.copytree(Path(__file__).parent / "setup", Path(folder, "setup")))


def seconds(setup: Path, size: int, *arguments: str) -> float:
    began = time.perf_counter()
    env = os.environ | {"BENCH_N": str(size)}
    subprocess.run([SIS, *arguments], cwd=setup, env=env, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    return time.perf_counter() - began


def median_s(size: int, *arguments: str) -> float:
    times = []
    for _ in range(REPEATS):
        with fresh_setup() as setup:
            times.append(seconds(setup, size, *arguments))
    return statistics.median(times)


def hop_s() -> float:
    with fresh_setup() as setup:
        seconds(setup, 100, "manager", "-r", "config.chain")
        written = sorted(file.stat().st_mtime for file in setup.glob("work/bench/*/output/out.txt"))
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(written))


def local() -> bool:
    chain_s = median_s(20, "manager", "-r", "config.chain")
    print(f"chain of 20 jobs, start to exit: {chain_s:.2f} s (target: under {CHAIN_TARGET_S} s)")
    print(f"one hop in a chain: {1000 * hop_s():.0f} ms")
    print(f"1,000 independent jobs on 2 slots: {1000 / median_s(1000, 'manager', '-r', 'config.fan_out'):.0f} a second")
    print(f"building 10,000 jobs, start to exit: {median_s(10_000, 'console', '--script', 'config.layered'):.2f} s")
    return chain_s < CHAIN_TARGET_S


def slurm(shared_folder: str) -> bool:
    with fresh_setup(shared_folder) as setup:
        (setup / "settings.py").write_text(SLURM_SETTINGS)
        total_s = seconds(setup, 40, "manager", "-r", "config.chain")
        calls = [line.split() for line in (setup / "commands").read_text().splitlines()]
        ended = sorted(json.loads(file.read_text())["time"] for file in setup.glob("work/bench/*/.uphill/*/verdict.1"))
    submitted, queried = ([float(at) for name, at in calls if name == command] for command in ("sbatch", "squeue"))
    hops = [after - end for end, after in zip(ended, submitted[1:], strict=False)]
    print(f"from a job's end to the next sbatch: median {statistics.median(hops):.2f} s, longest {max(hops):.2f} s")
    print(f"40 jobs in {total_s:.0f} s: {len(submitted)} sbatch, {len(queried)} squeue, {len(calls)} commands in all")
    return max(hops) < SLURM_HOP_TARGET_S


if __name__ == "__main__":
    sys.exit(0 if (slurm(sys.argv[2]) if sys.argv[1:2] == ["slurm"] else local()) else "A target was missed.")
