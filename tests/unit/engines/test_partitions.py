"""From requirements to a partition and a batch script, without a cluster."""

import subprocess

import pytest

from sisyphus.backend import Request, Resources, Submission
from sisyphus.backend.adapter import backend_of
from sisyphus.base.errors import UserError
from sisyphus.engines import Partition, SlurmEngine

TABLE = [
    Partition("small", gpus_per_node=2, gpu_mem=11, gpu_type="1080ti", max_time=168, max_nodes=1),
    Partition("cpu", max_time=48, max_mem=64),
    Partition("big", gpus_per_node=8, gpu_mem="80G", gpu_type="A100", max_time="1-00:00:00", cpus_per_gpu=6),
]


def fitted(rqmt, table=TABLE, resumable=False, asked=None):
    engine = SlurmEngine(partitions=table)
    engine.system_call = lambda command, stdin: ([], [], 1)  # no cluster to ask for its own limits
    rqmt = {"cpu": 1, "mem": 1.0, "time": 1.0} | rqmt
    request = Request(
        Resources(rqmt), asked=rqmt | (asked or {}), has_started=asked is not None, is_resumable=resumable
    )
    return dict(backend_of(engine).place(request).resources)


def refusal(rqmt, **options):
    with pytest.raises(UserError) as error:
        fitted(rqmt, **options)
    return str(error.value)


@pytest.mark.parametrize(
    ("rqmt", "partition"),
    [
        ({}, "cpu"),
        ({"gpu": 0, "gpu_mem": 999}, "cpu"),
        ({"gpu": 1}, "small"),
        ({"gpu": 1, "gpu_mem": 11}, "small"),
        ({"gpu": 1, "gpu_mem": "12G"}, "big"),
        ({"gpu": 3}, "big"),
        ({"gpu": 1, "nodes": 2}, "big"),
        ({"gpu": 1, "multi_node_slots": 2}, "big"),
        ({"gpu": 1, "gpu_type": "a100"}, "big"),
        ({"partition": "big"}, "big"),
        ({"partition": "undeclared", "gpu": 99}, "undeclared"),
        ({"partition": ["big", "other", "cpu"], "gpu": 1}, "big,other"),
        ({"sbatch_args": ["-p", "big"]}, "big"),
        ({"sbatch_args": ["-pbig"]}, "big"),
        ({"sbatch_args": ["-p big"]}, "big"),
        ({"sbatch_args": "--partition=small,big"}, "small,big"),
        ({"sbatch_args": ["--partition", "cpu", "-p", "big"], "partition": "small"}, "big"),
    ],
    ids=str,
)
def test_the_first_partition_that_fits_wins_unless_one_is_named(rqmt, partition):
    result = fitted(rqmt)
    assert result["partition"] == partition
    assert not result.get("sbatch_args")


def test_a_task_without_gpus_takes_a_gpu_partition_only_if_there_is_no_other_kind():
    assert fitted({}, table=[TABLE[0], TABLE[2]])["partition"] == "small"
    assert "small: it is kept for tasks with GPUs" in refusal({"time": 100})


def test_a_refusal_says_why_for_each_partition():
    assert refusal({"gpu": 4, "gpu_mem": 96}).splitlines()[1:4] == [
        "  small: gpu=4 is more than its 2 per node; gpu_mem=96 is more than its 11 GB",
        "  cpu: it has no GPUs",
        "  big: gpu_mem=96 is more than its 80 GB",
    ]


def test_time_is_capped_at_the_longest_limit_only_for_a_task_that_can_resume():
    capped = fitted({"gpu": 1, "time": 500}, table=TABLE[::-1], resumable=True)
    assert (capped["partition"], capped["time"]) == ("small", 168)
    assert "let the task resume" in refusal({"gpu": 1, "time": 500})


def test_a_raised_request_moves_to_a_partition_that_fits_or_is_capped():
    moved = fitted({"gpu": 1, "time": 32}, table=TABLE[::-1], asked={"time": 16})
    assert (moved["partition"], moved["time"]) == ("small", 32)
    assert fitted({"gpu": 1, "gpu_mem": 40, "time": 32}, asked={"time": 16})["time"] == 24
    assert fitted({"mem": 96}, asked={"mem": 48})["mem"] == 64


def test_a_partition_brings_its_options_and_the_tasks_own_win():
    table = [Partition("p", gpu_mem=24, cpus_per_gpu=4, exclusive=True, account="lab", qos="high", sbatch_args="-C ib")]
    options = SlurmEngine().options(fitted({"gpu": 2, "qos": "low", "sbatch_args": ["--nice=5"]}, table=table))
    assert {"--cpus-per-task=8", "--exclusive", "--account=lab", "--qos=low", "--gres=gpu:2"} <= set(options)
    assert options[-3:] == ["-C", "ib", "--nice=5"]


