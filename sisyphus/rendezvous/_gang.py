"""The nodes of one generation: they elect a master, agree on a roster, watch each other and agree on one end."""

import os
import socket
from collections.abc import Sequence
from typing import Protocol

from sisyphus._process import ProcessId, host_name
from sisyphus.rendezvous import _addresses
from sisyphus.rendezvous._lease import Lease, beat_interval_s
from sisyphus.store._records import Cause, Outcome
from sisyphus.store._registry_files import NodeEntry, RegistryFiles, RegistryView, Roster

_SHORTEST_PAUSE_S = 0.005
_LONGEST_PAUSE_S = 0.25
_SEE_ENGINE = "See the job's engine/ folder"


class Gang(Protocol):
    """One node's view. Nothing here blocks or reads a clock: the supervisor calls `advance` again and again."""

    roster: Roster | None
    end: Outcome | None

    @property
    def node_rank(self) -> int | None:
        """None until the roster is known, and for a node that is not on it."""

    @property
    def pause_s(self) -> float:
        """How long `advance` may wait."""

    @property
    def may_give_verdict(self) -> bool:
        """No process of this generation is left anywhere, and it falls to this node to say so."""

    def advance(self, now: float) -> None: ...

    def report(self, outcome: Outcome) -> None:
        """This node's result. The first that is no success ends the generation."""

    def confirm_stop(self) -> None: ...

    def close(self) -> None: ...


class SoloGang:
    """A gang of one needs no files."""

    node_rank = 0
    pause_s = float("inf")
    may_give_verdict = False

    def __init__(self) -> None:
        self._port = _addresses.reserve_port()
        self.roster: Roster | None = Roster(["solo"], [host_name()], _addresses.LOOPBACK, self._port.getsockname()[1])
        self.end: Outcome | None = None

    def advance(self, now: float) -> None:
        pass

    def report(self, outcome: Outcome) -> None:
        self.end = self.end or outcome

    def confirm_stop(self) -> None:
        self.may_give_verdict = True

    def close(self) -> None:
        self._port.close()


