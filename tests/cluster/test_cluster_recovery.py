"""Recovery on real hosts: lost nodes and spares, Slurm's warning, requeues, chains and cancelling."""

import pytest
from contracts.recovery_contract import RecoveryContract
from support.harness import wait_until
from support.signal_lab import LIVE, OTHERS_WAIT_FOR_MASTER, SAVES_WHEN_TOLD, has, start_without_manager
from support.slurm_site import cluster, node_state, restore, slurm
from support.training_lab import log, prepare, release, runs, submissions, told, workers


class TestSlurmEngine(RecoveryContract):
    pass


@pytest.mark.slow
class TestHostsEngine(RecoveryContract):
    @pytest.fixture
    def site(self, hosts):
        return hosts


@pytest.mark.parametrize(
    "launcher",
    [
        pytest.param("direct", marks=pytest.mark.essential),
        pytest.param("torchrun", marks=pytest.mark.slow),
        "srun",
        pytest.param("mpirun", marks=pytest.mark.slow),
    ],
)
def test_slurms_warning_reaches_every_rank_and_the_job_requeues_itself(site, launcher):
    prepare(site, f"nodes=2, launcher={launcher!r}, recover=Recovery()", SAVES_WHEN_TOLD)
    start_without_manager(site, 2)
    slurm("scancel", "--signal=URG", site.slurm_id("TrainingJob"))
    wait_until(lambda: has(site, "finished"), 200)
    assert [told(site, f"signal.0.{rank}x")["signal"] for rank in (0, 1)] == ["SIGUSR1"] * 2
    assert told(site, "1.1")["UPHILL_LAST_CHECKPOINT"].endswith("step-1")
    assert (runs(site), len(submissions(site))) == (2, 1)


def test_a_job_too_short_for_slurms_warning_is_warned_by_its_worker_and_requeues(site):
    prepare(site, "rqmt={'time': '0:01:00'}, recover=Recovery(warning=50)", SAVES_WHEN_TOLD)
    start_without_manager(site, 1)
    wait_until(lambda: has(site, "finished"), 200)
    assert "--signal" not in (site.job("TrainingJob") / "sbatch.sh").read_text()
    assert (told(site, "signal.0.0x")["signal"], runs(site), len(submissions(site))) == ("SIGUSR1", 2, 1)


@pytest.mark.parametrize(
    "launcher",
    [
        "direct",
        pytest.param("torchrun", marks=pytest.mark.slow),
        "srun",
        pytest.param("mpirun", marks=pytest.mark.slow),
    ],
)
def test_term_reaches_every_rank_and_a_cancelled_job_counts_as_stopped(site, launcher):
    prepare(site, f"nodes=2, launcher={launcher!r}, recover=Recovery(after=0)", SAVES_WHEN_TOLD)
    manager = site.start_manager()
    for rank in (0, 1):
        told(site, f"0.{rank}")
    slurm("scancel", site.slurm_id("TrainingJob"))
    assert "stopped by the user" in manager.wait(1)
    assert [told(site, f"signal.0.{rank}x")["signal"] for rank in (0, 1)] == ["SIGTERM"] * 2
    assert (has(site, "finished"), runs(site), len(submissions(site))) == (False, 1, 1)


def test_under_srun_a_crash_after_done_spares_the_rank_that_is_writing_on_another_host(site):
    script = """
    from sisyphus import training
    meet()
    if RANK == 0:
        wait_for("crashed")
    training.done()
    sys.exit(RANK)
    """
    prepare(site, "nodes=2, launcher='srun'", script)
    manager = site.start_manager()
    told(site, "0.1")
    wait_until(lambda: "Warning: after it had called done()" in log(site, ".rank1"))
    release(site, "crashed")
    assert "is complete, but after it had called done(), rank 1 on node 1" in manager.wait()
    assert runs(site) == 1


def test_a_job_that_slurm_requeues_is_not_stopped(site):
    prepare(site, "recover=Recovery(after=0)", SAVES_WHEN_TOLD)
    manager = site.start_manager()
    told(site, "0.0")
    slurm("scontrol", "requeue", site.slurm_id("TrainingJob"))
    manager.wait()
    assert told(site, "1.0")["UPHILL_LAST_CHECKPOINT"].endswith("step-1")
    assert len(submissions(site)) == 1


