"""Sweeps over a script without torch, whose loss at each step is given by its arguments."""

import textwrap
from collections import defaultdict

SCRIPT = """
import os, sys, time
from sisyphus import runtime
from sisyphus.training import done, log_metrics

NAME, TOTAL, CURVE = sys.argv[1], 9, sys.argv[2:]  # a loss, "crash" or "killed" for each three steps
SETUP = os.path.dirname(os.path.abspath(__file__))
IS_FIRST = os.environ["RANK"] == "0"

def has(flag):
    return flag in os.listdir(SETUP)

def save(step):
    if IS_FIRST:
        os.makedirs(f"{os.environ['UPHILL_CHECKPOINT_DIR']}/.draft", exist_ok=True)
        with open(f"{os.environ['UPHILL_CHECKPOINT_DIR']}/.draft/state", "w") as file:
            file.write(f"{NAME} {step}")
        os.rename(f"{os.environ['UPHILL_CHECKPOINT_DIR']}/.draft", f"{os.environ['UPHILL_CHECKPOINT_DIR']}/step-{step}")

for step in range(int(os.environ["UPHILL_LAST_CHECKPOINT"].rpartition("-")[2] or 0) + 1, TOTAL + 1):
    loss = CURVE[min((step - 1) // 3, len(CURVE) - 1)]
    if has("bug") or (loss == "crash" and not has("fixed")):
        sys.exit("it has crashed")
    if loss == "killed":
        os.kill(os.getpid(), 9)
    time.sleep(float(os.environ.get("STEP_S", 0)))
    if IS_FIRST:
        with open(f"{SETUP}/runs.log", "a") as file:
            file.write(f"{NAME} {step}\\n")
    log_metrics(step, loss=0 if loss == "crash" else float(loss), rate=1)
    runtime.report_progress(step, TOTAL)
    should_stop = not has(f"deaf.{NAME}") and runtime.stop_requested()
    if should_stop or step % 2 == 0 or step == TOTAL:
        save(step)
    while has(f"wait.{NAME}.{step}") and not should_stop:
        time.sleep(0.02)
    if should_stop:
        sys.exit(0)
done()
"""

CONFIG = """
from sisyphus import tk
from sisyphus.jobs import Recovery, SelectBestJob, Sweep, TrainingJob

def train(name, curve):
    return TrainingJob("train.py", [name, *curve.split()], {arguments}).add_alias(name)

def py():
    runs = {{name: train(name, curve) for name, curve in {curves!r}.items()}}
    sweep = Sweep(runs, {sweep})
    for name in ("checkpoint", "name", "score", "table"):
        tk.register_output(name, getattr(sweep, f"out_{{name}}"))
"""

# Each rung has another leader, and the run that would end best starts worst.
NINE = {"a": "1 6 1", "b": "2 4 3", "c": "3 5 2", **{name: f"{n} 1 1" for n, name in enumerate("defgh", 4)}, "i": "9 0"}


def prepare(setup, curves, sweep='"loss", rungs=[3, 6]', arguments="", more=""):
    setup.write("train.py", SCRIPT)
    config = CONFIG.format(curves=curves, sweep=sweep, arguments=arguments)
    setup.write("config.py", config + textwrap.indent(textwrap.dedent(more), "    "))


def trained(setup):
    """The steps of each run, repeated ones too."""
    found = defaultdict(list)
    for name, step in map(str.split, setup.runs()):
        found[name].append(int(step))
    return dict(found)


def up_to(**ends):
    return {name: list(range(1, end + 1)) for name, end in ends.items()}


def winner(setup):
    """By the three outputs."""
    return tuple((setup / "output" / name).read_text().strip() for name in ("name", "score", "checkpoint/state"))
