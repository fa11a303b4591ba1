"""What a manager asks of Slurm. It needs a host that can submit, and a folder that the nodes share."""

import json
import statistics
import subprocess
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from bench import Bench
from contenders import UPHILL
from measuring import fresh_setup
from table import Row, Verdict

_HOP_TARGET_S = 1
_POOL = "Pool(cpu=8, mem=32, time=4, max_allocations=4, idle=60)"
_CHAIN_TARGET, _FAN_OUT_TARGET, _MOST_SUBMISSIONS = 5, 6, 10
_TIMEOUT_S = 1800

_SLURM_SETTINGS = """
JOB_AUTO_CLEANUP = False

def engine():
    from sisyphus.engines import Pool, SlurmEngine

    class CountingEngine(SlurmEngine):
        def system_call(self, command, send_to_stdin=None):
            import time
            with open("commands", "a") as file:
                print(command[0], time.time(), file=file)
            return super().system_call(command, send_to_stdin)

    return CountingEngine(pool=POOL)
"""


def _run(bench: Bench, setup: Path, graph: str, size: int, pool: str = "None") -> tuple[float, list[tuple[str, float]]]:
    """The seconds from start to exit, and each Slurm command with its time."""
    ours = bench.contenders[0]
    (setup / "settings.py").write_text(_SLURM_SETTINGS.replace("POOL", pool))
    usage = ours.do(ours.run, setup, graph, size, _TIMEOUT_S)
    lines = (setup / "commands").read_text().splitlines()
    return usage.wall_s, [(name, float(at)) for name, at in map(str.split, lines)]


def _with_pool(bench: Bench, shared_folder: str, graph: str, size: int) -> tuple[float, int]:
    """The seconds, the wait for the first allocation included, and the number of submissions."""
    with fresh_setup(shared_folder) as setup:
        seconds, calls = _run(bench, setup, graph, size, _POOL)
        for output in setup.glob("work/.uphill/pools/*/*/engine/pool.*"):  # or they would idle into the next run
            subprocess.run(["scancel", output.name.split(".")[1]], check=False)
    return seconds, sum(name == "sbatch" for name, _ in calls)


def _pool_rows(label: str, plain_s: float, pooled_s: float, target: float) -> Iterator[Row]:
    yield Row(f"{label}, with a pool", "s", {UPHILL: pooled_s})
    lead = plain_s / pooled_s
    yield Row(f"{label}: times faster with a pool", "", {UPHILL: lead}, Verdict(f"{target:g}", lead >= target))


def slurm(bench: Bench, shared_folder: str) -> Iterator[Row]:
    size = bench.size(40, least=3)
    with fresh_setup(shared_folder) as setup:
        seconds, calls = _run(bench, setup, "chain", size)
        ended = sorted(json.loads(file.read_text())["time"] for file in setup.glob("work/bench/*/.uphill/*/verdict.1"))
    submitted = [at for name, at in calls if name == "sbatch"]
    hops = [after - end for end, after in zip(ended[:-1], submitted[1:], strict=True)]
    verdict = Verdict(f"under {_HOP_TARGET_S} s", max(hops) < _HOP_TARGET_S)
    yield Row("From a job's end to the next `sbatch`: median", "s", {UPHILL: statistics.median(hops)})
    yield Row("From a job's end to the next `sbatch`: longest", "s", {UPHILL: max(hops)}, verdict)
    yield Row(f"A chain of {size}", "s", {UPHILL: seconds})
    pooled_s, submissions = _with_pool(bench, shared_folder, "chain", size)
    yield from _pool_rows(f"A chain of {size}", seconds, pooled_s, _CHAIN_TARGET)
    yield Row(f"A chain of {size}, with a pool: `sbatch`", "", {UPHILL: submissions})

    size = bench.size(500, least=3)
    with fresh_setup(shared_folder) as setup:
        seconds, calls = _run(bench, setup, "fan_out", size - 1)
    yield Row(f"{size} jobs, of which the last waits for all others", "s", {UPHILL: seconds})
    yield Row(f"{size} jobs: Slurm commands", "", {UPHILL: len(calls)})
    for name, count in Counter(name for name, _ in calls).most_common():
        yield Row(f"{size} jobs: `{name}`", "", {UPHILL: count})
    pooled_s, submissions = _with_pool(bench, shared_folder, "fan_out", size - 1)
    yield from _pool_rows(f"{size} jobs", seconds, pooled_s, _FAN_OUT_TARGET)
    verdict = Verdict(f"at most {_MOST_SUBMISSIONS}", submissions <= _MOST_SUBMISSIONS)
    yield Row(f"{size} jobs, with a pool: `sbatch`", "", {UPHILL: submissions}, verdict)
