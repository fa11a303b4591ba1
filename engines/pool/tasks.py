"""A batch backend's dealings with the task ids that go to a pool or a bundle, in place of the scheduler's queue."""

import contextlib
import dataclasses
import functools
import logging
import os
import threading
import time
from collections.abc import Sequence
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.backend import Answer, Ending, Handle, Placement, QueueState, Request, Resources, Submission, Watcher
from sisyphus.base import notices
from sisyphus.base.errors import UserError, why_unwritable
from sisyphus.engines.batch.backend import BatchBackend
from sisyphus.engines.pool import allocator, files
from sisyphus.engines.pool.allocator import GONE, Allocator
from sisyphus.engines.pool.choice import Choice, PlacedPool
from sisyphus.engines.pool.files import ENDED, STOPPING, Call, Entry, PoolAllocation, PoolFiles, key_of
from sisyphus.engines.pool.node import Run
from sisyphus.engines.pool.pool import Pool

_RECEIPT = "pool"  # in the place of the scheduler's job id
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 5
_SCAN_DUTY = 20
_FRESH_FOR_S = 1


def is_pooled(handle: Handle) -> bool:
    """Going by its last submission."""
    return isinstance(handle.receipt, list) and any(list(one)[1:] == [_RECEIPT] for one in handle.receipt)


@dataclasses.dataclass
class _View:
    """Of one user's files."""

    files: PoolFiles
    has_been_scanned: bool = False
    scan_at: float = 0
    fresh_until: float = 0
    closed: list[PoolAllocation] = dataclasses.field(default_factory=list)  # since the allocator last looked


