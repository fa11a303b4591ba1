"""Real collectives across hosts, mostly on a test bed whose names and first interfaces mislead."""

import json

import pytest
from support.hosts_site import RUNNERS
from support.slurm_site import cluster
from support.training_lab import CONFIG, HEADER, log, prepare, told

ALL_REDUCE = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor([float(sys.argv[1]) * (RANK + 1)])
dist.all_reduce(total)
facts = {"sum": total.item()}
if "OMPI_COMM_WORLD_RANK" in os.environ:
    from mpi4py import MPI
    facts["mpi"] = [MPI.COMM_WORLD.rank, MPI.COMM_WORLD.allreduce(RANK + 1)]
tell(f"{sys.argv[1]}.{RANK}", **facts)
dist.barrier()
dist.destroy_process_group()
"""


def check_all_reduce(site, launcher):
    prepare(site, f"[1], nodes=3, launcher={launcher!r}", ALL_REDUCE)
    site.manager()
    ranks = [told(site, f"1.{rank}") for rank in range(3)]
    assert [rank["sum"] for rank in ranks] == [6] * 3
    assert sorted(rank["host"] for rank in ranks) == ["node1", "node2", "node3"]
    master = f"10.77.0.{ranks[0]['host'][-1]}"
    assert {(rank["MASTER_ADDR"], rank["GLOO_SOCKET_IFNAME"], rank["NCCL_SOCKET_IFNAME"]) for rank in ranks} == {
        (master, "eth0", "=eth0")
    }
    assert [rank.get("mpi") for rank in ranks] == [[n, 6] if launcher == "mpirun" else None for n in range(3)]


@pytest.mark.bad_network
@pytest.mark.parametrize(
    "launcher",
    [
        "direct",
        pytest.param("torchrun", marks=pytest.mark.slow),
        pytest.param("srun", marks=pytest.mark.slow),
        pytest.param("mpirun", marks=pytest.mark.slow),
    ],
)
def test_three_nodes_add_up_under_slurm(site, launcher):
    check_all_reduce(site, launcher)


@pytest.mark.bad_network
@pytest.mark.parametrize(
    ("runner", "launcher"),
    [
        ("ssh", "mpirun"),
        pytest.param("pdsh", "torchrun", marks=pytest.mark.slow),
        pytest.param("mpirun", "direct", marks=pytest.mark.slow),
    ],
)
def test_three_nodes_add_up_on_plain_hosts(hosts, runner, launcher):
    hosts.settings(f"ENGINE_ARGUMENTS = {RUNNERS[runner]}")
    check_all_reduce(hosts, launcher)


def test_two_trainings_on_the_same_hosts_never_meet(hosts):
    hosts.settings("MASTER_PORT_RANGE = (21000, 21005)")
    hosts.write("hosts", "node[1-2] slots=2\n")
    both_run = 'tell(f"up.{sys.argv[1]}.{RANK}")\nfor job in (1, 100): wait_for(f"up.{job}.0")\n'
    hosts.write("train.py", HEADER + both_run + ALL_REDUCE)
    second = "    tk.register_output('second', TrainingJob('train.py', [100], nodes=2).out_dir)\n"
    hosts.write("config.py", CONFIG.format(job="TrainingJob('train.py', [1], nodes=2)") + second)
    hosts.manager()
    assert [told(hosts, f"{job}.{rank}")["sum"] for job in (1, 100) for rank in (0, 1)] == [3, 3, 300, 300]


def test_srun_gives_each_rank_a_slurm_task_and_if_asked_its_own_gpu(site):
    arguments = ["--job-name", "my $step", "--gpu-bind=per_task:1"]
    job = f"nodes=2, procs_per_node=2, rqmt=dict(gpu=2), launcher='srun', launcher_args={arguments}"
    prepare(site, job, "tell(step=subprocess.getoutput('scontrol show step $SLURM_JOB_ID')); wait_for('0.0')")
    site.manager()
    ranks = [told(site, f"0.{rank}") for rank in range(4)]
    assert [rank["SLURM_PROCID"] for rank in ranks] == ["0", "1", "2", "3"]
    assert ranks[0]["host"] == ranks[1]["host"] != ranks[2]["host"] == ranks[3]["host"]
    gpus = {(rank["host"], rank["CUDA_VISIBLE_DEVICES"]) for rank in ranks}
    assert len(gpus) == 4 and all(gpu.isdigit() for _, gpu in gpus)
    assert "my $step" in ranks[0]["step"]


def test_a_plain_torchrun_in_a_multi_node_slots_task_finds_its_peers(site):
    site.write(
        "rank.py",
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.tensor([dist.get_rank() + 1]))
        print(dist.get_rank(), total.item())
        dist.barrier()
        """,
    )
    site.recipe("""
        import json

        class Old(Job):
            def __init__(self):
                self.out = self.output_path("out")

            def tasks(self):
                yield Task("run", rqmt={"multi_node_slots": 2})

            def run(self):
                command = [sys.executable, "-mtorch.distributed.run", "--nnodes=2", f"{gs.BASE_DIR}/rank.py"]
                seen = [subprocess.check_output(command, text=True), gs.active_engine.get_job_node_hostnames()]
                write(f"{self.out}.{runtime.rendezvous().node_rank}", json.dumps(seen))
                runtime.node_rank() or write(self.out)
    """)
    site.config("tk.register_output('out', Old().out)")
    site.manager()
    seen = [json.loads((site.job("Old") / f"output/out.{rank}").read_text()) for rank in (0, 1)]
    assert [output.splitlines()[-1] for output, _ in seen] == ["0 3", "1 3"]
    assert seen[0][1] == seen[1][1] and len(set(seen[0][1])) == 2


@pytest.mark.disruptive
@pytest.mark.bad_network
def test_a_node_that_cannot_reach_the_master_is_named_with_address_and_port(hosts):
    hosts.settings("HEARTBEAT_TIMEOUT = 5\nMAX_SUBMIT_RETRIES = 0\nMASTER_PORT_RANGE = (21000, 21009)")
    hosts.write("hosts", "node1\nnode2\n")
    prepare(hosts, "nodes=2", "tell()")
    cluster("exec", "node1", "ip", "route", "add", "blackhole", "10.77.0.2")
    try:
        output = " ".join(hosts.manager(status=1).split())
    finally:
        cluster("exec", "node1", "ip", "route", "del", "blackhole", "10.77.0.2")
    assert any(f"node{3 - n} cannot reach the master node{n} at " in output for n in (1, 2))
    assert ":2100" in output and "MASTER_PORT_RANGE" in output
    assert "meet at" not in log(hosts)
