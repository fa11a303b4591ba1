"""The main recipe ends with the same weights after Slurm's warning."""

import pytest
from support import faults
from support.harness import Setup, wait_until
from support.recipe_lab import prepare, results
from support.slurm_site import slurm


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_warning_and_a_requeue_without_a_manager_change_no_bit(site, tmp_path):
    site.settings(faults.arm(site, ("await_warning", 1, 27)))
    prepare(site, nodes=2)
    manager = site.start_manager()
    wait_until(lambda: faults.struck(site), 240)
    manager.kill()
    slurm("scancel", "--signal=URG", site.slurm_id("TrainingJob"))  # what --signal=URG@60 sends, without the wait

    unbroken = Setup(tmp_path / "unbroken")
    prepare(unbroken, nodes=2)
    try:
        unbroken.manager()
    finally:
        unbroken.end_processes()
    wait_until(lambda: "finished.run.1" in {path.name for path in site.job("TrainingJob").iterdir()}, 300)

    assert faults.first_steps(site) == [1, 28]
    assert len(site.submissions("TrainingJob")) == 1
    assert results(site) == results(unbroken)
