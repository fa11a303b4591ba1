"""Runs tasks on a Slurm cluster."""

from __future__ import annotations

import copy
import enum
import functools
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.backend import containers
from sisyphus.backend.requirements import CAPABILITIES
from sisyphus.base import notices
from sisyphus.base.errors import why_unwritable
from sisyphus.engine import Allocation, Call, Refused, Submitted
from sisyphus.engines.batch import requests
from sisyphus.engines.batch.engine import BatchEngine, Partitions
from sisyphus.engines.batch.queue import Entry, Listing
from sisyphus.engines.batch.scheduler import Accepted, Request, engine_info
from sisyphus.engines.batch.shell import Reply
from sisyphus.engines.batch.submissions import Member
from sisyphus.engines.batch.tags import LARGEST_BUNDLE, Tag, key_of
from sisyphus.engines.slurm import (
    accounting,
    allocation,
    config,
    control,
    placement,
    sbatch_args,
    sbatch_options,
    script,
    squeue,
    tag_file,
)
from sisyphus.engines.slurm.control import SLURM
from sisyphus.store import faulty_hosts, filesystem
from sisyphus.store.job_folder import JobFolder, bundle_logs, prepare_bundle_logs, work_dir_path
from sisyphus.store.records import Cause, Claim, Outcome, Rqmt
from sisyphus.store.task_files import History, TaskFiles
from sisyphus.task import Task, files_of

_LONGEST_BUNDLED_H = 1


