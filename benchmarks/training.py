"""Measures meeting, restarting and the cost of faults for docs/internals/performance.md.

Usage: python benchmarks/training.py [faults | slurm FOLDER]
"""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from checkpoints import compare_blocking
from measuring import REPEATS, ROOT, SIS

MEETING_TARGET_S = 0.5
RESTART_TARGET_S = 1
RESTARTS = 5
NEXT_STEP_TARGET = 1 / 4  # of torchrun's time
FAULT_INTERVAL_S = 15
FAULTY = ROOT / "benchmarks" / "setup" / "faulty_training.py"

LOCAL = "from sisyphus.engines import LocalEngine\nengine = lambda: LocalEngine(cpus=8)\n"
SLURM = "from sisyphus.engines import SlurmEngine\nengine = SlurmEngine\n"
CONFIG = """
from sisyphus import tk
from sisyphus.jobs import CheckpointPattern, Recovery, TrainingJob

def py():
    tk.register_output("out", TrainingJob("rank.py", {arguments}).out_dir)
"""

STOPWATCH = """
import time
from sisyphus.worker import supervisor

def timed(name, real):
    def call(*args):
        open(f"{name}.{time.time()}", "w").close()
        return real(*args)
    setattr(supervisor, name, call)

timed("join_gang", supervisor.join_gang)
timed("announce", supervisor.announce)
"""

# Rank 1 dies in each run but the last. A run is counted by the files, since torchrun has a counter of its own.
DIES = f"""
import os, time
began = time.time()
import glob, signal
rank, folder = os.environ["RANK"], os.path.dirname(os.path.abspath(__file__))
run = len(glob.glob(f"{{folder}}/began.*.{{rank}}"))
with open(f"{{folder}}/began.{{run}}.{{rank}}", "w") as file:
    print(began, file=file)
if run < {RESTARTS}:
    time.sleep(2.03 + 0.05 * run if rank == "1" else 600)
    with open(f"{{folder}}/died.{{run}}", "w") as file:
        print(time.time(), file=file)
    os._exit(1)
"""