class PooledTasks(Watcher):
    """A manager submits from other threads than the one that asks, so each entry point takes the lock."""

    def __init__(self, batch: BatchBackend, pools: Sequence[Pool]) -> None:
        self.is_managing = False
        self._batch = batch
        self._declared = pools
        self._is_used = bool(pools) or batch.largest_bundle > 1
        self._lock = threading.RLock()
        self._views: dict[str | None, _View] = {}  # by colleague
        self._ours: dict[str, tuple[str, str, int]] = {}  # by key: this manager's token, and the task's name and id
        self._ends: dict[str, tuple[Entry, str]] = {}  # by key: how our entry ended, if it was not as it should
        self._changed: list[tuple[str, int]] = []
        self._looked_into: set[str] = set()  # pools that other managers began

    @functools.cached_property
    def choice(self) -> Choice:
        return Choice(self._batch, self._declared, self._view(None).files.folder)

    @functools.cached_property
    def _allocator(self) -> Allocator:
        return Allocator(self._batch, self._view(None).files)

    # Before submission

    def place(self, request: Request, alone: Placement) -> Placement:
        if not self._is_used:
            return alone
        placement, pool = self.choice.place(request, alone)
        with self._lock:
            is_paused = pool is not None and self._allocator.has_paused and self._allocator.why_given_up(pool.id())
        return alone if is_paused else placement

    def pool_of(self, submission: Submission) -> PlacedPool | None:
        return self.choice.pool_of(submission.resources, submission.cluster) if self._is_used else None

    def allocation_for(self, submission: Submission) -> Submission | None:
        """One like those in which it would run."""
        pool = self.pool_of(submission)
        return pool and allocator.submission_of(pool, f"{self._view(None).files.folder}/POOL.N", pool.rules.size)

    # Submission

    def add(self, submissions: Sequence[Submission], pool: PlacedPool) -> list[Any]:
        """Returns their receipts."""
        with self._lock:
            view, pool_id = self._scanned(None), self._allocator.serve(pool)
            for submission in submissions:
                self.forget(submission)
                size = self._batch.granted(submission.resources)
                for task_id in submission.task_ids:
                    entry = Entry.new(pool_id, key_of(submission.name, task_id), size)
                    view.files.add(entry, _call(submission, task_id))
                    self._ours[entry.key] = entry.token, submission.name, task_id
            # The first allocation is requested at once, so that what counts as submitted runs without a manager too.
            is_urgent = not self.is_managing or not any(one.pool == pool_id for one in view.files.open.values())
            if is_urgent:
                self._allocator.adjust(pool_id, is_patient=False)
        if is_urgent:
            self._allocator.send()
        if not self.is_managing:  # nobody else would tell of a refusal
            with self._lock:
                self._advance()
        return [[(list(one.task_ids), _RECEIPT)] for one in submissions]

    def forget(self, submission: Submission) -> None:
        """What is left of earlier submissions of these ids."""
        if None in self._views:
            with self._lock:
                for key in (key_of(submission.name, task_id) for task_id in submission.task_ids):
                    self._views[None].files.withdraw(key)
                    self._ours.pop(key, None)
                    self._ends.pop(key, None)

    # After submission

    def events(self) -> list[tuple[str, int]]:
        if not self.is_managing or None not in self._views or not self._lock.acquire(blocking=False):
            return []
        try:
            view = self._views[None]
            if time.monotonic() >= view.scan_at and (view.files.waiting or view.files.open):
                self._advance()
        except (OSError, UserError) as error:  # no answer is not "no"
            if notices.is_new(f"pools {error!r}"):
                logging.warning("The allocations of pools cannot be seen to for now: %s", error)
        finally:
            changed, self._changed = self._changed, []
            self._lock.release()
        return changed

    def _advance(self) -> None:
        began, ended = time.monotonic(), self._allocator.ended()
        view = self._scan(self._view(None), fresh=bool(ended))
        closed, view.closed = view.closed, []
        before = dict(view.files.running)
        self._allocator.advance(ended, closed)
        self._allocator.send_in_background()
        view.scan_at = _next_scan_at(began)
        for key, (allocation, entry) in before.items():
            if allocation.id not in view.files.open:
                del view.files.running[key]
                self._note_end(entry, f"its pool's allocation {allocation.id} ended before the task had started")
        for entry in list(view.files.waiting.values()) if self._allocator.has_paused else ():
            if why := self._allocator.why_given_up(entry.pool):
                view.files.withdraw(entry.key)
                self._note_end(entry, f"its pool got no allocation: {why}")

    def _note_end(self, entry: Entry, why: str) -> None:
        """The end of a task that has run reaches the manager in its worker's note."""
        token, name, task_id = self._ours.get(entry.key, ("", "", 0))
        if token == entry.token:
            del self._ours[entry.key]
            if why:
                self._ends[entry.key] = entry, why
                self._changed.append((name, task_id))

    def poll(self, handle: Handle) -> Answer | None:
        """None if it is for the scheduler's queue to say."""
        if handle.allocation is not None:
            run = Run.parse(handle.allocation)
            return run and self._poll_run(handle, run)
        if not self._is_used and not is_pooled(handle):
            return None
        with self._lock:
            view, key = self._scanned(handle.colleague), key_of(handle.name, handle.task_id)
            is_missing = key not in view.files.waiting and key not in view.files.running
            if is_missing and handle.missing_s is not None:
                self._freshly_scanned(handle.colleague)
            if entry := view.files.waiting.get(key):
                return self._poll_waiting(handle, view.files, entry)
            entry, why = self._ends.get(key, (None, ""))
            if entry and handle.time <= entry.time:  # or another manager has submitted it since
                return Answer(QueueState.ENDED, why)
            if key not in view.files.running:
                return None
            answer = self._allocator.state_of(view.files.running[key][0], handle.colleague)
            return None if answer.state in GONE else Answer(QueueState.RUNNING) if answer.is_listed else answer

    def _poll_waiting(self, handle: Handle, theirs: PoolFiles, entry: Entry) -> Answer | None:
        """Where no allocation will come for it, it counts as gone, and so is submitted anew."""
        is_served = handle.colleague is None and self._serves(entry.pool, handle)
        for allocation in theirs.open_of(entry.pool):
            answer = self._allocator.state_of(allocation, handle.colleague)
            if answer.state is QueueState.RUNNING:
                return Answer(QueueState.QUEUED, "it waits for room in its pool")
            if answer.is_listed or (answer.state not in GONE and not is_served):
                return Answer(QueueState.QUEUED, answer.reason) if answer.is_listed else answer
        return Answer(QueueState.QUEUED) if is_served else None

    def _serves(self, pool_id: str, handle: Handle) -> bool:
        """A new manager takes over a pool that it would have asked for in just the same way."""
        if self.is_managing and self._is_used and handle.rqmt and pool_id not in self._looked_into:
            self._looked_into.add(pool_id)
            pool = self.choice.pool_of(Resources(handle.rqmt), handle.cluster)
            if pool is not None and pool.id() == pool_id:
                self._allocator.serve(pool)
        return pool_id in self._allocator.served

    def _poll_run(self, handle: Handle, run: Run) -> Answer:
        with self._lock:
            allocation = self._looked_at(self._scanned(handle.colleague).files, run)
        if allocation.request is None:
            return Answer(QueueState.CANNOT_TELL)
        if allocation.event(ENDED, run.token):
            return Answer(QueueState.ENDED)
        job = allocator.handle_of(allocation, handle.colleague)
        job = dataclasses.replace(job, allocation=run.job, host=handle.host, uid=handle.uid, time=handle.time)
        return self._batch.poll(job)

    @staticmethod
    def _looked_at(theirs: PoolFiles, run: Run) -> PoolAllocation:
        allocation = theirs.allocation(run.allocation)
        if allocation.id not in theirs.open:
            allocation.look_behind_gate()
        return allocation

    def ending(self, handle: Handle) -> Ending | None:
        """None if it is for the scheduler to say. A claim tells of a pool even if its manager left no receipt."""
        run = Run.parse(handle.used[-1] if handle.used else None)
        if run is None:
            return Ending() if is_pooled(handle) else None
        allocation = PoolAllocation(f"{self._view(handle.colleague).files.folder}/{run.allocation}")
        return _PooledEnding(self._batch, allocation, run.token, handle.colleague)

    def cancel(self, handles: Sequence[Handle]) -> list[Handle]:
        """Returns those that may be in the scheduler's queue."""
        others = []
        with self._lock:
            for handle in handles:
                may_be_pooled = self._is_used or is_pooled(handle)
                if not (may_be_pooled and self._cancel(self._freshly_scanned(handle.colleague).files, handle)):
                    others.append(handle)
            if len(others) < len(handles) and None in self._views:
                self._allocator.cancel_unused()
        return others

    @staticmethod
    def _cancel(theirs: PoolFiles, handle: Handle) -> bool:
        key = key_of(handle.name, handle.task_id)
        try:
            if running := theirs.running.get(key):
                running[0].drop(running[1])
            return bool(theirs.withdraw(key) or running)
        except PermissionError:
            raise UserError(f"{handle.name} is not cancelled: {why_unwritable(theirs.folder)}") from None

    def stop(self) -> None:
        """Allocations that run stay for their idle time, in which the next manager can use them."""
        was_managing, self.is_managing = self.is_managing, False
        if was_managing and None in self._views and self._views[None].files.open:
            with self._lock, contextlib.suppress(OSError, UserError):
                self._scan(self._views[None])
                self._allocator.cancel_unused()

    # Looking

    def _view(self, colleague: str | None) -> _View:
        if colleague not in self._views:
            self._views.setdefault(colleague, _View(PoolFiles(colleague)))
        return self._views[colleague]

    def _scanned(self, colleague: str | None) -> _View:
        """A manager's `events` keeps its view of its own files current, for as long as anything is in them."""
        view = self._view(colleague)
        is_followed = self.is_managing and colleague is None and (view.files.waiting or view.files.open)
        is_due = not view.has_been_scanned or (time.monotonic() >= view.scan_at and not is_followed)
        return self._scan(view) if is_due else view

    def _freshly_scanned(self, colleague: str | None) -> _View:
        view = self._view(colleague)
        return self._scan(view, fresh=True) if time.monotonic() > view.fresh_until else view

    def _scan(self, view: _View, fresh: bool = False) -> _View:
        began = time.monotonic()
        view.scan_at = began + _SHORTEST_PAUSE_S  # also if it fails
        events, closed = view.files.scan(fresh)
        view.has_been_scanned = True
        if view.files.colleague is None and self.is_managing:
            view.closed += closed
            for event in events:
                if event.kind == ENDED and (entry := files.entry_named(event.entry)):
                    self._note_end(entry, "" if event.detail == 0 else "its worker ended before the task had started")
        view.scan_at = _next_scan_at(began)
        view.fresh_until = time.monotonic() + _FRESH_FOR_S if fresh else 0
        return view


