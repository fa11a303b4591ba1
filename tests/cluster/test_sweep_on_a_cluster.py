"""A sweep on Slurm: a paused run leaves the queue, and goes on in a new allocation."""

import pytest
from support.harness import wait_until
from support.signal_lab import LIVE
from support.sweep_lab import prepare, trained, up_to, winner


@pytest.mark.slow
@pytest.mark.parametrize("arguments", ["nodes=2, recover=Recovery()", "chain=3, recover=Recovery()"])
def test_a_paused_run_frees_its_nodes_and_does_not_come_back_by_itself(site, arguments):
    prepare(site, {"a": "2 1", "b": "1 3", "c": "crash"}, '"loss", rungs=[3]', arguments.replace("()", "(retries=0)"))
    site.manager()
    wait_until(lambda: not site.queue(states=LIVE))
    assert (trained(site), winner(site)) == (up_to(a=3, b=9), ("'b'", "3.0", "b 9"))
    claims = {name: len(list((site / f"alias/{name}/.uphill/run.1").glob("claim.*"))) for name in "ab"}
    assert claims == {"a": 1, "b": 2}