class SlurmEngine(BatchEngine):
    """Submits each task as a job array. docs/reference/slurm.md explains the arguments and requirements."""

    __module__ = "sisyphus.engines"

    class MemoryAllocationType(enum.Enum):
        PER_CPU = "per_cpu"
        PER_NODE = "per_node"

    _scheduler = SLURM
    _sis_capabilities = frozenset(CAPABILITIES)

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
    ) -> None:
        super().__init__(default_rqmt, gateway, partitions, env, max_queued, max_submit_rate, command_timeout)
        self._check_positive(bundle=bundle)
        self.has_memory_resource = has_memory_resource
        self.memory_allocation_type = memory_allocation_type
        self.job_name_mapping = job_name_mapping
        self._bundle = min(int(bundle or 1), LARGEST_BUNDLE)
        self._has_asked_to_requeue = False
        self._remote: str | None = None  # the cluster that each command must name
        self._others: dict[str, SlurmEngine] = {}  # this engine for each further cluster

    def _begin(self) -> None:
        super()._begin()
        self._accounting = accounting.Accounting(self._ask)
        self._site_limits = functools.cache(lambda: accounting.partition_limits(self._ask))
        self._config = config.Config(self._ask)

    def start_engine(self) -> None:
        for engine in (self, *self._others.values()):
            engine._queue.in_background = True

    def stop_engine(self) -> None:
        for engine in (self, *self._others.values()):
            engine._queue.in_background = False

    def options(self, rqmt: Rqmt) -> list[str]:
        """The options of sbatch for these requirements."""
        per_cpu = self.memory_allocation_type is self.MemoryAllocationType.PER_CPU
        return sbatch_options.resource_options(
            rqmt, ("--mem-per-cpu" if per_cpu else "--mem") if self.has_memory_resource else None
        )

    def get_task_id(self, task_id: int | None) -> int:
        return allocation.task_id_from(os.environ) if task_id is None else task_id

    def get_task_termination_info(self, task: Task, task_id: int, submit_info: Rqmt) -> dict[str, Any]:
        job = self._last_started(task, task_id, submit_info)
        if job is None:
            return {}
        states = self._accounting.states(SLURM.element(job, task_id))
        if entry := self._listed(SLURM.element(job, task_id)):
            states.add(entry.own_state)
        return accounting.termination_info(states, _output(files_of(task, task_id), job))

    # Several clusters. Job ids repeat from one to the next, so each has a queue of its own.

    def _cluster(self) -> str | None:
        return self._remote or self._config.cluster()

    def _sis_cluster_for(self, rqmt: Rqmt) -> str | None:
        return self._named_cluster(rqmt) or self._cluster()

    def _named_cluster(self, rqmt: Rqmt) -> str | None:
        option = sbatch_args.last(sbatch_args.parse(map(str, self.options(dict(rqmt)))), "clusters")
        return None if option is None else option.value

    def _submit(self, request: Request, members: Sequence[Member], rqmt: Rqmt) -> dict[Member, Accepted]:
        """A site's wrapper, or a variable on the gateway, may send the job elsewhere. Only the reply tells."""
        accepted = super()._submit(request, members, rqmt)
        there = self._sis_on(accepted[members[0]].cluster or None)
        if there is self:
            return {member: job._replace(cluster="") for member, job in accepted.items()}
        there._submissions.expect(accepted)
        return accepted

    def _sis_on(self, cluster: str | None) -> SlurmEngine:
        if cluster is None or cluster == self._cluster():
            return self
        if cluster not in self._others:
            other = copy.copy(self)
            other._remote = cluster
            other._begin()
            other._queue.in_background = self._queue.in_background
            self._others.setdefault(cluster, other)  # only once it is whole, since another thread may look
        return self._others[cluster]

    @property
    def _is_out_of_reach(self) -> bool:
        """Unlike an outage of our own cluster, that may last for ever."""
        return self._remote is not None and self._queue.listing() is None and not self._submissions.accepted

    def task_state(self, task: Task, task_id: int) -> str:
        return gs.STATE_UNKNOWN if self._is_out_of_reach else super().task_state(task, task_id)

    def _sis_why_unseen(self, submitted: Submitted) -> str:
        if self._is_out_of_reach:
            return f"it went to the cluster {self._remote}, which does not answer here"
        return super()._sis_why_unseen(submitted)

    def _ask(self, command: list[str], stdin: str | None = None) -> Reply:
        if self._remote is not None and command[0] != "sbatch":  # whose options name it already
            command = [command[0], f"--clusters={self._remote}", *command[1:]]
        return super()._ask(command, stdin)

    # Before submission

    def _sis_node_count(self, rqmt: Rqmt) -> int:
        return sbatch_options.node_count(rqmt)

    def _sis_fit(self, task: Task, rqmt: Rqmt, asked: Rqmt) -> Rqmt:
        # A line break would hide the job in squeue's answer. A backslash turns off the patterns in a log's name.
        if odd := re.search(r"[\n\r\\]", folder := work_dir_path()):
            raise Refused(f"Slurm cannot work with the {odd[0]!r} in {folder!r}. Rename that folder.")
        requests.check_host_counts(rqmt)
        for image in filter(containers.needs_slurm, containers.images_in(rqmt)):
            if not self._has_container_plugin:
                raise Refused(
                    f"its image {image} needs srun's --container-image, which this site lacks. Use a .sif image."
                )
        # A hook that has changed where the task goes, or options() of a subclass, may have gone by gpu_mem.
        is_placed_by_site = type(self).options is not SlurmEngine.options or any(
            rqmt.get(key) != asked.get(key) for key in ("partition", "sbatch_args", "gpu_name", "gpu_type", "qos")
        )
        rqmt = placement.place(self._partitions(), task, rqmt, asked, self._site_limits, self._sbatch_variables())
        if not is_placed_by_site:
            placement.warn_of_unused_gpu_mem(self._partitions(), task, rqmt)
        cluster = self._named_cluster(rqmt)
        if cluster is not None and ("," in cluster or cluster == "all"):
            raise Refused(f"with --clusters={cluster} nobody would know where to look for it. Name one cluster.")
        return self._sis_on(cluster)._with_avoidable(rqmt)

    def _sbatch_variables(self) -> Mapping[str, str]:
        if self.gateway:  # ssh passes none on
            return {}
        outranked = "SBATCH_CLUSTERS" if "SLURM_CLUSTERS" in os.environ else None
        return {key: os.environ[key] for key in os.environ if key.startswith("SBATCH_") and key != outranked}

    @functools.cached_property
    def _has_container_plugin(self) -> bool:
        reply = self._ask(["srun", "--help"])
        return reply.status != 0 or any("--container-image" in line for line in reply.lines)  # no answer is not "no"

    def _with_avoidable(self, rqmt: Rqmt) -> Rqmt:
        if not rqmt.get("avoid"):
            return rqmt
        usable = control.usable_nodes(self._ask, requests.partition_names(rqmt))
        required = set(requests.hosts_in(rqmt.get("nodelist")))
        others = max(sbatch_options.worker_count(rqmt) - len(required), 0)
        return rqmt | {"avoid": requests.avoidable(rqmt, usable - required, others)}

    def _first_array(self, task_ids: list[int]) -> tuple[int, list[int]]:
        """Slurm limits the index, not just the number of ids."""
        highest = self._config.highest_index() if task_ids[-1] > 1 else 1
        offset = 0 if task_ids[0] <= highest else task_ids[0] - 1
        return offset, [task_id for task_id in task_ids if task_id - offset <= highest]

    def _request(self, call: Call, task_ids: Sequence[int], tag: Tag, rqmt: Rqmt) -> Request:
        options = self.options(dict(rqmt))
        if limit := rqmt.get("array_throttle"):
            options = [*options, f"--array={script._ranges([n - (tag.offset or 0) for n in task_ids])}%{limit}"]
        return script.array_request(call, task_ids, self._job_name(call.name), tag, rqmt, options, self._passed_on())

    def _after(self, earlier: list[str]) -> list[str]:
        return [f"--dependency=afterany:{':'.join(earlier)}"]

    def _keep_script(self, call: Call, request: Request) -> None:
        logs = os.path.join(gs.BASE_DIR, call.logpath)
        JobFolder(os.path.dirname(logs)).write_batch_script(request.script)
        tag_file.create(logs, request.tag)

    def _job_name(self, name: str) -> str:
        return super()._job_name(name if self.job_name_mapping is None else self.job_name_mapping(name))

    def _sis_bundle_size(self, rqmt: Rqmt) -> int:
        needs_own_job = sbatch_options.worker_count(rqmt) > 1 or requests.chain_length(rqmt) > 1 or rqmt.get("requeue")
        needs_own_job = needs_own_job or "array_throttle" in rqmt
        if self._bundle == 1 or needs_own_job or "warning" in rqmt or rqmt.get("time", math.inf) > _LONGEST_BUNDLED_H:
            return 1
        if why := why_unwritable(bundle_logs()):
            notices.warn("bundles", f"Tasks are not bundled: {why}", where="")
            return 1
        names = requests.partition_names(rqmt)
        limits_h = [one._limit("time") for one in self._partitions() if one.name in names]
        limits_h += [self._site_limits().get(name, {}).get("time", math.inf) for name in names or [""]]
        return max(1, int(min(self._bundle, min(limits_h) * 60 / sbatch_options.minutes(rqmt))))

    def _sis_submit_bundle(self, members: Sequence[tuple[Call, int]], rqmt: Rqmt) -> list[tuple[str, Any]]:
        accepted = self._submissions.found([(call.name, task_id) for call, task_id in members])
        rest = [(call, task_id) for call, task_id in members if (call.name, task_id) not in accepted]
        if rest:
            for call, task_id in rest:
                self._keep_script(call, self._first_request(call, [task_id], rqmt)[0])
            tag = self._submissions.tag(None, [key_of(self._work_dir, call.name, task_id) for call, task_id in rest])
            options = self.options(rqmt | {"time": len(rest) * sbatch_options.minutes(rqmt) / 60})
            keys = [(call.name, task_id) for call, task_id in rest]
            prepare_bundle_logs()
            tag_file.create(bundle_logs(), tag)
            request = script.bundle_request(rest, tag, rqmt, options, self._passed_on())
            accepted |= self._submit(request, keys, rqmt)
        self._submissions.forget_found(list(accepted))
        return [(self._sis_kind, engine_info({task_id: accepted[call.name, task_id]})) for call, task_id in members]

    # After submission

    def _read_queue(self, before: Listing | None) -> list[Entry]:
        return squeue.read(self._ask, before, self._queue.colleagues, self._queue.shown)

    def _sis_expect_end(self, submit_info: Rqmt, task_id: int) -> None:
        for job in SLURM.jobs_in(submit_info, task_id):
            self._accounting.expect(SLURM.element(job, task_id))

    def _sis_explain_no_start(self, submit_info: Rqmt, task_id: int, outcome: Outcome) -> Outcome:
        jobs = SLURM.jobs_in(submit_info, task_id)
        entry = self._listed(SLURM.element(jobs[0], task_id)) if jobs else None
        if entry is None or entry.own_state == "COMPLETED":
            return outcome
        detail = f"its Slurm job {entry.id} ended as {entry.own_state} before the task had started"
        if entry.own_state == "DEADLINE":
            return Outcome(Cause.FAILED, f"{detail}. Ask for a later deadline, or for less time")
        return outcome._replace(detail=detail)

    def _sis_explain_loss(self, claim: Claim, outcome: Outcome) -> Outcome:
        start = SLURM.start_of(claim.allocation)
        entry = None if start is None else self._listed(start.element)
        if entry is None or not entry.has_ended or entry.own_state == "COMPLETED":
            return outcome
        return outcome._replace(detail=f"its Slurm job {entry.id} on {claim.process.host} ended as {entry.own_state}")

    def _sis_was_cancelled(self, files: TaskFiles, history: History) -> bool:
        claim = history.last.claim if history.last else None
        start = SLURM.start_of(claim.allocation if claim else None)
        if start is not None and start == self._own_start():
            shown = control.show(self._ask, start.element)
            return shown is not None and shown.was_cancelled(start.number)
        jobs = SLURM.jobs_in(history.submissions[-1], files.task_id) if history.submissions else []
        jobs = SLURM.from_last_started(jobs, files.task_id, history)
        elements = [SLURM.element(job, files.task_id) for job in jobs]
        if start is not None and start.element not in elements:  # it was submitted by hand
            return self._is_cancelled(start.element)
        if jobs and self._is_cancelled(elements[0]):  # without cgroups, a memory kill may be recorded so too
            return not accounting.termination_info((), _output(files, jobs[0])).get("out_of_memory")
        return len(elements) > 1 and all(map(self._is_cancelled, elements[1:]))

    def _is_cancelled(self, element: str) -> bool:
        self._queue.listing()
        entry = self._listed(element)
        if entry is None:
            return self._accounting.was_cancelled(element)
        return entry.own_state == "CANCELLED" and not entry.name.endswith(control.RELEASED)

    def _sis_release(self, claim: Claim, keep_chain: bool = False) -> None:
        start = SLURM.start_of(claim.allocation)
        shown = None if start is None else control.show(self._ask, start.element)
        if start is None or shown is None or shown.restarts != start.number:
            return
        listing = None if keep_chain else self._queue.renewed()
        jobs = [] if listing is None else [(entry.id, entry.name) for entry in listing.chained_to(start.element)]
        if shown.is_running(start.number) and not self._ends_by_itself(claim):
            jobs.append((start.element, shown.name))
        control.release(self._ask, jobs)

    # In a worker

    def _sis_allocation(self) -> Allocation | None:
        return allocation.allocation_from(self._inherited) if gs.active_engine is self else None

    def _sis_requeue(self, rqmt: Rqmt) -> str | None:
        start = self._own_start()
        if start is None or self._has_asked_to_requeue or not sbatch_options.may_requeue(rqmt):
            return None
        self._has_asked_to_requeue = True
        return control.requeue(self._ask, start.element, self._excluded_next(start.element, rqmt))

    def _excluded_next(self, element: str, rqmt: Rqmt) -> list[str] | None:
        """Slurm keeps a job's list through its requeues, so each works out the blamed hosts in it anew."""
        expired = faulty_hosts.expired()
        if not expired and not rqmt.get("avoid"):
            return None
        avoid = [host for host in requests.hosts_in(rqmt.get("avoid")) if host not in expired]
        blamed = {host.partition(".")[0] for host in (*expired, *avoid)}
        shown = control.show(self._ask, element)
        before = [] if shown is None else requests.hosts_in(shown.excluded)
        others = [host for host in before if host.partition(".")[0] not in blamed]
        with_exclude = sbatch_options.checked(rqmt | {"avoid": sorted(blamed)})  # which takes it out of sbatch_args
        return [*others, *sbatch_options.excluded(self._with_avoidable(with_exclude | {"avoid": avoid}))]

    def _sis_launcher_environment(self) -> Mapping[str, str]:
        return allocation.launcher_environment(self._inherited)


def _output(files: TaskFiles, job: Accepted) -> str:
    """The last lines that Slurm wrote about a job, and with spares about each of its nodes."""
    logs = JobFolder(files.job_folder).engine_logs
    own = script.output_file(logs, files.task_name, job.array_id, files.task_id, 0)
    slurms = script.output_file(logs, files.task_name, job.array_id, files.task_id - job.offset, job.offset)
    of_nodes = [path for name in filesystem.listing(logs) if (path := f"{logs}/{name}").startswith(f"{own}.")]
    return "\n".join(filesystem.tail(file, 30) for file in {own, slurms, *of_nodes})
