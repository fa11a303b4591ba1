"""The part of a batch scheduler's engine that does not depend on which scheduler it is."""

from __future__ import annotations

import abc
import dataclasses
import functools
import math
import numbers
import os
import shutil
import time
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from sisyphus import global_settings as gs
from sisyphus.backend import (
    Allocation,
    Answer,
    Backend,
    DeferSubmission,
    Ending,
    Handle,
    NodeEnvironment,
    Placement,
    Preview,
    QueueState,
    Request,
    Resources,
    Submission,
)
from sisyphus.backend.values import Rqmt
from sisyphus.base import visible_gpus
from sisyphus.base.errors import BadValue, UserError
from sisyphus.base.portable import Portable
from sisyphus.base.settings_files import work_dir_path
from sisyphus.engine import BackendEngine
from sisyphus.engines.batch import requests
from sisyphus.engines.batch.queue import Listing, Queue, QueueEntry, interval_s, may_share_work_dir
from sisyphus.engines.batch.scheduler import (
    EARLIER_VARIABLE,
    PARTITION_VARIABLE,
    Accepted,
    Command,
    Dialect,
    Reply,
    Start,
    Tag,
    decoded,
    key_of,
    receipt_of,
    run,
)
from sisyphus.engines.batch.submissions import Member, Submissions
from sisyphus.engines.partitions import VARIABLE, Partition, has_gpus, read_partitions
from sisyphus.engines.pool.node import PooledNode, ResidentBackend, Told
from sisyphus.engines.pool.packing import Size
from sisyphus.engines.pool.pool import Pools, listed
from sisyphus.engines.pool.tasks import PooledTasks

Partitions = Iterable[Partition] | str | os.PathLike[str] | None

_CLOCK_SKEW_S = 300  # beyond it Slurm's own authentication fails
_LISTED = (gs.STATE_QUEUE, gs.STATE_RUNNING, gs.STATE_QUEUE_ERROR)


class BatchEngine(BackendEngine, abc.ABC):  # its metaclass is part of the id of a job that is given the class
    """What a site's subclass may override. The backend calls it."""

    _backend: BatchBackend

    def __init__(self, backend: BatchBackend, default_rqmt: Rqmt | None, gateway: str | None, timeout_s: float) -> None:
        super().__init__(backend, default_rqmt)
        check_positive(self, command_timeout=timeout_s)
        self.gateway = gateway
        self._timeout_s = timeout_s

    @abc.abstractmethod
    def options(self, rqmt: Rqmt) -> list[str]: ...

    def system_call(self, command: list[str], send_to_stdin: str | None = None) -> tuple[list[bytes], list[bytes], int]:
        """Runs one of the scheduler's commands. Returns the lines of stdout and of stderr, and the exit status."""
        needs_no_gateway = self._backend.own_start() is not None and shutil.which(command[0])
        return run(command, send_to_stdin, None if needs_no_gateway else self.gateway, self._timeout_s)

    def queue_state(self) -> Mapping[tuple[str, int], str]:
        """The states of live jobs that only their name and array index identify, such as the original's."""
        return self._backend.states_by_name()


