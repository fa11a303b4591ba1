"""Runs tasks on a Grid Engine cluster."""

from __future__ import annotations

import contextlib
import os
import re
import signal
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.backend import (
    Allocation,
    DeferSubmission,
    Ending,
    Finding,
    Handle,
    Placement,
    Refused,
    Request,
    Resources,
    Submission,
)
from sisyphus.backend.values import Rqmt, ok, warning
from sisyphus.base import notices, units
from sisyphus.base.settings_files import without_secrets
from sisyphus.engines.batch import checks, requests
from sisyphus.engines.batch.backend import BatchBackend, Partitions, passed_on
from sisyphus.engines.batch.engine import BatchEngine, check_positive
from sisyphus.engines.batch.node import BatchNode
from sisyphus.engines.batch.scheduler import Command, Tag
from sisyphus.engines.partitions import Partition
from sisyphus.engines.pool.packing import Size
from sisyphus.engines.pool.pool import Pools
from sisyphus.engines.sge import script, site
from sisyphus.engines.sge.cluster import GridEngineCluster
from sisyphus.engines.sge.site import GRID_ENGINE


class SonOfGridEngine(BatchEngine):
    """Submits each task as a job array. docs/reference/grid-engine.md explains the arguments and requirements."""

    __module__ = "sisyphus.engines"

    _batch: GridEngineBackend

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
        check_positive(self, max_queued=max_queued, max_submit_rate=max_submit_rate, command_timeout=command_timeout)
        self.auto_clean_eqw = auto_clean_eqw
        self.ignore_jobs = [ignore_jobs] if isinstance(ignore_jobs, str) else list(map(str, ignore_jobs or ()))
        self.pe_name = pe_name
        self._memory_resources = [memory_resources] if isinstance(memory_resources, str) else list(memory_resources)
        batch = GridEngineBackend(self, GridEngineCluster(self, max_queued, max_submit_rate), partitions, env)
        batch.nodes_pe, batch.cpus_pe = nodes_pe, cpus_pe
        super().__init__(batch, pool, default_rqmt, gateway, command_timeout)

    def options(self, rqmt: Rqmt) -> list[str]:
        """The options of qsub for these requirements."""
        batch = self._batch
        return site.resource_options(rqmt, batch.slots(rqmt), batch.home.site.resources(), self._memory_resources)

    def get_job_node_hostnames(self) -> list[str]:
        return script.hosts_of_slots(self._batch.inherited) or super().get_job_node_hostnames()


class GridEngineBackend(BatchBackend):
    kind = GRID_ENGINE.kind
    capabilities = frozenset({"nodes", "spare_nodes", "multi_node_slots", "nodelist", "exclude", "begin", "chain"})
    cancel_signal = signal.SIGKILL
    scheduler = GRID_ENGINE
    dry_run = ["qsub", "-w", "v"]
    nodes_pe: str | None = None
    cpus_pe: str | None = None
    engine: SonOfGridEngine
    home: GridEngineCluster

    def _new_node(self) -> BatchNode:
        return _GridEngineNode(self)

    def check(self) -> Iterable[Finding]:
        reply = self.home.ask(["qselect"])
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
        try:
            self.slots({"nodes": 2})
        except Refused as refusal:
            yield warning("No task can run on several nodes.", f"Tasks on {refusal}")

    # Before submission

    def with_partitions(self, rqmt: Rqmt, chosen: Sequence[Partition]) -> Rqmt:
        return requests.with_partitions(rqmt, chosen, "qsub_args")

    def place(self, request: Request) -> Placement:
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
            usable = self.home.site.usable_hosts(requests.partition_names(resources))
            usable &= set(resources.nodelist or usable)
            resources = Resources(resources, avoid=requests.avoidable(resources, usable, workers))
        return Placement(resources, cluster=self.home.name())

    def granted(self, resources: Resources) -> Size:
        cpu, mem = requests.cpu_count(resources), requests.whole_gigabytes(resources)
        return Size(cpu, mem, resources.gpu, site.seconds(resources))

    def _warn_of_unbooked_gpus(self) -> None:
        resource = self.home.site.resources().get("gpu")
        if resource is not None and resource.per_job:
            message = (
                "This Grid Engine counts gpu per job, so a task on several nodes books GPUs on its first host only, "
                "and may share those of the others. "
                "Ask the site's administrators to make gpu consumable per slot (YES)."
            )
            notices.warn("gpus per job", message, where="")

    def _limits(self) -> dict[str, dict[str, float]]:
        try:
            return self.home.site.limits()
        except DeferSubmission:
            return {}

    def slots(self, rqmt: Rqmt) -> site.ParallelSlots | None:
        workers, slots = units.node_count(rqmt) + units.spare_count(rqmt), int(units.amount(rqmt, "multi_node_slots"))
        if workers > 1 and slots > 1:
            raise Refused("it has multi_node_slots beside nodes or spare_nodes, but a job has one -pe. Keep one.")
        if workers > 1:
            name = self.nodes_pe or self.engine.pe_name
            per_host = self.home.site.slots_per_host(name)
            if per_host is None:
                fitting = [one for one in self.home.site.environments() if self.home.site.slots_per_host(one)]
                raise site.refusal_of_environment(name, fitting)
            return site.ParallelSlots(name, workers * per_host, per_host)
        if slots:
            return site.ParallelSlots(self.engine.pe_name, slots, 1)
        cpus = requests.cpu_count(rqmt)
        return site.ParallelSlots(self.cpus_pe, cpus, cpus) if self.cpus_pe and cpus > 1 else None

    def _command(self, submission: Submission, tag: Tag) -> Command:
        # As with the original, a job does not get the manager's environment. The settings in it still count.
        env = {key: value for key, value in os.environ.items() if re.fullmatch(r"SIS_\w+", key)} | passed_on()
        options = self.engine.options(requests.for_options(submission.resources))
        return script.array_command(submission, self.home.job_name(submission.name), tag, options, without_secrets(env))

    def _after(self, earlier: list[str]) -> list[str]:
        return ["-hold_jid", ",".join(earlier)]

    # After submission

    def ending(self, handle: Handle) -> Ending:
        return self.home.ending(handle)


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
            self._cluster.ask(["qdel", *jobs])
