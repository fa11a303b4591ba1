"""What a manager asks of Slurm. It needs a host that can submit, and a folder that the nodes share."""

import json
import statistics
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from bench import Bench
from contenders import UPHILL
from measuring import fresh_setup
from table import Row, Verdict

_HOP_TARGET_S = 1
_TIMEOUT_S = 1800

_SLURM_SETTINGS = """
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


def _run(bench: Bench, setup: Path, graph: str, size: int) -> tuple[float, list[tuple[str, float]]]:
    """The seconds from start to exit, and each Slurm command with its time."""
    ours = bench.contenders[0]
    (setup / "settings.py").write_text(_SLURM_SETTINGS)
    usage = ours.do(ours.run, setup, graph, size, _TIMEOUT_S)
    lines = (setup / "commands").read_text().splitlines()
    return usage.wall_s, [(name, float(at)) for name, at in map(str.split, lines)]


def slurm(bench: Bench, shared_folder: str) -> Iterator[Row]:
    with fresh_setup(shared_folder) as setup:
        _, calls = _run(bench, setup, "chain", bench.size(40, least=3))
        ended = sorted(json.loads(file.read_text())["time"] for file in setup.glob("work/bench/*/.uphill/*/verdict.1"))
    submitted = [at for name, at in calls if name == "sbatch"]
    hops = [after - end for end, after in zip(ended[:-1], submitted[1:], strict=True)]
    verdict = Verdict(f"under {_HOP_TARGET_S} s", max(hops) < _HOP_TARGET_S)
    yield Row("From a job's end to the next `sbatch`: median", "s", {UPHILL: statistics.median(hops)})
    yield Row("From a job's end to the next `sbatch`: longest", "s", {UPHILL: max(hops)}, verdict)

    size = bench.size(500, least=3)
    with fresh_setup(shared_folder) as setup:
        seconds, calls = _run(bench, setup, "fan_out", size - 1)
    yield Row(f"{size} jobs, of which the last waits for all others", "s", {UPHILL: seconds})
    yield Row(f"{size} jobs: Slurm commands", "", {UPHILL: len(calls)})
    for name, count in Counter(name for name, _ in calls).most_common():
        yield Row(f"{size} jobs: `{name}`", "", {UPHILL: count})
