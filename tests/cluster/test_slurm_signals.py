"""Signals reach the ranks, and ranks get their grace, behind wrappers and in steps of their own."""

import sys

import pytest
from support.harness import wait_until
from support.images import PYXIS
from support.signal_lab import LIVE, OTHERS_WAIT_FOR_MASTER, SAVES_WHEN_TOLD, has, start_without_manager
from support.slurm_site import IS_TRIXIE, cluster, slurm
from support.training_lab import log, prepare, runs, submissions, told, workers

# On Debian 12 Slurm signals every process, srun too, and has neither preemption nor a step manager.
on_trixie = pytest.mark.skipif(not IS_TRIXIE, reason="needs BED=trixie")

SHELL_WRAPPER = """
def worker_wrapper(job, task_name, call):
    return ["sh", "-c", '"$@"; exit $?', "sh", *call]
"""
# Rank 1 takes far longer than a launcher's node needs to end its own processes.
SAVES_SLOWLY = """
def save_and_exit(number, frame):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(6 * RANK)
    tell(f"saved{RANK}", signal=signal.Signals(number).name)
    sys.exit(0)
signal.signal(signal.SIGUSR1, save_and_exit)
signal.signal(signal.SIGTERM, save_and_exit)
meet()
RUN or forever()
"""
IN_PYXIS = f"python={sys.executable!r}, rqmt={{'image': 'registry.example#torch'}}"


def saved(site):
    return [told(site, f"saved{rank}")["signal"] for rank in (0, 1) if (site / f"told.saved{rank}").exists()]


@pytest.mark.slow
def test_a_worker_that_slurms_warning_does_not_reach_keeps_the_time_and_requeues(site):
    site.settings(SHELL_WRAPPER)
    site.stage("sbatch", 'exec "$REAL" "$@" --signal=CONT@1')  # so that no version of Slurm warns
    # The job is long enough for Slurm's warning, and its worker is told that it is shorter.
    site.stage("srun", 'UPHILL_END_TIME=$(($(date +%s) + 20)) exec "$REAL" "$@"')
    prepare(site, "recover=Recovery(warning=5)", SAVES_WHEN_TOLD.replace("RUN or forever()", "STEP or forever()"))
    start_without_manager(site, 1)
    wait_until(lambda: has(site, "finished"), 200)
    assert "--signal=URG@5" in (site.job("TrainingJob") / "sbatch.sh").read_text()
    assert (told(site, "signal.0.0x")["signal"], len(submissions(site))) == ("SIGUSR1", 1)


@pytest.mark.slow
@pytest.mark.parametrize("arguments", ["launcher='srun'", IN_PYXIS], ids=["srun", "pyxis"])
def test_a_slow_rank_in_a_step_of_its_own_finishes_saving_when_its_task_is_stopped(site, arguments):
    site.settings("HEARTBEAT_TIMEOUT = 20")
    site.stage("srun", PYXIS)
    prepare(site, f"nodes=2, recover=Recovery(), {arguments}", SAVES_SLOWLY)
    start_without_manager(site, 2)
    worker = next(entry for entry in workers(site).values() if entry["name"] == told(site, "0.0")["host"])
    cluster("exec", worker["name"], "kill", "-TERM", str(worker["process"]["pid"]))
    wait_until(lambda: not site.queue(states=LIVE))
    assert saved(site) == ["SIGTERM"] * 2


def test_the_warning_reaches_a_rank_in_a_container_of_slurms(site):
    site.stage("srun", PYXIS)
    prepare(site, f"nodes=2, recover=Recovery(), {IN_PYXIS}", SAVES_WHEN_TOLD)
    start_without_manager(site, 2)
    slurm("scancel", "--signal=URG", site.slurm_id("TrainingJob"))
    assert [told(site, f"signal.0.{rank}x")["signal"] for rank in (0, 1)] == ["SIGUSR1"] * 2


@on_trixie
@pytest.mark.disruptive
@pytest.mark.parametrize(
    "how",
    [
        "direct",
        "torchrun",
        pytest.param("srun", marks=pytest.mark.essential),
        "mpirun",
        pytest.param("pyxis", marks=pytest.mark.essential),
    ],
)
def test_a_preempted_training_saves_in_its_grace_time_and_goes_on(site, how):
    site.stage("srun", PYXIS)
    site.settings("PARTITIONS = []")
    rqmt = {"partition": "scavenger"} | ({"image": "registry.example#torch"} if how == "pyxis" else {})
    launcher = "direct" if how == "pyxis" else how
    arguments = f"nodes=2, launcher={launcher!r}, python={sys.executable!r}, rqmt={rqmt}, recover=Recovery(after=0)"
    prepare(site, arguments, SAVES_SLOWLY)
    manager = site.start_manager()
    host, _ = (told(site, f"0.{rank}")["host"] for rank in (0, 1))
    slurm("srun", "--partition=cpu", f"--nodelist={host}", "--cpus-per-task=16", "true", cwd="/")
    assert saved(site) == ["SIGTERM"] * 2
    manager.wait()
    assert runs(site) == 2


@on_trixie
@pytest.mark.disruptive
def test_when_no_step_starts_without_the_batch_host_the_task_is_submitted_again(site):
    site.settings("HEARTBEAT_TIMEOUT = 6" + OTHERS_WAIT_FOR_MASTER.format(master="node1"))
    arguments = "nodes=2, spare_nodes=1, launcher='srun', recover=Recovery(retries=0, after=0)"
    prepare(site, arguments, "save(1); meet() if RUN == 0 else tell(); RUN or forever()")
    manager = site.start_manager()
    master, _ = (told(site, f"0.{rank}")["host"] for rank in (0, 1))
    assert master == "node1"  # which also runs the batch script
    wait_until(lambda: len(workers(site)) == 3)
    cluster("kill-node", "node1")
    try:
        wait_until(lambda: not site.queue(states="RUNNING"))
    finally:
        cluster("revive-node", "node1")
    manager.wait()
    assert "Slurm starts no more steps" in log(site)
    assert len(submissions(site)) == 2
