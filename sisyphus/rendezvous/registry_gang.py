"""One node's part in the registry: it follows the generations, keeps up its entry and watches the master."""

import contextlib
from typing import Any

from sisyphus.base.process import Lease, beat_interval_s
from sisyphus.rendezvous.addresses import Network, NoFreePort, candidates
from sisyphus.rendezvous.gang import AllStopped, Generation, Watch
from sisyphus.rendezvous.master import GenerationEnd, Master, Rules, is_near, loss_of
from sisyphus.store.gang_files import RESIZING, End, NodeEntry, RegistryFiles, Roster
from sisyphus.store.records import Cause, Outcome

_SHORTEST_PAUSE_S = 0.005
_LONGEST_PAUSE_S = 0.25
_LONGEST_PAUSE_BETWEEN_GENERATIONS_S = 0.1
_MASTERS_PAUSE_PER_NODE_S = 0.002  # it reads every entry


class RegistryGang:
    def __init__(self, files: RegistryFiles, entry: NodeEntry, rules: Rules, network: Network) -> None:
        self.latest: Generation | None = None
        self.all_stopped: AllStopped | None = None
        self.obstacle: Outcome | None = None
        self.is_dropped = self.is_presumed_dead = self.has_lost_nodes = self.can_grow = False
        self.master_id: str | None = None
        self._files = files
        self._entry = entry
        self._rules = rules
        self._network = network
        self._number = 0  # of the generation that has not ended
        self._roster: Roster | None = None  # its own
        self._previous = End(Outcome(Cause.SUCCEEDED))
        self._wanted: GenerationEnd | None = None  # kept until it is on file, or overtaken
        self._giving_up: Outcome | None = None
        self._master: Master | None = None
        self._watch = Watch(rules.heartbeat_timeout_s)
        self._election = Lease(rules.rendezvous_timeout_s)
        self._abstention = Lease(beat_interval_s(rules.heartbeat_timeout_s))
        self._pause_s = _SHORTEST_PAUSE_S
        self._beat_at = self._probe_at = -float("inf")
        self._is_probing = False
        self._is_written = True
        files.register(entry)
        files.enter(0)

    @property
    def pause_s(self) -> float:
        least_s = 0 if self._master is None else _MASTERS_PAUSE_PER_NODE_S * self._rules.workers
        return min(max(self._pause_s, least_s), beat_interval_s(self._rules.heartbeat_timeout_s))

    def sources(self) -> list[int]:
        return [] if self.is_dropped else self._network.sources()

    def advance(self, now: float) -> None:
        longest_s = _LONGEST_PAUSE_S if self._roster else _LONGEST_PAUSE_BETWEEN_GENERATIONS_S
        self._pause_s = min(self._pause_s * 1.2, longest_s)
        self._network.answer_calls()
        self._follow()  # before any write: a node that was given up writes nothing
        if self.is_presumed_dead:
            return
        if not self._is_written or now - self._beat_at >= beat_interval_s(self._rules.heartbeat_timeout_s):
            self._beat_at, self._entry = now, self._entry._replace(beat=self._entry.beat + 1)
            self._write_entry()
        if self.is_dropped:
            return
        self._elect(now)
        if self._master is not None:
            self._lead(self._master, now)
        elif self.master_id is not None:
            self._watch_master(self.master_id, now)
        self._declare()

    def report_warm(self) -> None:
        self._update(is_warming=False)

    def report_success(self) -> None:
        assert self.latest is not None
        self._update(succeeded_in=self.latest.number)

    def report_failure(self, outcome: Outcome, is_unfit: bool = False) -> None:
        if self.latest is not None and self.latest.end is None:
            self._wanted = self._wanted or GenerationEnd(outcome, unfit=[self._entry.id] if is_unfit else [])
            self._declare()

    def give_up(self, outcome: Outcome) -> None:
        if self._giving_up is None and self.latest is None:
            came = (
                f"{len(self._files.node_ids())} of {self._rules.sizes[-1]} nodes had met. See the job's engine/ folder"
            )
            outcome = outcome._replace(detail=f"{outcome.detail} when only {came}")
        self._giving_up = self._giving_up or outcome
        self._declare()

    def confirm_stop(self) -> None:
        assert self.latest is not None
        self._update(stopped_in=self.latest.number)

    def allow_restart(self) -> None:
        if self._master is not None:
            self._master.may_start, self.all_stopped, self._pause_s = True, None, _SHORTEST_PAUSE_S

    def leave(self) -> None:
        self._update(left=True)

    def close(self) -> None:
        self._network.close()

    def _update(self, **changes: Any) -> None:
        before, self._entry = self._entry, self._entry._replace(**changes)
        if self._entry != before and not self.is_presumed_dead:
            self._pause_s = _SHORTEST_PAUSE_S
            self._write_entry()

    def _write_entry(self) -> None:
        self._is_written = False
        with contextlib.suppress(OSError):
            self._files.write_entry(self._entry)
            self._is_written = True

    def _follow(self) -> None:
        while not self.is_presumed_dead:
            roster, end, requests = self._files.published(self._number, self._roster)
            if roster is not None and self._roster is None:
                self._take_roster(roster)
            if requests and self.latest is not None and self.latest.number == self._number:
                self.latest = self.latest._replace(requests=self.latest.requests | requests)
            if end is None:
                return
            self._take_end(end)

    def _take_roster(self, roster: Roster) -> None:
        self._roster, self._pause_s = roster, _SHORTEST_PAUSE_S
        if roster.ids:
            rank = roster.ids.index(self._entry.id) if self._entry.id in roster.ids else None
            restarts = 0 if self.latest is None else self.latest.restarts + 1
            self.latest, self.all_stopped = Generation(self._number, roster, rank, restarts), None
            self.master_id = roster.ids[0]

    def _take_end(self, end: End) -> None:
        self.is_dropped, self.is_presumed_dead = self._entry.id in end.dropped, self._entry.id in end.silent
        self.has_lost_nodes, self.can_grow = bool(end.dropped), False
        if self.latest is not None and self.latest.number == self._number:
            self.latest = self.latest._replace(end=end.outcome)
        if not self.is_presumed_dead:
            self._files.enter(self._number + 1)
        if self._master is not None and self._roster is not None and self._roster.ids:
            self._master.may_start = False
        self._number, self._roster, self._previous, self._wanted = self._number + 1, None, end, None
        self.obstacle, self.all_stopped, self._pause_s = end.obstacle, None, _SHORTEST_PAUSE_S
        if self.master_id != end.master:
            self.master_id, self._master, self._probe_at, self._is_probing = end.master, None, -float("inf"), False
            self._network.hang_up()

    def _elect(self, now: float) -> None:
        """A master stays until it is dropped. The first allocation's nodes go first: only they can requeue it."""
        self._abstention.observe(self._number, now)
        candidate = self._entry if not self._entry.request or self._abstention.expired else None
        self.master_id = self.master_id or self._files.elect(self._number, candidate)
        self._election.observe(self.master_id or self._number, now, self._is_written)
        if self.master_id is None and self._election.expired:
            self.give_up(Outcome(Cause.LOST, "the record of its master is unreadable"))
        if self.master_id == self._entry.id and self._master is None:
            self._master = Master(self._files, self._rules, self._network, may_start=self.latest is None)

    def _lead(self, master: Master, now: float) -> None:
        try:
            step = master.review(self._entry, self.latest, self._previous, now, self._is_written)
            if master.has_far_nodes and not self._entry.beacon and self.obstacle is None:
                self._update(beacon=self._network.open_beacon(self._entry.id))
        except NoFreePort as error:
            self._wanted = GenerationEnd(Outcome(Cause.LOST, str(error)), is_last=True)
            return
        self.all_stopped, self.can_grow = step if isinstance(step, AllStopped) else None, master.can_grow
        self._update(lost=tuple(master.lost))
        if self.can_grow and self.latest is not None and RESIZING not in self.latest.requests:
            self._files.publish_resizing(self.latest.number)
            self.latest = self.latest._replace(requests=self.latest.requests | {RESIZING})
        if isinstance(step, GenerationEnd):
            self._wanted = self._wanted or step
        elif isinstance(step, Roster) and self._roster is None and self._files.publish_roster(self._number, step):
            self._take_roster(step)
        elif self._roster is not None and not self._roster.ids:  # whoever voided it may have died before saying why
            self._wanted = self._wanted or GenerationEnd(self._previous.outcome)

    def _watch_master(self, master_id: str, now: float) -> None:
        master = self._files.entry(master_id)
        if self._watch.is_lost(master_id, master, now, self._is_written):
            self._wanted = self._wanted or GenerationEnd(loss_of(master_id, master, self.latest), silent=[master_id])
        elif master is not None and master.beacon and not is_near(self._entry, master):
            self._probe(master, now)

    def _probe(self, master: NodeEntry, now: float) -> None:
        if not self._is_probing and now >= self._probe_at:
            self._is_probing, self._probe_at = True, now + beat_interval_s(self._rules.heartbeat_timeout_s)
            addresses = candidates(master.addresses, self._entry.addresses)
            self._network.start_probe(master.id, addresses, master.beacon, deadline=self._probe_at)
        if self._is_probing and (reached := self._network.probe_result(now)) is not None:
            self._is_probing = False
            self._update(probed=master.id, reached=reached)

    def _declare(self) -> None:
        ending = self._wanted
        if ending is None and self._giving_up is not None and self.obstacle is None:
            has_joined = bool(self._entry.request)
            ending = GenerationEnd(
                self._giving_up, unfit=[self._entry.id] if has_joined else [], is_last=not has_joined
            )
        if ending is None or self.is_dropped:
            return
        self._pause_s = _SHORTEST_PAUSE_S
        with contextlib.suppress(OSError):  # it is tried again
            # So whoever sees an end can tell whether anything was started before it.
            if self._roster is None and self._files.publish_roster(self._number, Roster()):
                self._take_roster(Roster())
            if self._roster is not None:
                self._files.publish_end(self._number, ending.after(self._previous, self._dispensable(), self.master_id))
            self._follow()

    def _dispensable(self) -> int:
        """Only an elastic attempt is joined by further nodes. A listing that lacks one errs towards giving up."""
        workers, sizes = self._rules.workers, self._rules.sizes
        came = max(workers, len(self._files.node_ids())) if sizes[1:] else workers
        return came - self._files.usable_sizes(sizes)[0]
