"""The graph that BENCH_GRAPH names, for other workflow managers. As a script, it writes all of its outputs."""

import os

from shape import LAYERS, job_config, parents, width

SIZE = int(os.environ["BENCH_N"])
JOBS = {}  # by name: the names of its inputs, and its configuration
TARGETS = []


def file_of(name):
    return f"work/{name}.txt"


def write(name):
    with open(file_of(name), "w") as file:
        file.write("done\n")


def layered():
    count = width(SIZE)
    for layer in range(LAYERS):
        for index in range(count):
            inputs = [f"step-{layer - 1}-{parent}" for parent in parents(index, count)] if layer else []
            JOBS[f"step-{layer}-{index}"] = inputs, job_config(layer, index)
    TARGETS.extend(list(JOBS)[-count:])


def one_new():
    layered()
    _add_target(f"new-{os.environ['BENCH_NEW']}", TARGETS[:2])


def chain():
    for index in range(SIZE):
        JOBS[f"chain-{index}"] = [f"chain-{index - 1}"] if index else [], {}
    TARGETS.append(f"chain-{SIZE - 1}")


def fan_out():
    JOBS.update({f"fan-{index}": ([], {}) for index in range(SIZE)})
    _add_target("join", list(JOBS))


def _add_target(name, inputs):
    JOBS[name] = inputs, {}
    TARGETS.append(name)


globals()[os.environ["BENCH_GRAPH"]]()

if __name__ == "__main__":
    for name in JOBS:
        write(name)
