"""Sends each task of a batch engine either to a pool, or on to the scheduler as a job of its own."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from sisyphus.backend import (
    Allocation,
    Answer,
    Backend,
    Ending,
    Finding,
    Handle,
    NodeEnvironment,
    Placement,
    Preview,
    Request,
    Resources,
    Submission,
)
from sisyphus.backend.values import error, ok, warning
from sisyphus.base.errors import UserError
from sisyphus.base.portable import Portable
from sisyphus.engines.batch import checks
from sisyphus.engines.batch.backend import BatchBackend
from sisyphus.engines.pool.node import PooledNode, ResidentBackend, Told
from sisyphus.engines.pool.pool import Pool
from sisyphus.engines.pool.tasks import PooledTasks


class PoolingBackend(Backend, Portable):
    """It is there without any pool too, since tasks may wait in one that an earlier settings.py had."""

    def __init__(self, batch: BatchBackend, pools: Sequence[Pool]) -> None:
        self.batch = batch
        self.watcher = self._pooled = PooledTasks(batch, pools)
        self.kind, self.capabilities, self.env = batch.kind, batch.capabilities, batch.env
        self.submits_in_thread, self.cancel_signal = batch.submits_in_thread, batch.cancel_signal

    @property
    def carries_environment(self) -> bool:  # type: ignore[override]
        return self.batch.carries_environment

    def start(self) -> None:
        self._pooled.is_managing = True
        self.batch.start()

    def stop(self) -> None:
        self._pooled.stop()
        self.batch.stop()

    def check(self) -> Iterator[Finding]:
        """After an error, a pool might only fail for the same cause."""
        levels = set()
        for finding in self.batch.check():
            levels.add(finding.level)
            yield finding
        if "error" not in levels:
            yield from self._try_pools()

    def _try_pools(self) -> Iterator[Finding]:
        choice, scheduler = self._pooled.choice, self.batch.scheduler.name
        for number, pool in enumerate(choice.declared, 1):
            try:
                options = choice.placed(pool).options
            except UserError as refusal:
                yield error(f"Every task would be refused, because {refusal}", "Correct pool= in settings.py.")
                continue
            reply = checks.dry_run(self.batch, options)
            if reply.status == 0:
                yield ok(f"{scheduler} would take an allocation of pool {number}.")
            else:
                text = f"{scheduler} would refuse an allocation of pool {number}: {reply.text.rstrip('.')}."
                remedy = "Check the Pool's partition, and that its size and time fit one node there."
                yield warning(text, f"Its tasks would become jobs of their own. {remedy}")

    # Before submission

    def gpus_per_node(self, nodes: int = 1) -> int:
        return self.batch.gpus_per_node(nodes)

    def place(self, request: Request) -> Placement:
        return self._pooled.place(request, self.batch.place(request))

    def render(self, submission: Submission) -> Preview:
        return self.batch.render(self._pooled.allocation_for(submission) or submission)

    def room(self, submission: Submission) -> Sequence[int]:
        return submission.task_ids if self._pooled.pool_of(submission) else self.batch.room(submission)

    # Submission

    def submit(self, submission: Submission) -> Any:
        if pool := self._pooled.pool_of(submission):
            return self._pooled.add([submission], pool)[0]
        self._pooled.forget(submission)
        return self.batch.submit(submission)

    def submit_bundle(self, submissions: Sequence[Submission]) -> list[Any]:
        pool = self._pooled.pool_of(submissions[0])
        return self._pooled.add(submissions, pool) if pool else super().submit_bundle(submissions)

    # After submission

    def poll(self, handle: Handle) -> Answer:
        return self._pooled.poll(handle) or self.batch.poll(handle)

    def ending(self, handle: Handle) -> Ending:
        return self._pooled.ending(handle) or self.batch.ending(handle)

    def cancel(self, handles: Sequence[Handle]) -> None:
        self.batch.cancel(self._pooled.cancel(handles))

    # In a worker

    def node(self) -> NodeEnvironment:
        node = self.batch.node()
        told, job = Told.read(self.batch.inherited), node.allocation()
        return PooledNode(job, node.variables(Resources({"gpu": told.gpus})), told) if told and job else node

    def facts(self) -> list[Any]:
        """Of the workers of a batch engine, only a pool's have resident supervisors."""
        job = self.batch.node().allocation() or Allocation("")
        return [self.kind, dataclasses.asdict(job), dict(self.node().variables(Resources({})))]

    @classmethod
    def from_facts(cls, *facts: Any) -> Backend:
        return ResidentBackend(*facts)
