"""Which sizes an elastic training may use, and that none of it changes an id."""

import dataclasses
import pickle

import pytest

from sisyphus.base.errors import UserError
from sisyphus.checkpoints import finding, world_sizes
from sisyphus.delayed_ops import DelayedFormat
from sisyphus.hash import short_hash
from sisyphus.jobs import Parallel, Recovery, TrainingJob, Unhashed
from sisyphus.store.records import CheckpointLayout
from sisyphus.task import policy_of

accumulation = TrainingJob.accumulation


@pytest.fixture
def task_of(request):
    def task_of(args=(), **arguments):
        job = TrainingJob("train.py", [request.node.name, *args], **{"recover": Recovery(), **arguments})
        return next(job.tasks())

    return task_of


@pytest.mark.parametrize(
    ("arguments", "sizes"),
    [
        ({}, [2, 3, 4, 5, 6]),
        ({"args": [accumulation(1)]}, [2, 3, 6]),
        ({"args": [Unhashed(DelayedFormat("--n={}", accumulation(2)))]}, [2, 3, 4, 6]),
        ({"env": {"STEPS": accumulation(5)}}, [2, 3, 5, 6]),
        ({"parallel": Parallel(model=2)}, [2, 4, 6]),
        ({"parallel": Parallel(model=2), "procs_per_node": 2}, [2, 3, 4, 5, 6]),
        ({"parallel": Parallel(pipe=3), "args": [accumulation(1)]}, [3, 6]),
    ],
)
def test_the_sizes_keep_the_batch_and_the_split_of_the_model(task_of, arguments, sizes):
    task = task_of(nodes=6, min_nodes=2, **arguments)
    assert list(policy_of(task).sizes) == sizes
    assert task._rqmt["min_nodes"] == sizes[0]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"recover": None}, "no recover"),
        ({"recover": Recovery("disabled")}, "never starts again"),
        ({"min_nodes": 4}, "from 1 up to nodes=3"),
        ({"min_nodes": 0}, "from 1 up"),
        ({"min_nodes": "2"}, "whole number"),
        ({"launcher": "srun"}, "another launcher"),
        ({"args": [accumulation(1)]}, r"accumulation\(1\) would be 1.5 steps"),
        ({"parallel": Parallel(mode="pipe_data")}, "3 ranks for each copy"),
        ({"parallel": Parallel(data=3)}, "Leave data out"),
        ({"min_nodes": None, "rqmt": {"min_nodes": 2}}, "as an argument"),
    ],
)
def test_a_min_nodes_that_cannot_work_is_refused(task_of, arguments, complaint):
    with pytest.raises(UserError, match=complaint):
        task_of(**{"nodes": 3, "min_nodes": 2, **arguments})


def test_the_placeholder_says_how_to_use_it():
    with pytest.raises(UserError, match="whole number"):
        accumulation(0.5)
    with pytest.raises(UserError, match="DelayedFormat"):
        f"{accumulation(2)}"


def test_a_half_done_job_keeps_its_id_when_it_is_made_elastic():
    plain = TrainingJob("half.py", ["--steps", 4], nodes=4)
    assert TrainingJob("half.py", ["--steps", accumulation(4)], nodes=4, min_nodes=2, recover=Recovery()) is plain


def test_a_recovery_has_the_hash_that_it_had_before_it_knew_standbys():
    same = [Recovery(), Recovery(after=10), Recovery(standby=True)]
    assert {short_hash(one) for one in same} == {"JTvxMFkvw3jN"}


def test_only_an_after_that_was_not_given_skips_the_first_pause(task_of):
    copied = pickle.loads(pickle.dumps(dataclasses.replace(Recovery(), retries=5)))
    assert policy_of(task_of([1], recover=copied)).recovery.skips_first_pause
    assert not policy_of(task_of([2], recover=Recovery(after=10))).recovery.skips_first_pause


def test_a_checkpoint_needs_a_file_of_each_rank_that_was_there_when_it_was_written(tmp_path):
    layout = CheckpointLayout("run/ck-{step}", ["rng_{rank}.pth"], world_size=3)

    def save(step, *names):
        (folder := tmp_path / f"output/out/run/ck-{step}").mkdir(parents=True)
        for name in names:
            (folder / f"rng{name}.pth").write_text("state")

    save(1, "_0", "_1", "_2")
    save(2, "_0", "_1")  # cut short by the loss of a node
    world_sizes.record(str(tmp_path), 2, 2, 3)
    save(3, "_0", "_1")
    world_sizes.record(str(tmp_path), 3, 1, 3)
    save(4, "")
    world_sizes.record(str(tmp_path), 4, 3, 3)
    save(5, "_0", "_1")
    assert [one.step for one in finding.checkpoints(str(tmp_path), layout) if not one.flaw] == [4, 3, 1]
    world_sizes.record(str(tmp_path), -1, 3, 3)  # it starts afresh
    assert [one.step for one in finding.checkpoints(str(tmp_path), layout) if not one.flaw] == [1]


def test_standbys_are_refused_where_nothing_starts_again():
    with pytest.raises(UserError, match=r"standby=True.*never starts again"):
        Recovery("disabled", standby=True)
