"""The jobs that we have on one cluster: what its queue says of each, and how to cancel them."""

from __future__ import annotations

import abc
import functools
import os
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

from sisyphus import global_settings as gs
from sisyphus.backend import Answer, Handle, QueueState
from sisyphus.base.errors import UserError
from sisyphus.base.settings_files import work_dir_path
from sisyphus.engines.batch.queue import Listing, Queue, QueueEntry, interval_s, may_share_work_dir
from sisyphus.engines.batch.scheduler import Dialect, Reply, decoded, key_of
from sisyphus.engines.batch.submissions import Submissions

if TYPE_CHECKING:
    from sisyphus.engines.batch.engine import BatchEngine

_CLOCK_SKEW_S = 300  # beyond it Slurm's own authentication fails
_LISTED = (gs.STATE_QUEUE, gs.STATE_RUNNING, gs.STATE_QUEUE_ERROR)


class Cluster(abc.ABC):
    """Job ids repeat from one cluster to the next, so all that is known by them is kept here."""

    scheduler: ClassVar[Dialect]

    def __init__(self, engine: BatchEngine, max_queued: int | None, max_submit_rate: float | None) -> None:
        self.engine = engine
        self.queue = Queue(self.scheduler.name, self.read_queue)
        self.submissions = Submissions(self.scheduler, self.ask, self.queue, max_queued, max_submit_rate)
        self._given_up: set[str] = set()  # the keys of task ids that were cancelled
        self._claim_seen_at: dict[str, float] = {}

    # What differs between schedulers

    @abc.abstractmethod
    def name(self) -> str | None:
        """None while it does not say."""

    @abc.abstractmethod
    def read_queue(self, before: Listing | None) -> list[QueueEntry]: ...

    @abc.abstractmethod
    def first_array(self, task_ids: list[int]) -> tuple[int, list[int]]:
        """The offset and the ids of one array that starts with the first id."""

    @abc.abstractmethod
    def _explained(self, handle: Handle, state: QueueState) -> Answer:
        """With how it ended, as far as that is known."""

    def job_name(self, name: str) -> str:
        return name.replace("/", ".")

    def ask(self, command: list[str], stdin: str | None = None) -> Reply:
        return decoded(*self.engine.system_call(command, stdin))

    # Finding a job

    @functools.cached_property
    def work_dir(self) -> str:
        """As tags have it."""
        return os.path.realpath(work_dir_path())

    def poll(self, handle: Handle) -> Answer:
        """The queue is asked once per WAIT_PERIOD_BETWEEN_CHECKS, however often this is called."""
        return self._poll_submission(handle) if handle.allocation is None else self._poll_allocation(handle)

    def _poll_submission(self, handle: Handle) -> Answer:
        listing = self.queue.listing()
        self.submissions.forget_listed()
        entries = self._entries(handle)
        if (handle.name, handle.task_id) in self.submissions.accepted:
            return Answer(QueueState.QUEUED, entries[0].reason if entries else "")
        if listing is None:
            return Answer(QueueState.NO_ANSWER)
        if entries:
            return Answer(QueueState(entries[0].state), entries[0].reason)
        if (state := self._states_of_untagged().get((self.job_name(handle.name), handle.task_id))) in _LISTED:
            return Answer(QueueState(state))
        if why := self._why_unseen(handle):
            return Answer(QueueState.CANNOT_TELL, why)
        if handle.missing_s is not None and listing.asked_at_wall <= handle.time and handle.missing_s <= _CLOCK_SKEW_S:
            return Answer(QueueState.NO_ANSWER)  # the listing may be older than the submission
        return self._explained(handle, QueueState.UNLISTED)

    def _poll_allocation(self, handle: Handle) -> Answer:
        start = self.scheduler.start_of(handle.allocation)
        if start is None:
            return Answer(QueueState.CANNOT_TELL)
        seen_at = self._first_seen_at(str(handle.allocation))
        listing = self.queue.listing()
        entry = self.queue.find(start.element)
        if self._why_unseen(handle) if entry is None else not self._is_for(entry, handle):
            return self._explained(handle, QueueState.CANNOT_TELL)
        if listing is None:
            return Answer(QueueState.NO_ANSWER)
        if listing.asked_at <= seen_at and listing.asked_at_wall <= handle.time + _CLOCK_SKEW_S:
            # A listing from before the claim cannot know of its job's start, unless it has the end as well.
            entry = listing.by_id.get(start.element)
            if entry is None or not entry.has_ended or start.number > 0:
                return Answer(QueueState.NO_ANSWER)
        if entry is None or entry.has_ended:
            return self._explained(handle, QueueState.UNLISTED if entry is None else QueueState.ENDED)
        return Answer(QueueState(entry.state), entry.reason)

    def states_by_name(self) -> Mapping[tuple[str, int], str]:
        listing = self.queue.listing()
        return {} if listing is None else listing.states_by_name

    def _states_of_untagged(self) -> Mapping[tuple[str, int], str]:
        return self.engine.queue_state()

    def _entries(self, handle: Handle) -> list[QueueEntry]:
        known = {} if self.queue.last is None else self.queue.last.by_key
        of_array, in_bundle = self._keys(handle)
        return known.get((of_array, handle.task_id)) or known.get((in_bundle, None), [])

    def _keys(self, handle: Handle) -> tuple[str, str]:
        """By which the tag of an array, and that of an earlier release's bundle, would name this id."""
        work_dir = handle.work_dir or self.work_dir
        return key_of(work_dir, handle.name), key_of(work_dir, handle.name, handle.task_id)

    def _why_unseen(self, handle: Handle) -> str:
        if handle.cluster is not None and handle.cluster != self.name():
            return f"it went to the cluster {handle.cluster}, which does not answer here"
        colleague = handle.colleague
        if colleague is None or colleague in self.queue.shown:
            return ""
        if colleague in self.queue.asked_for and not self.scheduler.may_hide_jobs and not colleague.isdecimal():
            return ""  # a number stands for a user without a name here, who cannot be asked for
        return f"it was submitted by {colleague}, and {self.scheduler.name} shows you none of their jobs"

    def listed(self, element: str) -> QueueEntry | None:
        return None if self.queue.last is None else self.queue.last.by_id.get(element)

    def _is_for(self, entry: QueueEntry, handle: Handle) -> bool:
        """The number alone may be that of another cluster's job, or of the job of a setup that was copied."""
        if handle.cluster is not None and handle.cluster != self.name():
            return False
        if not handle.name:
            return True
        if entry.tag is None:
            return entry.name.startswith(self.job_name(handle.name)) and may_share_work_dir(entry.folder)
        return not set(entry.tag.keys).isdisjoint(self._keys(handle))

    def _first_seen_at(self, allocation: str) -> float:
        """Old claims are forgotten, since their own time is then proof enough."""
        seen, now = self._claim_seen_at, time.monotonic()
        while seen and now - seen[oldest := next(iter(seen))] > 2 * _CLOCK_SKEW_S + interval_s():
            del seen[oldest]
        return seen.setdefault(allocation, now)

    # Cancelling

    def cancel(self, handles: Sequence[Handle]) -> None:
        name, task_ids, accepted = handles[0].name, [one.task_id for one in handles], self.submissions.accepted
        jobs = [self.scheduler.element(job, n) for n in task_ids if (job := accepted.get((name, n)))]
        if jobs:
            self.queue.renewed()  # for the rest of a chain
        listing = self.queue.listing()
        entries = [entry for handle in handles for entry in self._entries(handle)]
        if listing is not None:
            entries += listing.untagged(self.job_name(name), set(task_ids))
        self._given_up.update(self._keys(handle)[1] for handle in handles)
        shared = {entry.id for entry in entries if self._serves_others(entry)}
        jobs = [one for one in (*jobs, *(entry.id for entry in entries)) if one not in shared]
        command = self.scheduler.cancel_command
        # From the end of a chain, so that none of its jobs starts meanwhile.
        reply = self.ask([command, *reversed(dict.fromkeys(jobs))]) if jobs else None
        if reply is not None and reply.status != 0 and not any("does not exist" in line for line in reply.lines):
            raise UserError(f"{self.scheduler.name} did not cancel {name}: {reply.text}. Try again, or use {command}.")

    def _serves_others(self, entry: QueueEntry) -> bool:
        """An earlier release's bundle goes on. The marker of a stopped member ends its worker, or turns it away."""
        return entry.tag is not None and entry.tag.offset is None and not self._given_up.issuperset(entry.tag.keys)
