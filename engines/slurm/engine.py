"""Runs tasks on a Slurm cluster."""

from __future__ import annotations

import copy
import enum
import functools
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.backend import (
    Allocation,
    Answer,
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
from sisyphus.backend.values import CAPABILITIES, Rqmt
from sisyphus.base import filesystem
from sisyphus.base.settings_files import work_dir_path
from sisyphus.engines import sizes
from sisyphus.engines.batch import requests
from sisyphus.engines.batch.engine import (
    BatchBackend,
    BatchEngine,
    BatchNode,
    Partitions,
    check_positive,
    passed_on,
    whole_gigabytes,
)
from sisyphus.engines.batch.queue import Listing, QueueEntry
from sisyphus.engines.batch.scheduler import Accepted, Command, Reply, Tag
from sisyphus.engines.batch.submissions import Member
from sisyphus.engines.partitions import Partition, limit_of
from sisyphus.engines.pool.packing import START_UP_S, Size
from sisyphus.engines.pool.pool import Pools
from sisyphus.engines.slurm import checks, control, placement, sbatch_args, script
from sisyphus.engines.slurm.control import SLURM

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
        check_positive(self, bundle=bundle)
        backend = SlurmBackend(self, partitions, env, max_queued, max_submit_rate, pool, max(1, int(bundle or 1)))
        super().__init__(backend, default_rqmt, gateway, command_timeout)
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
    _others: dict[str, SlurmBackend]
    _remote: str | None = None  # the cluster that each command must name

    @property
    def carries_environment(self) -> bool:  # type: ignore[override]
        return not self.engine.gateway  # ssh passes none on

    def _begin(self) -> None:
        super()._begin()
        self.accounting = control.Accounting(self.ask)
        self._site_limits = functools.cache(lambda: control.partition_limits(self.ask))
        self._config = control.Config(self.ask)
        self._nodes: dict[tuple[str, ...], Collection[str]] = {}  # by partitions

    def check(self) -> Iterable[Finding]:
        return checks.check(self)

    def _new_node(self) -> BatchNode:
        return _SlurmNode(self)

    # Several clusters. Job ids repeat from one to the next, so each has a backend of its own.

    def _cluster(self) -> str | None:
        return self._remote or self._config.cluster()

    def _named_cluster(self, resources: Resources) -> str | None:
        option = sbatch_args.last(sbatch_args.parse(map(str, self.engine.options(dict(resources)))), "clusters")
        return None if option is None else option.value

    def _on(self, cluster: str | None) -> SlurmBackend:
        if cluster is None or cluster == self._cluster():
            return self
        if cluster not in self._others:
            other = copy.copy(self)
            other._remote = cluster
            other._begin()
            other.queue.in_background = self.queue.in_background
            self._others.setdefault(cluster, other)  # only once it is whole, since another thread may look
        return self._others[cluster]

    def ask(self, command: list[str], stdin: str | None = None) -> Reply:
        if self._remote is not None and command[0] != "sbatch":  # whose options name it already
            command = [command[0], f"--clusters={self._remote}", *command[1:]]
        return super().ask(command, stdin)

    def _send(self, command: Command, members: Sequence[Member], resources: Resources) -> dict[Member, Accepted]:
        """A site's wrapper, or a variable on the gateway, may send the job elsewhere. Only the reply tells."""
        accepted = super()._send(command, members, resources)
        there = self._on(accepted[members[0]].cluster or None)
        if there is self:
            return {member: job._replace(cluster="") for member, job in accepted.items()}
        there.submissions.expect(accepted)
        return accepted

    def _why_out_of_reach(self) -> str:
        """Unlike an outage of our own cluster, that may last for ever."""
        is_silent = self._remote is not None and self.queue.listing() is None and not self.submissions.accepted
        return f"it went to the cluster {self._remote}, which does not answer here" if is_silent else ""

    def _poll_submission(self, handle: Handle) -> Answer:
        why = self._why_out_of_reach()
        return Answer(QueueState.CANNOT_TELL, why) if why else super()._poll_submission(handle)

    def _why_unseen(self, handle: Handle) -> str:
        return self._why_out_of_reach() or super()._why_unseen(handle)

    def _states_of_untagged(self) -> Mapping[tuple[str, int], str]:
        return super()._states_of_untagged() if self._remote is None else self.states_by_name()

    # Before submission

    def with_partitions(self, rqmt: Rqmt, chosen: Sequence[Partition]) -> Rqmt:
        return placement.with_partitions(rqmt, chosen)

    def place_alone(self, request: Request) -> Placement:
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
        rqmt = placement.place(self.partitions(), request, self._site_limits, self._sbatch_variables())
        if not is_placed_by_site:
            placement.warn_of_unused_gpu_mem(self.partitions(), request, rqmt)
        cluster = self._named_cluster(Resources(rqmt))
        if cluster is not None and ("," in cluster or cluster == "all"):
            raise Refused(f"with --clusters={cluster} nobody would know where to look for it. Name one cluster.")
        there = self._on(cluster)
        if wanted.is_elastic:
            rqmt = placement.within(request, rqmt, there._nodes_in(requests.partition_names(rqmt)))
        resources = Resources(sbatch_args.with_exclude_as_key(rqmt) if wanted.avoid else rqmt, avoid=wanted.avoid)
        return Placement(
            _with_avoidable(there, resources),
            cluster=cluster or self._cluster(),
            nodes=placement.node_count(resources),
        )

    def _nodes_in(self, partitions: Sequence[str]) -> Collection[str]:
        """Those that are down too. An answer is kept, since a sweep would ask for each of its jobs."""
        key = tuple(partitions)
        self._nodes[key] = self._nodes.get(key) or control.node_states(self.ask, partitions).keys()
        return self._nodes[key]

    def _sbatch_variables(self) -> Mapping[str, str]:
        if self.engine.gateway:  # ssh passes none on
            return {}
        outranked = "SBATCH_CLUSTERS" if "SLURM_CLUSTERS" in os.environ else None
        return {key: os.environ[key] for key in os.environ if key.startswith("SBATCH_") and key != outranked}

    @functools.cached_property
    def _has_container_plugin(self) -> bool:
        reply = self.ask(["srun", "--help"])
        return reply.status != 0 or any("--container-image" in line for line in reply.lines)  # no answer is not "no"

    def _first_array(self, task_ids: list[int]) -> tuple[int, list[int]]:
        """Slurm limits the index, not just the number of ids."""
        highest = self._config.highest_index() if task_ids[-1] > 1 else 1
        offset = 0 if task_ids[0] <= highest else task_ids[0] - 1
        return offset, [task_id for task_id in task_ids if task_id - offset <= highest]

    def _command(self, submission: Submission, tag: Tag) -> Command:
        rqmt = requests.for_options(submission.resources)
        if submission.joins:
            rqmt = placement.for_joining(rqmt)
        if placement.array_limit(rqmt):  # it joins the ids that are left
            rqmt["sbatch_args"] = sbatch_args.without(sbatch_args.of(rqmt), ["array"])
        options = [*placement.warning_options(submission), *self.engine.options(rqmt)]
        return script.array_command(submission, self._job_name(submission.name), tag, options, passed_on())

    def _after(self, earlier: list[str]) -> list[str]:
        return [f"--dependency=afterany:{':'.join(earlier)}"]

    def _keep_script(self, submission: Submission, command: Command) -> None:
        logs = os.path.join(gs.BASE_DIR, submission.log_folder)
        if not submission.joins:
            filesystem.write_atomically(f"{os.path.dirname(logs)}/sbatch.sh", os.fsencode(command.script))
        script.create_tag_file(logs, command.tag)

    def _job_name(self, name: str) -> str:
        mapping = self.engine.job_name_mapping
        return super()._job_name(name if mapping is None else mapping(name))

    # Pools and bundles

    def granted(self, resources: Resources) -> Size:
        engine, cpu = self.engine, requests.cpu_count(resources)
        mem = whole_gigabytes(resources) if engine.has_memory_resource else 0
        own_option = sbatch_args.last(sbatch_args.of(resources), *sbatch_args.MEMORY)
        if engine.memory_allocation_type is engine.MemoryAllocationType.PER_CPU and not own_option:
            mem *= cpu
        return Size(cpu, mem, resources.gpu, placement.minutes(resources) * 60)

    def bundle_size(self, resources: Resources, cluster: str | None) -> int:
        if self.largest_bundle == 1 or resources.time > _LONGEST_BUNDLED_H or placement.array_limit(resources):
            return 1
        names, site_limits = requests.partition_names(resources), self._on(cluster)._site_limits()
        limits_h = [limit_of(one, "time") for one in self.partitions() if one.name in names]
        limits_h += [site_limits.get(name, {}).get("time", math.inf) for name in names or [""]]
        return max(
            1, int(min(self.largest_bundle, (min(limits_h) * 3600 - START_UP_S) / self.granted(resources).seconds))
        )

    # After submission

    def read_queue(self, before: Listing | None) -> list[QueueEntry]:
        return control.read_queue(self.ask, before, self.queue.colleagues, self.queue.shown)

    def _explained(self, handle: Handle, state: QueueState) -> Answer:
        start, jobs = SLURM.start_of(handle.allocation), SLURM.jobs_of(handle)
        entry = self.listed(start.element if start else SLURM.element(jobs[0], handle.task_id) if jobs else "")
        if entry is None or not entry.has_ended or entry.own_state == "COMPLETED":
            return Answer(state)
        if start is not None:
            return Answer(state, f"its Slurm job {entry.id} on {handle.host} ended as {entry.own_state}")
        reason = f"its Slurm job {entry.id} ended as {entry.own_state} before the task had started"
        if entry.own_state == "DEADLINE":
            return Answer(QueueState.REJECTED, f"{reason}. Ask for a later deadline, or for less time")
        return Answer(state, reason)

    def ending_alone(self, handle: Handle) -> Ending:
        there = self._looking_for(handle)
        assert isinstance(there, SlurmBackend)
        for job in SLURM.jobs_of(handle):
            there.accounting.expect(SLURM.element(job, handle.task_id))
        return _SlurmEnding(there, handle)


def _with_avoidable(backend: BatchBackend, resources: Resources) -> Resources:
    if not resources.avoid:
        return resources
    usable = control.usable_nodes(backend.ask, requests.partition_names(resources))
    required = set(resources.nodelist)
    others = max(placement.worker_count(sizes.smallest(resources)) - len(required), 0)
    return Resources(resources, avoid=requests.avoidable(resources, usable - required, others))


class _SlurmEnding(Ending):
    def __init__(self, backend: SlurmBackend, handle: Handle) -> None:
        self._backend, self._handle = backend, handle
        self._jobs = SLURM.from_last_started(handle)
        self._elements = [SLURM.element(job, handle.task_id) for job in self._jobs]

    def usage(self) -> dict[str, Any]:
        if not self._elements:
            return {}
        states = self._backend.accounting.states(self._elements[0])
        if entry := self._backend.listed(self._elements[0]):
            states.add(entry.own_state)
        return control.termination_info(states, self._output())

    def was_cancelled(self) -> bool:
        start, elements = SLURM.start_of(self._handle.used[-1] if self._handle.used else None), self._elements
        if start is not None and start == self._backend.own_start():
            shown = control.show(self._backend.ask, start.element)
            return shown is not None and shown.was_cancelled(start.number)
        if start is not None and start.element not in elements:  # it was submitted by hand
            return self._is_cancelled(start.element)
        if elements and self._is_cancelled(elements[0]):  # without cgroups, a memory kill may be recorded so too
            return not control.termination_info((), self._output()).get("out_of_memory")
        return len(elements) > 1 and all(map(self._is_cancelled, elements[1:]))

    def _is_cancelled(self, element: str) -> bool:
        self._backend.queue.listing()
        entry = self._backend.listed(element)
        if entry is None:
            return self._backend.accounting.was_cancelled(element)
        return entry.own_state == "CANCELLED" and not entry.name.endswith(control.RELEASED)

    def _output(self) -> str:
        """The last lines that Slurm wrote about the job, and with spares about each of its nodes."""
        job, handle, logs = self._jobs[0], self._handle, self._handle.log_folder
        own = script.output_file(logs, handle.task_name, job.array_id, handle.task_id, 0)
        slurms = script.output_file(logs, handle.task_name, job.array_id, handle.task_id - job.offset, job.offset)
        of_nodes = [path for name in filesystem.listing(logs) if (path := f"{logs}/{name}").startswith(f"{own}.")]
        return "\n".join(filesystem.tail(file, 30) for file in {own, slurms, *of_nodes})


class _SlurmNode(BatchNode):
    _has_asked_to_requeue = False

    def task_id(self) -> int:
        return script.task_id_from(os.environ)

    def allocation(self) -> Allocation | None:
        return script.allocation_from(self._backend.inherited)

    def node_count(self, resources: Resources) -> int:
        return placement.node_count(resources)

    def worker_count(self, resources: Resources) -> int:
        allocation = self.allocation() if resources.is_elastic else None
        return super().worker_count(resources) if allocation is None else len(allocation.hosts)

    def launcher_variables(self) -> Mapping[str, str]:
        return script.launcher_environment(self._backend.inherited)

    def container_command(self, image: str, mounts: Sequence[str], workdir: str) -> list[str]:
        allocation = self.allocation()
        if allocation is None or allocation.node_name is None:
            return []
        step = ["srun", "--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={allocation.node_name}", "--export=ALL"]
        return [*step, *script.container_options(image, mounts, workdir)]

    def requeue(self, resources: Resources, pardoned: Sequence[str]) -> str | None:
        start = self._backend.own_start()
        if start is None or self._has_asked_to_requeue or not placement.may_requeue(dict(resources)):
            return None
        self._has_asked_to_requeue = True
        excluded = self._excluded_next(start.element, resources, pardoned) if pardoned or resources.avoid else None
        return control.requeue(self._backend.ask, start.element, excluded)

    def _excluded_next(self, element: str, resources: Resources, pardoned: Sequence[str]) -> list[str]:
        """Slurm keeps a job's list through its requeues, so each works out the blamed hosts in it anew."""
        avoid = [host for host in resources.avoid if host not in pardoned]
        blamed = {host.partition(".")[0] for host in (*pardoned, *avoid)}
        shown = control.show(self._backend.ask, element)
        before = [] if shown is None else requests.hosts_in(shown.excluded)
        others = [host for host in before if host.partition(".")[0] not in blamed]
        rqmt = sbatch_args.with_exclude_as_key(placement.checked(dict(resources)))
        excluded = requests.for_options(_with_avoidable(self._backend, Resources(rqmt, avoid=avoid))).get("exclude")
        return [*others, requests.joined(excluded)] if excluded else others

    def release(self, allocation: str, workers: int, keep_chain: bool) -> None:
        start = SLURM.start_of(allocation)
        shown = None if start is None else control.show(self._backend.ask, start.element)
        if start is None or shown is None:
            return
        if shown.restarts != start.number:  # Slurm has requeued it, as after the loss of all but the joined nodes
            if shown.state == "PENDING" and not keep_chain:
                control.release(self._backend.ask, [(start.element, shown.name)])
            return
        jobs = [] if keep_chain else [(entry.id, entry.name) for entry in self._chained_to(start)]
        if shown.is_running(start.number) and not self._ends_by_itself(start, workers):
            jobs.append((start.element, shown.name))
        control.release(self._backend.ask, jobs)
