"""The part of a batch scheduler's engine that does not depend on which scheduler it is."""

from __future__ import annotations

import abc
import functools
import numbers
import os
import shutil
import time
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from sisyphus import global_settings as gs
from sisyphus.base import units, visible_gpus
from sisyphus.base.errors import BadValue, UserError
from sisyphus.engine import NEVER_LISTED, Call, DeferSubmission, EngineBase, Preview, Submitted
from sisyphus.engines import cluster_file
from sisyphus.engines.batch import requests, shell
from sisyphus.engines.batch.queue import Entry, Listing, Queue, interval_s, may_share_work_dir
from sisyphus.engines.batch.scheduler import (
    EARLIER_VARIABLE,
    PARTITION_VARIABLE,
    Accepted,
    Request,
    Scheduler,
    Start,
    engine_info,
)
from sisyphus.engines.batch.submissions import Member, Submissions
from sisyphus.engines.batch.tags import Tag, key_of
from sisyphus.engines.partitions import Partition
from sisyphus.store.job_folder import work_dir_path
from sisyphus.store.records import Claim, Intent, Rqmt
from sisyphus.task import Task, files_of

Partitions = Iterable[Partition] | str | os.PathLike[str] | None

_CLOCK_SKEW_S = 300  # beyond it Slurm's own authentication fails


