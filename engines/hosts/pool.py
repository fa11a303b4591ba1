"""The hosts that an engine may use: how they are listed, which are in trouble, and which a task gets."""

import functools
import ipaddress
import logging
import math
import os
import re
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from sisyphus import global_settings as gs
from sisyphus.base import notices
from sisyphus.base.errors import BadValue, excerpt
from sisyphus.base.filesystem import read_handwritten
from sisyphus.base.hostlist import TooLarge, expand_hosts, named_hosts
from sisyphus.base.units import MOST_HOSTS
from sisyphus.engines.spool.entries import HostSlots

_BROKEN_FOR_S = 600
_MOST_SLOTS = 4096
_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_USER = re.compile(r"\w[\w.@-]*", re.ASCII)
_FORMS = "Write one host on a line, as in: node1, node1 slots=4, node1:4, node[01-04] or user@node1."


class Host(NamedTuple):
    name: str
    slots: int = 1
    user: str | None = None


class HostPool:
    def __init__(self, hostfile: Any, hosts: Iterable[str] | str | None, include: Any, exclude: Any) -> None:
        if (hostfile is None) == (hosts is None) or not isinstance(hostfile, str | os.PathLike | None):
            raise BadValue('HostsEngine needs either hostfile="FILE" or hosts=["node1", "node2 slots=4"], not both.')
        self._file = None if hostfile is None else os.path.join(gs.BASE_DIR, os.path.expanduser(hostfile))
        self._listed = parse_hosts(hosts.splitlines() if isinstance(hosts, str) else map(str, hosts or ()), "Host")
        self._include = set(named_hosts(include, "include"))
        self._exclude = set(named_hosts(exclude, "exclude"))
        self.unreachable: dict[str, str] = {}  # with the reason
        self._try_at: dict[str, float] = {}
        self._broken_until: dict[str, float] = {}

    @functools.cached_property
    def hosts(self) -> list[Host]:
        """Read when first needed, which in a worker is never."""
        return self._read()

    def read_again(self) -> None:
        try:
            self.hosts = self._read()
        except BadValue as error:
            notices.warn("host file", f"The hosts stay as they were. {error}", where="")

    def _read(self) -> list[Host]:
        hosts = self._listed if self._file is None else read_hostfile(self._file)
        source, names = self._file or "the list of hosts", {host.name for host in hosts}
        if unknown := ", ".join(sorted(self._include - names)):
            raise BadValue(f"HostsEngine's include has {unknown}, but {source} does not. Correct one of them.")
        if unknown := ", ".join(sorted(self._exclude - names)):
            notices.warn("unknown host", f"HostsEngine's exclude has {unknown}, but {source} does not.", where="")
        chosen = [host for host in hosts if host.name in (self._include or names) and host.name not in self._exclude]
        if not chosen:
            raise BadValue(f"HostsEngine has no host: {source} names none with a slot that is not excluded. Add one.")
        return chosen

    @property
    def reachable(self) -> list[Host]:
        return [host for host in self.hosts if host.name not in self.unreachable]

    @property
    def broken(self) -> frozenset[str]:
        """Those that lately answered, but could not start a worker."""
        return frozenset(name for name, until in self._broken_until.items() if time.monotonic() < until)

    def set_aside(self, name: str, reason: str) -> None:
        if name not in self.unreachable:
            logging.warning("%s cannot be reached, and is set aside until it answers: %s", name, reason)
        self.unreachable[name] = reason
        self._try_at[name] = time.monotonic() + gs.WAIT_PERIOD_BETWEEN_CHECKS

    def note_broken(self, name: str, reason: str) -> None:
        if name not in self.broken:
            logging.warning("%s cannot start a worker, and is used only if no other host will do: %s", name, reason)
        self._broken_until[name] = time.monotonic() + _BROKEN_FOR_S

    def take_back(self, name: str) -> None:
        if self.unreachable.pop(name, None) is not None:
            logging.info("%s answers again.", name)

    def due_for_a_try(self) -> list[Host]:
        """Each is returned once, until it is set aside anew."""
        due = [h for h in self.hosts if h.name in self.unreachable and self._try_at[h.name] <= time.monotonic()]
        self._try_at |= {host.name: math.inf for host in due}
        return due


class Demand(NamedTuple):
    workers: int  # the fewest with which it starts, each on a host of its own
    slots: int  # on each
    only: frozenset[str] = frozenset()
    never: frozenset[str] = frozenset()
    avoid: frozenset[str] = frozenset()
    optional: int = 0  # further workers, as far as hosts are free


