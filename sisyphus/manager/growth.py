"""Submits the nodes that a running elastic task lacks, and cancels those that it no longer wants."""

import contextlib
import dataclasses
import logging
import math
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence

from sisyphus import global_constants as s
from sisyphus import global_settings as gs
from sisyphus.attempts import joins
from sisyphus.attempts.joins import Join
from sisyphus.attempts.policy import Status
from sisyphus.backend import Backend, DeferSubmission, Placement, QueueState, Resources, Submission
from sisyphus.backend.adapter import locate
from sisyphus.backend.requirements import Planned
from sisyphus.base import notices
from sisyphus.base.errors import describe_exception
from sisyphus.base.notices import counted
from sisyphus.base.process import ProcessId
from sisyphus.engine import EngineBase
from sisyphus.model.job_progress import is_held
from sisyphus.store import faulty_hosts
from sisyphus.store.gang_files import RegistryFiles
from sisyphus.store.records import Claim, Intent, JoinRequest
from sisyphus.store.task_files import History
from sisyphus.task import Task, files_of, job_of, policy_of, worker_call_of

_LOOK_EVERY_S = 1
_FAILURES_COUNT_FOR_S = 6 * 3600
_OF_THE_FIRST_ALLOCATION = ("spare_nodes", "chain", "begin", "deadline", "avoid")


class Growth:
    def __init__(self, engine: EngineBase) -> None:
        self._engine = engine
        self._running: dict[tuple[str, int], _ElasticTask] = {}  # by task name and id
        self._submitted_sizes: dict[tuple[str, int], Sequence[int]] = {}  # as first seen with the engine
        self._look_at = 0.0

    @property
    def wake_at(self) -> float:
        return self._look_at if self._running else math.inf

    def follow(self, task: Task, statuses: Mapping[int, Status]) -> None:
        policy = policy_of(task)
        for task_id, status in statuses.items() if policy.recovery is not None else ():
            key = task.task_name(), task_id
            if status.state in (s.STATE_QUEUE, s.STATE_RUNNING) and key not in self._submitted_sizes:
                self._submitted_sizes[key] = _sizes_as_submitted(task, task_id)
            if not policy.sizes and not self._submitted_sizes.get(key):
                continue
            one = self._running.pop(key, None) or _ElasticTask(self._engine, task, task_id)
            if status.state == s.STATE_RUNNING:
                self._running[key] = one
            elif status.state != s.STATE_QUEUE:
                one.look()

    def turn(self, now: float) -> None:
        if now >= self._look_at:
            self._look_at = now + _LOOK_EVERY_S
            for one in self._running.values():
                one.look()


def _sizes_as_submitted(task: Task, task_id: int) -> Sequence[int]:
    """An attempt keeps them. Whoever has just edited min_nodes should hear that."""
    wanted, intent = policy_of(task).sizes, None
    with contextlib.suppress(OSError):
        intent = files_of(task, task_id).history().last_intent
    sizes = wanted if intent is None else intent.policy.sizes
    if [*sizes[:1]] != [*wanted[:1]]:
        message = "%s was submitted with %s, and keeps that. To apply your change now: `sis stop`, then `sis retry`."
        logging.warning(message, job_of(task), f"min_nodes={sizes[0]}" if sizes else "no min_nodes")
    return sizes


