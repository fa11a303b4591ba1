"""Makes faults happen inside the ranks of an unchanged script. `arm` installs this file as their sitecustomize.

Each fault strikes one rank once: after an optimizer step, or when a file whose name fits a pattern is to be written.
"""

import json
import os
import re
import shutil
import signal
import sys
import time

_HERE = os.path.dirname(os.path.abspath(__file__))


def arm(setup, *faults):
    """A fault is (what, rank, step or pattern). Returns the lines that settings.py needs."""
    folder = setup.write("faults/faults.json", json.dumps(faults)).parent
    shutil.copy(__file__, folder / "sitecustomize.py")
    return f"\nDEFAULT_ENVIRONMENT_SET['PYTHONPATH'] = {str(folder)!r}\n"


def struck(setup):
    """What has happened so far, in the order of `arm`."""
    return [name.split(".")[2] for name in sorted(os.listdir(setup / "faults")) if name.startswith("struck.")]


def first_steps(setup):
    """Rank 0's first step in each run."""
    return [int(line) for line in (setup / "faults/first-steps").read_text().split()]


def release(setup):
    setup.write("faults/released")


def kill(_path):
    os.kill(os.getpid(), signal.SIGKILL)


def kill_while_writing(path):
    with open(path, "wb") as file:
        file.write(b'{"log_history": [' if path.endswith(".json") else b"PK\x03\x04" + bytes(100))
    kill(path)


def kill_node(path):
    os.kill(os.getppid(), signal.SIGKILL)
    kill(path)


def hang(_path):
    while True:
        time.sleep(1)


def pause(_path):
    while "released" not in os.listdir(_HERE):
        time.sleep(0.02)


def await_warning(_path):
    while not sys.modules["sisyphus.training.triggers"]._is_requested:
        time.sleep(0.02)


def _install(rank):
    from torch.optim.optimizer import register_optimizer_step_post_hook

    with open(f"{_HERE}/faults.json") as file:
        mine = [(number, what, when) for number, (what, whom, when) in enumerate(json.load(file)) if whom == rank]
    steps = []

    def strike(fits, path=None):
        for number, what, when in mine:
            if fits(when) and (name := f"struck.{number}.{what}") not in os.listdir(_HERE):
                os.mkdir(f"{_HERE}/{name}")
                globals()[what](path)

    def after_step(optimizer, *_):
        steps.append(int(next(iter(optimizer.state.values()))["step"]))
        if rank == 0 and len(steps) == 1:
            with open(f"{_HERE}/first-steps", "a") as file:
                print(steps[0], file=file)
        strike(lambda when: when == steps[-1])

    def audit(event, arguments):
        if event == "os.rename" or (event == "open" and arguments[2] & os.O_CREAT):
            path = str(arguments[event == "os.rename"])
            strike(lambda when: isinstance(when, str) and re.search(when, path), path)

    register_optimizer_step_post_hook(after_step)
    sys.addaudithook(audit)


if __name__ == "sitecustomize" and "RANK" in os.environ:
    _install(int(os.environ["RANK"]))
