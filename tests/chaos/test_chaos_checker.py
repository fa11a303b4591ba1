"""The judge of `make chaos` accepts a sound history, and catches each kind of violation."""

import pytest

from chaos.checker import check, count_runs, kills_by_kind

PLAN = {
    "a": {"inputs": [], "tasks": [["prepare", 1, 1], ["run", 1, 2]]},
    "training": {"inputs": ["a"], "tasks": [["run", 1, 1]]},
}
RESULTS = {"a": "text", "training": "weights"}
PREPARE, GANG, TRAINING = "a.prepare.1", "a.run.1", "training.run.1"


def line(event, task, run, node=0, markers=()):
    return {"event": event, "task": task, "run": run, "node": node, "hosts": ["node1"], "markers": markers}


def whole(task, run, nodes=1):
    return [line(event, task, run, node) for event in ("start", "beat", "end") for node in range(nodes)]


def kill(kind="worker", **struck):
    return {"event": "kill", "kind": kind, **struck}


A = [*whole(PREPARE, 1), *whole(GANG, 1, nodes=2)]
A_FINISHED = {"event": "finished", "job": "a"}
STRUCK = [*A, line("start", TRAINING, 1), kill(tasks=[TRAINING])]


def kinds(events, results=RESULTS):
    return {violation.kind for violation in check(PLAN, events, results, RESULTS)}


def test_runs_that_were_repeated_after_a_kill_are_sound():
    events = [*A, kill("node", host="node1"), *whole(GANG, 2, nodes=2), A_FINISHED, kill("manager")]
    events += [line("start", TRAINING, 1), kill(tasks=[TRAINING]), line("beat", TRAINING, 1), *whole(TRAINING, 2)]
    assert kinds(events) == set()
    assert (count_runs(events), kills_by_kind(events)) == (5, {"node": 1, "manager": 1, "worker": 1})


@pytest.mark.parametrize(
    ("kind", "events"),
    [
        ("overlap", [*STRUCK, line("start", TRAINING, 2), line("beat", TRAINING, 1), line("end", TRAINING, 2)]),
        ("overlap", [*A, line("start", GANG, 1, node=1), *whole(TRAINING, 1)]),
        ("run after success", [*STRUCK, line("start", TRAINING, 2, markers=["finished"]), line("end", TRAINING, 2)]),
        ("run after success", [*A, A_FINISHED, kill(tasks=[PREPARE]), *whole(PREPARE, 2), *whole(TRAINING, 1)]),
        ("run without cause", [*A, *whole(TRAINING, 1), kill("manager"), kill(host="node2"), *whole(TRAINING, 2)]),
        ("run without cause", [*STRUCK, *whole(TRAINING, 2), *whole(TRAINING, 3)]),
        ("finished without its tasks", [*A[:-1], A_FINISHED, A[-1], *whole(TRAINING, 1)]),
        ("finished without its tasks", STRUCK),
        ("input lost", [*A, {"event": "input lost", "job": "reader-1"}, *whole(TRAINING, 1)]),
        ("started too early", [*A[:-1], *whole(TRAINING, 1), A[-1]]),
        ("started too early", [*A[:2], *A[3:], A[2], *whole(TRAINING, 1)]),
    ],
)
def test_a_violation_in_the_evidence_is_named(kind, events):
    assert kinds(events) == {kind}


def test_a_missing_or_different_result_is_a_violation():
    assert kinds(STRUCK, {"a": "text"}) == {"not finished"}
    assert kinds([*A, *whole(TRAINING, 1)], RESULTS | {"training": "others"}) == {"wrong result"}
