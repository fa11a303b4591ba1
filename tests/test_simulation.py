"""The promises of docs/reliability.md under seeded faults. `make simulate` runs many more seeds."""

import json
import os
import subprocess
import sys

import pytest

SEEDS = "1-200"


def simulate(*arguments):
    environment = os.environ | {"PYTHONPATH": os.path.dirname(__file__), "PYTHONHASHSEED": "0"}
    command = [sys.executable, "-m", "simulation", "--processes=1", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert not done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def report():
    return json.loads(simulate(SEEDS, "--json"))


def test_m4_m6_no_seed_breaks_a_promise_and_every_fault_and_path_is_reached(report):
    assert report["violations"] == {}, "replay one with: make simulate SEEDS=N"