def suitable(hosts: Sequence[Host], demand: Demand, without: Collection[str] = ()) -> list[Host]:
    """The hosts that could take a worker if they were idle."""
    return [
        host
        for host in hosts
        if host.slots >= demand.slots
        and (not demand.only or host.name in demand.only)
        and host.name not in demand.never
        and host.name not in without
    ]


def place(hosts: Sequence[Host], taken: Mapping[str, Collection[int]], demand: Demand) -> list[HostSlots] | None:
    """None if it has to wait. It waits for busy hosts rather than use one that it should avoid."""
    candidates = suitable(hosts, demand)
    welcome = [host for host in candidates if host.name not in demand.avoid]
    free = {
        host.name: [slot for slot in range(host.slots) if slot not in taken.get(host.name, ())]
        for host in (welcome if len(welcome) >= demand.workers else candidates)
    }
    # The fullest first, which keeps whole hosts free for the tasks that need them.
    order = sorted(free, key=lambda name: (name in demand.avoid, len(free[name])))
    chosen = [name for name in order if len(free[name]) >= demand.slots][: demand.workers + demand.optional]
    return [HostSlots(name, free[name][: demand.slots]) for name in chosen] if len(chosen) >= demand.workers else None


def read_hostfile(path: str) -> list[Host]:
    """As people, Open MPI, MPICH and DeepSpeed write them."""
    try:
        text = read_handwritten(path)
    except OSError as error:
        raise BadValue(f"The host file {path} cannot be read: {error.strerror}. Check that file.") from None
    return parse_hosts(text.split("\n"), f"{path}, line")


def parse_hosts(lines: Iterable[str], source: str) -> list[Host]:
    """The slots of a host that is named several times add up, as for MPI."""
    hosts: dict[str, Host] = {}
    named = 0
    for number, line in enumerate(lines, 1):
        try:
            on_line = _parse_line(line)
            if (named := named + len(on_line)) > MOST_HOSTS:
                raise TooLarge(f"with this one, more than {MOST_HOSTS} hosts are named. Check the ranges.")
            for host in on_line:
                earlier = hosts.get(host.name)
                if earlier is not None and earlier.user != host.user:
                    raise ValueError(f"{host.name} was named before, with another user")
                hosts[host.name] = host if earlier is None else host._replace(slots=earlier.slots + host.slots)
                if hosts[host.name].slots > _MOST_SLOTS:
                    raise TooLarge(f"with this one, {host.name} has more than {_MOST_SLOTS} slots. Give it fewer.")
        except TooLarge as fault:
            raise BadValue(f"{source} {number}: {fault}") from None
        except ValueError as fault:
            raise BadValue(f"{source} {number}: cannot read {excerpt(line.strip())}: {fault}. {_FORMS}") from None
    return [host for host in hosts.values() if host.slots]


def _parse_line(line: str) -> list[Host]:
    words = re.sub(" ?([=,]) ?", r"\1", " ".join(line.partition("#")[0].split())).split()
    if not words:
        return []
    user, has_user, names = words[0].rpartition("@")
    if has_user and not _USER.fullmatch(user):
        raise ValueError(f"{excerpt(user)} is not a user's name")
    if _is_ipv6(names):
        return [Host(names, _slots(words[1:]), user or None)]
    names, has_count, count = names.partition(":")
    slots = _slots([f"slots={count}", *words[1:]] if has_count else words[1:])
    try:
        expanded = expand_hosts(names)
    except TooLarge:
        raise
    except BadValue:
        expanded = [names]
    for name in expanded:
        if not _NAME.fullmatch(name):
            raise ValueError(f"{excerpt(name)} is neither a host's name nor a range of them")
    if len(expanded) > 1 and any(name.isdigit() or name.lower() == "slots" for name in expanded):
        raise ValueError("a comma separates hosts, not a host from its slots")
    return [Host(name, slots, user or None) for name in expanded]


def _slots(words: list[str]) -> int:
    given: dict[str, int] = {}
    for word in words:
        key, _, value = (f"slots={word}" if word.isdigit() else word).lower().partition("=")
        key = key.replace("-", "_")
        if key not in ("slots", "max_slots"):
            raise ValueError(f"{excerpt(word)} is not understood")
        if key in given:
            raise ValueError("it gives the slots twice")
        if not re.fullmatch(r"[0-9]{1,9}", value) or int(value) > _MOST_SLOTS:
            raise ValueError(f"{excerpt(value)} is not a number of slots from 0 to {_MOST_SLOTS}")
        given[key] = int(value)
    return given.get("slots", given.get("max_slots", 1))


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True
