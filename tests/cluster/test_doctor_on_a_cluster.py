"""`sis doctor` against the real schedulers and hosts."""

import re
import signal

from support.doctor_lab import findings, has
from support.harness import wait_until


def test_true_partitions_pass_and_two_slurm_nodes_meet(site):
    found = findings(site, "--partition", "gpu-24g")
    assert sum(line.startswith("Engine ok: Partition") for line in found) == 4
    assert not has(found, "Engine warning: Partition", "") and not has(found, "Filesystem warning", "")
    assert re.match(r"Rendezvous ok: node\d and node\d met, and talked over 10\.77\.0\.\d \(eth0\)", found[-1])
    assert site.queue("%P") == ["gpu-24g"]


def test_each_wrong_declaration_of_a_partition_is_named(site):
    partitions = """
        PARTITIONS = [
            Partition("gpu-40g"),
            Partition("gpu-80g", gpus_per_node=8, max_time=48),
            Partition("gpu-24g", gpus_per_node=4),
            Partition("gpu-11g", gpus_per_node=4, max_time=168, sbatch_args=["--constraint=absent"]),
        ]
    """
    site.settings(partitions)
    found = findings(site, status=1)
    assert has(found, "Engine error", "gpu-40g does not exist")
    assert has(found, "Engine error", "Write gpus_per_node=4") and has(found, "Engine error", "Write max_time=24")
    assert has(found, "Engine warning: Partition gpu-24g", "Write max_time=168")
    assert has(found, "Engine error: Slurm would refuse a job in partition gpu-11g", "feature")
    assert site.queue() == []


def test_ctrl_c_takes_the_waiting_probe_out_of_the_queue(site):
    site.settings('PARTITIONS = [Partition("cpu", max_time=168, sbatch_args=["--begin=now+1hour"])]')
    doctor = site.start("doctor", "--rendezvous")
    wait_until(site.submit_logs)
    doctor.process.send_signal(signal.SIGINT)
    doctor.wait(130)
    assert site.queue("%T") == ["CANCELLED"]


def test_each_host_is_asked_and_two_meet(hosts):
    hosts.write("hosts", "node[1-2]\nnode3\n")
    hosts.stage("ssh", 'case "$*" in *node3*) exec "$REAL" -p 1 "$@";; esac; exec "$REAL" "$@"')
    found = findings(hosts, "--rendezvous")
    assert has(found, "Engine ok", "seen on node1, node2.") and has(found, "Engine warning: node3", "refused")
    assert has(found, "Rendezvous ok", "met")


def test_grid_engines_queues_are_compared_and_tried(sge_site):
    assert sum(line.startswith("Engine ok: Partition") for line in findings(sge_site)) == 2
    settings = """
        ENGINE_ARGUMENTS = {}
        PARTITIONS = [Partition("no.q"), Partition("short.q", max_time=48), Partition("all.q", qsub_args="-l gpu=9")]
    """
    sge_site.settings(settings)
    found = findings(sge_site, status=1)
    assert has(found, "Engine error", "no.q does not exist") and has(found, "Engine error", "Write max_time=24")
    assert has(found, "Engine error", "would refuse a job in partition all.q")
    assert has(found, "Engine warning", "nodes_pe='nodes'") and sge_site.shown() == {}


def test_ray_is_asked_and_two_of_its_nodes_meet(ray):
    found = findings(ray, "--rendezvous")
    assert has(found, "Engine ok", "Ray at 10.77.0.100:6379 answers") and has(found, "Rendezvous ok", "met")


def test_a_partition_is_tried_despite_a_warning(site):
    site.settings('PARTITIONS = [Partition("cpu", sbatch_args=["--constraint=absent"])]')
    found = findings(site, status=1)
    assert has(found, "Engine warning: Partition cpu", "Write max_time")
    assert has(found, "Engine error: Slurm would refuse a job in partition cpu", "feature")
