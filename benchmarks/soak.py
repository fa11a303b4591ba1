"""Lets one manager run many short tasks, and fails if anything in it grows with their number."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

SIS = str(Path(sys.executable).with_name("sis"))
FEWEST_TASKS = 2000
# What a job may keep once it has run, whatever the number of its ids. One object for each id would exceed it.
OBJECTS_PER_JOB = 60
BYTES_PER_JOB = 6000
BYTES_OF_NOISE = 2_000_000  # memory comes in large pieces

Sample = dict[str, Any]


def run_manager(n_tasks: int, bare: bool) -> list[Sample]:
    with tempfile.TemporaryDirectory(prefix="uphill-soak.") as folder:
        setup = Path(shutil.copytree(Path(__file__).parent / "soak_setup", Path(folder, "setup")))
        with (setup / "manager.log").open("wb") as log:
            env = os.environ | {"SOAK_TASKS": str(n_tasks), "SOAK_BARE": "1" * bare}
            command = [SIS, "manager", "-r", "config.py"]
            ended = subprocess.run(command, cwd=setup, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        if ended.returncode != 0:
            sys.exit(f"The manager failed:\n{(setup / 'manager.log').read_text()[-3000:]}")
        return [json.loads(line) for line in (setup / "samples.jsonl").read_text().splitlines()]


def findings(samples: list[Sample]) -> Iterator[tuple[str, bool]]:
    """Lines to print, each with whether it is within its limit."""
    quarter = len(samples) // 4
    for what in ("open files", "threads", "zombies"):  # background threads come and go, with their files
        early, late = ([sample[what] for sample in part] for part in (samples[:quarter], samples[-quarter:]))
        yield f"{what}: {min(early)} to {max(early)} early, {min(late)} to {max(late)} late", min(late) <= min(early)
    for phase in ("jobs", "arrays"):
        own = [sample for sample in samples if sample["phase"] == phase]
        warm = own[len(own) // 4 :]
        jobs = [sample["jobs"] for sample in warm]
        objects, size = (
            statistics.linear_regression(jobs, [sample[what] for sample in warm]).slope for what in ("objects", "bytes")
        )
        is_within = objects <= OBJECTS_PER_JOB and size <= BYTES_PER_JOB + BYTES_OF_NOISE / (jobs[-1] - jobs[0])
        name = "a job of one task" if phase == "jobs" else "an array job"
        yield f"{name} leaves {objects:.0f} objects and {size / 1000:.1f} kB", is_within


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=100_000)
    parser.add_argument("--bare", action="store_true", help="quicker: a shell command stands in for each worker")
    options = parser.parse_args()
    if options.tasks < FEWEST_TASKS:
        parser.error(f"too few tasks to tell growth from noise: give at least {FEWEST_TASKS}")
    began = time.monotonic()
    samples = run_manager(options.tasks, options.bare)
    first, last = samples[0], samples[-1]
    print(f"{last['tasks']:,} tasks in {last['jobs']:,} jobs, {time.monotonic() - began:.0f} s with the removal")
    print(f"memory of manager and fork server: {first['bytes'] / 1e6:.0f} MB early, {last['bytes'] / 1e6:.0f} MB late")
    found = list(findings(samples))
    for line, is_within in found:
        print(line if is_within else f"{line}: TOO MUCH GROWTH")
    if not all(is_within for _, is_within in found):
        sys.exit(1)


if __name__ == "__main__":
    main()
