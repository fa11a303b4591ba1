"""Whatever a user's options and variables override in Slurm, the requirements follow."""

import logging
import types

import pytest

from sisyphus.base import notices
from sisyphus.base.errors import UserError
from sisyphus.engine import Call
from sisyphus.engines import Partition, SlurmEngine

TABLE = [
    Partition("short", max_time=2, max_mem=8),
    Partition("long", max_time=100),
    Partition("gpu", gpus_per_node=4),
]


def fitted(args=(), engine=None, resumable=False, asked=None, **rqmt):
    engine = engine or SlurmEngine()
    engine.system_call = lambda command, stdin: ([], [], 1)
    task = types.SimpleNamespace(
        tries=1,
        continuable=False,
        resumeable=lambda: resumable,
        started=lambda: False,
        rqmt=lambda own=rqmt: own,
        task_ids=lambda: [1, 2, 3],
        _origin="",
        _job="Job<a>",
        _own_policy=None,
    )
    rqmt = {"cpu": 1, "mem": 1.0, "time": 1.0, "sbatch_args": args} | rqmt
    return engine._sis_fit(task, rqmt, asked or rqmt)


def options(*args, **rqmt):
    return SlurmEngine().options(fitted(*args, **rqmt))


@pytest.mark.parametrize(
    ("args", "wanted"),
    [
        ("-t 90", {"time": 1.5}),
        ("-Ht29:01", {"time": 0.5, "sbatch_args": ["-H"]}),
        ("--time=1 --time 3:00:00 --time-min=5", {"time": 3, "sbatch_args": ["--time-min=5"]}),
        ("--time=1-2:30", {"time": 26.5}),
        ("--time=UNLIMITED", {"time": None, "sbatch_args": ["--time=UNLIMITED"]}),
        ("--time=soon", {"time": 1, "sbatch_args": ["--time=soon"]}),
        ("-J -t5", {"time": 1}),
        ("-c4 --mem-per-cpu=512", {"cpu": 4, "mem": 2}),
        ("--mem 1t", {"mem": 1024}),
        ("--gres=tmp:5G,gpu:a100:2 --cpus-per-gpu=3 --mem-per-gpu=10G", {"gpu": 2, "cpu": 6, "mem": 20}),
        ("--gres=gpu", {"gpu": 1}),
        ("--gres=gpu:2080ti", {"gpu": 1}),
        ("--gres=gpumem:20", {"gpu": None}),
        ("-G a100:3", {"gpu": 3}),
        ("--part=big --exclusive -w n1", {"partition": "big", "exclusive": True, "nodelist": "n1"}),
        ("--no-requeue --requeue", {"requeue": True}),
    ],
    ids=str,
)
def test_the_requirements_have_what_the_options_say(args, wanted):
    rqmt = fitted(args)
    assert {key: rqmt.get(key) for key in wanted} == wanted


@pytest.mark.parametrize(("args", "partition"), [("-t 5:00:00", "long"), ("--mem=9G", "long"), ("-G1", "gpu")])
def test_the_partition_is_chosen_by_what_the_options_say(args, partition):
    assert fitted(args, SlurmEngine(partitions=TABLE))["partition"] == partition


def test_a_tasks_options_outrank_its_partitions_which_outrank_its_requirements():
    engine = SlurmEngine(partitions=[Partition("p", gpu_mem=9, sbatch_args="-t 30 --mem-per-gpu=3G --comment=site")])
    assert {key: fitted("", engine, gpu=2)[key] for key in ("time", "mem")} == {"time": 0.5, "mem": 6}
    words = engine.options(fitted("-t 10 --mem=5G", engine, gpu=2, comment="mine"))
    chosen = sorted(word for word in words if word.startswith(("-t", "--time", "--mem", "--comment")))
    assert chosen == ["--comment=mine", "--mem=5G", "--time=10"]


def test_scratch_space_in_gres_does_not_take_the_gpus_away():
    assert [word for word in options("--gres=tmp:5G", gpu=2) if "gres" in word] == ["--gres=gpu:2,tmp:5G"]
    assert [word for word in options("--gpus-per-node=1", gpu=2) if "gpu" in word] == ["--gpus-per-node=1"]


