"""Submits each task as a job array, to the cluster that it is placed on. Pools are a layer above this."""

from __future__ import annotations

import abc
import dataclasses
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from sisyphus import global_settings as gs
from sisyphus.backend import Answer, Backend, DeferSubmission, Handle, Preview, Resources, Submission
from sisyphus.backend.values import Rqmt
from sisyphus.base.errors import BadValue, UserError
from sisyphus.engines.batch import requests
from sisyphus.engines.batch.cluster import Cluster
from sisyphus.engines.batch.scheduler import Accepted, Command, Dialect, Start, Tag, key_of, receipt_of
from sisyphus.engines.batch.submissions import Member
from sisyphus.engines.partitions import VARIABLE, Partition, has_gpus, read_partitions
from sisyphus.engines.pool.packing import Size

if TYPE_CHECKING:
    from sisyphus.engines.batch.engine import BatchEngine
    from sisyphus.engines.batch.node import BatchNode

Partitions = Iterable[Partition] | str | os.PathLike[str] | None


class BatchBackend(Backend):
    """A subclass also defines `place`, `check` and `ending`."""

    scheduler: ClassVar[Dialect]
    dry_run: ClassVar[list[str]]  # the command that only says whether a job would be taken
    submits_in_thread = True
    largest_bundle = 1

    def __init__(
        self, engine: BatchEngine, home: Cluster, partitions: Partitions, env: Mapping[str, Any] | None
    ) -> None:
        self.engine = engine
        self.home = home  # the one that commands reach if they name none
        self.env = {key: str(value) for key, value in (env or {}).items()}
        self.inherited = dict(os.environ)  # a task's process cleans its own
        source = os.environ.get(VARIABLE) or () if partitions is None else partitions
        self._cluster_file = os.path.join(gs.BASE_DIR, source) if isinstance(source, str | os.PathLike) else None
        self._declared = () if isinstance(source, str | os.PathLike) else tuple(source)
        self._node: BatchNode | None = None  # only in a worker: a manager may itself run in somebody's job
        self._others: Mapping[str, Cluster] = {}  # by name

    # What differs between schedulers

    @abc.abstractmethod
    def with_partitions(self, rqmt: Rqmt, chosen: Sequence[Partition]) -> Rqmt: ...

    @abc.abstractmethod
    def granted(self, resources: Resources) -> Size:
        """The limits that a job of its own would have."""

    def bundle_size(self, resources: Resources, cluster: str | None) -> int:
        """How many such tasks may run in turn in one allocation."""
        return 1

    @abc.abstractmethod
    def _new_node(self) -> BatchNode: ...

    @abc.abstractmethod
    def _command(self, submission: Submission, tag: Tag) -> Command: ...

    @abc.abstractmethod
    def _after(self, earlier: list[str]) -> list[str]:
        """The options that make a job wait until all these have ended."""

    def _keep_script(self, submission: Submission, command: Command) -> None:
        """Where a user can submit it again."""

    def _on(self, cluster: str | None) -> Cluster:
        """The one of that name, if commands can be sent there."""
        return self.home

    # Before submission

    def start(self) -> None:
        for cluster in (self.home, *self._others.values()):
            cluster.queue.in_background = True

    def stop(self) -> None:
        for cluster in (self.home, *self._others.values()):
            cluster.queue.in_background = False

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

    def render(self, submission: Submission) -> Preview:
        try:
            offset, first = _first_part(self.home, submission, sorted(submission.task_ids))
            command = self._command(first, Tag("0", offset, _keys(self.home, submission)))
        except DeferSubmission:
            raise UserError(f"{self.scheduler.name} does not say how it is set up. Try again later.") from None
        names = requests.partition_names(submission.resources)
        env = self.variables_in(names[0] if names else "")
        return Preview(command.argv, script=command.script, place=",".join(names), env=env)

    def room(self, submission: Submission) -> Sequence[int]:
        cluster, task_ids = self._on(submission.cluster), list(submission.task_ids)
        room = int(min(cluster.submissions.room(_account(submission.resources)), len(task_ids)))
        return _first_part(cluster, submission, task_ids[:room])[1].task_ids if room else []

    # Submission

    def submit(self, submission: Submission) -> list[tuple[list[int], str]]:
        cluster, name = self._on(submission.cluster), submission.name
        accepted = cluster.submissions.found([(name, task_id) for task_id in submission.task_ids])
        while rest := sorted(task_id for task_id in submission.task_ids if (name, task_id) not in accepted):
            offset, first = _first_part(cluster, submission, rest)
            command = self._command(first, cluster.submissions.tag(offset, _keys(cluster, submission)))
            self._keep_script(first, command)
            try:
                accepted |= self._send(cluster, command, first)
            except UserError:
                if not submission.resources.avoid:
                    raise
                # The other nodes may lack what the task needs.
                submission = dataclasses.replace(submission, resources=Resources(submission.resources, avoid=()))
        cluster.submissions.forget_found(list(accepted))
        receipt = receipt_of({task_id: job for (_, task_id), job in accepted.items()})
        for (_, task_id), job in accepted.items() if submission.resources.chain > 1 else ():
            later = self._extend_chain(cluster, submission, task_id, job)
            receipt += (receipt_of({task_id: one})[0] for one in later)
        return receipt

    def _send(self, cluster: Cluster, command: Command, array: Submission) -> dict[Member, Accepted]:
        members = [(array.name, task_id) for task_id in array.task_ids]
        account, amounts = _account(array.resources), requests.amounts(array.resources)
        return cluster.submissions.submit(command, members, account, amounts, by_ssh=bool(self.engine.gateway))

    def _extend_chain(self, cluster: Cluster, submission: Submission, task_id: int, first: Accepted) -> list[Accepted]:
        """Each job waits for all before it, or cancelling one in the middle would start the next too soon."""
        tag = Tag(first.token, first.offset, _keys(cluster, submission))
        command = self._command(dataclasses.replace(submission, task_ids=[task_id]), tag)
        jobs = cluster.submissions.extend(
            lambda earlier: command.behind(earlier, self._after(earlier)), first.array_id, submission.resources.chain
        )
        return [first._replace(array_id=job) for job in jobs]

    # After submission

    def poll(self, handle: Handle) -> Answer:
        return self._looking_for(handle).poll(handle)

    def cancel(self, handles: Sequence[Handle]) -> None:
        by_cluster: dict[Cluster, list[Handle]] = {}
        for handle in handles:
            by_cluster.setdefault(self._looking_for(handle), []).append(handle)
        for cluster, theirs in by_cluster.items():
            cluster.cancel(theirs)

    def _looking_for(self, handle: Handle) -> Cluster:
        if self._node is not None:
            return self.home
        cluster = self._on(handle.cluster)
        if handle.colleague is not None:
            cluster.queue.include(handle.colleague)
        return cluster

    # In a worker

    def node(self) -> BatchNode:
        self._node = self._node or self._new_node()
        return self._node

    def own_start(self) -> Start | None:
        allocation = None if self._node is None else self._node.allocation()
        return None if allocation is None else self.scheduler.start_of(allocation.id)


def _first_part(cluster: Cluster, submission: Submission, task_ids: list[int]) -> tuple[int, Submission]:
    """One array's offset and ids. Each id has a chain of its own, since a job waits for all of an array."""
    offset, ids = cluster.first_array(task_ids[:1] if submission.resources.chain > 1 else task_ids)
    return offset, dataclasses.replace(submission, task_ids=ids)


def _keys(cluster: Cluster, submission: Submission) -> list[str]:
    return [key_of(cluster.work_dir, submission.name)]


def passed_on() -> dict[str, str]:
    """What a worker needs to build the same engine, even through a gateway or from another shell."""
    return {key: os.environ[key] for key in (VARIABLE, "SIS_GLOBAL_SETTINGS_FILE") if key in os.environ}


def _account(resources: Resources) -> Hashable:
    """Whatever decides which limits apply."""
    return tuple(str(resources.get(key)) for key in ("partition", "account", "qos", "sbatch_args", "qsub_args"))
