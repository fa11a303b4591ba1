"""Reads host files as people, Open MPI, MPICH and DeepSpeed write them."""

import ipaddress
import re
from collections.abc import Iterable
from typing import NamedTuple

from sisyphus.base.errors import BadValue, excerpt
from sisyphus.base.hostlist import TooLarge, expand_hosts
from sisyphus.base.limits import MOST_HOSTS
from sisyphus.engines.text_file import read_text

_MOST_SLOTS = 4096
_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_USER = re.compile(r"\w[\w.@-]*", re.ASCII)
_FORMS = "Write one host on a line, as in: node1, node1 slots=4, node1:4, node[01-04] or user@node1."


class Host(NamedTuple):
    name: str
    slots: int = 1
    user: str | None = None


def read_hostfile(path: str) -> list[Host]:
    try:
        text = read_text(path)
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