def test_a_gpu_type_goes_to_slurm_unless_the_partition_stands_for_it():
    rqmt = {"gpu": 1, "gpu_type": "A100"}
    assert "--gres=gpu:1" in SlurmEngine().options(fitted(rqmt))
    assert "--gres=gpu:A100:1" in SlurmEngine().options(fitted(rqmt, table=[]))
    assert "--gres=gpu:A100:1" in SlurmEngine().options(fitted(rqmt, table=[Partition("mixed", gpus_per_node=4)]))


def test_only_a_task_that_cannot_resume_forbids_requeueing():
    assert "--no-requeue" in SlurmEngine().options(fitted({}))
    assert "--no-requeue" not in SlurmEngine().options(fitted({}, resumable=True))


def test_the_originals_name_and_memory_arguments_work():
    from sisyphus.simple_linux_utility_for_resource_management_engine import (
        SimpleLinuxUtilityForResourceManagementEngine as Engine,
    )

    rqmt = {"mem": 1.5, "time": 0.001}
    per_cpu = Engine(
        {}, memory_allocation_type=Engine.MemoryAllocationType.PER_CPU, auto_clean_eqw=False, ignore_jobs=[]
    )
    assert {"--mem-per-cpu=2G", "--time=1"} <= set(per_cpu.options(rqmt))
    assert not [option for option in Engine({}, None, False).options(rqmt) if "mem" in option]


@pytest.mark.parametrize(
    "rqmt", [{"cpu": "many"}, {"gpu": 0.5}, {"comment": "a\nrm -rf"}, {"sbatch_args": "-J 'x"}], ids=str
)
def test_a_malformed_requirement_is_named(rqmt):
    assert f"{next(iter(rqmt))}=" in refusal(rqmt)


CLUSTER_FILE = """# our cluster
[[partition]]
name = "cpu"

[[partition]]
name = "gpu"
gpus_per_node = 4
gpu_mem = "24G"
max_time = "24:00:00"
env = { NCCL_NET = "IB" }
"""


@pytest.mark.parametrize(
    "data",
    [
        CLUSTER_FILE.encode(),
        CLUSTER_FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        CLUSTER_FILE.replace("[[partition]]", "[[Partitions]]").replace("gpu_mem", "GPU-mem").encode(),
        CLUSTER_FILE.replace('[[partition]]\nname = "', "[partition.").replace('pu"\n', "pu]\n").encode(),
    ],
    ids=["plain", "windows", "spelling", "named-tables"],
)
def test_a_cluster_file_reads_the_same_however_it_was_saved(tmp_path, monkeypatch, data):
    (tmp_path / "cluster.toml").write_bytes(data)
    monkeypatch.setenv("UPHILL_CLUSTER", str(tmp_path / "cluster.toml"))
    gpu = Partition("gpu", gpus_per_node=4, gpu_mem=24, max_time=24, env={"NCCL_NET": "IB"})
    assert list(backend_of(SlurmEngine()).batch.partitions()) == [Partition("cpu"), gpu]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLUSTER_FILE.replace("gpu_mem", "gpu_memory"), "Did you mean gpu_mem?"),
        (CLUSTER_FILE.replace('name = "cpu"', ""), "has no name"),
        (CLUSTER_FILE.replace("= 4", "= four"), "line 7"),
        (CLUSTER_FILE.replace("= 4", '= "4"'), "gpus_per_node='4'. Give a whole number"),
        (CLUSTER_FILE.replace("24:00:00", "1 day"), "'gpu', max_time"),
        (CLUSTER_FILE.replace('"24:00:00"', "-1"), "max_time=-1. Give more than 0"),
        (CLUSTER_FILE.replace('"IB"', "{ A = 1 }"), "in env"),
        ("", "declares no partition"),
        (None, "No such file"),
    ],
    ids=lambda value: str(value)[-16:],
)
def test_a_bad_cluster_file_is_named_with_the_cause(tmp_path, text, cause):
    file = tmp_path / "cluster.toml"
    if text is not None:
        file.write_text(text)
    message = refusal({}, table=file)
    assert str(file) in message and cause in message


def test_the_script_passes_the_call_unchanged_to_one_task_per_node(tmp_path):
    from sisyphus.engines.batch.scheduler import Tag
    from sisyphus.engines.slurm import script

    argv, resources = ["sis", "it's $(odd)", "a\nb", "`x` *"], Resources({"cpu": 8, "nodes": 2})
    submission = Submission("a.run", "run", [1, 2, 3, 7], argv, "work/a/engine", resources)
    request = script.array_command(submission, "a.run", Tag.new(0, ["k"]), [], {})
    (tmp_path / "srun").write_text("#!/bin/sh\nprintf '%s\\0' \"$@\"\n")
    (tmp_path / "srun").chmod(0o755)
    words = subprocess.check_output(["/bin/sh", "-c", request.script], env={"PATH": tmp_path}, text=True).split("\0")
    assert words[-5:-1] == argv
    assert {"--cpus-per-task=8", "--nodes=2", "--ntasks=2"} <= set(words)
    assert "--array=1-3,7" in request.argv
