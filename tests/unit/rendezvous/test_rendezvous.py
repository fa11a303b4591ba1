"""The registry, leases and addresses, with the clock in the test's hands."""

import builtins
import errno
import fcntl
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
from support.harness import wait_until

from sisyphus.base.errors import BadValue
from sisyphus.base.process import Lease, ProcessId
from sisyphus.base.units import port_range
from sisyphus.rendezvous.addresses import (
    Network,
    NoFreePort,
    candidates,
    interface_towards,
    master_address,
    reserve_port,
)
from sisyphus.rendezvous.master import Rules
from sisyphus.rendezvous.registry_gang import RegistryGang
from sisyphus.store.gang_files import NodeEntry, RegistryFiles
from sisyphus.store.records import Cause, Outcome
from sisyphus.store.task_files import TaskFiles

TIMEOUT_S = 30
SUCCESS = Outcome(Cause.SUCCEEDED)


def watch(lease, value, times, can_write=True):
    for now in times:
        lease.observe(value, now, can_write)
    return lease.expired


def test_a_lease_runs_out_exactly_when_its_value_has_stood_still_for_the_timeout():
    lease = Lease(TIMEOUT_S)
    assert not watch(lease, 7, range(1000, 1030))
    assert watch(lease, 7, [1030])


def test_any_change_renews_a_lease_even_a_counter_that_starts_over():
    lease = Lease(TIMEOUT_S)
    assert not watch(lease, 7, range(30))
    assert not watch(lease, 0, range(30, 60))


def test_a_lease_on_something_that_never_appears_runs_out():
    assert watch(Lease(TIMEOUT_S), None, range(31))


def test_an_observer_that_was_stalled_does_not_blame_the_observed():
    lease = Lease(TIMEOUT_S)
    assert not watch(lease, 7, [0, 1, 600, 601])
    assert watch(lease, 7, range(602, 632))


def test_a_lease_stands_still_while_the_observer_cannot_write():
    lease = Lease(TIMEOUT_S)
    assert not watch(lease, 7, range(600), can_write=False)
    assert not watch(lease, 7, range(600, 620))


@pytest.mark.parametrize(
    ("own", "others", "expected"),
    [
        pytest.param(["10.0.0.1/24"], [], "127.0.0.1", id="one host"),
        pytest.param(["10.0.0.1/24"], [["10.0.0.1/24"]], "127.0.0.1", id="two containers on one host"),
        pytest.param(["10.0.0.1/24"], [["10.0.0.1/24"], ["10.0.0.2/24"]], "10.0.0.1", id="those and another host"),
        pytest.param(["172.17.0.1/16", "10.0.0.1/24"], [["172.17.0.1/16", "10.0.0.2/24"]], "10.0.0.1", id="bridge"),
        pytest.param(["10.0.0.1/24"], [["10.0.9.2/24"]], "10.0.0.1", id="routed"),
        pytest.param(
            ["169.254.3.1/16", "10.0.0.1/24"], [["169.254.3.2/16", "10.0.9.2/24"]], "10.0.0.1", id="link-local"
        ),
        pytest.param(
            ["192.168.1.1/24", "10.0.0.1/24"],
            [["192.168.1.2/24", "10.0.0.2/24"], ["10.0.0.3/24"]],
            "10.0.0.1",
            id="the network that most share",
        ),
    ],
)
def test_of_the_addresses_that_answer_the_master_publishes_the_best(own, others, expected):
    assert master_address(own, [(theirs, candidates(own, theirs)) for theirs in others]) == expected


def test_an_address_that_does_not_answer_is_passed_over_however_near_it_looks():
    other = (["192.168.1.2/24", "10.0.9.2/24"], ["10.0.0.1"])
    assert master_address(["192.168.1.1/24", "10.0.0.1/24"], [other]) == "10.0.0.1"


def test_of_two_ethernets_the_faster_is_chosen(monkeypatch):
    links = {"eno1": ("10.0.0.1", 1000), "ens5": ("10.1.0.1", 100_000)}
    addresses = {
        name: [SimpleNamespace(family=socket.AF_INET, address=address, netmask="255.255.255.0")]
        for name, (address, _) in links.items()
    }
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: addresses)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: {n: SimpleNamespace(speed=s) for n, (_, s) in links.items()})
    other = (["10.0.0.2/24", "10.1.0.2/24"], ["10.0.0.1", "10.1.0.1"])
    assert master_address(["10.0.0.1/24", "10.1.0.1/24"], [other]) == "10.1.0.1"