def check_positive(engine: BatchEngine, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None and not (isinstance(value, numbers.Real) and float(value) > 0):
            raise BadValue(f"{type(engine).__name__} got {name}={value!r}. Give a number above 0.")


class BatchBackend(Backend, Portable):
    """Submits each task as a job array, and finds it again by its tag. Or it hands the task to a pool.

    The methods that end in `_alone` are about a job of the scheduler's: a task's own, or a pool's allocation.
    """

    scheduler: ClassVar[Dialect]
    dry_run: ClassVar[list[str]]  # the command that only says whether a job would be taken
    submits_in_thread = True

    def __init__(
        self,
        engine: BatchEngine,
        partitions: Partitions,
        env: Mapping[str, Any] | None,
        max_queued: int | None,
        max_submit_rate: float | None,
        pool: Pools = None,
        largest_bundle: int = 1,
    ) -> None:
        check_positive(engine, max_queued=max_queued, max_submit_rate=max_submit_rate)
        self.engine = engine
        self.env = {key: str(value) for key, value in (env or {}).items()}
        self.inherited = dict(os.environ)  # a task's process cleans its own
        source = os.environ.get(VARIABLE) or () if partitions is None else partitions
        self._cluster_file = os.path.join(gs.BASE_DIR, source) if isinstance(source, str | os.PathLike) else None
        self._declared = () if isinstance(source, str | os.PathLike) else tuple(source)
        self._pace = max_queued, max_submit_rate
        self._node: BatchNode | None = None  # only in a worker: a manager may itself run in somebody's job
        self._others: Mapping[str, BatchBackend] = {}  # for further clusters, by name
        self.largest_bundle = largest_bundle
        self.watcher = self.pooled = PooledTasks(self, listed(pool, type(engine).__name__), largest_bundle > 1)
        self._begin()

    def _begin(self) -> None:
        """Sets up what is known about one cluster, which is nothing yet."""
        self.queue = Queue(self.scheduler.name, self.read_queue)
        self.submissions = Submissions(self.scheduler, self.ask, self.queue, *self._pace)
        self._given_up: set[str] = set()  # the keys of task ids that were cancelled
        self._claim_seen_at: dict[str, float] = {}

    # What differs between schedulers

    @abc.abstractmethod
    def read_queue(self, before: Listing | None) -> list[QueueEntry]: ...

    @abc.abstractmethod
    def with_partitions(self, rqmt: Rqmt, chosen: Sequence[Partition]) -> Rqmt: ...

    @abc.abstractmethod
    def place_alone(self, request: Request) -> Placement: ...

    @abc.abstractmethod
    def ending_alone(self, handle: Handle) -> Ending: ...

    @abc.abstractmethod
    def granted(self, resources: Resources) -> Size:
        """The limits that a job of its own would have."""

    def bundle_size(self, resources: Resources, cluster: str | None) -> int:
        """How many such tasks may run in turn in one allocation."""
        return 1

    @abc.abstractmethod
    def _new_node(self) -> BatchNode: ...

    @abc.abstractmethod
    def _cluster(self) -> str | None:
        """The name of the one that its commands reach. None while it does not say."""

    @abc.abstractmethod
    def _first_array(self, task_ids: list[int]) -> tuple[int, list[int]]:
        """The offset and the ids of one array that starts with the first id."""

    @abc.abstractmethod
    def _command(self, submission: Submission, tag: Tag) -> Command: ...

    @abc.abstractmethod
    def _after(self, earlier: list[str]) -> list[str]:
        """The options that make a job wait until all these have ended."""

    @abc.abstractmethod
    def _explained(self, handle: Handle, state: QueueState) -> Answer:
        """With how it ended, as far as that is known."""

    def _keep_script(self, submission: Submission, command: Command) -> None:
        """Where a user can submit it again."""

    def _on(self, cluster: str | None) -> BatchBackend:
        """The backend that speaks to that cluster, if there can be one."""
        return self

    def _job_name(self, name: str) -> str:
        return name.replace("/", ".")

    # Before submission

    def start(self) -> None:
        self.pooled.is_managing = True
        for backend in (self, *self._others.values()):
            backend.queue.in_background = True

    def stop(self) -> None:
        self.pooled.stop()
        for backend in (self, *self._others.values()):
            backend.queue.in_background = False

    def partitions(self) -> Sequence[Partition]:
        table = self._declared if self._cluster_file is None else read_partitions(self._cluster_file)
        if not all(isinstance(one, Partition) for one in table) or len({one.name for one in table}) < len(table):
            name = type(self.engine).__name__
            raise BadValue(f"The partitions of {name} must be Partition objects with different names. Correct them.")
        return table

    def gpus_per_node(self, nodes: int = 1) -> int:
        usable = [one for one in self.partitions() if has_gpus(one) and nodes <= (one.max_nodes or nodes)]
        return max((one.gpus_per_node or 1 for one in usable), default=0)

    def variables_in(self, partition: str) -> dict[str, str]:
        own = next((one.env for one in self.partitions() if one.name == partition), {})
        return {**self.env, **{key: str(value) for key, value in own.items()}}

    def place(self, request: Request) -> Placement:
        return self.pooled.place(request, self.place_alone(request))

    def render(self, submission: Submission) -> Preview:
        try:
            submission = self.pooled.allocation_for(submission) or submission
            offset, first = self._first_part(submission, sorted(submission.task_ids))
            command = self._command(first, Tag("0", offset, [key_of(self._work_dir, submission.name)]))
        except DeferSubmission:
            raise UserError(f"{self.scheduler.name} does not say how it is set up. Try again later.") from None
        names = requests.partition_names(submission.resources)
        env = self.variables_in(names[0] if names else "")
        return Preview(command.argv, script=command.script, place=",".join(names), env=env)

    def room(self, submission: Submission) -> Sequence[int]:
        if self.pooled.pool_of(submission):
            return submission.task_ids
        there, task_ids = self._on(submission.cluster), list(submission.task_ids)
        room = int(min(there.submissions.room(_account(submission.resources)), len(task_ids)))
        return there._first_part(submission, task_ids[:room])[1].task_ids if room else []

    # Submission

    def submit(self, submission: Submission) -> Any:
        if pool := self.pooled.pool_of(submission):
            return self.pooled.add([submission], pool)[0]
        self.pooled.forget(submission)
        return self._on(submission.cluster)._submit_arrays(submission)

    def submit_bundle(self, submissions: Sequence[Submission]) -> list[Any]:
        pool = self.pooled.pool_of(submissions[0])
        return self.pooled.add(submissions, pool) if pool else super().submit_bundle(submissions)

    def _submit_arrays(self, submission: Submission) -> list[tuple[list[int], str]]:
        name = submission.name
        accepted = self.submissions.found([(name, task_id) for task_id in submission.task_ids])
        while rest := sorted(task_id for task_id in submission.task_ids if (name, task_id) not in accepted):
            first, command = self._prepare(submission, rest)
            try:
                accepted |= self._send(command, [(name, task_id) for task_id in first.task_ids], submission.resources)
            except UserError:
                if not submission.resources.avoid:
                    raise
                # The other nodes may lack what the task needs.
                submission = dataclasses.replace(submission, resources=Resources(submission.resources, avoid=()))
        self.submissions.forget_found(list(accepted))
        receipt = receipt_of({task_id: job for (_, task_id), job in accepted.items()})
        for (_, task_id), job in accepted.items() if submission.resources.chain > 1 else ():
            receipt += (receipt_of({task_id: one})[0] for one in self._extend_chain(submission, task_id, job))
        return receipt

    def _first_part(self, submission: Submission, task_ids: list[int]) -> tuple[int, Submission]:
        """One array's offset and ids. Each id has a chain of its own, since a job waits for all of an array."""
        offset, ids = self._first_array(task_ids[:1] if submission.resources.chain > 1 else task_ids)
        return offset, dataclasses.replace(submission, task_ids=ids)

    def _prepare(self, submission: Submission, task_ids: list[int]) -> tuple[Submission, Command]:
        offset, first = self._first_part(submission, task_ids)
        command = self._command(first, self.submissions.tag(offset, [key_of(self._work_dir, submission.name)]))
        self._keep_script(first, command)
        return first, command

    def _send(self, command: Command, members: Sequence[Member], resources: Resources) -> dict[Member, Accepted]:
        account, amounts = _account(resources), requests.amounts(resources)
        return self.submissions.submit(command, members, account, amounts, by_ssh=bool(self.engine.gateway))

    def _extend_chain(self, submission: Submission, task_id: int, first: Accepted) -> list[Accepted]:
        """Each job waits for all before it, or cancelling one in the middle would start the next too soon."""
        tag = Tag(first.token, first.offset, [key_of(self._work_dir, submission.name)])
        command = self._command(dataclasses.replace(submission, task_ids=[task_id]), tag)
        jobs = self.submissions.extend(
            lambda earlier: command.behind(earlier, self._after(earlier)), first.array_id, submission.resources.chain
        )
        return [first._replace(array_id=job) for job in jobs]

    # After submission

    def poll(self, handle: Handle) -> Answer:
        return self.pooled.poll(handle) or self.poll_alone(handle)

    def ending(self, handle: Handle) -> Ending:
        return self.pooled.ending(handle) or self.ending_alone(handle)

    def poll_alone(self, handle: Handle) -> Answer:
        """The queue is asked once per WAIT_PERIOD_BETWEEN_CHECKS, however often this is called."""
        there = self._looking_for(handle)
        return there._poll_submission(handle) if handle.allocation is None else there._poll_allocation(handle)

    def _looking_for(self, handle: Handle) -> BatchBackend:
        there = self if self._node is not None else self._on(handle.cluster)
        if handle.colleague is not None and self._node is None:
            there.queue.include(handle.colleague)
        return there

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
        if (state := self._states_of_untagged().get((self._job_name(handle.name), handle.task_id))) in _LISTED:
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
        work_dir = handle.work_dir or self._work_dir
        return key_of(work_dir, handle.name), key_of(work_dir, handle.name, handle.task_id)

    def _why_unseen(self, handle: Handle) -> str:
        if handle.cluster is not None and handle.cluster != self._cluster():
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
        if handle.cluster is not None and handle.cluster != self._cluster():
            return False
        if not handle.name:
            return True
        if entry.tag is None:
            return entry.name.startswith(self._job_name(handle.name)) and may_share_work_dir(entry.folder)
        return not set(entry.tag.keys).isdisjoint(self._keys(handle))

    def _first_seen_at(self, allocation: str) -> float:
        """Old claims are forgotten, since their own time is then proof enough."""
        seen, now = self._claim_seen_at, time.monotonic()
        while seen and now - seen[oldest := next(iter(seen))] > 2 * _CLOCK_SKEW_S + interval_s():
            del seen[oldest]
        return seen.setdefault(allocation, now)

    def cancel(self, handles: Sequence[Handle]) -> None:
        self.cancel_alone(self.pooled.cancel(handles))

    def cancel_alone(self, handles: Sequence[Handle]) -> None:
        by_backend: dict[BatchBackend, list[Handle]] = {}
        for handle in handles:
            by_backend.setdefault(self._looking_for(handle), []).append(handle)
        for there, theirs in by_backend.items():
            there._cancel(theirs)

    def _cancel(self, handles: Sequence[Handle]) -> None:
        name, task_ids, accepted = handles[0].name, [one.task_id for one in handles], self.submissions.accepted
        jobs = [self.scheduler.element(accepted[name, n], n) for n in task_ids if (name, n) in accepted]
        if jobs:
            self.queue.renewed()  # for the rest of a chain
        listing = self.queue.listing()
        entries = [entry for handle in handles for entry in self._entries(handle)]
        if listing is not None:
            entries += listing.untagged(self._job_name(name), set(task_ids))
        self._given_up.update(self._keys(handle)[1] for handle in handles)
        shared = {entry.id for entry in entries if self._serves_others(entry)}
        jobs = [job for job in (*jobs, *(entry.id for entry in entries)) if job not in shared]
        command = self.scheduler.cancel_command
        # From the end of a chain, so that none of its jobs starts meanwhile.
        reply = self.ask([command, *reversed(dict.fromkeys(jobs))]) if jobs else None
        if reply is not None and reply.status != 0 and not any("does not exist" in line for line in reply.lines):
            raise UserError(f"{self.scheduler.name} did not cancel {name}: {reply.text}. Try again, or use {command}.")

    def _serves_others(self, entry: QueueEntry) -> bool:
        """An earlier release's bundle goes on. The marker of a stopped member ends its worker, or turns it away."""
        return entry.tag is not None and entry.tag.offset is None and not self._given_up.issuperset(entry.tag.keys)

    # In a worker

    def node(self) -> NodeEnvironment:
        node = self._node = self._node or self._new_node()
        told, job = Told.read(self.inherited), node.allocation()
        return PooledNode(job, node.variables(Resources({"gpu": told.gpus})), told) if told and job else node

    def facts(self) -> list[Any]:
        """Of the workers of a batch engine, only a pool's have resident supervisors."""
        job = self._new_node().allocation() or Allocation("")
        return [self.kind, dataclasses.asdict(job), dict(self.node().variables(Resources({})))]

    @classmethod
    def from_facts(cls, *facts: Any) -> Backend:
        return ResidentBackend(*facts)

    def own_start(self) -> Start | None:
        allocation = None if self._node is None else self._node.allocation()
        return None if allocation is None else self.scheduler.start_of(allocation.id)

    # Helpers

    def ask(self, command: list[str], stdin: str | None = None) -> Reply:
        return decoded(*self.engine.system_call(command, stdin))

    @functools.cached_property
    def _work_dir(self) -> str:
        return os.path.realpath(work_dir_path())


class BatchNode(NodeEnvironment):
    def __init__(self, backend: BatchBackend) -> None:
        self._backend = backend

    def variables(self, resources: Resources) -> Mapping[str, str]:
        may_have_gpus = visible_gpus.share(os.environ) or resources.gpu
        gpus = {} if may_have_gpus else {visible_gpus.CUDA: ""}  # left unset, it would see them all
        names = (PARTITION_VARIABLE, self._backend.scheduler.partition_variable)
        return gpus | self._backend.variables_in(next(filter(None, map(os.environ.get, names)), ""))

    def succeeds(self, allocation: str) -> bool:
        scheduler = self._backend.scheduler
        now, before = self._backend.own_start(), scheduler.start_of(allocation)
        if now is None or before is None:
            return False
        earlier_in_chain = self._backend.inherited.get(EARLIER_VARIABLE, "").split(":")
        was_awaited = before.element.partition(scheduler.index_separator)[0] in earlier_in_chain
        return was_awaited or (now.element == before.element and now.number > before.number)

    def _chained_to(self, start: Start) -> list[QueueEntry]:
        listing = self._backend.queue.renewed()
        return [] if listing is None else listing.chained_to(start.element)

    def _ends_by_itself(self, start: Start, workers: int) -> bool:
        return workers == 1 and self._backend.own_start() == start


def whole_gigabytes(resources: Resources) -> int:
    """As both schedulers are asked for it. 0 if the task names no `mem`."""
    return max(1, math.ceil(resources.mem)) if "mem" in resources else 0


def passed_on() -> dict[str, str]:
    """What a worker needs to build the same engine, even through a gateway or from another shell."""
    return {key: os.environ[key] for key in (VARIABLE, "SIS_GLOBAL_SETTINGS_FILE") if key in os.environ}


def _account(resources: Resources) -> Hashable:
    """Whatever decides which limits apply."""
    return tuple(str(resources.get(key)) for key in ("partition", "account", "qos", "sbatch_args", "qsub_args"))
