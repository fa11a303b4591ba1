"""Keeps as many allocations queued or running as the backlog of each pool needs."""

import contextlib
import dataclasses
import functools
import logging
import os
import threading
import time
from collections import Counter

from sisyphus import global_settings as gs
from sisyphus.backend import Answer, DeferSubmission, Handle, QueueState, Submission
from sisyphus.base import copies, filesystem
from sisyphus.base.copies import Origin
from sisyphus.base.errors import UserError
from sisyphus.base.process import ProcessId
from sisyphus.base.settings_files import work_dir_path
from sisyphus.engines.batch import requests
from sisyphus.engines.batch.backend import BatchBackend
from sisyphus.engines.pool import packing
from sisyphus.engines.pool.choice import PlacedPool
from sisyphus.engines.pool.files import CLOSED, STARTED, AllocationRequest, Gate, PoolAllocation, PoolFiles
from sisyphus.engines.pool.packing import START_UP_S, End, Offer, Size

OPTION = "--pool"  # of `sis worker`
GONE = (QueueState.ENDED, QueueState.REJECTED, QueueState.UNLISTED)

_TASK_NAME = "pool"
_PATIENCE_S = 2  # before a task counts as backlog: the worker before it in a chain may still be leaving
_LONGEST_SUBMISSION_S = 300
_MOST_UNSENT = 20
_MOST_FAILURES = 3  # in a row
_PAUSE_AFTER_FAILURES_S = 3600


def submission_of(pool: PlacedPool, folder: str, size: Size) -> Submission:
    """An allocation is an ordinary job, whose worker is a dispatcher. Its name has the form of a task's."""
    command = gs.SIS_COMMAND.split() if isinstance(gs.SIS_COMMAND, str) else list(map(str, gs.SIS_COMMAND))
    resources = pool.resources | {"time": size.seconds / 3600}
    argv, logs = [*command, gs.CMD_WORKER, OPTION, _relative(folder)], _logs(folder)
    return Submission(_name(folder), _TASK_NAME, [1], argv, logs, resources, cluster=pool.cluster)


def handle_of(allocation: PoolAllocation, colleague: str | None) -> Handle:
    request = allocation.request
    handle = Handle(_name(allocation.folder), 1, task_name=_TASK_NAME, log_folder=_logs(allocation.folder))
    if request is None:
        return dataclasses.replace(handle, colleague=colleague)
    return dataclasses.replace(
        handle,
        colleague=colleague,
        cluster=request.cluster,
        receipt=request.receipt,
        work_dir=None if _is_copy(request.work_dir) else request.work_dir.path,  # a copy must not find the job
    )


@functools.cache
def _is_copy(work_dir: Origin) -> bool:
    return copies.is_copy(os.path.realpath(work_dir_path()), work_dir)


def _name(folder: str) -> str:
    return f"uphill/Pool.{os.path.basename(folder).replace('.', '-')}.{_TASK_NAME}"


def _logs(folder: str) -> str:
    return os.path.join(_relative(folder), gs.JOB_LOG_ENGINE)


def _relative(folder: str) -> str:
    return os.path.relpath(folder, gs.BASE_DIR)


@dataclasses.dataclass
class _Served:
    """A pool for which this manager asks."""

    pool: PlacedPool
    failures: int = 0
    why: str = ""
    paused_until: float = 0


