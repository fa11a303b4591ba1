"""The hosts that an engine may use, and which of them are in trouble."""

import functools
import logging
import math
import os
import time
from collections.abc import Iterable
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.base import notices
from sisyphus.base.errors import BadValue
from sisyphus.engines.booking.engine import named_hosts
from sisyphus.engines.hosts.hostfile import Host, parse_hosts, read_hostfile

_BROKEN_FOR_S = 600


class Pool:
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