def _next_scan_at(began: float) -> float:
    now = time.monotonic()
    return now + min(max(_SHORTEST_PAUSE_S, _SCAN_DUTY * (now - began)), _LONGEST_PAUSE_S)


def _call(submission: Submission, task_id: int) -> Call:
    stem, logs = f"{submission.task_name}.{task_id}", submission.log_folder
    log = os.path.join(os.path.dirname(logs), f"{gs.JOB_LOG}.{stem}")
    return Call(submission.argv, task_id, os.path.join(logs, f"{stem}.pool"), log)


class _PooledEnding(Ending):
    def __init__(self, batch: BatchBackend, allocation: PoolAllocation, token: str, colleague: str | None) -> None:
        self._batch, self._allocation, self._token, self._colleague = batch, allocation, token, colleague

    def usage(self) -> dict[str, Any]:
        allocation = self._allocation
        allocation.look_behind_gate()
        stopping = allocation.event(STOPPING, self._token)
        why = stopping and stopping.detail
        if why in (files.OUT_OF_TIME, files.OUT_OF_MEMORY):
            return {files.OUT_OF_MEMORY: False, why: True}
        if allocation.event(ENDED, self._token) and why != files.ALLOCATION_ENDS:
            return {}
        # The scheduler may have been quicker than the dispatcher to see its memory grow. The time was not its own.
        usage = self._batch.ending(allocator.handle_of(allocation, self._colleague)).usage()
        return {key: value for key, value in usage.items() if key == files.OUT_OF_MEMORY}