class Allocator:
    """For the user's own files. Its caller holds a lock for all but `send`."""

    def __init__(self, batch: BatchBackend, files: PoolFiles) -> None:
        self.served: dict[str, _Served] = {}  # by id
        self._batch = batch
        self._files = files
        self._unsent: dict[PoolAllocation, Submission] = {}
        self._sending = threading.Lock()
        self._refused: list[tuple[PoolAllocation, str]] = []
        self._unneeded_since: dict[str, float] = {}

    def serve(self, pool: PlacedPool) -> str:
        """Returns its id."""
        pool_id = pool.id()
        self.served.setdefault(pool_id, _Served(pool))
        return pool_id

    @property
    def has_paused(self) -> bool:
        return any(time.monotonic() < served.paused_until for served in self.served.values())

    def why_given_up(self, pool_id: str) -> str:
        """Empty for as long as its tasks can hope for an allocation."""
        served = self.served.get(pool_id)
        is_paused = served is not None and time.monotonic() < served.paused_until
        return served.why if served and is_paused and not self._files.open_of(pool_id) else ""

    def state_of(self, allocation: PoolAllocation, colleague: str | None) -> Answer:
        request, gate = allocation.request, allocation.gate
        if allocation in self._unsent:
            return Answer(QueueState.QUEUED)
        if allocation.event(CLOSED) or (gate is not None and not gate.host):
            return Answer(QueueState.ENDED)
        since = 0.0 if request is None else request.time
        if request is not None and request.receipt is None and request.requester.is_alive() is not False:
            since = gate.time if gate else since + _LONGEST_SUBMISSION_S  # its sbatch may be under way
        handle = dataclasses.replace(handle_of(allocation, colleague), time=since, missing_s=0)
        return self._batch.poll(handle)

    def ended(self) -> list[PoolAllocation]:
        """Those that still count as open. Only a scan after this answer shows all that they have done."""
        return [one for one in self._files.open.values() if self.state_of(one, None).state in GONE]

    def advance(self, ended: list[PoolAllocation], closed: list[PoolAllocation]) -> None:
        """After a scan, which found that the `closed` ones are no longer open."""
        while self._refused:
            allocation, why = self._refused.pop()
            self._close(allocation)
            self._note_failure(allocation.pool, why, count=_MOST_FAILURES)
        for allocation in ended:
            if allocation.id in self._files.open:
                # One that was called off has not failed, nor has one that a manager did not live to submit.
                had_its_chance = allocation.has_started if allocation.gate else allocation.is_submitted
                self._close(allocation)
                if had_its_chance:
                    self._note_end(allocation)
        for allocation in closed:
            self._forget(allocation)
            if allocation.has_started:
                self._note_end(allocation)
        for pool_id in self.served:
            self.adjust(pool_id, is_patient=True)

    def cancel_unused(self) -> None:
        """The queued allocations of pools in which nothing waits."""
        wanted = {entry.pool for entry in self._files.waiting.values()}
        for allocation in list(self._files.open.values()):
            if allocation.pool not in wanted and not allocation.has_started:
                self._call_off(allocation)

    def adjust(self, pool_id: str, is_patient: bool) -> None:
        """Calls off what is not needed, and prepares the requests for `send`."""
        served = self.served[pool_id]
        rules, allocations, now = served.pool.rules, self._files.open_of(pool_id), time.time()
        waiting = [entry for entry in self._files.waiting.values() if entry.pool == pool_id]
        offers = [_offer(one, now) for one in allocations]
        decision = packing.decide(rules, Counter(entry.size for entry in waiting), offers)
        if decision.requests and is_patient and not rules.in_turn and any(one.has_started for one in allocations):
            older = Counter(entry.size for entry in waiting if abs(now - entry.time) > _PATIENCE_S)
            decision = decision._replace(requests=packing.decide(rules, older, offers).requests)
        for allocation in allocations:
            if allocation.id not in decision.unneeded:
                self._unneeded_since.pop(allocation.id, None)
            elif now - self._unneeded_since.setdefault(allocation.id, now) >= rules.idle_s:
                self._call_off(allocation)  # until then it keeps its place in the queue
        for size in decision.requests if time.monotonic() >= served.paused_until else ():
            if len(self._unsent) >= _MOST_UNSENT or not self._request(pool_id, served.pool, size):
                break

    def _request(self, pool_id: str, pool: PlacedPool, size: Size) -> bool:
        rules, partition = pool.rules, ",".join(requests.partition_names(pool.resources))
        request = AllocationRequest(
            ProcessId.own(),
            time.time(),
            size,
            rules.idle_s,
            rules.in_turn,
            gs.STOP_GRACE_PERIOD,
            partition,
            pool.cluster,
            copies.origin_of(os.path.realpath(work_dir_path())),
        )
        allocation = self._files.create(pool_id, request)
        if allocation is not None:
            filesystem.make_folder(os.path.join(gs.BASE_DIR, _logs(allocation.folder)))
            self._unsent[allocation] = submission_of(pool, allocation.folder, size)
        return allocation is not None

    def send_in_background(self) -> None:
        if self._unsent and not self._sending.locked():
            threading.Thread(target=self.send, name="submit", daemon=True).start()

    def send(self) -> None:
        """As many requests as the scheduler has room for. It may hang, and needs no lock of the caller's."""
        with self._sending:
            for allocation, submission in list(self._unsent.items()):
                try:
                    if allocation in self._unsent and self._batch.room(submission):
                        self._note_receipt(allocation, self._batch.submit(submission))
                        if self._unsent.pop(allocation, None) is None:  # it was called off meanwhile
                            self._cancel(allocation)
                except DeferSubmission:
                    continue
                except Exception as error:
                    self._refused.append((allocation, str(error)))
                    self._unsent.pop(allocation, None)

    @staticmethod
    def _note_receipt(allocation: PoolAllocation, receipt: list[tuple[list[int], str]]) -> None:
        request, job = allocation.request, receipt[0][1]
        assert request is not None
        cluster = job.partition(";")[2] or request.cluster  # a site's wrapper may have sent it elsewhere
        with contextlib.suppress(OSError):  # its tag finds it all the same
            allocation.write_request(request._replace(time=time.time(), cluster=cluster, receipt=[[[1], job]]))
        logging.info("Requested an allocation for tasks to share: job %s.", job)

    def _call_off(self, allocation: PoolAllocation) -> None:
        """Through its gate, since one that has just started may already have tasks."""
        if allocation.pass_gate(Gate(ProcessId.own())):
            self._close(allocation)
            self._cancel(allocation)

    def _cancel(self, allocation: PoolAllocation) -> None:
        try:
            self._batch.cancel([handle_of(allocation, None)])
        except UserError as error:
            logging.warning("An allocation stays queued, and will end as soon as it starts: %s", error)

    def _close(self, allocation: PoolAllocation) -> None:
        with contextlib.suppress(FileNotFoundError):
            allocation.pass_gate(Gate(ProcessId.own()))  # in case it turns up after all
        allocation.close()
        self._forget(allocation)

    def _forget(self, allocation: PoolAllocation) -> None:
        self._files.open.pop(allocation.id, None)
        self._unsent.pop(allocation, None)
        self._unneeded_since.pop(allocation.id, None)

    def _note_end(self, allocation: PoolAllocation) -> None:
        closed = allocation.event(CLOSED)
        if allocation.task_count or (closed is not None and closed.detail == End.IDLE.name):
            if served := self.served.get(allocation.pool):
                served.failures = 0
            return
        logs = os.path.join(gs.BASE_DIR, _logs(allocation.folder))
        said = " ".join(
            filter(None, (filesystem.tail(f"{logs}/{name}", 3) for name in sorted(filesystem.listing(logs))))
        )
        why = f"an allocation ended before it had started a task (see {_relative(logs)})"
        self._note_failure(allocation.pool, f"{why}: {said}" if said else why, count=1)

    def _note_failure(self, pool_id: str, why: str, count: int) -> None:
        served, now = self.served.get(pool_id), time.monotonic()
        if served is None or now < served.paused_until:
            return
        served.failures, served.why = served.failures + count, why
        if served.failures >= _MOST_FAILURES:
            served.failures, served.paused_until = 0, now + _PAUSE_AFTER_FAILURES_S
            for allocation in [one for one in list(self._unsent) if one.pool == pool_id]:
                self._close(allocation)
            logging.warning(
                "For an hour, no further allocation is requested for this pool or bundle. Once it has none, its tasks "
                "are submitted as jobs of their own. The cause: %s",
                why,
            )


def _offer(allocation: PoolAllocation, now: float) -> Offer:
    request, gate = allocation.request, allocation.gate
    size = Size(0, 0, 0, 0) if request is None else request.size
    if request is None or gate is None:
        return Offer(allocation.id, size.lasting(size.seconds - START_UP_S), has_started=False)
    if not request.in_turn:
        free = size.beside(entry.size for entry in allocation.running)
        return Offer(allocation.id, free.lasting(gate.end_time - now), has_started=True)
    starts = ((allocation.event(STARTED, entry.token), entry) for entry in allocation.running)
    free_at = max(((event.time if event else now) + entry.size.seconds for event, entry in starts), default=now)
    return Offer(allocation.id, size.lasting(gate.end_time - free_at), has_started=True)
