"""Shrinking and growing on the local engine: workers are killed in place of hosts."""

import json
import os
import signal

import pytest
from support.harness import is_alive, wait_until
from support.training_lab import SAVES_ON_REQUEST, log, prepare, release, runs, submissions, told, workers

SETTINGS = """
HEARTBEAT_TIMEOUT = 6

def engine():
    from sisyphus.engines import LocalEngine
    return LocalEngine(cpus={cpus})
"""


BLOCKER = """
import os, time
from sisyphus import Job, Task

class Blocker(Job):
    def __init__(self):
        self.setup, self.out = os.getcwd(), self.output_var("out")

    def tasks(self):
        yield Task("run", rqmt={"cpu": 1})

    def run(self):
        open(f"{self.setup}/blocking", "w").close()
        while "told.free" not in os.listdir(self.setup):
            time.sleep(0.05)
        self.out.set(1)
"""

BLOCKER_CONFIG = """
from recipe.blocker import Blocker
from sisyphus import tk

def py():
    tk.register_output("blocker", Blocker().out)
"""


def start(setup, arguments="", script=SAVES_ON_REQUEST, nodes=3, recover="Recovery()"):
    setup.settings(SETTINGS.format(cpus=nodes))
    prepare(setup, f"nodes={nodes}, min_nodes=2, recover={recover}, {arguments}", script)
    return setup.start_manager()


def start_with_one_node_taken(setup, arguments, script, nodes=3):
    """Until release(setup, "free")."""
    setup.settings(SETTINGS.format(cpus=nodes))
    setup.write("recipe/blocker.py", BLOCKER)
    setup.write("blocker.py", BLOCKER_CONFIG)
    earlier = setup.start("manager", "-r", "blocker.py")
    wait_until((setup / "blocking").exists)
    earlier.process.kill()
    prepare(setup, f"nodes={nodes}, min_nodes=2, {arguments}", script)
    return setup.start_manager()


def ranks_of(setup, run):
    first = told(setup, f"{run}.0")
    return [told(setup, f"{run}.{rank}") for rank in range(int(first["WORLD_SIZE"]))]


def requests(setup):
    return sorted(path.name for path in (setup.job("TrainingJob") / ".uphill/run.1").glob("join.*"))


@pytest.mark.parametrize("victim", [0, 2], ids=["master", "other"])
def test_with_no_manager_the_survivors_go_on_and_with_one_it_grows_again(setup, victim):
    manager = start(setup, "args=[TrainingJob.accumulation(2), TrainingJob.NODES]")
    before = ranks_of(setup, 0)
    manager.process.kill()
    os.kill(before[victim]["parent"], signal.SIGKILL)
    after = ranks_of(setup, 1)
    assert {rank["parent"] for rank in after} == {rank["parent"] for rank in before} - {before[victim]["parent"]}
    assert after[0]["UPHILL_LAST_CHECKPOINT"].endswith("step-1")
    assert "was lost. Restarting in the same allocation" in log(setup)

    manager = setup.start_manager()
    grown = ranks_of(setup, 2)
    assert grown[0]["UPHILL_LAST_CHECKPOINT"].endswith("step-3")
    assert [ranks[0]["argv"] for ranks in (before, after, grown)] == [["2", "3"], ["3", "2"], ["2", "3"]]
    assert [rank["parent"] for rank in grown[:2]] == [rank["parent"] for rank in after]
    release(setup, "end")
    manager.wait()
    assert (runs(setup), len(submissions(setup))) == (3, 1)
    wait_until(lambda: not setup.processes())


def test_an_attempt_keeps_the_min_nodes_that_it_was_submitted_with_and_the_manager_says_so(setup):
    manager = start(setup)
    before = ranks_of(setup, 0)
    manager.process.kill()
    os.kill(before[2]["parent"], signal.SIGKILL)
    assert len(ranks_of(setup, 1)) == 2
    assert "was submitted with" not in manager.output
    setup.write("config.py", (setup / "config.py").read_text().replace("min_nodes=2,", ""))
    manager = setup.start_manager()
    wait_until(lambda: "was submitted with min_nodes=2" in manager.output)
    assert len(ranks_of(setup, 2)) == 3
    release(setup, "end")
    assert manager.wait().count("was submitted with") == 1


