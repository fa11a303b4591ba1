"""What makes two TrainingJobs one job, and which mistakes a construction catches."""

import enum
import pathlib

import numpy
import pytest

from sisyphus import tk
from sisyphus.base import notices
from sisyphus.base.errors import UserError
from sisyphus.delayed_ops import DelayedFormat
from sisyphus.job import created_jobs
from sisyphus.jobs import TrainingJob, Unhashed

BASE = {"script": tk.Path("train.py"), "args": ["--lr", "0.1", "--layers", "3"], "nodes": 2, "procs_per_node": 2}


class Flag(str, enum.Enum):
    LR = "--lr"


def job_id(**changes):
    """As if from a config of its own, in which no earlier construction could conflict."""
    found = TrainingJob(**BASE | changes).job_id()
    del created_jobs[found]
    return found


@pytest.mark.parametrize(
    "change",
    [
        {"nodes": 1, "procs_per_node": 4},
        {"rqmt": {"gpu": 8, "time": 24}},
        {"python": tk.Path("/opt/python")},
        {"env": {"NCCL_DEBUG": "INFO"}},
        {"script": "train.py"},
        {"script": pathlib.Path("train.py")},
        {"args": (Flag.LR, 0.1, "--layers", 3)},
        {"args": ["--lr", numpy.float64(0.1), "--layers", 3]},
        {"args": ["--lr", "0.1", Unhashed("--workers", 8), "--layers", "3", Unhashed(tk.Path("cache"))]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_what_does_not_change_the_result_does_not_change_the_id(change):
    assert job_id(**change) == job_id()


def test_what_changes_the_result_changes_the_id():
    arguments = [
        ["--lr", "0.2", "--layers", "3"],
        ["--layers", "3", "--lr", "0.1"],
        ["a b"],
        ["a", "b"],
        [tk.Path("a b")],
        [TrainingJob.OUT_DIR],
        ["OUT_DIR"],
        [TrainingJob.LAST_CHECKPOINT],
        [DelayedFormat("{}/a", TrainingJob.OUT_DIR)],
        [DelayedFormat("{}/b", TrainingJob.OUT_DIR)],
    ]
    others = [{}, {"nodes": 3}, {"procs_per_node": 1}, {"script": "other.py"}, {"script": None, "module": "train.py"}]
    ids = [job_id(**change) for change in [*others, *({"args": args} for args in arguments)]]
    assert len(set(ids)) == len(ids)


def test_equal_constructions_are_one_job_however_they_are_spelt():
    first = TrainingJob("same.py", [Unhashed("--workers", 8)], env={"N": 1})
    assert TrainingJob("same.py", [Unhashed(["--workers", "8"])], env={"N": "1"}) is first


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"script": None}, "either a script or a module"),
        ({"module": "train"}, "not both"),
        ({"script": None, "module": enum}, "its name as a string"),
        ({"script": ["python", "train.py"]}, "got a list as its script"),
        ({"args": "--lr 0.1"}, "args must be a list"),
        ({"args": ["--lr", None]}, r"args\[1\] is a NoneType"),
        ({"args": [["--lr", 1]]}, r"spread a list with \*"),
        ({"nodes": 0}, "nodes=0"),
        ({"procs_per_node": 1.5}, "procs_per_node=1.5"),
        ({"rqmt": {"nodes": 4}}, "Set only nodes="),
        ({"launcher": "carrier pigeon"}, "no launcher 'carrier pigeon'"),
        ({"env": ["A=1"]}, "env must be a dict"),
        ({"env": {"A=1": ""}}, "'A=1' is not the name of a variable"),
        ({"env": {"WORLD_SIZE": 8}}, "sets WORLD_SIZE itself"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named_at_construction(change, message):
    with pytest.raises(UserError, match=message):
        job_id(**change)


def test_a_placeholder_in_an_f_string_is_refused_with_the_remedy():
    with pytest.raises(UserError, match="use DelayedFormat"):
        job_id(args=[f"--out={TrainingJob.OUT_DIR}"])


@pytest.mark.parametrize(
    ("gpus", "code", "args", "is_warned"),
    [
        (1, "dist.init_process_group()", [], True),
        (1, 'training.init(backend="gloo")', [], False),
        (1, "", ["--backend=gloo"], False),
        (2, "", [], False),
        (0, "", [], False),
    ],
)
def test_ranks_that_would_share_a_gpu_are_warned_of(monkeypatch, caplog, tmp_path, gpus, code, args, is_warned):
    monkeypatch.setattr(notices, "_shown", set())
    (tmp_path / "train.py").write_text(code)
    job = TrainingJob(tmp_path / "train.py", args, procs_per_node=2)
    job.rqmt["gpu"] = gpus
    list(job.tasks())
    places = [message.partition(": ")[0] for message in caplog.messages if "would share a GPU" in message]
    assert places == [job._sis_origin] * is_warned
