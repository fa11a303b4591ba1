"""The master's duties: it watches all nodes, waits for the old generation to be gone, and draws up the next."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from sisyphus.base.process import Lease
from sisyphus.rendezvous import addresses
from sisyphus.rendezvous.addresses import Network
from sisyphus.rendezvous.gang import AllStopped, Generation, Watch
from sisyphus.store.gang_files import End, NodeEntry, RegistryFiles, Roster
from sisyphus.store.records import Cause, Outcome


class Rules(NamedTuple):
    sizes: Sequence[int]  # how many nodes a roster may have, the smallest first
    workers: int  # that the first allocation has, with the spares
    heartbeat_timeout_s: float
    rendezvous_timeout_s: float
    expected_hosts: Sequence[str] = ()


class GenerationEnd(NamedTuple):
    """A node's reason to end the generation."""

    outcome: Outcome
    silent: Sequence[str] = ()
    unfit: Sequence[str] = ()  # alive, but of no use
    is_last: bool = False

    def after(self, previous: End, dispensable: int, master: str | None) -> End:
        """`dispensable`: how many nodes the attempt can lose in all."""
        dropped = {*previous.dropped, *self.silent}
        is_short = len(dropped | {*self.unfit}) > dispensable
        obstacle = previous.obstacle or (self.outcome if self.is_last or is_short else None)
        if obstacle is None:  # otherwise they stay, since the verdict may fall to them
            dropped |= {*self.unfit}
        silent = sorted({*previous.silent, *self.silent})
        return End(self.outcome, sorted(dropped), silent, obstacle, None if master in dropped else master)


class Master:
    def __init__(self, files: RegistryFiles, rules: Rules, network: Network, may_start: bool) -> None:
        self.may_start = may_start
        self.has_far_nodes = self.can_grow = False
        self.lost: list[str] = []  # and not dropped yet
        self._files = files
        self._rules = rules
        self._network = network
        self._heartbeats = Watch(rules.heartbeat_timeout_s)
        self._connections: dict[str, Lease] = {}
        self._gathering = Lease(rules.rendezvous_timeout_s)
        self._stragglers = Lease(rules.heartbeat_timeout_s)

    def review(
        self, own: NodeEntry, latest: Generation | None, previous: End, now: float, can_write: bool
    ) -> GenerationEnd | AllStopped | Roster | None:
        """What is to be done now."""
        members = () if latest is None else latest.roster.ids
        ids = sorted({*self._files.node_ids(), *members} - {own.id, *previous.silent})
        entries = {node: self._files.entry(node) for node in ids}
        lost = [node for node, entry in entries.items() if self._heartbeats.is_lost(node, entry, now, can_write)]
        unusable = {*lost, *previous.dropped}
        others = [entry for entry in entries.values() if entry is not None and entry.id not in unusable]
        self.has_far_nodes = any(not is_near(entry, own) for entry in others)
        self.lost, self.can_grow = [node for node in lost if node not in previous.dropped], False
        entries[own.id] = own

        if latest is not None and latest.end is None:
            if _have_succeeded(latest, entries):
                return GenerationEnd(Outcome(Cause.SUCCEEDED))
            if missed := next((node for node in members if node in lost), None):
                return GenerationEnd(loss_of(missed, entries[missed], latest), silent=lost)
            if len(members) < self._rules.sizes[-1] and len(others) >= len(members):
                warm = [entry for entry in _ready(own, others)[1] if entry.id in members or not entry.is_warming]
                self.can_grow = self._size_for(len(warm) + 1) > len(members)
            return self._cut_off(own, others, latest.roster.master_addr, latest, now, can_write)

        busy = [node for node in members if node in entries and not _has_stopped(entries[node], latest)]
        newly_lost = [node for node in lost if node in busy or node not in previous.dropped]
        if newly_lost and (previous.obstacle is None or set(busy) & set(lost)):
            missed = min(newly_lost, key=lambda node: node not in members)
            return GenerationEnd(loss_of(missed, entries[missed], latest), silent=lost)
        if busy:
            return None
        if previous.obstacle is not None or not self.may_start:
            return self._all_stopped(latest, previous, entries)
        expected = max(len(others) + 1, self._rules.workers - len(previous.dropped) if latest is None else 0)
        return self._gather(own, others, expected, latest, now, can_write)

    def _size_for(self, nodes: int) -> int:
        """0 if they are too few for any."""
        return max((size for size in self._files.usable_sizes(self._rules.sizes) if size <= nodes), default=0)

    def _all_stopped(
        self, latest: Generation | None, previous: End, entries: dict[str, NodeEntry | None]
    ) -> AllStopped:
        if latest is None or latest.end is None:
            return AllStopped(None)
        outcome = latest.end
        if outcome.cause not in (Cause.SUCCEEDED, Cause.LOST) and not outcome.planned:
            # What befell one node may only be the consequence of another's death, which takes longer to show.
            gone = (node for node in latest.roster.ids if node in previous.silent)
            if vanished := next((node for node in gone if not _has_stopped(self._files.entry(node), latest)), None):
                outcome = loss_of(vanished, None, latest)
        return AllStopped(outcome, _have_succeeded(latest, entries))

    def _gather(
        self,
        own: NodeEntry,
        others: list[NodeEntry],
        expected: int,
        latest: Generation | None,
        now: float,
        can_write: bool,
    ) -> GenerationEnd | Roster | None:
        address, ready = _ready(own, others)
        size = self._size_for(len(ready) + 1)
        self._stragglers.observe(latest and latest.number, now, can_write)
        if size and (size >= self._size_for(expected) or self._stragglers.expired):
            seated = _seated(own, ready, () if latest is None else latest.roster.ids, size)
            return Roster(
                [entry.id for entry in seated],
                [entry.process.host for entry in seated],
                addresses.LOOPBACK if all(is_near(entry, own) for entry in seated) else address,
                self._network.fresh_port(),
                [entry.name or entry.process.host for entry in seated],
                time.time(),
            )
        self._gathering.observe(latest and latest.number, now, can_write)
        if self._gathering.expired:
            return GenerationEnd(Outcome(Cause.LOST, self._who_is_missing([own, *others])), is_last=True)
        return self._cut_off(own, others, address, None, now, can_write)

    def _cut_off(
        self,
        own: NodeEntry,
        others: list[NodeEntry],
        address: str,
        running: Generation | None,
        now: float,
        can_write: bool,
    ) -> GenerationEnd | None:
        """A node that cannot reach the master is lost, unless most cannot."""
        far = [entry for entry in others if entry.probed == own.id]
        for entry in far:
            lease = self._connections.setdefault(entry.id, Lease(self._rules.heartbeat_timeout_s))
            lease.observe(now if address in entry.reached else None, now, can_write)
        needed = (entry for entry in far if running is None or entry.id in running.roster.ids)
        cut = next((entry for entry in needed if self._connections[entry.id].expired), None)
        if cut is None:
            return None
        failing = sorted({entry.process.host for entry in far if not entry.reached})
        is_own_fault = len(failing) > max(1, len({entry.process.host for entry in far}) / 2)
        tried = addresses.candidates(own.addresses, cut.addresses) if address == addresses.LOOPBACK else [address]
        detail = (
            f"{', '.join(failing) if is_own_fault else _named(cut.id, cut, running)} cannot reach the master "
            f"{own.process.host} at {' or '.join(f'{one}:{own.beacon}' for one in tried) or 'any address'}"
        )
        if running is None:
            detail += ". If a firewall is in the way, set MASTER_PORT_RANGE to ports that it lets through"
        return GenerationEnd(Outcome(Cause.LOST, detail), unfit=[own.id if is_own_fault else cut.id])

    def _who_is_missing(self, entries: list[NodeEntry]) -> str:
        came = sorted(entry.process.host for entry in entries)
        known = {name.split(".")[0] for entry in entries for name in (entry.name, entry.process.host)}
        missing = [host for host in self._rules.expected_hosts if host.split(".")[0] not in known]
        return (
            f"only {len(came)} of {self._rules.sizes[-1]} nodes met in time (came: {', '.join(came)}"
            f"{'; missing: ' + ', '.join(missing) if missing else ''}). "
            "See the job's engine/ folder; if they were still starting, raise RENDEZVOUS_TIMEOUT"
        )


