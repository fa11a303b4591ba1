"""Measures meeting and restarting for docs/internals/performance.md.

Usage: python benchmarks/training.py [slurm FOLDER]
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import REPEATS, SIS

MEETING_TARGET_S = 0.5
RESTART_TARGET_S = 1
RESTARTS = 5

LOCAL = "from sisyphus.engines import LocalEngine\nengine = lambda: LocalEngine(cpus=8)\n"
SLURM = "from sisyphus.engines import SlurmEngine\nengine = SlurmEngine\n"
CONFIG = """
from sisyphus import tk
from sisyphus.jobs import Recovery, TrainingJob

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


def manage(setup: Path, settings: str, arguments: str, script: str) -> None:
    (setup / "settings.py").write_text(f"{settings}JOB_AUTO_CLEANUP = False\n")
    (setup / "config.py").write_text(CONFIG.format(arguments=arguments))
    (setup / "rank.py").write_text(script)
    subprocess.run([SIS, "manager", "-r"], cwd=setup, stdin=subprocess.DEVNULL, capture_output=True, check=True)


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


def torchrun_restart_s() -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rank.py").write_text(DIES)
        options = ["--nproc-per-node=2", f"--max-restarts={RESTARTS}", "--master-addr=127.0.0.1", "--master-port=29871"]
        command = [sys.executable, "-m", "torch.distributed.run", *options, "rank.py"]
        subprocess.run(command, cwd=folder, capture_output=True, check=True)
        return statistics.median(gaps_s(Path(folder)))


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
    sys.exit(0 if (slurm(sys.argv[2]) if sys.argv[1:2] == ["slurm"] else local()) else "A target was missed.")
