"""`sis stop --accept` on Slurm."""

import pytest
from support.accept_lab import prepare
from support.harness import wait_until
from support.signal_lab import LIVE
from support.training_lab import runs, submissions, told


@pytest.mark.slow
def test_an_accepted_training_saves_and_neither_a_requeue_nor_its_chain_follows(site):
    prepare(site, arguments="nodes=2, chain=3, recover=Recovery()")
    manager = site.start_manager()
    told(site, "0.1")
    assert len(site.queue(states="PENDING")) == 2
    assert "Accepted train as finished at step 5.\n" in site.sis("stop", "train", "--accept")
    manager.wait()
    wait_until(lambda: not site.queue(states=LIVE))
    assert len(site.queue(states="CANCELLED")) == 2
    assert (site.runs(), runs(site), len(submissions(site))) == (["score 5"], 1, 1)
