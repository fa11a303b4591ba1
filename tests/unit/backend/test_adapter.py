"""What a site wrote for the original's interface keeps working, whether it derives from EngineBase or from ours."""

import dataclasses

import pytest
from support.in_process import Step, empty_model  # noqa: F401

from sisyphus.attempts.observer import Observer
from sisyphus.backend import Answer, Backend, QueueState, Request, Resources, Submission
from sisyphus.backend.adapter import backend_of
from sisyphus.base.errors import BadValue
from sisyphus.engine import EngineBase, EngineSelector
from sisyphus.engines import LocalEngine, SlurmEngine
from sisyphus.model.job_progress import tasks_of
from sisyphus.task import files_of


def submission(tmp_path, faulty=None, **rqmt):
    (tmp_path / "job/engine").mkdir(parents=True)
    resources = Resources(rqmt, avoid=faulty)
    return Submission("a.run", "run", [1], ["sis"], f"{tmp_path}/job/engine", resources, warning_s=90)


def test_resources_are_frozen_and_keep_a_sites_keys_apart_from_ours():
    resources = Resources({"mem": "512M", "nodes": 2, "licence": "x", "chain": 3}, avoid=["n1", "n2"])
    assert (resources.mem, resources.nodes, resources.chain, resources.avoid) == (0.5, 2, 3, ("n1", "n2"))
    assert dict(resources) == {"mem": 0.5, "nodes": 2, "licence": "x", "chain": 3}
    assert (resources | {"mem": 1}).avoid == (resources | {"avoid": "n[1-2]"}).avoid == ("n1", "n2")
    assert Resources(resources.as_dict()) == resources != resources | {"avoid": ()}
    with pytest.raises(dataclasses.FrozenInstanceError):
        resources.nodes = 3
    with pytest.raises(TypeError):
        resources["mem"] = 1


def test_an_engine_base_gets_what_the_user_wrote_even_if_we_would_refuse_it(tmp_path):
    class Own(EngineBase):
        def submit_call(self, call, logpath, rqmt, name, task_name, task_ids):
            return "own", rqmt

    odd = submission(tmp_path, faulty=["n1"], gpu="a100:2", chain="nightly", avoid={"rack": 3})
    assert backend_of(Own()).submit(odd) == ("own", {"gpu": "a100:2", "chain": "nightly", "avoid": {"rack": 3}})
    with pytest.raises(BadValue, match="gpu='a100:2'"):
        assert odd.resources.gpu


def test_a_subclass_that_wraps_submit_call_loses_nothing_that_its_rqmt_does_not_hold(tmp_path):
    sent = []

    class Site(SlurmEngine):
        def submit_call(self, call, logpath, rqmt, *rest):
            assert rqmt == {"time": 1, "exclude": "n9", "chain": 2}
            return super().submit_call(["nice", *call], logpath, rqmt | {"qos": "low"}, *rest)

        def system_call(self, command, send_to_stdin=None):
            sent.append((command, send_to_stdin))
            return [b"%d" % len(sent)], [], 0

    backend = backend_of(Site())
    receipt = backend.submit(submission(tmp_path, faulty=["n1"], time=1, exclude="n9", chain=2))
    assert receipt == ("slurm", [([1], "1"), ([1], "2")]) and "chain" in backend.capabilities
    for command, script in sent:
        assert {"--qos=low", "--exclude=n9,n1", "--signal=URG@90"} <= set(command) and "nice sis" in script


@pytest.mark.parametrize(("written", "faulty"), [({"avoid": "n[1-2]"}, None), ({}, ["n1", "n2"])])
def test_slurm_avoids_only_the_hosts_that_a_task_can_do_without(tmp_path, written, faulty):
    class Site(SlurmEngine):
        def system_call(self, command, send_to_stdin=None):
            return [b"n1 all* idle", b"n2 all* idle", b"n3 all* idle"] if "--Node" in command else [], [], 0

    backend, written = backend_of(Site()), written | {"chain": 2}
    placed = backend.place(Request(Resources(written | {"nodes": 2}, avoid=faulty))).resources
    assert {key: placed[key] for key in ("avoid", "chain") if key in placed} == written
    assert (placed.as_dict()["avoid"], placed.chain) == (["n2"], 2)
    assert "--exclude=n2" in backend.render(dataclasses.replace(submission(tmp_path), resources=placed)).command


def test_a_subclass_that_overrides_task_state_is_believed():
    class Site(LocalEngine):
        def task_state(self, task, task_id):
            assert super().task_state(task, task_id) == "unknown"
            return "queue_error"

    (task,) = tasks_of(Step("a"))
    assert Observer(Site(), read_only=True).statuses(task, [1])[1].state == "queue_error"


def test_a_sites_backend_in_a_selector_gets_its_receipt_back():
    class Pbs(Backend):
        def submit(self, submission):
            return {"job": 7}

        def poll(self, handle):
            return Answer(QueueState.QUEUED, f"job {handle.receipt['job']}") if handle.receipt else unlisted

        def cancel(self, handles):
            pass

    unlisted = Answer(QueueState.UNLISTED)
    engine, (task,) = EngineSelector({"long": Pbs()}, "long"), tasks_of(Step("a"))
    engine.submit(task)
    assert files_of(task, 1).history().last_intent.engine == "Pbs"
    assert Observer(engine).statuses(task, [1]) == {1: ("queue", "job 7")}
    assert engine.task_state(task, 1) == "queue"


def test_a_misspelt_capability_is_named():
    with pytest.raises(BadValue, match=r"Typo has the unknown capability 'node'\. Use: nodes, "):
        type("Typo", (Backend,), {"capabilities": frozenset({"node"})})
