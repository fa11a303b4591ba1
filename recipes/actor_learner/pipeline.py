"""One gang: a controller, two generators, and a learner of two ranks."""

import os
from typing import Any

from sisyphus import tk
from sisyphus.jobs import GangJob, Recovery, WorkerGroup

SCRIPTS = os.path.join(os.path.dirname(__file__), "scripts")
GENERATORS = LEARNERS = 2


def group(script: str, *args: Any, count: int = 1) -> WorkerGroup:
    """Scripts are hashed by content, and so is the module that they all import: editing one makes a new job."""
    return WorkerGroup(
        [GangJob.PYTHON, tk.hashed_file(f"{SCRIPTS}/{script}.py"), *args],
        count,
        cpu=0.25,  # they take turns, so all five fit on a laptop
        mem=1,
        hashed_env={"COMMON_CODE": tk.hashed_file(f"{SCRIPTS}/common.py")},
    )


def balance_pole(steps: int, episodes: int, learning_rate: float, nodes: int | None = None, seed: int = 0) -> GangJob:
    """In each step, each generator plays `episodes` episodes. `out_dir` gets policy.npz and report.txt."""
    sizes = ["--steps", steps, "--generators", GENERATORS, "--learners", LEARNERS]
    run = GangJob(
        controller=group("controller", *sizes, "--out", GangJob.OUT_DIR),
        groups={
            "generator": group("generator", "--episodes", episodes, "--seed", seed, count=GENERATORS),
            "learner": group("learner", "--learning-rate", learning_rate, "--seed", seed, count=LEARNERS),
        },
        placement="empty_first",
        recover=Recovery(after=1),
        nodes=nodes,
        rqmt={"time": 1},
    )
    run.add_alias("actor-learner")
    return run