def _ready(master: NodeEntry, others: list[NodeEntry]) -> tuple[str, list[NodeEntry]]:
    """The master's address, and the nodes that have reached it."""
    far = [(entry.addresses, entry.reached) for entry in others if entry.probed == master.id]
    address = addresses.master_address(master.addresses, far)
    return address, [
        entry for entry in others if is_near(entry, master) or (entry.probed == master.id and address in entry.reached)
    ]


def is_near(one: NodeEntry, other: NodeEntry) -> bool:
    """Whether no network lies between them."""
    return (one.process.host, one.addresses) == (other.process.host, other.addresses)


def loss_of(node_id: str, entry: NodeEntry | None, latest: Generation | None) -> Outcome:
    if latest is None:
        host = "" if entry is None else f" on {entry.process.host}"
        return Outcome(Cause.LOST, f"a node{host} was lost before all nodes had met")
    return Outcome(Cause.LOST, f"{_named(node_id, entry, latest)} was lost")


def _named(node_id: str, entry: NodeEntry | None, generation: Generation | None) -> str:
    if generation is not None and node_id in generation.roster.ids:
        rank = generation.roster.ids.index(node_id)
        return f"node {rank} ({generation.roster.hosts[rank]})"
    return "a node" if entry is None else entry.process.host


def _has_stopped(entry: NodeEntry | None, generation: Generation | None) -> bool:
    return entry is not None and generation is not None and entry.stopped_in >= generation.number


def _have_succeeded(generation: Generation, entries: dict[str, NodeEntry | None]) -> bool:
    return all(entry and entry.succeeded_in == generation.number for entry in map(entries.get, generation.roster.ids))


def _seated(master: NodeEntry, ready: list[NodeEntry], before: Sequence[str], count: int) -> list[NodeEntry]:
    """Nodes keep their ranks, and so their logs and caches. Newcomers fill the gaps."""
    waiting = {entry.id: entry for entry in sorted(ready, key=lambda entry: entry.process)}
    kept = [waiting.pop(before[rank], None) if rank < len(before) else None for rank in range(1, count)]
    newcomers = iter(waiting.values())
    return [master, *(entry or next(newcomers) for entry in kept)]
