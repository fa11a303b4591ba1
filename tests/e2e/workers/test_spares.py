"""Spare nodes, on the local engine: workers are killed or frozen in place of hosts."""

import os
import signal

import pytest
from support.harness import is_alive, wait_until
from support.training_lab import log, prepare, release, runs, submissions, told, workers

WAITS = """
save(1)
meet()
while "told.end" not in os.listdir(SETUP):
    print("beat", RUN)
    time.sleep(0.05)
"""


def start(setup, arguments="", spares=1):
    prepare(setup, f"nodes=2, spare_nodes={spares}, {arguments}", WAITS)
    manager = setup.start_manager()
    ranks = [told(setup, f"0.{rank}") for rank in (0, 1)]
    wait_until(lambda: len(workers(setup)) == 2 + spares)
    return manager, ranks


def spare_of(setup, ranks):
    (pid,) = {entry["process"]["pid"] for entry in workers(setup).values()} - {rank["parent"] for rank in ranks}
    return pid


@pytest.mark.parametrize("victim", [0, 1], ids=["master", "other"])
def test_a_spare_takes_the_place_of_a_killed_node(setup, victim):
    manager, before = start(setup)
    spare = spare_of(setup, before)
    os.kill(before[victim]["parent"], signal.SIGKILL)
    after = [told(setup, f"1.{rank}") for rank in (0, 1)]
    assert not any(is_alive(rank["pid"]) for rank in before)
    release(setup, "end")
    manager.wait()
    assert {rank["parent"] for rank in after} == {spare, before[1 - victim]["parent"]}
    assert after[0]["MASTER_PORT"] != before[0]["MASTER_PORT"]
    assert f"Lost: node {victim} ({os.uname().nodename}) was lost. Restarting" in log(setup)
    assert len(submissions(setup)) == 1
    assert not setup.processes()


def test_a_frozen_node_that_wakes_up_after_it_was_dropped_kills_its_ranks_and_leaves(setup):
    setup.settings("HEARTBEAT_TIMEOUT = 5\nSTOP_GRACE_PERIOD = 1000")
    manager, before = start(setup)
    for pid in (before[1]["parent"], before[1]["pid"]):
        os.kill(pid, signal.SIGSTOP)
    told(setup, "1.1")
    os.kill(before[1]["parent"], signal.SIGCONT)
    wait_until(lambda: not is_alive(before[1]["parent"]))
    assert not is_alive(before[1]["pid"])
    release(setup, "end")
    manager.wait()
    assert (runs(setup), len(submissions(setup))) == (2, 1)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_the_loss_of_a_spare_harms_nothing_until_it_is_needed(setup, number):
    manager, before = start(setup)
    spare = spare_of(setup, before)
    os.kill(spare, number)
    wait_until(lambda: not is_alive(spare))
    assert all(is_alive(rank["pid"]) for rank in before)
    os.kill(before[1]["parent"], signal.SIGKILL)
    told(setup, "1.1")
    release(setup, "end")
    manager.wait()
    assert f"node 1 ({os.uname().nodename}) was lost" in log(setup)
    assert len(submissions(setup)) == 2


def test_a_node_that_a_rule_blames_gives_way_to_the_spare(setup):
    script = "meet(); RUN or (sys.exit('No space left on device') if RANK == 0 else forever())"
    prepare(setup, "nodes=2, spare_nodes=1, recover=Recovery(after=0, node_faults='No space left')", script)
    setup.manager()
    assert told(setup, "0.0")["parent"] not in [told(setup, f"1.{rank}")["parent"] for rank in (0, 1)]
    assert len(submissions(setup)) == 1


def test_a_plain_task_on_one_node_may_have_a_spare(setup):
    setup.recipe("""
        class Work(Job):
            def __init__(self):
                self.out = self.output_path("out")

            def tasks(self):
                yield Task("run", resume="run", rqmt={"spare_nodes": 1})

            def run(self):
                note(generation := runtime.rendezvous().generation)
                if generation == 0:
                    os.kill(os.getppid(), signal.SIGKILL)
                    wait_for("never")
                write(self.out)
    """)
    setup.config("tk.register_output('out', Work().out)")
    setup.manager()
    assert (setup.runs(), len(setup.submissions("Work"))) == (["0", "1"], 1)


def test_the_masters_port_comes_from_the_range_and_a_bad_range_is_named(setup):
    setup.settings("MASTER_PORT_RANGE = 21000")
    prepare(setup, "nodes=2", "tell()")
    assert "MASTER_PORT_RANGE = 21000 is not a range" in setup.manager(status=1)
    setup.settings("MASTER_PORT_RANGE = (21000, 21009)")
    setup.manager()
    assert int(told(setup, "0.0")["MASTER_PORT"]) in range(21000, 21010)
