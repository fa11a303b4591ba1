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
    assert (site.runs(), runs(site), len(submissions(site))) == (["score 5"], 1, 1)

    site.sis("retry", "train", "--reopen")
    later = "nodes=2, chain=3, recover=Recovery(), rqmt={'sbatch_args': ['--begin=now+1hour']}"
    prepare(site, arguments=later, more='tk.register_output("out", train.out_dir)')
    manager = site.start_manager()
    wait_until(lambda: len(submissions(site)) == 2)
    assert "Accepted train as finished at step 5.\n" in site.sis("stop", "train", "--accept")
    manager.wait()
    assert (site.queue(states=LIVE), runs(site)) == ([], 1)
