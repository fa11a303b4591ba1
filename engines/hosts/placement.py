"""Chooses hosts and slots for a task. Pure."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from sisyphus.engines.hosts.hostfile import Host
from sisyphus.store.bookings import Place


class Demand(NamedTuple):
    workers: int  # each on a host of its own
    slots: int  # on each
    only: frozenset[str] = frozenset()
    never: frozenset[str] = frozenset()
    avoid: frozenset[str] = frozenset()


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


def place(hosts: Sequence[Host], taken: Mapping[str, Collection[int]], demand: Demand) -> list[Place] | None:
    """None if it has to wait. It waits for busy hosts rather than use one that it should avoid."""
    candidates = suitable(hosts, demand)
    welcome = [host for host in candidates if host.name not in demand.avoid]
    free = {
        host.name: [slot for slot in range(host.slots) if slot not in taken.get(host.name, ())]
        for host in (welcome if len(welcome) >= demand.workers else candidates)
    }
    # The fullest first, which keeps whole hosts free for the tasks that need them.
    order = sorted(free, key=lambda name: (name in demand.avoid, len(free[name])))
    chosen = [name for name in order if len(free[name]) >= demand.slots][: demand.workers]
    return [Place(name, free[name][: demand.slots]) for name in chosen] if len(chosen) == demand.workers else None