class RegistryGang:
    """Meets the other nodes in a folder on the shared filesystem."""

    def __init__(
        self,
        files: RegistryFiles,
        n_nodes: int,
        *,
        heartbeat_timeout_s: float,
        rendezvous_timeout_s: float,
        expected_hosts: Sequence[str] = (),
    ) -> None:
        self.roster: Roster | None = None
        self.end: Outcome | None = None
        self.may_give_verdict = False
        self.pause_s = _SHORTEST_PAUSE_S
        self._files = files
        self._n_nodes = n_nodes
        self._heartbeat_timeout_s = heartbeat_timeout_s
        self._expected_hosts = expected_hosts
        self._gathering = Lease(rendezvous_timeout_s)
        self._leases: dict[str, Lease] = {}
        self._port: socket.socket | None = None
        self._beat_at: float | None = None
        self._can_write = True

        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        self._entry = NodeEntry(os.urandom(8).hex(), ProcessId.own(), _addresses.own_addresses(), gpus)
        files.create()
        files.write_entry(self._entry)
        self._master_id = (
            self._entry.id if files.view().master() is None and files.run_for_master(self._entry) else None
        )

    @property
    def node_rank(self) -> int | None:
        if self.roster is None or self._entry.id not in self.roster.ids:
            return None
        return self.roster.ids.index(self._entry.id)

    @property
    def _is_master(self) -> bool:
        return self._master_id == self._entry.id

    def advance(self, now: float) -> None:
        known = (self.roster, self.end)
        self._beat(now)
        view = self._files.view()
        if self._master_id is None and (master := view.master()) is not None:
            self._master_id = master.id
        self.roster = self.roster or view.roster()
        self.end = self.end or view.end()
        if self.end is not None:
            self._await_stops(view, now)
        elif self.roster is None:
            self._gather(view, now)
        else:
            self._watch(self.roster, view, now)
        longest = min(_LONGEST_PAUSE_S, beat_interval_s(self._heartbeat_timeout_s))
        self.pause_s = _SHORTEST_PAUSE_S if known != (self.roster, self.end) else min(self.pause_s * 1.2, longest)

    def report(self, outcome: Outcome) -> None:
        if outcome.cause is Cause.SUCCEEDED:
            self._update_entry(self._entry._replace(succeeded=True))
        else:
            self._declare_end(self._explained(outcome))

    def confirm_stop(self) -> None:
        self._update_entry(self._entry._replace(stopped=True))

    def close(self) -> None:
        if self._port is not None:
            self._port.close()

    def _explained(self, outcome: Outcome) -> Outcome:
        """What befalls this node may only be the consequence of another's absence."""
        view = self._files.view()
        if self.roster is None:
            detail = (
                f"{outcome.detail} when only {len(view.node_ids())} of {self._n_nodes} nodes had met. {_SEE_ENGINE}"
            )
            return outcome._replace(detail=detail)
        for rank, entry in enumerate(map(view.entry, self.roster.ids)):
            if entry is not None and entry.process.is_alive() is False:
                return _loss(self.roster, rank)
        return outcome

    def _beat(self, now: float) -> None:
        if self._beat_at is None:
            self._beat_at = now
        elif not self._can_write or now - self._beat_at >= beat_interval_s(self._heartbeat_timeout_s):
            self._beat_at = now
            self._entry = self._entry._replace(beat=self._entry.beat + 1)
            self._write_entry()

    def _update_entry(self, entry: NodeEntry) -> None:
        self._entry = entry
        self.pause_s = _SHORTEST_PAUSE_S
        self._write_entry()

    def _write_entry(self) -> None:
        try:
            self._files.write_entry(self._entry)
            self._can_write = True
        except OSError:
            self._can_write = False

    def _declare_end(self, outcome: Outcome) -> None:
        if self.end is None and self._files.publish_end(outcome):
            self.end = outcome
        self.pause_s = _SHORTEST_PAUSE_S

    def _gather(self, view: RegistryView, now: float) -> None:
        if self._is_master and len(view.node_ids()) >= self._n_nodes:
            others = [entry for entry in view.entries() if entry.id != self._entry.id]
            if len(others) + 1 >= self._n_nodes:
                self._publish_roster(sorted(others, key=lambda entry: entry.process)[: self._n_nodes - 1])
                return
        self._gathering.observe(None, now, self._can_write)
        if self._gathering.expired:
            self._declare_end(Outcome(Cause.LOST, self._who_is_missing(view)))
        elif self._master_id is not None and not self._is_master:
            master = view.entry(self._master_id)
            if self._is_lost(self._master_id, master, now):
                host = "" if master is None else f" on {master.process.host}"
                self._declare_end(Outcome(Cause.LOST, f"the master{host} was lost before all nodes had met"))

    def _publish_roster(self, others: list[NodeEntry]) -> None:
        self._port = self._port or _addresses.reserve_port()
        own = self._entry
        elsewhere = [e.addresses for e in others if (e.process.host, e.addresses) != (own.process.host, own.addresses)]
        members = [own, *others]
        roster = Roster(
            [entry.id for entry in members],
            [entry.process.host for entry in members],
            _addresses.master_address(own.addresses, elsewhere),
            self._port.getsockname()[1],
        )
        if self._files.publish_roster(roster):
            self.roster = roster

    def _who_is_missing(self, view: RegistryView) -> str:
        came = sorted(entry.process.host for entry in view.entries())
        missing = [host for host in self._expected_hosts if host.split(".")[0] not in {h.split(".")[0] for h in came}]
        return (
            f"only {len(came)} of {self._n_nodes} nodes met in time (came: {', '.join(came)}"
            f"{'; missing: ' + ', '.join(missing) if missing else ''}). "
            f"{_SEE_ENGINE}; if they were still starting, raise RENDEZVOUS_TIMEOUT"
        )

    def _watch(self, roster: Roster, view: RegistryView, now: float) -> None:
        ranks = range(1, len(roster.ids)) if self._is_master else [0]
        entries = {rank: view.entry(roster.ids[rank]) for rank in ranks}
        if self._is_master and all(entry and entry.succeeded for entry in (self._entry, *entries.values())):
            self._declare_end(Outcome(Cause.SUCCEEDED))
            return
        for rank, entry in entries.items():
            if self._is_lost(roster.ids[rank], entry, now):
                self._declare_end(_loss(roster, rank))
                return

    def _await_stops(self, view: RegistryView, now: float) -> None:
        master = self._master_id
        if not self._is_master and master is not None and not self._is_lost(master, view.entry(master), now):
            return
        ids = [] if self.roster is None else [node for node in self.roster.ids if node != self._entry.id]
        entries = {node: view.entry(node) for node in ids}
        gone = [
            (entry is not None and entry.stopped) or self._is_lost(node, entry, now) for node, entry in entries.items()
        ]
        self.may_give_verdict = self._entry.stopped and all(gone)

    def _is_lost(self, node_id: str, entry: NodeEntry | None, now: float) -> bool:
        alive = None if entry is None else entry.process.is_alive()
        if alive is False:
            return True
        lease = self._leases.setdefault(node_id, Lease(self._heartbeat_timeout_s))
        lease.observe(entry and entry.beat, now, self._can_write)
        return lease.expired


def _loss(roster: Roster, rank: int) -> Outcome:
    return Outcome(Cause.LOST, f"node {rank} ({roster.hosts[rank]}) was lost")