def test_a_chain_goes_on_without_a_manager_and_what_is_left_of_it_is_cancelled(site):
    prepare(site, "chain=4, recover=Recovery()", SAVES_WHEN_TOLD)
    start_without_manager(site, 1)
    (running,) = site.queue(states="RUNNING")
    assert len(site.queue(states="PENDING")) == 3
    slurm("scancel", "--signal=URG", running)
    wait_until(lambda: has(site, "finished") and not site.queue(states=LIVE))
    assert (runs(site), len(submissions(site)), len(site.queue(states="CANCELLED"))) == (2, 1, 2)


def test_a_checkpoint_that_the_master_saw_half_written_is_resumed_from(site):
    script = """
    meet()
    if RUN == 0 and RANK == 1:
        with open(f"{OUT}/ck-5", "w") as file:
            tell("begun")
            wait_for("seen")
            file.write("{}")
        sys.exit(1)
    if RUN == 0:
        wait_for("begun")
        tell("seen", size=os.path.getsize(f"{OUT}/ck-5"))
        forever()
    """
    prepare(site, "nodes=2, recover=Recovery(after=0), checkpoints=CheckpointPattern('ck-{step}')", script)
    site.manager()
    assert told(site, "1.0")["UPHILL_LAST_CHECKPOINT"].endswith("ck-5")


@pytest.mark.disruptive
@pytest.mark.bad_network
@pytest.mark.parametrize(
    ("engine", "victim", "fault"),
    [
        pytest.param("site", 0, "kill-node", id="slurm-master-kill-node"),
        pytest.param("site", 0, "cut", id="slurm-master-cut", marks=pytest.mark.slow),
        pytest.param(
            "site", 1, "kill-node", id="slurm-other-kill-node", marks=[pytest.mark.slow, pytest.mark.essential]
        ),
        pytest.param("site", 1, "cut", id="slurm-other-cut", marks=pytest.mark.slow),
        pytest.param("hosts", 0, "kill-node", id="hosts-master-kill-node", marks=pytest.mark.slow),
        pytest.param("hosts", 0, "cut", id="hosts-master-cut", marks=pytest.mark.slow),
        pytest.param("hosts", 1, "kill-node", id="hosts-other-kill-node", marks=pytest.mark.slow),
        pytest.param("hosts", 1, "cut", id="hosts-other-cut"),
    ],
)
def test_a_spare_replaces_a_lost_node_within_the_allocation(request, engine, victim, fault):
    site = request.getfixturevalue(engine)
    # node1 runs Slurm's batch script, which makes it the hardest to lose. If it is healed, Slurm may end the job.
    master = "node2" if (engine, victim, fault) == ("site", 0, "cut") else "node1"
    site.settings("HEARTBEAT_TIMEOUT = 6" + OTHERS_WAIT_FOR_MASTER.format(master=master))
    prepare(site, "nodes=2, spare_nodes=1", "save(1); meet(); wait_for('end') if RUN else forever()")
    manager = site.start_manager()
    before = [told(site, f"0.{rank}") for rank in (0, 1)]
    wait_until(lambda: len(workers(site)) == 3)
    lost = before[victim]["host"]
    assert before[0]["host"] == master
    cluster(fault, lost)
    try:
        after = [told(site, f"1.{rank}") for rank in (0, 1)]
        if engine == "site":
            wait_until(lambda: node_state(lost).startswith("down"))
    finally:
        restore(fault, lost)
    wait_until(lambda: "train.py" not in slurm("ssh", lost, "ps -eo args"))
    release(site, "end")
    manager.wait()
    wait_until(lambda: not (site.queue(states=LIVE) if engine == "site" else site.bookings()))
    assert {rank["host"] for rank in after} == {"node1", "node2", "node3"} - {lost}
    assert (runs(site), len(submissions(site)), log(site).count("Restarting in the same allocation")) == (2, 1, 1)
