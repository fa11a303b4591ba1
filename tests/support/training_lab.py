"""A training without torch, whose faults a test scripts by run and rank."""

import json
import os
import textwrap

from support.harness import wait_until

CONFIG = """
from sisyphus import tk
from sisyphus.jobs import CheckpointPattern, Parallel, Recovery, TrainingJob, Unhashed

def py():
    job = {job}
    tk.register_output("out", job.out_dir)
"""

HEADER = '''
import json, os, signal, socket, subprocess, sys, time
from sisyphus import runtime

RANK, RUN = int(os.environ["RANK"]), int(os.environ["UPHILL_RESTART_COUNT"])
SETUP = os.path.dirname(os.path.abspath(__file__))
CHECKPOINTS = os.environ["UPHILL_CHECKPOINT_DIR"]
OUT = os.path.join(os.path.dirname(CHECKPOINTS), "out")
STEP = int(os.environ["UPHILL_LAST_CHECKPOINT"].rpartition("-")[2] or 0)

def tell(name=None, **more):
    """Leaves what this rank sees in the setup's folder, by default as RUN.RANK."""
    name = name or f"{RUN}.{RANK}"
    facts = {"argv": sys.argv[1:], "pid": os.getpid(), "parent": os.getppid(), "host": socket.gethostname()}
    with open(f"{SETUP}/.{name}", "w") as file:
        json.dump({**os.environ, **facts, **more}, file)
    os.rename(f"{SETUP}/.{name}", f"{SETUP}/told.{name}")

def wait_for(name):
    while f"told.{name}" not in os.listdir(SETUP):
        time.sleep(0.02)

def meet():
    """Returns when all ranks of this run have come so far."""
    tell()
    for rank in range(int(os.environ["WORLD_SIZE"])):
        wait_for(f"{RUN}.{rank}")

def save(step):
    if RANK == 0:
        os.makedirs(f"{CHECKPOINTS}/step-{step}", exist_ok=True)

def forever():
    while True:
        time.sleep(0.05)
'''

SAVES_ON_REQUEST = """
save(STEP + 1)
meet()
while "told.end" not in os.listdir(SETUP):
    if runtime.stop_requested():
        save(STEP + 2)
        sys.exit(0)
    time.sleep(0.05)
"""


def prepare(setup, arguments, script):
    setup.write("train.py", HEADER + textwrap.dedent(script))
    setup.write("config.py", CONFIG.format(job=f"TrainingJob('train.py', {arguments})"))


def told(setup, name):
    wait_until(lambda: f"told.{name}" in os.listdir(setup.path), 150)
    return json.loads((setup / f"told.{name}").read_text())


def release(setup, name):
    """Ends a script's wait_for(name)."""
    setup.write(f"told.{name}")


def runs(setup):
    """How often rank 0 has called tell() or meet()."""
    return sum(name.startswith("told.") and name.endswith(".0") for name in os.listdir(setup.path))


def log(setup, suffix=""):
    return (setup.job("TrainingJob") / f"log.run.1{suffix}").read_text()


def submissions(setup):
    return setup.submissions("TrainingJob")


def workers(setup, attempt=1):
    """The registry's entries, by node id."""
    folder = setup.job("TrainingJob") / f".uphill/run.1/nodes.{attempt}"
    wait_until(folder.exists)  # this host may remember for a while that it was missing
    names = [name for name in os.listdir(folder) if name.startswith("node.")]
    return {entry["id"]: entry for entry in (json.loads((folder / name).read_text()) for name in names)}