class _ElasticTask:
    def __init__(self, engine: EngineBase, task: Task, task_id: int) -> None:
        self._engine, self._task, self._files = engine, task, files_of(task, task_id)
        self._settled: set[int] = set()  # attempts that have ended, and left nothing in the queue
        self._full_roster: Sequence[str] = ()  # the last one for which all surplus was cancelled
        self._short_since: float | None = None  # with no request under way
        self._unsent: Submission | None = None
        self._sender: threading.Thread | None = None

    def look(self) -> None:
        if self._sender is not None and self._sender.is_alive():
            return
        with self._only_warning():
            history = self._files.history()
            backend, handle = locate(self._engine, self._task, self._files, history)
            if handle.colleague is not None or handle.other_kind is not None:
                return
            for ended in history.attempts:
                if ended.verdict is not None and ended.number not in self._settled:
                    self._unsent, self._short_since = None, None
                    joins.cancel_leftovers(backend, self._files, history, ended.number)
                    self._settled.add(ended.number)
            attempt = history.open_attempt
            if attempt and attempt.claim and attempt.claim.sizes and history.last_intent and not history.stopped:
                self._fill_up(backend, history, attempt.number, attempt.claim, history.last_intent)

    @contextlib.contextmanager
    def _only_warning(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if notices.is_new(f"growth {self._task.task_name()} {error!r}"):
                logging.warning("%s gets no more nodes for now: %s", job_of(self._task), describe_exception(error))

    def _fill_up(self, backend: Backend, history: History, number: int, claim: Claim, intent: Intent) -> None:
        registry = RegistryFiles(self._files, number)
        roster, end = registry.latest()
        if roster is None or roster.ids == self._full_roster:
            return
        entries = registry.entries()
        known = joins.joins_of(backend, self._files, history, number, entries)
        gone = {
            *(end.dropped if end else ()),
            *(node for one in entries if one.id == roster.ids[0] for node in one.lost),
        }
        present = {entry.id: entry.name for entry in entries if not entry.left and entry.id not in gone}
        sizes = self._files.usable_among(claim.sizes)
        if len(roster.ids) == sizes[-1]:
            joins.cancel(backend, [join for join in known if join.came.isdisjoint(roster.ids)])
            self._full_roster, self._unsent, self._short_since = roster.ids, None, None
        elif self._unsent is not None:
            self._send(backend, self._unsent)
        elif len(present) >= sizes[-1] or (known and _is_under_way(backend, known[-1])) or is_held(job_of(self._task)):
            self._short_since = None
        elif self._has_waited(known, present):
            least = min(size for size in sizes if size > len(present)) - len(present)
            index = max(self._files.join_requests(number), default=0) + 1
            name = f"{self._task.task_name()}+{number}.{index}"
            request = JoinRequest(name, ProcessId.own(), sizes[-1] - len(present), least, time.time())
            placement = Placement(_resources(backend, intent, claim, request, present.values()), cluster=intent.cluster)
            call = worker_call_of(self._task, options=["--join", str(number), str(index)])
            planned = Planned(intent.engine_key, backend, intent.asked, intent.raised, placement)
            submission = planned.submission(self._task, [self._files.task_id], call)
            if self._files.record_join_request(number, index, request):
                logging.info("Asking for %s for %s.", counted(request.nodes, "more node"), job_of(self._task))
                self._short_since = None
                self._send(backend, dataclasses.replace(submission, name=name, joins=True))

    def _has_waited(self, known: Sequence[Join], present: Collection[str]) -> bool:
        now, pause_s = time.monotonic(), pause_before_asking_s(known, present, time.time())
        if self._short_since is None:
            self._short_since = now
            if pause_s:
                message = "Nodes for %s have failed to come or to stay, so more are asked for only in %g s."
                logging.warning(message, job_of(self._task), pause_s)
        return now - self._short_since >= pause_s

    def _send(self, backend: Backend, submission: Submission) -> None:
        def submit() -> None:
            with self._only_warning():
                try:
                    backend.submit(submission)
                except DeferSubmission:
                    self._unsent = submission

        self._unsent = submission
        if not backend.room(submission):
            return
        self._unsent = None
        if backend.submits_in_thread:
            self._sender = threading.Thread(target=submit, name="submit", daemon=True)
            self._sender.start()
        else:
            submit()


def pause_before_asking_s(known: Sequence[Join], present: Collection[str], now: float) -> float:
    """It doubles with each request that came to nothing, so that a node that comes and goes costs few restarts."""
    recent = (join for join in known if now - join.request.time < _FAILURES_COUNT_FOR_S)
    # One that nobody has answered may only have waited inside a manager that has ended.
    failures = sum(
        not join.came.issubset(present) if join.came else join.request.submitter == ProcessId.own() for join in recent
    )
    return float(gs.HEARTBEAT_TIMEOUT * (2**failures - 1))


def _is_under_way(backend: Backend, join: Join) -> bool:
    if len(join.came) >= join.request.min_nodes:
        return False
    submitter, answer = join.request.submitter, backend.poll(join.handle)
    is_in_another_manager = not join.came and submitter != ProcessId.own() and bool(submitter.is_alive())
    return is_in_another_manager or answer.is_listed or answer.state is QueueState.NO_ANSWER


def _resources(
    backend: Backend, intent: Intent, claim: Claim, request: JoinRequest, hosts: Collection[str]
) -> Resources:
    """Like the attempt's own, so that all nodes are alike. `hosts` are those that it has."""
    first = Resources(intent.rqmt)
    rqmt = {key: value for key, value in first.items() if key not in _OF_THE_FIRST_ALLOCATION}
    rqmt |= {"nodes": request.nodes, "min_nodes": request.min_nodes, "requeue": False}
    if (hours_left := first.time - (request.time - claim.time) / 3600) > 0:
        rqmt["time"] = min(hours_left, first.time)
    if "exclude" in backend.capabilities:
        rqmt["exclude"] = sorted({*first.exclude, *hosts, *faulty_hosts.current()})
    return Resources(rqmt)