def test_below_min_nodes_it_is_submitted_again(setup):
    manager = start(setup, recover="Recovery(after=0)")
    before = ranks_of(setup, 0)
    manager.process.kill()
    for rank in before[1:]:
        os.kill(rank["parent"], signal.SIGKILL)
    wait_until(lambda: not is_alive(before[0]["parent"]))
    assert "too few nodes are left" in log(setup)
    release(setup, "end")
    setup.manager()
    assert len(submissions(setup)) == 2


@pytest.mark.parametrize("status", [0, 1])
def test_it_starts_with_the_nodes_that_are_free_and_growing_uses_no_retry(setup, status):
    script = SAVES_ON_REQUEST.replace("exit(0)", f"exit({status})").replace(
        "save(", "("
    )  # a checkpoint would reset the count
    manager = start_with_one_node_taken(setup, "recover=Recovery(retries=0, after=1000)", script)
    assert len(ranks_of(setup, 0)) == 2
    release(setup, "free")
    assert len(ranks_of(setup, 1)) == 3
    release(setup, "end")
    manager.wait()
    assert len(submissions(setup)) == 1


def test_a_script_that_cannot_save_on_request_grows_at_its_next_checkpoint(setup):
    script = """
    def write(step):
        os.makedirs(f"{OUT}/ck-{step}", exist_ok=True)
        open(f"{OUT}/ck-{step}/rng_{RANK}", "w").close()

    meet()
    if RUN == 0:
        wait_for("save")
        write(7)
        forever()
    """
    arguments = "recover=Recovery(), checkpoints=CheckpointPattern('ck-{step}', complete='rng_{rank}')"
    manager = start_with_one_node_taken(setup, arguments, script)
    small = ranks_of(setup, 0)
    release(setup, "free")
    wait_until(lambda: "More nodes are ready" in log(setup))
    assert all(is_alive(rank["pid"]) for rank in small)
    release(setup, "save")
    manager.wait()
    grown = ranks_of(setup, 1)
    assert (len(small), len(grown)) == (2, 3)
    assert grown[2]["UPHILL_LAST_CHECKPOINT"].endswith("ck-7")  # whole, though it has nothing of this rank


def test_a_node_that_waits_to_join_is_given_up_when_the_training_ends(setup):
    manager = start_with_one_node_taken(setup, "recover=Recovery()", SAVES_ON_REQUEST)
    ranks_of(setup, 0)
    wait_until(lambda: requests(setup))
    release(setup, "end")
    manager.wait()
    release(setup, "free")
    assert (runs(setup), len(workers(setup))) == (1, 2)


def test_a_worker_that_comes_too_late_to_join_starts_nothing(setup):
    release(setup, "end")
    start(setup, script="meet(); sys.exit(1)", recover="Recovery(retries=0)").wait(1)
    job = setup.job("TrainingJob")
    setup.sis("retry", str(job))
    assert "which it was to join, has ended" in setup.sis("worker", "--join", "1", "1", str(job), "run", "1")
    assert runs(setup) == 1


def test_a_joined_node_that_is_told_to_stop_takes_only_itself_out_and_the_next_must_wait(setup):
    manager = start_with_one_node_taken(setup, "recover=Recovery(after=0)", SAVES_ON_REQUEST)
    ranks_of(setup, 0)
    release(setup, "free")
    os.kill(ranks_of(setup, 1)[2]["parent"], signal.SIGTERM)
    assert len(ranks_of(setup, 2)) == 2
    wait_until(lambda: "more are asked for only in 6 s" in manager.output)
    os.kill(ranks_of(setup, 3)[2]["parent"], signal.SIGKILL)
    assert len(ranks_of(setup, 4)) == 2
    wait_until(lambda: "more are asked for only in 18 s" in manager.output)
    release(setup, "end")
    manager.wait()
    assert len(submissions(setup)) == 1


