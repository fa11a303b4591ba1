"""A gang's arguments, its id, and the request that follows from them."""

import random

import pytest

from sisyphus import engine, tk
from sisyphus.base.errors import UserError
from sisyphus.engines import HostsEngine, Partition, SlurmEngine
from sisyphus.job import created_jobs
from sisyphus.jobs import GangJob, Recovery, Unhashed, WorkerGroup
from sisyphus.jobs.gang.placement import lay_out, least_size, node_counts


def group(count=1, **more):
    return WorkerGroup(["work"], count, **more)


@pytest.fixture(autouse=True)
def forget_new_jobs():
    before = set(created_jobs)
    yield
    for job_id in set(created_jobs) - before:
        del created_jobs[job_id]


@pytest.fixture
def rqmt_on(monkeypatch):
    def rqmt(chosen, job):
        monkeypatch.setattr(engine, "_engine", chosen)
        (task,) = job.tasks()
        return task.rqmt()

    return rqmt


def shares(nodes, placement, **groups):
    layout = lay_out({"controller": group(), **groups}, nodes, placement)
    return [" ".join(f"{name}{number}" for name, number in share) for share in layout.shares]


def test_empty_first_spreads_each_group_and_allocated_first_keeps_it_together():
    assert shares(2, "empty_first", a=group(2), b=group(2)) == ["a0 b0", "a1 b1"]
    assert shares(2, "allocated_first", a=group(2), b=group(2)) == ["a0 a1", "b0 b1"]
    unequal = {"a": group(4, gpu=1, cpu=8), "b": group(4, gpu=1, cpu=2)}
    assert sorted(shares(2, "allocated_first", **unequal)) == ["a0 a1 a2 a3", "b0 b1 b2 b3"]


@pytest.mark.parametrize("placement", ["empty_first", "allocated_first"])
def test_the_largest_group_is_laid_out_evenly(placement):
    layout = lay_out({"controller": group(), "a": group(100_000, gpu=1)}, 12_500, placement)
    assert {len(share) for share in layout.shares} == {8}


def test_any_layout_has_each_worker_once_on_a_host_that_suits_it_and_has_room():
    chance = random.Random(0)
    for _ in range(200):
        lists = [[], [], "n[1-2]", "n[2-4]", "n5"] if chance.random() < 0.5 else [[]]
        groups = {"controller": group(gpu=chance.randint(0, 1))} | {
            name: group(chance.randint(1, 5), gpu=chance.randint(0, 2), cpu=chance.randint(1, 4), nodelist=hosts)
            for name, hosts in zip("abc", chance.choices(lists, k=3), strict=True)
        }
        nodes = chance.choice(node_counts(groups))
        layout = lay_out(groups, nodes, chance.choice(["empty_first", "allocated_first"]))
        everyone = [(name, number) for name in "abc" for number in range(groups[name].count)]
        assert sorted(worker for share in layout.shares for worker in share) == everyone
        assert len(layout.shares) == nodes
        assert all(least <= amount for least, amount in zip(least_size(groups, nodes), layout.size, strict=True))
        for rank, share in enumerate(layout.shares):
            members = [groups[name] for name, _ in share] + [groups["controller"]] * (rank == 0 or bool(layout.hosts))
            assert all(layout.hosts[rank] in one.nodelist for one in members if one.nodelist)
            for key, amount in layout.size._asdict().items():
                assert sum(getattr(one, key) for one in members) <= amount


def test_a_gang_takes_the_fewest_nodes_that_the_engine_has_room_on(rqmt_on):
    job = GangJob(group(), {"a": group(6, gpu=1, cpu=2, mem="10G"), "b": group(1, gpu=2)}, rqmt={"time": 3})
    roomy, tight = (SlurmEngine({}, partitions=[Partition("gpu", gpus_per_node=4, max_mem=mem)]) for mem in (100, 35))
    assert rqmt_on(roomy, job) == {"nodes": 2, "gpu": 4, "cpu": 8, "mem": 40, "time": 3}
    assert rqmt_on(tight, job)["nodes"] == 3
    assert rqmt_on(HostsEngine(hosts=["n[1-8] slots=2"]), job)["nodes"] == 4
    with pytest.raises(UserError, match=r"(?s)fits on no number of nodes.*nodes=8: .*gpu=2 needs 8 hosts with 2 slots"):
        rqmt_on(HostsEngine(hosts=["n[1-8]"]), job)
    job.nodes = 5
    assert rqmt_on(roomy, job)["nodes"] == 5


