"""What Slurm is asked for, and which hosts are chosen, when a task has min_nodes."""

import logging

import pytest

from sisyphus.backend import Refused, Request, Resources, Submission
from sisyphus.backend.adapter import backend_of
from sisyphus.base import notices
from sisyphus.engines import Partition, SlurmEngine
from sisyphus.engines.hosts.pool import Demand, Host, place

SINFO = [b"n1 all* idle", b"n2 all* down*", b"n3 all* alloc", b"n4 all* idle"]


@pytest.fixture(autouse=True)
def fresh_warnings(monkeypatch):
    monkeypatch.setattr(notices, "_shown", set())


def slurm(partitions=()):
    engine = SlurmEngine(partitions=partitions)
    engine.system_call = lambda command, stdin: (SINFO, [], 0) if "--Node" in command else ([], [], 1)
    return backend_of(engine)


def placed(partitions=(), avoid=None, **rqmt):
    resources = Resources({"nodes": 3, "min_nodes": 2, "time": 1} | rqmt, avoid=avoid)
    return slurm(partitions).place(Request(resources, asked=resources, is_resumable=True, task_name="run")).resources


def command(resources, joins=False):
    return slurm().render(Submission("job.run", "run", [1], ["sis"], "engine", resources, joins=joins)).command


def test_slurm_gets_a_range_of_nodes_and_no_count_of_tasks(caplog):
    options = command(placed(spare_nodes=1))
    assert {"--nodes=2-4", "--no-kill"} <= set(options)
    assert not [option for option in options if option.startswith("--ntasks")]
    assert not caplog.records  # although a node is down


@pytest.mark.parametrize("option", ["-N3", "--ntasks=3", "-n 3", "--ntasks-per-node=1", "-G 6", "--gpus-per-task=2"])
def test_an_option_that_fixes_the_size_is_refused(option):
    with pytest.raises(Refused, match=f"sbatch_args has {option}, but with min_nodes the number of nodes varies"):
        placed(sbatch_args=option)


@pytest.mark.parametrize(
    ("rqmt", "complaint"),
    [
        ({"nodelist": "n1"}, "min_nodes=2, but may use only 1"),
        ({"sbatch_args": "-x n[1-3]"}, "min_nodes=2, but may use only 1"),
        ({"nodelist": "n1,n9"}, "its nodelist has n9"),
        ({"sbatch_args": "-w ./hosts"}, "not a file"),
        ({"multi_node_slots": 2}, "multi_node_slots beside min_nodes"),
    ],
)
def test_what_can_never_start_is_refused(rqmt, complaint):
    with pytest.raises(Refused, match=complaint):
        placed(**rqmt)


@pytest.mark.parametrize("rqmt", [{"nodelist": "n[1-3]"}, {"sbatch_args": "-w n[1-3]"}, {"sbatch_args": "-x n4"}])
def test_the_hosts_to_keep_off_are_in_the_one_key_that_a_joining_job_extends(rqmt):
    resources = placed(**rqmt)
    assert (resources.exclude, resources.nodelist, resources.get("sbatch_args", [])) == (("n4",), (), [])


def test_it_starts_short_rather_than_on_a_blamed_host():
    assert placed(avoid=["n1", "n4"]).avoid == ("n4",)


def test_a_partition_that_takes_all_nodes_is_preferred_and_otherwise_the_largest(caplog):
    small, medium, large = (Partition(f"p{count}", max_nodes=count) for count in (2, 3, 5))
    assert placed([small, medium, large], nodes=4)["partition"] == "p5"
    with caplog.at_level(logging.WARNING):
        capped = placed([small, medium], nodes=4, spare_nodes=1)
    assert (capped["partition"], capped.nodes, capped.spare_nodes) == ("p3", 3, 0)
    assert "wants 5 nodes, spares included, but partition p3 has room for only 3" in caplog.text
    with pytest.raises(Refused, match="nodes=3 is more than its 2"):
        placed([small], nodes=4, min_nodes=3)


def test_a_joining_job_neither_waits_nor_comes_back_nor_mails():
    resources = placed(mail_user="me", sbatch_args="-b now+1hour --deadline 2100-01-01 -d afterok:1 --requeue -C fast")
    first, joining = (command(resources | {"requeue": False}, joins) for joins in (False, True))
    assert {"-b", "--deadline", "-d", "--requeue", "--mail-user=me"} <= set(first) - set(joining)
    assert joining[-2:] == ["-C", "fast"]


@pytest.mark.parametrize(
    ("taken", "avoid", "chosen"), [("", "", "abc"), ("ab", "", "cd"), ("abc", "", ""), ("", "ab", "cd")]
)
def test_hosts_gives_as_many_as_are_free_and_welcome(taken, avoid, chosen):
    demand = Demand(2, 1, avoid=frozenset(avoid), optional=1)
    places = place([Host(name) for name in "abcd"], dict.fromkeys(taken, (0,)), demand)
    assert "".join(one.host for one in places or ()) == chosen
