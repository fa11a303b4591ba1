"""Trainings that shrink and grow on the test bed. Each node of theirs fills a host, so no joiner has room beside it."""

import contextlib
import os

from support.harness import wait_until
from support.hosts_site import HostsSite
from support.ray_site import RaySite
from support.signal_lab import LIVE
from support.slurm_site import SlurmSite, cluster, node_state, restore
from support.training_lab import told

HOSTS = {"node1", "node2", "node3"}


def configure(site, more=""):
    """Returns the requirements that fill a host."""
    site.settings(f"HEARTBEAT_TIMEOUT = 8\n{more}")
    if isinstance(site, RaySite):
        site.await_idle_cluster(clear=True)
        return {"cpu": 4}
    if isinstance(site, HostsSite):
        site.write("hosts", "node[1-3]\n")
        return {}
    wait_until(lambda: {node_state(host) for host in HOSTS} <= {"idle", "alloc"})  # an earlier job may still be ending
    return {"cpu": 16, "time": 1}


def ranks_of(site, run):
    return [told(site, f"{run}.{rank}") for rank in range(int(told(site, f"{run}.0")["WORLD_SIZE"]))]


def hosts_of(ranks):
    return {rank["host"] for rank in ranks}


def has_asked_for_nodes(site):
    return any(name.startswith("join.") for name in os.listdir(site.job("TrainingJob") / ".uphill/run.1"))


@contextlib.contextmanager
def without(*hosts):
    """Their power is cut meanwhile."""
    for host in hosts:
        cluster("kill-node", host)
    try:
        yield
    finally:
        for host in hosts:
            restore("kill-node", host)


def await_nothing_left(site):
    if isinstance(site, SlurmSite):
        wait_until(lambda: not site.queue(states=LIVE))
    elif isinstance(site, RaySite):
        site.await_idle_cluster()
    else:
        wait_until(lambda: not site.bookings())