@pytest.mark.parametrize(("expected_master", "reached"), [("this", ["127.0.0.1"]), ("that", [])])
def test_a_probe_knows_its_master_from_a_stranger(expected_master, reached):
    master, node = Network(None), Network(None)
    node.start_probe(expected_master, ["127.0.0.1"], master.open_beacon("this"), deadline=1)

    def result():
        master.answer_calls()
        return [found] if (found := node.probe_result(0)) is not None else None

    assert wait_until(result) == [reached]
    master.close()


def test_two_masters_never_share_a_port_of_the_range():
    with reserve_port() as first, pytest.raises(NoFreePort, match="MASTER_PORT_RANGE"):
        port = first.getsockname()[1]
        reserve_port(range(port, port + 1))


def test_a_port_range_is_read_as_people_write_it():
    assert {port_range(one) for one in [(2000, 2009), [2000, 2009], "2000 - 2009", range(2000, 2010)]} == {
        range(2000, 2010)
    }
    for bad in [2000, (2009, 2000), (1, 70000), "2000:2009", (2000, 2000)]:
        with pytest.raises(BadValue, match="MASTER_PORT_RANGE"):
            port_range(bad)


def test_the_interface_follows_the_route():
    assert interface_towards("127.0.0.1") in ("lo", "lo0")


def test_a_reserved_port_is_free_for_rank_0_and_for_nobody_who_just_binds():
    with reserve_port() as holder, socket.socket() as stranger:
        address = ("127.0.0.1", holder.getsockname()[1])
        with pytest.raises(OSError, match="in use"):
            stranger.bind(address)
        socket.create_server(address).close()


@pytest.fixture
def join(tmp_path):
    """Adds a node to the registry in tmp_path."""
    gangs = []
    (tmp_path / ".uphill/run.1").mkdir(parents=True)

    def add(n_nodes, spares=0, expected_hosts=()):
        files = RegistryFiles(TaskFiles(str(tmp_path), "run", 1), 1)
        entry = NodeEntry(os.urandom(8).hex(), ProcessId.own(), [], "")
        gang = RegistryGang(
            files, entry, Rules([n_nodes], n_nodes + spares, TIMEOUT_S, 100, expected_hosts), Network(None)
        )
        gangs.append(gang)
        gang.advance(0)
        return gang

    yield add
    for gang in gangs:
        gang.close()


def advance(gangs, times):
    for now in times:
        for gang in gangs:
            gang.advance(now)


def ranks(gangs):
    return [gang.latest and gang.latest.node_rank for gang in gangs]


def ends(gangs):
    return [gang.latest.end for gang in gangs]


@pytest.fixture
def trio(join):
    gangs = [join(3) for _ in range(3)]
    advance(gangs, [0, 0])
    return sorted(gangs, key=lambda gang: gang.latest.node_rank)


@pytest.mark.parametrize("repeat", range(5))
def test_eight_nodes_that_register_at_once_elect_one_master_without_locks(join, tmp_path, monkeypatch, repeat):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    for name in ("flock", "lockf"):
        monkeypatch.setattr(fcntl, name, no_locks)
    all_saw_no_master, link = threading.Barrier(8), os.link

    def contested_link(source, target):
        if target.endswith("/master"):
            all_saw_no_master.wait(60)
        link(source, target)

    monkeypatch.setattr(os, "link", contested_link)
    with ThreadPoolExecutor(8) as pool:
        gangs = list(pool.map(join, [8] * 8))
    advance(gangs, [0, 0])
    assert sorted(ranks(gangs)) == list(range(8))
    assert all(gang.latest.roster == gangs[0].latest.roster for gang in gangs)
    assert {gang.master_id for gang in gangs} == {gangs[0].latest.roster.ids[0]}


def test_a_node_killed_while_writing_its_entry_does_not_count(join, tmp_path, monkeypatch):
    first = join(2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "unlink", lambda path: os.truncate(path, 20))
        patch.setattr(os, "replace", lambda *_: signal_arrives())
        join(2)
    assert len(os.listdir(tmp_path / ".uphill/run.1/nodes.1")) == 2  # the master's entry and the torso
    advance([first], range(10))
    assert first.latest is None
    second = join(2)
    advance([first, second], [10])
    assert ranks([first, second]) == [0, 1]


def signal_arrives():
    raise KeyboardInterrupt


