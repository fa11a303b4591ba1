"""Standbys on real hosts, whose workers have variables of their own."""

import pytest
from support.harness import wait_until
from support.signal_lab import OTHERS_WAIT_FOR_MASTER
from support.slurm_site import cluster, restore, slurm
from support.training_lab import log, prepare, release, told

SCRIPT = "import numpy; save(1); meet(); wait_for('end') if RUN else forever()"
HAVE_NUMPY = "grep -l _multiarray_umath /proc/[0-9]*/maps 2>/dev/null | wc -l"


@pytest.mark.slow
@pytest.mark.disruptive
@pytest.mark.bad_network
def test_a_spare_that_replaces_slurms_batch_host_starts_warm(site):
    site.settings("HEARTBEAT_TIMEOUT = 6" + OTHERS_WAIT_FOR_MASTER.format(master="node1"))
    prepare(site, "nodes=2, spare_nodes=1, recover=Recovery(standby=True)", SCRIPT)
    manager = site.start_manager()
    (spare,) = {"node1", "node2", "node3"} - {told(site, f"0.{rank}")["host"] for rank in (0, 1)}
    wait_until(lambda: int(slurm("ssh", spare, HAVE_NUMPY)) == 1, 120)
    cluster("kill-node", "node1")
    try:
        assert spare in {told(site, f"1.{rank}")["host"] for rank in (0, 1)}
    finally:
        restore("kill-node", "node1")
    release(site, "end")
    manager.wait()
    for rank in (0, 1):
        assert "Warm start: its standby had imported" in log(site, f".rank{rank}")
    wait_until(lambda: "train.py" not in slurm("ssh", spare, "ps -eo args"))