def test_a_variable_counts_where_sbatch_would_obey_it(monkeypatch):
    variables = {"PARTITION": "p", "TIMELIMIT": "5", "GRES": "gpu:2", "NO_REQUEUE": "", "CLUSTERS": "far"}
    for name, value in variables.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    engine = SlurmEngine()
    rqmt = fitted("", engine, resumable=True)
    assert (rqmt["partition"], rqmt["time"], rqmt["gpu"], rqmt["requeue"]) == ("p", 1, 2, False)
    assert engine._sis_cluster_for(rqmt) == "far"
    assert fitted(gpu=1, partition="q")["partition"] == "q" and "--gres=gpu:1" in options(gpu=1)
    assert fitted("", SlurmEngine(gateway="login"))["sbatch_args"] == []


def test_a_cluster_that_a_subclass_names_is_followed():
    class Far(SlurmEngine):
        def options(self, rqmt):
            return [*super().options(rqmt), "-M", "far"]

    assert Far()._sis_cluster_for(fitted()) == "far"


@pytest.mark.parametrize("args", ["-N 2", "--array=1-9", "--chdir=/", "--input=data", "--wrap=true", "--test-only"])
def test_an_option_that_cannot_be_followed_is_refused_by_name(args):
    with pytest.raises(UserError, match=f"sbatch_args has {args}, but"):
        fitted(args)


def test_a_limit_on_the_array_holds_for_the_ids_that_are_left():
    engine = SlurmEngine()
    rqmt = fitted("-N1 --array=1-3%2", engine)
    command = engine._sis_preview(Call(["sis"], "engine", "a.run", "run"), [2, 3], rqmt).command
    assert [word for word in command if word.startswith("--array")][-1] == "--array=2-3%2"


@pytest.mark.parametrize(
    ("table", "asked", "warnings"),
    [([], None, 1), (TABLE, None, 1), ([Partition("p", gpu_mem=24)], None, 0), ([], {"sbatch_args": "before"}, 0)],
    ids=["no-table", "not-declared", "declared", "placed-by-a-hook"],
)
def test_a_gpu_mem_that_nothing_goes_by_is_warned_of_once(monkeypatch, caplog, table, asked, warnings):
    monkeypatch.setattr(notices, "_shown", set())
    with caplog.at_level(logging.WARNING):
        for gpu_mem in (11, 24):
            fitted((), SlurmEngine(partitions=table), asked=asked, gpu=1, gpu_mem=gpu_mem)
    assert caplog.text.count("has no effect") == warnings


@pytest.mark.parametrize(
    ("option", "rqmt", "warning"),
    [
        ("--mem-per-gpu=4G", {"mem": 40}, "mem=40, but the sbatch_args of partition p lower that to 4,"),
        ("--mem-per-cpu=2G", {"mem": 40, "cpu": 3}, "mem=40, but the sbatch_args of partition p lower that to 6,"),
        ("--cpus-per-gpu=2", {"cpu": 8}, "cpu=8, but"),
        ("-t 30", {"time": 2}, "time=2, but"),
        ("--mem-per-gpu=50G", {"mem": 40}, None),
        ("--mem-per-gpu=500M", {}, None),
        ("--mem-per-gpu=4G", {"mem": 40, "args": "--mem=20G"}, None),
    ],
    ids=str,
)
def test_a_partition_that_lowers_what_the_task_asked_for_is_warned_of_once(monkeypatch, caplog, option, rqmt, warning):
    monkeypatch.setattr(notices, "_shown", set())
    for _ in range(2):
        fitted(engine=SlurmEngine(partitions=[Partition("p", gpu_mem=9, sbatch_args=option)]), gpu=1, **rqmt)
    assert [warning in message for message in caplog.messages] == ([True] if warning else [])


@pytest.mark.parametrize("args", ["--gres=gpu:0", "--gres=tmp:5G,gpu:a100:0", "--gpus=0"])
def test_an_option_for_no_gpus_overrides_the_requirement(args):
    assert fitted(args, gpu=1)["gpu"] == 0
    assert [word for word in options(args, gpu=1) if "gpu" in word] == [args]