def run_quietly(command: list[str], folder: Path | str, env: Mapping[str, str]) -> None:
    ended = subprocess.run(command, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if ended.returncode:
        sys.exit(f"{ended.stdout}{ended.stderr}{' '.join(command)} exited with {ended.returncode}.")


def manage(setup: Path, settings: str, arguments: str, script: str) -> None:
    (setup / "settings.py").write_text(f"{settings}JOB_AUTO_CLEANUP = False\n")
    (setup / "config.py").write_text(CONFIG.format(arguments=arguments))
    (setup / "rank.py").write_text(script)
    run_quietly([SIS, "manager", "-r"], setup, os.environ)


def meeting_s(nodes: int, settings: str, parent: str | None = None) -> float:
    """From the last worker's registration until the last one starts its task. All hosts here share one clock."""
    with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as folder:
        manage(Path(folder), STOPWATCH + settings, f"nodes={nodes}", "")
        last = {
            name: max(float(file.partition(".")[2]) for file in os.listdir(folder) if file.startswith(name))
            for name in ("join_gang", "announce")
        }
    return last["announce"] - last["join_gang"]


def gaps_s(folder: Path) -> list[float]:
    return [
        max(float(file.read_text()) for file in folder.glob(f"began.{run + 1}.*"))
        - float((folder / f"died.{run}").read_text())
        for run in range(RESTARTS)
    ]


def restart_s(shape: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        manage(Path(folder), LOCAL, f"{shape}, recover=Recovery(retries={RESTARTS}, after=0)", DIES)
        return statistics.median(gaps_s(Path(folder)))


def torchrun(folder: str, *program: str) -> None:
    options = ["--nproc-per-node=2", f"--max-restarts={RESTARTS}", "--master-addr=127.0.0.1", "--master-port=29871"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, *program]
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}  # as in a task
    run_quietly(command, folder, env | {"GLOO_SOCKET_IFNAME": "lo"})


def torchrun_restart_s() -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rank.py").write_text(DIES)
        torchrun(folder, "rank.py")
        return statistics.median(gaps_s(Path(folder)))


def table(file: Path) -> list[list[float]]:
    return [list(map(float, line.split())) for line in file.read_text().splitlines()]


def report_faults(name: str, folder: Path) -> float:
    """Returns the median time from a death to the next step. Useful is each step's first making, at its usual pace."""
    steps, deaths = table(folder / "steps"), table(folder / "deaths")
    gaps = [next(at for run, _, at in steps if run > number) - died for number, (died,) in enumerate(deaths)]
    step_s = statistics.median(after[2] - before[2] for before, after in itertools.pairwise(steps))
    useful = (steps[-1][1] - 1) * step_s / (steps[-1][2] - steps[0][2])
    print(
        f"{name}: the next optimizer step comes {statistics.median(gaps):.2f} s after a death "
        f"({min(gaps):.2f} to {max(gaps):.2f}), and {useful:.0%} of the time is useful"
    )
    return statistics.median(gaps)


def faults_under_uphill(standby: bool) -> float:
    arguments = (
        f"[TrainingJob.OUT_DIR, {RESTARTS}, {FAULT_INTERVAL_S}], procs_per_node=2, rqmt={{'mem': 2}}, "
        f"recover=Recovery(standby={standby}), checkpoints=CheckpointPattern('step-{{step}}.pt')"
    )
    with tempfile.TemporaryDirectory() as folder:
        manage(Path(folder), LOCAL, arguments, FAULTY.read_text())
        gap_s = report_faults(f"Recovery(standby={standby})", Path(folder, "output/out"))
        if standby:
            sizes = [kilobytes for run, *kilobytes in table(Path(folder, "output/out/memory")) if run]
            resident, own = (statistics.median(column) / 1024 for column in zip(*sizes, strict=True))
            print(f"a standby holds {resident:.0f} MB, of which it shares all but {own:.0f} MB")
        return gap_s


def faults() -> bool:
    print(f"two ranks of one DDP script, of which one dies {RESTARTS} times, {FAULT_INTERVAL_S} s apart")
    with tempfile.TemporaryDirectory() as folder:
        torchrun(folder, str(FAULTY), folder, str(RESTARTS), str(FAULT_INTERVAL_S))
        torchruns_s = report_faults("torchrun --max-restarts", Path(folder))
    faults_under_uphill(standby=False)
    ratio = faults_under_uphill(standby=True) / torchruns_s
    print(f"with standbys, a restart takes {ratio:.0%} of torchrun's time (target: at most {NEXT_STEP_TARGET:.0%})")
    return compare_blocking() and ratio <= NEXT_STEP_TARGET


def local() -> bool:
    meeting = statistics.median(meeting_s(8, LOCAL) for _ in range(REPEATS))
    print(f"8 nodes know the roster after {meeting:.3f} s (target: under {MEETING_TARGET_S} s)")
    restarts = {shape: restart_s(shape) for shape in ("procs_per_node=2", "nodes=2")}
    for shape, seconds in restarts.items():
        print(f"new ranks run {seconds:.2f} s after a death, with {shape} (target: under {RESTART_TARGET_S} s)")
    print(f"with torchrun --max-restarts on one node: {torchrun_restart_s():.2f} s")
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from simulation.registry import cost_of_meeting

    for nodes in (8, 64, 256, 1024):
        print(f"file operations for {nodes} simulated nodes to meet: {cost_of_meeting(nodes)[0]}")
    return meeting < MEETING_TARGET_S and max(restarts.values()) < RESTART_TARGET_S


def slurm(shared_folder: str) -> bool:
    nodes = int(subprocess.check_output(["sinfo", "--noheader", "--format=%D"]).split()[0])
    meeting = statistics.median(meeting_s(nodes, SLURM, shared_folder) for _ in range(REPEATS))
    print(f"{nodes} hosts know the roster after {meeting:.3f} s")
    return True


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            met = [local(), faults()]
        case ["faults"]:
            met = [faults()]
        case ["slurm", shared]:
            met = [slurm(shared)]
        case _:
            sys.exit(__doc__)
    sys.exit(0 if all(met) else "A target was missed.")
