"""What the hosts engine decides without reaching a host. tests/cluster has the rest."""

import pytest

from sisyphus.engines import HostsEngine
from sisyphus.engines.hosts.pool import Demand, Host, place, read_hostfile
from sisyphus.engines.hosts.runners import Runner
from sisyphus.engines.spool.entries import HostSlots


def read(tmp_path, content):
    (tmp_path / "hosts").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_hostfile(str(tmp_path / "hosts"))


@pytest.mark.parametrize(
    ("line", "hosts"),
    [
        ("a", [Host("a")]),
        ("a slots=4", [Host("a", 4)]),
        ("  a\tSlots = 4  # the big one", [Host("a", 4)]),
        ("a:4", [Host("a", 4)]),
        ("a 4", [Host("a", 4)]),
        ("a slots=2 max-slots=8", [Host("a", 2)]),
        ("n[09-10]:2", [Host("n09", 2), Host("n10", 2)]),
        ("a, b slots=2", [Host("a", 2), Host("b", 2)]),
        ("me@10.0.0.1:2", [Host("10.0.0.1", 2, "me")]),
        ("fd00::4 slots=2", [Host("fd00::4", 2)]),
        ("a\nb\na", [Host("a", 2), Host("b")]),
        ("a slots=0\nb", [Host("b")]),
    ],
)
def test_the_forms_of_a_host_files_line(tmp_path, line, hosts):
    assert read(tmp_path, line) == hosts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_host_file_from_any_editor(tmp_path, encoding, newline):
    text = newline.join(["a\tslots=2", "", "# Büro", "b"])
    assert read(tmp_path, text.encode(encoding)) == [Host("a", 2), Host("b")]


@pytest.mark.parametrize(
    "line",
    ["b slots=x", "b slots=-1", "b slot=2", "b:", "b:2 slots=3", "b c", "b,4", "n[4-1]", "n[1-", "-v", "b;c", "you@a"],
)
def test_a_bad_line_is_named_by_number(tmp_path, line):
    with pytest.raises(ValueError, match="line 3: cannot read") as error:
        read(tmp_path, f"a\n\n{line}\n")
    assert repr(line) in str(error.value)


def test_include_and_exclude_narrow_the_pool():
    engine = HostsEngine(hosts=["n[1-2]:8", "n3:4", "n4:2"], include="n[2-4]", exclude=["n3"])
    assert [engine.gpus_per_node(nodes) for nodes in (1, 2, 3)] == [8, 2, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either hostfile"),
        ({"hostfile": "/no/such/hosts"}, "/no/such/hosts cannot be read"),
        ({"hosts": ["a"], "runner": "rsh"}, "ssh, pdsh, mpirun"),
        ({"hosts": ["a"], "include": ["b"]}, "include has b"),
        ({"hosts": ["a"], "exclude": ["a"]}, "has no host"),
    ],
)
def test_a_pool_that_makes_no_sense_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        HostsEngine(**arguments).gpus_per_node()


POOL = [Host("a", 4), Host("b", 4), Host("c", 2)]


def test_the_nodes_of_a_task_get_distinct_hosts_and_leave_whole_ones_free():
    assert place(POOL, {"b": {0, 2}}, Demand(2, 2)) == [HostSlots("b", [1, 3]), HostSlots("c", [0, 1])]
    assert place(POOL, {"b": {0}}, Demand(2, 4)) is None


def test_a_host_to_avoid_is_used_only_if_the_pool_has_no_other():
    avoid = frozenset("c")
    assert place(POOL, {"a": range(4)}, Demand(2, 1, avoid=avoid)) is None
    assert [one.host for one in place(POOL, {}, Demand(3, 1, avoid=avoid))] == ["a", "b", "c"]


def test_mpirun_binds_only_if_asked():
    assert "--bind-to none" in " ".join(Runner("mpirun", []).render(Host("a"), ["true"]).argv)
    assert "none" not in Runner("mpirun", "--bind-to socket").render(Host("a"), ["true"]).argv