def test_a_stale_handle_means_neither_absent_nor_failed(trio, monkeypatch):
    real_open, opened = builtins.open, []

    def stale_twice(path, mode="r", **options):
        if mode == "rb" and "/node." in str(path):
            opened.append(path)
            if len(opened) % 3:
                raise OSError(errno.ESTALE, "Stale file handle")
        return real_open(path, mode, **options)

    for gang in trio:
        gang.report_success()
    monkeypatch.setattr(builtins, "open", stale_twice)
    trio[0].advance(1)
    assert (trio[0].latest.end, len(opened)) == (SUCCESS, 6)


def test_all_who_came_learn_who_is_missing(join):
    here = os.uname().nodename
    gangs = [join(4, expected_hosts=[here, "n4.example.org"]) for _ in range(3)]
    advance(gangs, range(99))
    assert [gang.obstacle for gang in gangs] == [None] * 3
    advance(gangs, range(99, 103))
    for gang in gangs:
        came = f"only 3 of 4 nodes met in time (came: {here}, {here}, {here}; missing: n4.example.org)"
        assert came in gang.obstacle.detail


def test_a_master_that_falls_silent_before_all_have_met_ends_the_wait(join):
    _, other = join(3), join(3)
    advance([other], range(33))
    assert "was lost before all nodes had met" in other.obstacle.detail
    assert other.all_stopped is not None


def test_a_surplus_node_gets_no_rank(trio, join):
    late = join(3)
    assert (late.latest.roster, late.latest.node_rank) == (trio[0].latest.roster, None)


def test_only_the_success_of_every_node_is_a_success(trio):
    for gang in trio:
        advance(trio, range(100))
        assert gang.latest.end is None
        gang.report_success()
    advance(trio, [100])
    assert ends(trio) == [SUCCESS] * 3


def test_the_first_failure_stands_and_the_master_gives_the_verdict_once_all_have_stopped(trio):
    first = Outcome(Cause.FAILED, "first")
    trio[2].report_failure(first)
    trio[0].report_failure(Outcome(Cause.FAILED, "second"))
    for gang in trio:
        advance(trio, [1, 1])
        assert not any(one.all_stopped for one in trio)
        gang.confirm_stop()
    advance(trio, [2])
    assert ends(trio) == [first] * 3
    assert [gang.all_stopped and gang.all_stopped.outcome for gang in trio] == [first, None, None]


@pytest.mark.parametrize("silent", [0, 2], ids=["master", "other"])
def test_a_silent_node_is_lost_after_the_timeout_and_a_survivor_gives_the_verdict(trio, silent):
    survivors = [gang for gang in trio if gang is not trio[silent]]
    advance(survivors, range(1, 29))
    assert survivors[0].latest.end is None
    advance(survivors, range(29, 33))
    for gang in survivors:
        assert (gang.latest.end.cause, gang.latest.end.detail[:6]) == (Cause.LOST, f"node {silent}")
        gang.confirm_stop()
    advance(survivors, [33])
    assert [gang.all_stopped.outcome for gang in survivors if gang.all_stopped] == [survivors[0].obstacle]


def test_a_failure_that_a_dead_node_has_caused_counts_as_its_loss(trio):
    trio[1].report_failure(Outcome(Cause.FAILED, "timed out waiting for rank 2"))
    advance(trio[:2], [1])
    for gang in trio[:2]:
        gang.confirm_stop()
    advance(trio[:2], range(2, 35))
    assert (trio[0].all_stopped.outcome.cause, trio[0].all_stopped.outcome.detail[:6]) == (Cause.LOST, "node 2")


def test_a_dropped_node_that_comes_back_writes_nothing(join, tmp_path):
    master, sleeper = join(2, spares=1), join(2, spares=1)
    advance([master, sleeper], [0])
    spare = join(2, spares=1)
    advance([master, spare], range(33))
    master.confirm_stop()
    advance([master], [33])
    master.allow_restart()
    advance([master, spare], [34])
    assert (ranks([master, spare]), spare.latest.restarts) == ([0, 1], 1)

    def files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    before = files()
    sleeper.report_failure(Outcome(Cause.FAILED, "its peer is gone"))
    advance([sleeper], range(35, 50))
    sleeper.confirm_stop()
    assert sleeper.is_presumed_dead
    assert files() == before


def test_a_file_server_that_takes_no_writes_for_minutes_ends_nothing(trio, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", refuse)
        advance(trio, range(1, 300))
    advance(trio, range(300, 400))
    assert ends(trio) == [None] * 3
