"""The nodes that an attempt had over time, by its registry."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from sisyphus import global_settings as gs
from sisyphus.store.gang_files import NodeEntry
from sisyphus.store.job_records import GenerationRecord, JobRecords
from sisyphus.store.records import Claim


class Size(NamedTuple):
    """The fields are keys of JSON."""

    time: float
    nodes: int
    hours: float  # until the next, or the attempt's end


class LostNode(NamedTuple):
    id: str
    host: str | None
    generation: int  # the last that had started by then
    is_unfit: bool  # alive, but faulty or cut off from the others
    was_idle: bool  # as a spare is


class NodeHistory:
    """It reads only what a question needs: nothing for most tasks, which keep their nodes from start to end."""

    def __init__(self, records: JobRecords, task: str, task_id: int, number: int, claim: Claim) -> None:
        self._records = records
        self._attempt = (task, task_id, number)
        self._claim = claim

    @functools.cached_property
    def _generations(self) -> list[GenerationRecord]:
        return self._records.generations(*self._attempt) if self._claim.has_registry else []

    @functools.cached_property
    def started(self) -> list[GenerationRecord]:
        return [generation for generation in self._generations if generation.roster.ids]

    def sizes(self, hours: float) -> list[Size]:
        """Of an elastic attempt that has lasted so many hours."""
        if not self._claim.sizes:
            return []
        alike = itertools.groupby(self.started, lambda generation: len(generation.roster.ids))
        changes = [(next(group).roster.time or self._claim.time, nodes) for nodes, group in alike]
        ends = [*(time for time, _ in changes[1:]), self._claim.time + hours * 3600]
        return [Size(time, nodes, max(0, end - time) / 3600) for (time, nodes), end in zip(changes, ends, strict=False)]

    def node_hours(self, hours: float) -> float:
        """What an attempt has held that has lasted so many hours, spares included."""
        claim = self._claim
        held = hours * claim.workers
        if not claim.survives_losses:
            return held

        def hours_from(time: float) -> float:
            return min(hours, max(0, hours - (time - claim.time) / 3600))

        entries = list(filter(None, map(self._entry, self._records.node_ids(*self._attempt))))
        missed = {node for entry in entries for node in entry.lost}
        for entry in entries:
            gone_at = self._gone_at(entry, entry.id in missed)
            if entry.request:
                held += max(0, hours_from(entry.time) - hours_from(gone_at))
            else:
                held -= hours_from(gone_at)
        return max(0, held)

    def _gone_at(self, entry: NodeEntry, is_missed: bool) -> float:
        seen_at = self._seen_at(entry.id)
        if entry.request and entry.left:
            return seen_at
        dropping = self._dropped_by.get(entry.id)
        dropped_at = math.inf if dropping is None else dropping.ended_at
        if dropping is None and not is_missed:
            return math.inf
        return min(dropped_at, seen_at + gs.HEARTBEAT_TIMEOUT)  # a dead spare is dropped only at the next restart

    def lost(self) -> Iterator[LostNode]:
        """Not those that left when the whole attempt was ending."""
        started = self.started
        if not started:
            return
        master = self._entry(started[-1].roster.ids[0])
        for node in dict.fromkeys([*self._dropped_by, *(master.lost if master else ())]):
            entry, dropping = self._entry(node), self._dropped_by.get(node)
            if entry is not None and entry.left and not self._went_on_without(node):
                continue
            end = None if dropping is None else dropping.end
            before = [one for one in started if dropping is None or one.number <= dropping.number]
            yield LostNode(
                node,
                None if entry is None else entry.name or entry.process.host,
                generation=before[-1].number if before else -1,
                is_unfit=end is not None and node not in end.silent,
                was_idle=bool(before) and node not in before[-1].roster.ids,
            )

    def _went_on_without(self, node_id: str) -> bool:
        latest, dropping = self.started[-1], self._dropped_by.get(node_id)
        if dropping is not None:
            return latest.number > dropping.number
        return (
            latest.end is None and self._seen_at(latest.roster.ids[0]) - self._seen_at(node_id) > gs.HEARTBEAT_TIMEOUT
        )

    def _seen_at(self, node_id: str) -> float:
        return self._records.node_seen_at(*self._attempt, node_id)

    @functools.cached_property
    def _dropped_by(self) -> dict[str, GenerationRecord]:
        found: dict[str, GenerationRecord] = {}
        for generation in self._generations:
            for node in () if generation.end is None else generation.end.dropped:
                found.setdefault(node, generation)
        return found

    def _entry(self, node_id: str) -> NodeEntry | None:
        return self._records.node(*self._attempt, node_id)
