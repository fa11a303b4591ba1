"""What ranks see under each launcher on Slurm."""

import pytest
from support.training_lab import prepare, told

GPU_LISTS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
TWO_BY_TWO = "nodes=2, procs_per_node=2, rqmt={'gpu': 2, 'cpu': 2, 'gpu_mem': 11}"


def ranks(site, arguments, script="meet()"):
    prepare(site, f"{TWO_BY_TWO}, {arguments}", script)
    site.manager()
    return [told(site, f"0.{rank}") for rank in range(4)]


@pytest.mark.parametrize(
    "launcher",
    [
        pytest.param("direct", marks=pytest.mark.slow),
        pytest.param("torchrun", marks=[pytest.mark.slow, pytest.mark.essential]),
        pytest.param("srun", marks=pytest.mark.essential),
        pytest.param("mpirun", marks=pytest.mark.slow),
    ],
)
def test_each_rank_sees_all_gpus_of_its_node_as_the_task_does(site, launcher):
    site.settings("ENGINE_ENV = {'HIP_VISIBLE_DEVICES': '1,0'}")
    script = """
    import psutil
    worker = next(
        one for one in psutil.process_iter(["cmdline", "cwd", "name"])
        if one.info["cwd"] == SETUP and "worker" in one.info["cmdline"] and one.info["name"] != "srun"
    )
    tell(f"worker{RANK}", gpus=worker.environ()["CUDA_VISIBLE_DEVICES"])
    meet()
    """
    seen = ranks(site, f"launcher={launcher!r}", script)
    assert len({rank["host"] for rank in seen}) == 2
    for number, rank in enumerate(seen):
        gpus = told(site, f"worker{number}")["gpus"]
        assert (len(gpus.split(",")), rank["LOCAL_RANK"]) == (2, str(number % 2))
        assert [rank[name] for name in GPU_LISTS] == [gpus, gpus, "1,0"]


def test_a_binding_in_launcher_args_decides_every_list_of_gpus(site):
    site.settings("ENGINE_ENV = {'HIP_VISIBLE_DEVICES': '1,0'}")
    seen = ranks(site, "launcher='srun', launcher_args=['--gpu-bind=per_task:1']")
    assert len({(rank["host"], int(rank["CUDA_VISIBLE_DEVICES"])) for rank in seen}) == 4
    assert all(rank["ROCR_VISIBLE_DEVICES"] == rank["CUDA_VISIBLE_DEVICES"] for rank in seen)
    assert not any("HIP_VISIBLE_DEVICES" in rank for rank in seen)


@pytest.mark.essential
def test_mpirun_gives_one_mpi_world_across_hosts_without_ssh(site):
    site.stage("ssh", "exit 1")
    script = "from mpi4py import MPI; tell(mpi=[MPI.COMM_WORLD.rank, MPI.COMM_WORLD.allreduce(RANK + 1)])"
    assert [rank["mpi"] for rank in ranks(site, "launcher='mpirun'", script)] == [[rank, 10] for rank in range(4)]
    assert site.calls("ssh") == 0


@pytest.mark.parametrize(("launcher_args", "each_sees"), [([], 2), (["--gpus-per-task=1"], 1)])
def test_srun_starts_its_ranks_in_a_job_that_asked_for_gpus_per_task(site, launcher_args, each_sees):
    site.stage("srun", 'echo "$*" >>"$FLAGS/steps"; exec "$REAL" "$@"')
    rqmt = {"sbatch_args": "--gpus-per-task=2"}
    prepare(site, f"nodes=2, procs_per_node=2, launcher='srun', launcher_args={launcher_args}, rqmt={rqmt}", "meet()")
    site.manager()
    seen = [told(site, f"0.{rank}")["CUDA_VISIBLE_DEVICES"].split(",") for rank in range(4)]
    assert [len(gpus) for gpus in seen] == [each_sees] * 4
    assert ("--gpu-bind=none" in site.flag("steps").read_text()) == (not launcher_args)