def test_the_hosts_of_the_groups_become_those_of_the_allocation(rqmt_on):
    hosts = HostsEngine(hosts=["n[1-8] slots=2"])
    named = GangJob(group(exclude="n2"), {"a": group(3, gpu=1, nodelist="n[1-4]"), "b": group(nodelist=["n7"])})
    assert rqmt_on(hosts, named)["nodelist"] == ["n1", "n7", "n3"]
    others = GangJob(group(exclude="n1"), {"c": group(exclude="n[2-3]")}, rqmt={"exclude": "n8"})
    assert rqmt_on(hosts, others)["exclude"] == ["n1", "n2", "n3", "n8"]


def test_the_id_depends_on_names_commands_counts_and_hashed_env_alone():
    plain = GangJob(group(), {"a": group(2), "b": group()})
    placed = {"b": group(image="x.sif", exclude="n1"), "a": group(2, cpu=4, gpu=1, mem=9)}
    assert GangJob(group(), placed, "empty_first", True, Recovery(), nodes=2, rqmt={"time": 9}) is plain
    others = [
        GangJob(WorkerGroup(["lead"]), {"a": group(2), "b": group()}),
        GangJob(group(), {"a": group(3), "b": group()}),
        GangJob(group(), {"a": group(2), "c": group()}),
        GangJob(group(), {"a": group(2), "b": WorkerGroup(["work", 1])}),
        GangJob(group(), {"a": group(2), "b": group(hashed_env={"A": 1})}),
    ]
    assert len({job.job_id() for job in (plain, *others)}) == 6


@pytest.mark.parametrize("twin", [group(env={"SEED": 2}), WorkerGroup(["work", Unhashed("--fast")])])
def test_a_sweep_over_what_is_not_hashed_is_an_error(twin):
    GangJob(group(), {"a": group()})
    with pytest.raises(UserError, match=r"construct the same job .* for 'a'"):
        GangJob(group(), {"a": twin})


def test_paths_in_a_group_are_dependencies():
    paths = data, variable, image = tk.Path("/lab/data"), tk.Path("/lab/variable"), tk.Path("/lab/image.sif")
    job = GangJob(group(), {"a": WorkerGroup(["work", data], env={"A": variable}, image=image)})
    assert job._sis_inputs == set(paths)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: WorkerGroup("python a.py"), "command must be a list"),
        (lambda: WorkerGroup([]), "command is empty"),
        (lambda: group(0), "count=0"),
        (lambda: group(gpu=0.5), "gpu=0.5"),
        (lambda: group(mem="much"), "mem='much'"),
        (lambda: group(env={"RANK": 1}), "sets RANK itself"),
        (lambda: group(nodelist="n[3-1]"), "not a list of hosts"),
        (lambda: GangJob(group(2), {"a": group()}), "needs one controller"),
        (lambda: GangJob(group(), [group()]), "needs its workers by name"),
        (lambda: GangJob(group(), {"../a": group()}), "cannot call a group '../a'"),
        (lambda: GangJob(group(), {"controller": group()}), "cannot call a group 'controller'"),
        (lambda: GangJob(group(), {"a": group()}, "spread"), "no placement 'spread'"),
        (lambda: GangJob(group(), {"a": group()}, nodes=3), "allow from 1 to 2"),
        (lambda: GangJob(group(), {"a": group()}, rqmt={"gpu": 1}), "Give gpu= to each WorkerGroup"),
        (lambda: GangJob(group(nodelist="n1"), {"a": group(nodelist="n2")}), "no host for 'a'"),
        (lambda: GangJob(group(), {"a": group(nodelist="n1"), "b": group(exclude="n1")}), "no host for 'b'"),
        (lambda: GangJob(group(), {"a": group(nodelist="n1")}, spare_nodes=1), "settles its hosts"),
    ],
)
def test_bad_arguments_are_refused_where_they_are_given(make, message):
    with pytest.raises(UserError, match=message):
        make()