def test_sis_stop_ends_the_joined_node_too(setup):
    manager = start_with_one_node_taken(setup, "recover=Recovery()", SAVES_ON_REQUEST)
    ranks_of(setup, 0)
    release(setup, "free")
    grown = ranks_of(setup, 1)
    setup.sis("stop", str(setup.job("TrainingJob")))
    assert "stopped by the user" in manager.wait(1)
    wait_until(lambda: not any(is_alive(rank["parent"]) for rank in grown))
    assert runs(setup) == 2


def test_only_sizes_at_which_the_accumulation_is_whole_are_used(setup):
    manager = start(setup, "args=[TrainingJob.accumulation(1)]", nodes=4)
    before = ranks_of(setup, 0)
    manager.process.kill()
    os.kill(before[1]["parent"], signal.SIGKILL)
    assert [rank["argv"] for rank in ranks_of(setup, 1)] == [["2"]] * 2
    manager = setup.start_manager()
    assert [rank["argv"] for rank in ranks_of(setup, 2)] == [["1"]] * 4
    request = json.loads((setup.job("TrainingJob") / ".uphill/run.1/join.1.1").read_text())
    assert request["nodes"] == 1  # the third was kept as a spare
    release(setup, "end")
    manager.wait()


SAMPLES = """
from sisyphus import training

world = training.init()
tell()
sampler = training.Sampler(64, {batch})
checkpoints = training.Checkpoints({{"nothing": {{}}}}, sampler=sampler)
checkpoints.load()
for step, indices in sampler.steps():
    tell(f"step.{{RUN}}.{{RANK}}x", share=len(indices))
    checkpoints.after_step(step)
    if any(training.agreement.on_any_rank("told.end" in os.listdir(SETUP))):
        break
    time.sleep(0.05)
training.done()
"""


@pytest.mark.slow
def test_a_size_that_cannot_share_the_samplers_batch_evenly_is_left_at_once(setup):
    manager = start_with_one_node_taken(setup, "recover=Recovery(retries=0)", SAMPLES.format(batch=8), nodes=4)
    assert len(ranks_of(setup, 0)) == 3
    assert told(setup, "step.1.0x")["share"] == 4
    assert not (setup / "told.step.0.0x").exists()
    assert "cannot be shared evenly on 3 nodes" in log(setup, ".rank0")
    release(setup, "free")
    assert told(setup, "step.2.0x")["share"] == 2
    release(setup, "end")
    manager.wait()
    assert len(submissions(setup)) == 1


@pytest.mark.slow
def test_where_only_the_full_size_can_share_the_batch_it_queues_for_that(setup):
    manager = start_with_one_node_taken(setup, "recover=Recovery(retries=0)", SAMPLES.format(batch=9))
    ranks_of(setup, 0)
    wait_until(lambda: len(submissions(setup)) == 2)
    assert [one["min_nodes"] for one in submissions(setup)] == [2, 3]
    release(setup, "free")
    assert told(setup, "step.1.0x")["share"] == 3
    release(setup, "end")
    manager.wait()


def test_a_task_that_is_no_training_cannot_have_min_nodes(setup):
    setup.write("recipe/blocker.py", BLOCKER.replace('"cpu": 1', '"nodes": 2, "min_nodes": 1'))
    setup.write("config.py", BLOCKER_CONFIG)
    assert "only a TrainingJob can shrink and grow" in setup.sis("manager", "-r", "config.py", status=1)


def test_the_warning_of_the_first_allocation_reaches_a_node_that_has_joined(setup):
    manager = start_with_one_node_taken(setup, "recover=Recovery()", SAVES_ON_REQUEST)
    ranks_of(setup, 0)
    release(setup, "free")
    for rank in ranks_of(setup, 1)[:2]:
        os.kill(rank["parent"], signal.SIGURG)
    ranks_of(setup, 2)
    assert "it stopped after the warning of its time limit" in log(setup)
    release(setup, "end")
    manager.wait()
