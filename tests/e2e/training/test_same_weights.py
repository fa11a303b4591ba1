"""The main recipe ends with the same weights, whatever happens to it on the way."""

import pytest
from support import faults
from support.harness import Setup
from support.recipe_lab import prepare, results

FOUR_CPUS = """
def engine():
    from sisyphus.engines import LocalEngine
    return LocalEngine(cpus=4)
"""
RANKS = 3  # with two, the order in which gradients are summed could not show


@pytest.fixture
def unbroken(tmp_path):
    setup = Setup(tmp_path / "unbroken")
    setup.settings(FOUR_CPUS)
    prepare(setup, RANKS)
    yield setup
    setup.end_processes()


@pytest.mark.timeout(900)
def test_a_killed_rank_a_hang_a_kill_in_mid_save_and_a_lost_node_change_no_bit(setup, unbroken):
    planned = [("kill", 1, 25), ("hang", 2, 30), ("kill_while_writing", 0, "step-40/optimizer/"), ("kill_node", 0, 45)]
    setup.settings(FOUR_CPUS + faults.arm(setup, *planned))
    recovery = "Recovery(retries=9, after=0, hang_timeout=5, startup_timeout=300, grace=1)"
    prepare(setup, RANKS, f"spare_nodes=1, recover={recovery}")
    setup.start_manager().wait(timeout_s=700)
    unbroken.manager()

    assert faults.struck(setup) == [what for what, _, _ in planned]
    assert set(faults.first_steps(setup)) - {41} == {1, 21}  # a save in the background may lose the race with step 45
    log = (setup.job("TrainingJob") / "log.run.1").read_text()
    assert "it hung" in log
    assert "was lost. Restarting" in log
    assert results(setup) == results(unbroken)
