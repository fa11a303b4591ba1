"""Runs tasks on a Slurm cluster."""

from __future__ import annotations

import enum
import functools
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.backend import (
    Ending,
    Finding,
    Handle,
    Placement,
    Refused,
    Request,
    Resources,
    Submission,
)
from sisyphus.backend.values import CAPABILITIES, Rqmt
from sisyphus.base import filesystem
from sisyphus.base.settings_files import work_dir_path
from sisyphus.engines.batch import requests
from sisyphus.engines.batch.backend import BatchBackend, Partitions, passed_on
from sisyphus.engines.batch.cluster import Cluster
from sisyphus.engines.batch.engine import BatchEngine, check_positive
from sisyphus.engines.batch.node import BatchNode
from sisyphus.engines.batch.scheduler import Accepted, Command, Tag
from sisyphus.engines.batch.submissions import Member
from sisyphus.engines.partitions import Partition, limit_of
from sisyphus.engines.pool.packing import START_UP_S, Size
from sisyphus.engines.pool.pool import Pools
from sisyphus.engines.slurm import checks, placement, sbatch_args, script
from sisyphus.engines.slurm.cluster import SlurmCluster, SlurmEnding, with_avoidable
from sisyphus.engines.slurm.control import SLURM
from sisyphus.engines.slurm.node import SlurmNode

_LONGEST_BUNDLED_H = 1


class SlurmEngine(BatchEngine):
    """Submits each task as a job array. docs/reference/slurm.md explains the arguments and requirements."""

    __module__ = "sisyphus.engines"

    class MemoryAllocationType(enum.Enum):
        PER_CPU = "per_cpu"
        PER_NODE = "per_node"

    def __init__(
        self,
        default_rqmt: Rqmt | None = None,
        gateway: str | None = None,
        has_memory_resource: bool = True,
        auto_clean_eqw: bool = True,
        ignore_jobs: Iterable[str] | None = (),
        memory_allocation_type: MemoryAllocationType = MemoryAllocationType.PER_NODE,
        job_name_mapping: Callable[[str], str] | None = None,
        *,
        partitions: Partitions = None,
        env: Mapping[str, Any] | None = None,
        max_queued: int | None = None,
        max_submit_rate: float | None = 10,
        bundle: int = 1,
        command_timeout: float = 60,
        pool: Pools = None,
    ) -> None:
        check_positive(
            self, bundle=bundle, max_queued=max_queued, max_submit_rate=max_submit_rate, command_timeout=command_timeout
        )
        batch = SlurmBackend(self, partitions, env, max_queued, max_submit_rate, max(1, int(bundle or 1)))
        super().__init__(batch, pool, default_rqmt, gateway, command_timeout)
        self.has_memory_resource = has_memory_resource
        self.memory_allocation_type = memory_allocation_type
        self.job_name_mapping = job_name_mapping

    def options(self, rqmt: Rqmt) -> list[str]:
        """The options of sbatch for these requirements."""
        per_cpu = self.memory_allocation_type is self.MemoryAllocationType.PER_CPU
        return placement.resource_options(
            rqmt, ("--mem-per-cpu" if per_cpu else "--mem") if self.has_memory_resource else None
        )


