"""Runs tasks on a Grid Engine cluster."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import re
import signal
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.backend import (
    Allocation,
    Answer,
    DeferSubmission,
    Ending,
    Finding,
    Handle,
    Placement,
    QueueState,
    Refused,
    Request,
    Resources,
    Submission,
)
from sisyphus.backend.values import Rqmt, ok, warning
from sisyphus.base import notices, units
from sisyphus.base.settings_files import without_secrets
from sisyphus.engines.batch import checks, requests
from sisyphus.engines.batch.engine import BatchBackend, BatchEngine, BatchNode, Partitions, passed_on, whole_gigabytes
from sisyphus.engines.batch.queue import Listing, QueueEntry, interval_s
from sisyphus.engines.batch.scheduler import Command, Tag
from sisyphus.engines.partitions import Partition
from sisyphus.engines.pool.packing import Size
from sisyphus.engines.pool.pool import Pools
from sisyphus.engines.sge import qstat, script, site
from sisyphus.engines.sge.site import GRID_ENGINE, Site


class SonOfGridEngine(BatchEngine):
    """Submits each task as a job array. docs/reference/grid-engine.md explains the arguments and requirements."""

    __module__ = "sisyphus.engines"

    _backend: GridEngineBackend

    def __init__(
        self,
        default_rqmt: Rqmt | None = None,
        gateway: str | None = None,
        auto_clean_eqw: bool = True,
        ignore_jobs: Iterable[str] | None = None,
        pe_name: str = "mpi",
        *,
        partitions: Partitions = None,
        env: Mapping[str, Any] | None = None,
        nodes_pe: str | None = None,
        cpus_pe: str | None = None,
        memory_resources: Sequence[str] = ("h_vmem", "h_rss"),
        max_queued: int | None = None,
        max_submit_rate: float | None = 10,
        command_timeout: float = 60,
        pool: Pools = None,
    ) -> None:
        self.auto_clean_eqw = auto_clean_eqw
        self.ignore_jobs = [ignore_jobs] if isinstance(ignore_jobs, str) else list(map(str, ignore_jobs or ()))
        self.pe_name = pe_name
        self._memory_resources = [memory_resources] if isinstance(memory_resources, str) else list(memory_resources)
        backend = GridEngineBackend(self, partitions, env, max_queued, max_submit_rate, pool)
        backend.nodes_pe, backend.cpus_pe = nodes_pe, cpus_pe
        super().__init__(backend, default_rqmt, gateway, command_timeout)

    def options(self, rqmt: Rqmt) -> list[str]:
        """The options of qsub for these requirements."""
        backend = self._backend
        return site.resource_options(rqmt, backend.slots(rqmt), backend.site.resources(), self._memory_resources)

    def get_job_node_hostnames(self) -> list[str]:
        return script.hosts_of_slots(self._backend.inherited) or super().get_job_node_hostnames()


class GridEngineBackend(BatchBackend):
    kind = GRID_ENGINE.kind
    capabilities = frozenset({"nodes", "spare_nodes", "multi_node_slots", "nodelist", "exclude", "begin", "chain"})
    cancel_signal = signal.SIGKILL
    scheduler = GRID_ENGINE
    dry_run = ["qsub", "-w", "v"]
    nodes_pe: str | None = None
    cpus_pe: str | None = None
    engine: SonOfGridEngine

    def _begin(self) -> None:
        super()._begin()
        self.site = Site(self.ask)
        self._ask_for_master_at = 0.0
        self._qstat = qstat.Qstat(self.ask, self.engine.ignore_jobs)
        self._accounting = qstat.Accounting(self.ask)

    def _new_node(self) -> BatchNode:
        return _GridEngineNode(self)

    def check(self) -> Iterable[Finding]:
        reply = self.ask(["qselect"])
        if reply.status != 0:
            yield checks.silence(self, reply.text)
            return
        queues = sorted({line.partition("@")[0] for line in reply.lines if "@" in line})
        yield ok(f"Grid Engine answers, and has the queues {', '.join(queues)}.")
        for partition in self.partitions():
            if partition.name not in queues:
                yield checks.unknown(partition)
                continue
            real = {f"max_{key}": limit for key, limit in self._limits().get(partition.name, {}).items()}
            yield from checks.with_dry_run(checks.against_limits(partition, real), self, partition)
        if not self.partitions():
            yield checks.try_submitting(self, None)
        yield from checks.try_pools(self)
        try:
            self.slots({"nodes": 2})
        except Refused as refusal:
            yield warning("No task can run on several nodes.", f"Tasks on {refusal}")

    # Before submission

    def with_partitions(self, rqmt: Rqmt, chosen: Sequence[Partition]) -> Rqmt:
        return requests.with_partitions(rqmt, chosen, "qsub_args")

    def place_alone(self, request: Request) -> Placement:
        if expanded := re.search(r"\$(HOME|USER|JOB_ID|JOB_NAME|HOSTNAME|TASK_ID)", gs.BASE_DIR):
            raise Refused(f"Grid Engine would expand the {expanded[0]} in {gs.BASE_DIR}. Rename that folder.")
        rqmt = site.checked(dict(request.resources))
        workers = request.resources.nodes + request.resources.spare_nodes
        chosen, rqmt = requests.place(self.partitions(), request, rqmt, request.asked, workers, self._limits)
        resources = Resources(self.with_partitions(rqmt, chosen), avoid=request.resources.avoid)
        with contextlib.suppress(DeferSubmission):  # the submission waits for the answer
            self.engine.options(dict(resources))
            if workers > 1 and resources.gpu:
                self._warn_of_unbooked_gpus()
        if resources.avoid:
            usable = self.site.usable_hosts(requests.partition_names(resources))
            usable &= set(resources.nodelist or usable)
            resources = Resources(resources, avoid=requests.avoidable(resources, usable, workers))
        return Placement(resources, cluster=self._cluster())

    def granted(self, resources: Resources) -> Size:
        return Size(requests.cpu_count(resources), whole_gigabytes(resources), resources.gpu, site.seconds(resources))

    def _warn_of_unbooked_gpus(self) -> None:
        resource = self.site.resources().get("gpu")
        if resource is not None and resource.per_job:
            message = (
                "This Grid Engine counts gpu per job, so a task on several nodes books GPUs on its first host only, "
                "and may share those of the others. "
                "Ask the site's administrators to make gpu consumable per slot (YES)."
            )
            notices.warn("gpus per job", message, where="")

    def _limits(self) -> dict[str, dict[str, float]]:
        try:
            return self.site.limits()
        except DeferSubmission:
            return {}

    def slots(self, rqmt: Rqmt) -> site.ParallelSlots | None:
        workers, slots = units.node_count(rqmt) + units.spare_count(rqmt), int(units.amount(rqmt, "multi_node_slots"))
        if workers > 1 and slots > 1:
            raise Refused("it has multi_node_slots beside nodes or spare_nodes, but a job has one -pe. Keep one.")
        if workers > 1:
            name = self.nodes_pe or self.engine.pe_name
            per_host = self.site.slots_per_host(name)
            if per_host is None:
                fitting = [one for one in self.site.environments() if self.site.slots_per_host(one)]
                raise site.refusal_of_environment(name, fitting)
            return site.ParallelSlots(name, workers * per_host, per_host)
        if slots:
            return site.ParallelSlots(self.engine.pe_name, slots, 1)
        cpus = requests.cpu_count(rqmt)
        return site.ParallelSlots(self.cpus_pe, cpus, cpus) if self.cpus_pe and cpus > 1 else None

    def _first_array(self, task_ids: list[int]) -> tuple[int, list[int]]:
        """One call takes one range, with one step."""
        if len(task_ids) == 1:
            return 0, task_ids
        step = task_ids[1] - task_ids[0]
        in_step = itertools.takewhile(lambda pair: pair[1] == task_ids[0] + pair[0] * step, enumerate(task_ids))
        return 0, [task_id for place, task_id in in_step if place < self.site.largest_array()]

    def _command(self, submission: Submission, tag: Tag) -> Command:
        # As with the original, a job does not get the manager's environment. The settings in it still count.
        env = {key: value for key, value in os.environ.items() if re.fullmatch(r"SIS_\w+", key)} | passed_on()
        options = self.engine.options(requests.for_options(submission.resources))
        return script.array_command(submission, self._job_name(submission.name), tag, options, without_secrets(env))

    def _after(self, earlier: list[str]) -> list[str]:
        return ["-hold_jid", ",".join(earlier)]

    def _job_name(self, name: str) -> str:
        return re.sub(r"^(?=[\d.])|[^\w.=+-]", "_", super()._job_name(name), flags=re.ASCII)

    # After submission

    def read_queue(self, before: Listing | None) -> list[QueueEntry]:
        return self._qstat.read(self.engine.auto_clean_eqw and self.queue.in_background, self.queue.colleagues)

    def _cluster(self) -> str | None:
        if time.monotonic() >= self._ask_for_master_at:
            with contextlib.suppress(DeferSubmission):
                return self.site.master()
            self._ask_for_master_at = time.monotonic() + interval_s()
        return None

    def _explained(self, handle: Handle, state: QueueState) -> Answer:
        start = GRID_ENGINE.start_of(handle.allocation)
        if start is None:
            return Answer(state)
        job, entry = f"its Grid Engine job {start.element}, started on {handle.host},", self.listed(start.element)
        if entry is not None and entry.own_state == qstat.UNREACHABLE:  # only its daemon may be away
            return Answer(QueueState.CANNOT_TELL, f"{job} is on a host that does not answer")
        if state is QueueState.UNLISTED and handle.cluster is not None and handle.uid == os.getuid():
            state = QueueState.ENDED  # surely the place to look, and an ended job leaves the queue at once
        return Answer(state, f"{job} ended without a verdict")

    def ending_alone(self, handle: Handle) -> Ending:
        for job in GRID_ENGINE.jobs_of(handle):
            self._accounting.expect(GRID_ENGINE.element(job, handle.task_id), handle.rqmt.get("time", 0))
        return _GridEngineEnding(self._accounting, handle)


class _GridEngineEnding(Ending):
    def __init__(self, accounting: qstat.Accounting, handle: Handle) -> None:
        self._accounting, self._handle = accounting, handle

    def usage(self) -> dict[str, Any]:
        jobs, rqmt = GRID_ENGINE.from_last_started(self._handle), self._handle.rqmt
        if not jobs:
            return {}
        record = self._accounting.record(GRID_ENGINE.element(jobs[0], self._handle.task_id), rqmt.get("time", 0))
        return qstat.termination_info(record, rqmt.get("time", math.inf) * 3600)


class _GridEngineNode(BatchNode):
    def task_id(self) -> int:
        return script.task_id_from(os.environ) or 1

    def allocation(self) -> Allocation | None:
        return script.allocation_from(self._backend.inherited)

    def release(self, allocation: str, workers: int, keep_chain: bool) -> None:
        start = GRID_ENGINE.start_of(allocation)
        if start is None:
            return
        jobs = [] if keep_chain else [entry.id for entry in self._chained_to(start)]
        if not self._ends_by_itself(start, workers):
            jobs.append(start.element)
        if jobs:
            self._backend.ask(["qdel", *jobs])
