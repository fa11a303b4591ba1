"""Reads host files as people, Open MPI, MPICH and DeepSpeed write them."""

import codecs
import ipaddress
import re
from collections.abc import Iterable
from typing import NamedTuple

from sisyphus._errors import BadValue
from sisyphus.rendezvous._hostlist import expand_hosts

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
        with open(path, "rb") as file:
            data = file.read()
    except OSError as error:
        raise BadValue(f"The host file {path} cannot be read: {error.strerror}. Check its path.") from None
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell writes
    text = data.decode("utf-16" if is_wide else "utf-8", errors="replace")
    return parse_hosts(re.split(r"\r\n?|\n", text), f"{path}, line")


def parse_hosts(lines: Iterable[str], source: str) -> list[Host]:
    """The slots of a host that is named several times add up, as for MPI."""
    hosts: dict[str, Host] = {}
    for number, line in enumerate(lines, 1):
        try:
            for host in _parse_line(line):
                earlier = hosts.get(host.name, host._replace(slots=0))
                if earlier.user != host.user:
                    raise ValueError(f"{host.name} was named before, with another user")
                hosts[host.name] = host._replace(slots=earlier.slots + host.slots)
        except ValueError as fault:
            raise BadValue(f"{source} {number}: cannot read {line.strip()!r}: {fault}. {_FORMS}") from None
    return [host for host in hosts.values() if host.slots]


def _parse_line(line: str) -> list[Host]:
    text = line.replace("\ufeff", "").partition("#")[0]  # files that were joined have several byte-order marks
    words = re.sub(r"\s*([=,])\s*", r"\1", text).split()
    if not words:
        return []
    user, has_user, names = words[0].rpartition("@")
    if has_user and not _USER.fullmatch(user):
        raise ValueError(f"{user!r} is not a user's name")
    if _is_ipv6(names):
        return [Host(names, _slots(words[1:]), user or None)]
    names, has_count, count = names.partition(":")
    slots = _slots([f"slots={count}", *words[1:]] if has_count else words[1:])
    try:
        expanded = expand_hosts(names)
    except BadValue:
        expanded = [names]
    for name in expanded:
        if not _NAME.fullmatch(name):
            raise ValueError(f"{name!r} is neither a host's name nor a range of them")
    if len(expanded) > 1 and any(name.isdigit() or name.lower() == "slots" for name in expanded):
        raise ValueError("a comma separates hosts, not a host from its slots")
    return [Host(name, slots, user or None) for name in expanded]


def _slots(words: list[str]) -> int:
    given: dict[str, int] = {}
    for word in words:
        key, _, value = (f"slots={word}" if word.isdigit() else word).lower().partition("=")
        key = key.replace("-", "_")
        if key not in ("slots", "max_slots"):
            raise ValueError(f"{word!r} is not understood")
        if key in given:
            raise ValueError("it gives the slots twice")
        if not re.fullmatch(r"[0-9]{1,9}", value) or int(value) > _MOST_SLOTS:
            raise ValueError(f"{value!r} is not a number of slots from 0 to {_MOST_SLOTS}")
        given[key] = int(value)
    return given.get("slots", given.get("max_slots", 1))


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True