class SlurmBackend(BatchBackend):
    kind = SLURM.kind
    capabilities = frozenset(CAPABILITIES)
    scheduler = SLURM
    dry_run = ["sbatch", "--test-only"]
    engine: SlurmEngine
    home: SlurmCluster
    _others: dict[str, SlurmCluster]

    def __init__(
        self,
        engine: SlurmEngine,
        partitions: Partitions,
        env: Mapping[str, Any] | None,
        max_queued: int | None,
        max_submit_rate: float | None,
        largest_bundle: int,
    ) -> None:
        self._new_cluster = functools.partial(SlurmCluster, engine, max_queued, max_submit_rate)
        super().__init__(engine, self._new_cluster(), partitions, env)
        self.largest_bundle = largest_bundle

    @property
    def carries_environment(self) -> bool:  # type: ignore[override]
        return not self.engine.gateway  # ssh passes none on

    def check(self) -> Iterable[Finding]:
        return checks.check(self)

    def _new_node(self) -> BatchNode:
        return SlurmNode(self)

    # Several clusters

    def _named_cluster(self, resources: Resources) -> str | None:
        option = sbatch_args.last(sbatch_args.parse(map(str, self.engine.options(dict(resources)))), "clusters")
        return None if option is None else option.value

    def _on(self, cluster: str | None) -> SlurmCluster:
        if cluster is None or cluster == self.home.name():
            return self.home
        if cluster not in self._others:
            other = self._new_cluster(remote=cluster)
            other.queue.in_background = self.home.queue.in_background
            self._others.setdefault(cluster, other)  # only once it is whole, since another thread may look
        return self._others[cluster]

    def _send(self, cluster: Cluster, command: Command, array: Submission) -> dict[Member, Accepted]:
        """A site's wrapper, or a variable on the gateway, may send the job elsewhere. Only the reply tells."""
        accepted = super()._send(cluster, command, array)
        named = next(iter(accepted.values())).cluster
        there = self._on(named) if named else cluster
        if there is cluster:
            return {member: job._replace(cluster="") for member, job in accepted.items()}
        there.submissions.expect(accepted)
        return accepted

    # Before submission

    def with_partitions(self, rqmt: Rqmt, chosen: Sequence[Partition]) -> Rqmt:
        return placement.with_partitions(rqmt, chosen)

    def place(self, request: Request) -> Placement:
        wanted = request.resources
        # A line break would hide the job in squeue's answer. A backslash turns off the patterns in a log's name.
        if odd := re.search(r"[\n\r\\]", folder := work_dir_path()):
            raise Refused(f"Slurm cannot work with the {odd[0]!r} in {folder!r}. Rename that folder.")
        requests.check_host_counts(wanted)
        if request.images and not self._has_container_plugin:
            image = request.images[0]
            raise Refused(f"its image {image} needs srun's --container-image, which this site lacks. Use a .sif image.")
        # A hook that has changed where the task goes, or options() of a subclass, may have gone by gpu_mem.
        is_placed_by_site = type(self.engine).options is not SlurmEngine.options or any(
            wanted.get(key) != request.asked.get(key)
            for key in ("partition", "sbatch_args", "gpu_name", "gpu_type", "qos")
        )
        rqmt = placement.place(self.partitions(), request, self.home.site_limits, self._sbatch_variables())
        if not is_placed_by_site:
            placement.warn_of_unused_gpu_mem(self.partitions(), request, rqmt)
        cluster = self._named_cluster(Resources(rqmt))
        if cluster is not None and ("," in cluster or cluster == "all"):
            raise Refused(f"with --clusters={cluster} nobody would know where to look for it. Name one cluster.")
        there = self._on(cluster)
        if wanted.is_elastic:
            rqmt = placement.within(request, rqmt, there.nodes_in(requests.partition_names(rqmt)))
        resources = Resources(sbatch_args.with_exclude_as_key(rqmt) if wanted.avoid else rqmt, avoid=wanted.avoid)
        return Placement(
            with_avoidable(there, resources),
            cluster=cluster or self.home.name(),
            nodes=placement.node_count(resources),
        )

    def _sbatch_variables(self) -> Mapping[str, str]:
        if self.engine.gateway:  # ssh passes none on
            return {}
        outranked = "SBATCH_CLUSTERS" if "SLURM_CLUSTERS" in os.environ else None
        return {key: os.environ[key] for key in os.environ if key.startswith("SBATCH_") and key != outranked}

    @functools.cached_property
    def _has_container_plugin(self) -> bool:
        reply = self.home.ask(["srun", "--help"])
        return reply.status != 0 or any("--container-image" in line for line in reply.lines)  # no answer is not "no"

    def _command(self, submission: Submission, tag: Tag) -> Command:
        rqmt = requests.for_options(submission.resources)
        if submission.joins:
            rqmt = placement.for_joining(rqmt)
        if placement.array_limit(rqmt):  # it joins the ids that are left
            rqmt["sbatch_args"] = sbatch_args.without(sbatch_args.of(rqmt), ["array"])
        options = [*placement.warning_options(submission), *self.engine.options(rqmt)]
        return script.array_command(submission, self.home.job_name(submission.name), tag, options, passed_on())

    def _after(self, earlier: list[str]) -> list[str]:
        return [f"--dependency=afterany:{':'.join(earlier)}"]

    def _keep_script(self, submission: Submission, command: Command) -> None:
        logs = os.path.join(gs.BASE_DIR, submission.log_folder)
        if not submission.joins:
            filesystem.write_atomically(f"{os.path.dirname(logs)}/sbatch.sh", os.fsencode(command.script))
        script.create_tag_file(logs, command.tag)

    # Pools and bundles

    def granted(self, resources: Resources) -> Size:
        engine, cpu = self.engine, requests.cpu_count(resources)
        mem = requests.whole_gigabytes(resources) if engine.has_memory_resource else 0
        own_option = sbatch_args.last(sbatch_args.of(resources), *sbatch_args.MEMORY)
        if engine.memory_allocation_type is engine.MemoryAllocationType.PER_CPU and not own_option:
            mem *= cpu
        return Size(cpu, mem, resources.gpu, placement.minutes(resources) * 60)

    def bundle_size(self, resources: Resources, cluster: str | None) -> int:
        if self.largest_bundle == 1 or resources.time > _LONGEST_BUNDLED_H or placement.array_limit(resources):
            return 1
        names, site_limits = requests.partition_names(resources), self._on(cluster).site_limits()
        limits_h = [limit_of(one, "time") for one in self.partitions() if one.name in names]
        limits_h += [site_limits.get(name, {}).get("time", math.inf) for name in names or [""]]
        return max(
            1, int(min(self.largest_bundle, (min(limits_h) * 3600 - START_UP_S) / self.granted(resources).seconds))
        )

    # After submission

    def ending(self, handle: Handle) -> Ending:
        cluster = self._looking_for(handle)
        assert isinstance(cluster, SlurmCluster)
        return SlurmEnding(cluster, handle, self.own_start)
