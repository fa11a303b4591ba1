"""A training without torch that prunes its own checkpoints, and a job that scores one."""

import os

# It saves the steps given as arguments, and keeps only the newest. "wait:NAME" waits for that file in the setup.
SCRIPT = """
import os, shutil, sys, time
OUTPUT = os.path.dirname(os.environ["UPHILL_CHECKPOINT_DIR"])
SETUP = OUTPUT.partition("/work/")[0]
layout, *plan = sys.argv[1:]
previous = None

def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.01)

for step in plan:
    if step.startswith("wait:"):
        wait_for(f"{SETUP}/{step[5:]}")
        continue
    if step.startswith("need:"):
        assert os.path.exists(f"{SETUP}/{step[5:]}")
        continue
    final = f"{OUTPUT}/checkpoints/step-{step}" if layout == "plain" else f"{OUTPUT}/out/ckpt-{step}"
    folder = f"{OUTPUT}/draft" if layout == "plain" else final
    os.makedirs(f"{folder}/model")
    for name in ("model/weights", "state"):
        with open(f"{folder}/{name}", "w") as file:
            file.write(step)
    os.rename(folder, final)
    wait_for(f"{OUTPUT}/checkpoints.kept/seen-{step}")  # stands for the minutes between two real checkpoints
    if previous:
        shutil.rmtree(previous)
    previous = final
    open(f"{SETUP}/saved-{step}", "w").close()
"""

RECIPE = """
from sisyphus.jobs import CheckpointPattern, Recovery, SelectBestJob, TrainingJob

def training(*plan, layout="plain"):
    pattern = None if layout == "plain" else CheckpointPattern("ckpt-{step}", complete="state")
    return TrainingJob("train.py", [layout, *plan], checkpoints=pattern)

class Score(Job):
    def __init__(self, weights, scores=None, gate=None):
        self.weights, self.scores, self.gate = weights, scores, gate
        self.out = self.output_var("score", pickle=True)

    def run(self):
        if self.gate:
            wait_for(self.gate)
        step = int(read(self.weights))
        note(f"score {step}")
        self.out.set(step if self.scores is None else self.scores[step])

def score(checkpoint, *args, **kwargs):
    return Score(checkpoint.join_right("model/weights"), *args, **kwargs).out
"""


def prepare(setup, config):
    setup.settings("def engine():\n    from sisyphus.engines import LocalEngine\n    return LocalEngine(6)")
    setup.write("train.py", SCRIPT)
    setup.recipe(RECIPE)
    setup.config(config)


def output_of_training(setup):
    return setup.job("TrainingJob") / "output"


def kept_steps(setup):
    names = os.listdir(output_of_training(setup) / "checkpoints.kept")
    return sorted(int(name[5:]) for name in names if name.startswith("step-"))