class BatchEngine(EngineBase, abc.ABC):
    """Submits each task as a job array, and finds it again by its tag."""

    _scheduler: ClassVar[Scheduler]
    _sis_submits_in_thread = True

    def __init__(
        self,
        default_rqmt: Rqmt | None,
        gateway: str | None,
        partitions: Partitions,
        env: Mapping[str, Any] | None,
        max_queued: int | None,
        max_submit_rate: float | None,
        command_timeout: float,
    ) -> None:
        self._check_positive(max_queued=max_queued, max_submit_rate=max_submit_rate, command_timeout=command_timeout)
        self.default_rqmt = {"cpu": 1, "mem": 1, "time": 1} if default_rqmt is None else default_rqmt
        self.gateway = gateway
        source = os.environ.get(cluster_file.VARIABLE) or () if partitions is None else partitions
        self._cluster_file = os.path.join(gs.BASE_DIR, source) if isinstance(source, str | os.PathLike) else None
        self._declared = () if isinstance(source, str | os.PathLike) else tuple(source)
        self._env = {key: str(value) for key, value in (env or {}).items()}
        self._command_timeout = command_timeout
        self._pace = max_queued, max_submit_rate
        self._inherited = dict(os.environ)  # a task's process cleans its own
        self._begin()

    def _begin(self) -> None:
        """Sets up what is known about one cluster, which is nothing yet."""
        self._queue = Queue(self._scheduler.name, self._read_queue)
        self._submissions = Submissions(self._scheduler, self._ask, self._queue, *self._pace)
        self._given_up: set[str] = set()  # the keys of task ids that were cancelled
        self._claim_seen_at: dict[str, float] = {}
        self._other_work_dirs: dict[
            tuple[str | None, int], str
        ] = {}  # by task name and id: as its submitter spelled it

    # What differs between schedulers

    @abc.abstractmethod
    def _read_queue(self, before: Listing | None) -> list[Entry]: ...

    @abc.abstractmethod
    def _cluster(self) -> str | None:
        """The name of the one that the engine's commands reach. None while it does not say."""

    @abc.abstractmethod
    def _first_array(self, task_ids: list[int]) -> tuple[int, list[int]]:
        """The offset and the ids of one array that starts with the first id."""

    @abc.abstractmethod
    def _request(self, call: Call, task_ids: Sequence[int], tag: Tag, rqmt: Rqmt) -> Request: ...

    @abc.abstractmethod
    def _after(self, earlier: list[str]) -> list[str]:
        """The options that make a job wait until all these have ended."""

    def _keep_script(self, call: Call, request: Request) -> None:
        """Where a user can submit it again."""

    # What sites adapt

    def system_call(self, command: list[str], send_to_stdin: str | None = None) -> tuple[list[bytes], list[bytes], int]:
        """Runs one of the scheduler's commands. Returns the lines of stdout and of stderr, and the exit status."""
        needs_no_gateway = self._sis_allocation() is not None and shutil.which(command[0])
        return shell.run(command, send_to_stdin, None if needs_no_gateway else self.gateway, self._command_timeout)

    def queue_state(self) -> Mapping[tuple[str, int], str]:
        """The states of live jobs that only their name and array index identify, such as the original's."""
        listing = self._queue.listing()
        return {} if listing is None else listing.states_by_name

    # The interface of all engines

    def start_engine(self) -> None:
        self._queue.in_background = True

    def stop_engine(self) -> None:
        self._queue.in_background = False

    def reset_cache(self) -> None:
        """The queue is asked once per WAIT_PERIOD_BETWEEN_CHECKS, however often this is called."""

    def get_default_rqmt(self, task: Task) -> Rqmt:
        return self.default_rqmt

    def gpus_per_node(self, nodes: int = 1) -> int:
        usable = [one for one in self._partitions() if one._has_gpus and nodes <= (one.max_nodes or nodes)]
        return max((one.gpus_per_node or 1 for one in usable), default=0)

    def task_state(self, task: Task, task_id: int) -> str:
        listing = self._queue.listing()
        self._submissions.forget_listed()
        if listing is None or (task.task_name(), task_id) in self._submissions.accepted:
            return gs.STATE_QUEUE
        for entry in self._entries(task.task_name(), task_id):
            return entry.state
        return self.queue_state().get((self._job_name(task.task_name()), task_id), gs.STATE_UNKNOWN)

    def submit_call(
        self, call: list[str], logpath: str, rqmt: Rqmt, name: str, task_name: str, task_ids: list[int]
    ) -> tuple[str, Any]:
        accepted = self._submissions.found([(name, task_id) for task_id in task_ids])
        worker = Call(call, logpath, name, task_name)
        while rest := sorted(task_id for task_id in task_ids if (name, task_id) not in accepted):
            request, ids = self._first_request(worker, rest, rqmt)
            self._keep_script(worker, request)
            members = [(name, task_id) for task_id in ids]
            try:
                accepted |= self._submit(request, members, rqmt)
            except UserError:
                if not rqmt.get("avoid"):
                    raise
                rqmt = rqmt | {"avoid": []}  # the other nodes may lack what the task needs
        self._submissions.forget_found(list(accepted))
        info = engine_info({task_id: job for (_, task_id), job in accepted.items()})
        for (_, task_id), first in accepted.items() if requests.chain_length(rqmt) > 1 else ():
            info += (engine_info({task_id: job})[0] for job in self._extend_chain(worker, task_id, first, rqmt))
        return self._sis_kind, info

    # Before submission

    @property
    def _sis_kind(self) -> str:
        return self._scheduler.kind

    def _partitions(self) -> Sequence[Partition]:
        table = self._declared if self._cluster_file is None else cluster_file.read_partitions(self._cluster_file)
        if not all(isinstance(one, Partition) for one in table) or len({one.name for one in table}) < len(table):
            raise BadValue(
                f"The partitions of {type(self).__name__} must be Partition objects with different names. Correct them."
            )
        return table

    def _sis_cluster_for(self, rqmt: Rqmt) -> str | None:
        return self._cluster()

    def _sis_room_for(self, rqmt: Rqmt, task_ids: list[int]) -> list[int]:
        room = self._submissions.room(self._account(rqmt))
        return self._array_for(task_ids[: int(min(room, len(task_ids)))], rqmt)[1] if room else []

    def _array_for(self, task_ids: list[int], rqmt: Rqmt) -> tuple[int, list[int]]:
        """Each id has a chain of its own, since a job that depends on an array waits for all of it."""
        return self._first_array(task_ids[:1] if requests.chain_length(rqmt) > 1 else task_ids)

    def _first_request(self, call: Call, task_ids: list[int], rqmt: Rqmt) -> tuple[Request, list[int]]:
        offset, ids = self._array_for(task_ids, rqmt)
        return self._request(call, ids, self._submissions.tag(offset, [key_of(self._work_dir, call.name)]), rqmt), ids

    def _submit(self, request: Request, members: Sequence[Member], rqmt: Rqmt) -> dict[Member, Accepted]:
        account, amounts = self._account(rqmt), requests.amounts(rqmt)
        return self._submissions.submit(request, members, account, amounts, by_ssh=bool(self.gateway))

    def _sis_preview(self, call: Call, task_ids: Sequence[int], rqmt: Rqmt) -> Preview:
        try:
            offset, ids = self._array_for(sorted(task_ids), rqmt)
            request = self._request(call, ids, Tag("0", offset, [key_of(self._work_dir, call.name)]), rqmt)
        except DeferSubmission:
            raise UserError(f"{self._scheduler.name} does not say how it is set up. Try again later.") from None
        names = requests.partition_names(rqmt)
        return Preview(",".join(names), self._environment_in(names[0] if names else ""), request.argv, request.script)

    def _extend_chain(self, call: Call, task_id: int, first: Accepted, rqmt: Rqmt) -> list[Accepted]:
        """Each job waits for all before it, or cancelling one in the middle would start the next too soon."""
        tag = Tag(first.token, first.offset, [key_of(self._work_dir, call.name)])
        request = self._request(call, [task_id], tag, rqmt)
        jobs = self._submissions.extend(
            lambda earlier: request.behind(earlier, self._after(earlier)), first.array_id, requests.chain_length(rqmt)
        )
        return [first._replace(array_id=job) for job in jobs]

    # After submission

    def _entries(self, name: str, task_id: int) -> list[Entry]:
        known = {} if self._queue.last is None else self._queue.last.by_key
        of_array, in_bundle = self._keys(name, task_id)
        return known.get((of_array, task_id)) or known.get((in_bundle, None), [])

    def _keys(self, name: str, task_id: int) -> tuple[str, str]:
        """By which the tag of an array, and that of a bundle, would name this id."""
        work_dir = self._other_work_dirs.get((name, task_id), self._work_dir)
        return key_of(work_dir, name), key_of(work_dir, name, task_id)

    def _sis_look_for(self, submitted: Submitted) -> None:
        if submitted.colleague is not None and submitted.kind in (None, self._sis_kind):
            self._queue.include(submitted.colleague)
        if submitted.work_dir is None or submitted.work_dir == self._work_dir:
            self._other_work_dirs.pop((submitted.name, submitted.task_id), None)
        else:
            self._other_work_dirs[submitted.name, submitted.task_id] = submitted.work_dir

    def _sis_why_unseen(self, submitted: Submitted) -> str:
        if submitted.cluster is not None and submitted.cluster != self._cluster():
            return f"it went to the cluster {submitted.cluster}, which does not answer here"
        colleague, queue = submitted.colleague, self._queue
        if colleague is None or colleague in queue.shown:
            return ""
        if colleague in queue.asked_for and not self._scheduler.may_hide_jobs and not colleague.isdecimal():
            return ""  # a number stands for a user without a name here, who cannot be asked for
        return f"it was submitted by {colleague}, and {self._scheduler.name} shows you none of their jobs"

    def _listed(self, element: str) -> Entry | None:
        return None if self._queue.last is None else self._queue.last.by_id.get(element)

    def _last_started(self, task: Task, task_id: int, submit_info: Rqmt) -> Accepted | None:
        jobs = self._scheduler.jobs_in(submit_info, task_id)
        if len(jobs) > 1:
            jobs = self._scheduler.from_last_started(jobs, task_id, files_of(task, task_id).history())
        return jobs[0] if jobs else None

    def _sis_would_list(self, intent: Intent, unlisted_s: float) -> bool:
        listing = self._queue.last
        return listing is not None and (listing.asked_at_wall > intent.time or unlisted_s > _CLOCK_SKEW_S)

    def _sis_why_waiting(self, task: Task, task_id: int) -> str:
        return next((entry.reason for entry in self._entries(task.task_name(), task_id)), "")

    def _sis_state_of(self, claim: Claim, submitted: Submitted) -> str | None:
        start = self._scheduler.start_of(claim.allocation)
        if start is None or claim.allocation is None:
            return None
        seen_at = self._first_seen_at(claim.allocation)
        listing = self._queue.listing()
        entry = self._queue.find(start.element)
        if entry is None and self._sis_why_unseen(submitted):
            return None
        if entry is not None and not self._is_for(entry, submitted):
            return None
        if listing is None:
            return gs.STATE_RUNNING
        if listing.asked_at > seen_at or listing.asked_at_wall > claim.time + _CLOCK_SKEW_S:
            return NEVER_LISTED if entry is None else entry.state
        entry = listing.by_id.get(start.element)
        # A listing from before the claim cannot know of its job's start, unless it has the end as well.
        return gs.STATE_UNKNOWN if entry is not None and entry.has_ended and start.number == 0 else gs.STATE_RUNNING

    def _is_for(self, entry: Entry, submitted: Submitted) -> bool:
        """The number alone may be that of another cluster's job, or of the job of a setup that was copied."""
        if submitted.cluster is not None and submitted.cluster != self._cluster():
            return False
        if submitted.name is None:
            return True
        if entry.tag is None:
            return entry.name.startswith(self._job_name(submitted.name)) and may_share_work_dir(entry.folder)
        return not set(entry.tag.keys).isdisjoint(self._keys(submitted.name, submitted.task_id))

    def _first_seen_at(self, allocation: str) -> float:
        """Old claims are forgotten, since their own time is then proof enough."""
        seen, now = self._claim_seen_at, time.monotonic()
        while seen and now - seen[oldest := next(iter(seen))] > 2 * _CLOCK_SKEW_S + interval_s():
            del seen[oldest]
        return seen.setdefault(allocation, now)

    def _sis_cancel(self, name: str, task_ids: Sequence[int]) -> None:
        accepted = self._submissions.accepted
        jobs = [self._scheduler.element(accepted[name, n], n) for n in task_ids if (name, n) in accepted]
        if jobs:
            self._queue.renewed()  # for the rest of a chain
        listing = self._queue.listing()
        entries = [entry for task_id in task_ids for entry in self._entries(name, task_id)]
        if listing is not None:
            entries += listing.untagged(self._job_name(name), set(task_ids))
        self._given_up.update(self._keys(name, task_id)[1] for task_id in task_ids)
        shared = {entry.id for entry in entries if self._serves_others(entry)}
        jobs = [job for job in (*jobs, *(entry.id for entry in entries)) if job not in shared]
        command = self._scheduler.cancel_command
        # From the end of a chain, so that none of its jobs starts meanwhile.
        reply = self._ask([command, *reversed(dict.fromkeys(jobs))]) if jobs else None
        if reply is not None and reply.status != 0 and not any("does not exist" in line for line in reply.lines):
            raise UserError(f"{self._scheduler.name} did not cancel {name}: {reply.text}. Try again, or use {command}.")

    def _serves_others(self, entry: Entry) -> bool:
        """Such a bundle goes on. The marker of a stopped member ends its worker, or turns it away."""
        return entry.tag is not None and entry.tag.offset is None and not self._given_up.issuperset(entry.tag.keys)

    # In a worker

    def _own_start(self) -> Start | None:
        own = self._sis_allocation()
        return None if own is None else self._scheduler.start_of(own.id)

    def _ends_by_itself(self, claim: Claim) -> bool:
        return claim.workers == 1 and self._own_start() == self._scheduler.start_of(claim.allocation)

    def _sis_is_requeue_of(self, claim: Claim) -> bool:
        now, before = self._own_start(), self._scheduler.start_of(claim.allocation)
        if now is None or before is None:
            return False
        earlier_in_chain = self._inherited.get(EARLIER_VARIABLE, "").split(":")
        was_awaited = before.element.partition(self._scheduler.index_separator)[0] in earlier_in_chain
        return was_awaited or (now.element == before.element and now.number > before.number)

    def _sis_environment(self, rqmt: Rqmt) -> Mapping[str, str]:
        has_none = not (
            visible_gpus.share(os.environ) or units.amount(rqmt, "gpu")
        )  # left unset, it would see them all
        gpus = {visible_gpus.CUDA: ""} if has_none else {}
        variables = (PARTITION_VARIABLE, self._scheduler.partition_variable)
        return gpus | self._environment_in(next(filter(None, map(os.environ.get, variables)), ""))

    def _environment_in(self, partition: str) -> dict[str, str]:
        own = next((one.env for one in self._partitions() if one.name == partition), {})
        return self._env | {key: str(value) for key, value in own.items()}

    # Helpers

    def _ask(self, command: list[str], stdin: str | None = None) -> shell.Reply:
        return shell.decoded(*self.system_call(command, stdin))

    def _job_name(self, name: str) -> str:
        return name.replace("/", ".")

    def _check_positive(self, **arguments: object) -> None:
        for name, value in arguments.items():
            if value is not None and not (isinstance(value, numbers.Real) and float(value) > 0):
                raise BadValue(f"{type(self).__name__} got {name}={value!r}. Give a number above 0.")

    @functools.cached_property
    def _work_dir(self) -> str:
        return os.path.realpath(work_dir_path())

    @staticmethod
    def _account(rqmt: Rqmt) -> Hashable:
        """Whatever decides which limits apply."""
        return tuple(str(rqmt.get(key)) for key in ("partition", "account", "qos", "sbatch_args", "qsub_args"))

    @staticmethod
    def _passed_on() -> dict[str, str]:
        """What a worker needs to build the same engine, even through a gateway or from another shell."""
        names = (cluster_file.VARIABLE, "SIS_GLOBAL_SETTINGS_FILE")
        return {key: os.environ[key] for key in names if key in os.environ}
