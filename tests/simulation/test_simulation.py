"""The promises of docs/internals/reliability.md under seeded faults. `make simulate` runs many more seeds."""

import json
import os
import subprocess
import sys

import pytest
from support.harness import ROOT

SEEDS = "1-100"


def simulate(*arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "PYTHONHASHSEED": "0"}
    command = [sys.executable, "-m", "simulation", "--processes=1", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert not done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def report():
    return json.loads(simulate(SEEDS, "--json"))


def test_no_seed_breaks_a_promise_although_faults_strike_and_races_are_lost(report):
    assert report["violations"] == {}, "replay one with: make simulate SEEDS=N"
    faults = ["crash", "freeze", "lost reply", "late reply", "stale listing", "requeue", "clock skew", "full disk"]
    wanted = [f"fault: {fault}" for fault in faults] + ["setup: 3 managers", "path: the race for a claim is lost"]
    wanted.append("path: a resident serves another attempt")
    assert [event for event in wanted if event not in report["reached"]] == []


def test_a_seed_replays_alone_as_it_ran_among_others(report):
    assert json.loads(simulate("100", "--json"))["ends"]["100"] == report["ends"]["100"]


@pytest.mark.parametrize(
    ("safeguard", "promise"),
    [
        ("claim", "never overlap"),
        ("intent", "on record"),
        ("fencing", "never overlap"),
    ],
)
def test_it_notices_a_missing_safeguard(safeguard, promise):
    violations = json.loads(simulate("1-1000", "--json", f"--without={safeguard}"))["violations"]
    assert any(promise in broken for broken, _ in violations.values())
