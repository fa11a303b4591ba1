"""Runs tasks on a Slurm cluster."""

from __future__ import annotations

import enum
import functools
import math
import os
import re
import shutil
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from sisyphus import _containers
from sisyphus import global_settings as gs
from sisyphus._capabilities import CAPABILITIES
from sisyphus._errors import BadValue, UserError
from sisyphus.engine import EngineBase, _Allocation, _Call, _Refused
from sisyphus.engines import _cluster_file
from sisyphus.engines._partitions import Partition
from sisyphus.engines._slurm import _accounting, _allocation, _control, _options, _placement, _script, _shell
from sisyphus.engines._slurm._queue import Entry, Queue
from sisyphus.engines._slurm._sbatch import Accepted, Sbatch
from sisyphus.engines._slurm._tags import LARGEST_BUNDLE, Tag, key_of
from sisyphus.store import _files
from sisyphus.store._bundle_logs import prepare_bundle_logs
from sisyphus.store._job_folder import JobFolder, work_dir_path
from sisyphus.store._records import Cause, Claim, Intent, Outcome, Rqmt
from sisyphus.store._task_files import History, TaskFiles
from sisyphus.task import Task

_DEFAULT_ARRAY_SIZE = 1001
_LONGEST_BUNDLED_H = 1
_CLOCK_SKEW_S = 300  # beyond it Slurm's own authentication fails


class SlurmEngine(EngineBase):
    """Submits each task as a job array. docs/slurm.md explains the arguments and requirements."""

    __module__ = "sisyphus.engines"

    class MemoryAllocationType(enum.Enum):
        PER_CPU = "per_cpu"
        PER_NODE = "per_node"

    _sis_kind = "slurm"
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
        partitions: Iterable[Partition] | str | os.PathLike[str] | None = None,
        env: Mapping[str, Any] | None = None,
        max_queued: int | None = None,
        max_submit_rate: float | None = 10,
        bundle: int = 1,
        command_timeout: float = 60,
    ) -> None:
        for name, value in (("max_queued", max_queued), ("max_submit_rate", max_submit_rate), ("bundle", bundle)):
            if value is not None and not (isinstance(value, int | float) and value > 0):
                raise BadValue(f"SlurmEngine got {name}={value!r}. Give a number above 0.")
        self.default_rqmt = {"cpu": 1, "mem": 1, "time": 1} if default_rqmt is None else default_rqmt
        self.gateway = gateway
        self.has_memory_resource = has_memory_resource
        self.memory_allocation_type = memory_allocation_type
        self.job_name_mapping = job_name_mapping
        source = os.environ.get(_cluster_file.VARIABLE) or () if partitions is None else partitions
        self._cluster_file = os.path.join(gs.BASE_DIR, source) if isinstance(source, str | os.PathLike) else None
        self._declared = () if isinstance(source, str | os.PathLike) else tuple(source)
        self._env = {key: str(value) for key, value in (env or {}).items()}
        self._bundle = min(int(bundle or 1), LARGEST_BUNDLE)
        self._command_timeout = command_timeout
        self._queue = Queue(self._ask)
        self._sbatch = Sbatch(self._ask, self._queue, max_queued, max_submit_rate)
        self._accounting = _accounting.Accounting(self._ask)
        self._site_limits = functools.cache(lambda: _accounting.partition_limits(self._ask))
        self._claim_seen_at: dict[str, float] = {}
        self._inherited = dict(os.environ)  # a task's process cleans its own
        self._has_asked_to_requeue = False

    # What sites adapt

    def options(self, rqmt: Rqmt) -> list[str]:
        """The options of sbatch for these requirements."""
        per_cpu = self.memory_allocation_type is self.MemoryAllocationType.PER_CPU
        return _options.resource_options(
            rqmt, ("--mem-per-cpu" if per_cpu else "--mem") if self.has_memory_resource else None
        )

    def system_call(self, command: list[str], send_to_stdin: str | None = None) -> tuple[list[bytes], list[bytes], int]:
        """Runs one of Slurm's commands. Returns the lines of stdout and of stderr, and the exit status."""
        needs_no_gateway = self._sis_allocation() is not None and shutil.which(command[0])
        return _shell.run(command, send_to_stdin, None if needs_no_gateway else self.gateway, self._command_timeout)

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

    def get_task_id(self, task_id: int | None) -> int:
        return _allocation.task_id_from(os.environ) if task_id is None else task_id

    def gpus_per_node(self, nodes: int = 1) -> int:
        usable = [one for one in self._partitions() if one._has_gpus and nodes <= (one.max_nodes or nodes)]
        return max((one.gpus_per_node or 1 for one in usable), default=0)

    def task_state(self, task: Task, task_id: int) -> str:
        listing = self._queue.listing()
        self._sbatch.forget_listed()
        if listing is None or (task.task_name(), task_id) in self._sbatch.accepted:
            return gs.STATE_QUEUE
        entry = self._entry(task.task_name(), task_id)
        if entry is not None:
            return entry.state
        return self.queue_state().get((self._job_name(task.task_name()), task_id), gs.STATE_UNKNOWN)

    def submit_call(
        self, call: list[str], logpath: str, rqmt: Rqmt, name: str, task_name: str, task_ids: list[int]
    ) -> tuple[str, Any]:
        accepted = self._sbatch.found([(name, task_id) for task_id in task_ids])
        worker = _Call(call, logpath, name, task_name)
        while rest := sorted(task_id for task_id in task_ids if (name, task_id) not in accepted):
            offset, ids = self._first_array(rest, rqmt)
            members = [(name, task_id) for task_id in ids]
            try:
                accepted |= self._sbatch.submit(self._render(worker, ids, offset, rqmt), members, _account(rqmt))
            except UserError:
                if not rqmt.get("avoid"):
                    raise
                rqmt = rqmt | {"avoid": []}  # the other nodes may lack what the task needs
        self._sbatch.forget_found(list(accepted))
        info = _engine_info({task_id: job for (_, task_id), job in accepted.items()})
        for (_, task_id), first in accepted.items() if _options.chain_length(rqmt) > 1 else ():
            request = self._render(worker, [task_id], first.offset, rqmt, first.token)
            for job in self._sbatch.extend(request, first.array_id, _options.chain_length(rqmt)):
                info += _engine_info({task_id: first._replace(array_id=job)})
        return self._sis_kind, info

    def get_task_termination_info(self, task: Task, task_id: int, submit_info: Rqmt) -> dict[str, Any]:
        jobs = _jobs_in(submit_info, task_id)
        if not jobs:
            return {}
        job = (jobs if len(jobs) == 1 else _from_last_started(jobs, task_id, task._files(task_id).history()))[0]
        element, listing = job.element(task_id), self._queue.last
        states = self._accounting.states(element)
        if listing is not None and element in listing.by_id:
            states.add(listing.by_id[element].slurm_state)
        logs = task._job._sis_folder().engine_logs
        return _accounting.termination_info(states, _output(logs, task.name(), job, task_id))

    # Before submission

    def _partitions(self) -> Sequence[Partition]:
        table = self._declared if self._cluster_file is None else _cluster_file.read_partitions(self._cluster_file)
        if not all(isinstance(one, Partition) for one in table) or len({one.name for one in table}) < len(table):
            raise BadValue(
                "The partitions of SlurmEngine must be Partition objects with different names. Correct them."
            )
        return table

    def _sis_node_count(self, rqmt: Rqmt) -> int:
        return _options.node_count(rqmt)

    def _sis_fit(self, task: Task, rqmt: Rqmt, asked: Rqmt) -> Rqmt:
        for image in filter(_containers.needs_slurm, _containers.images_in(rqmt)):
            if not self._has_container_plugin:
                raise _Refused(
                    f"its image {image} needs srun's --container-image, which this site lacks. Use a .sif image."
                )
        return self._with_avoidable(_placement.place(self._partitions(), task, rqmt, asked, self._site_limits))

    @functools.cached_property
    def _has_container_plugin(self) -> bool:
        reply = self._ask(["srun", "--help"])
        return reply.status != 0 or any("--container-image" in line for line in reply.lines)  # no answer is not "no"

    def _with_avoidable(self, rqmt: Rqmt) -> Rqmt:
        if not rqmt.get("avoid"):
            return rqmt
        usable = _control.usable_nodes(self._ask, _placement.partition_names(rqmt))
        return rqmt | {"avoid": _placement.avoidable(rqmt, usable)}

    def _sis_room_for(self, rqmt: Rqmt, task_ids: list[int]) -> list[int]:
        room = self._sbatch.room(_account(rqmt))
        return self._first_array(task_ids[: int(min(room, len(task_ids)))], rqmt)[1] if room else []

    def _first_array(self, task_ids: list[int], rqmt: Rqmt) -> tuple[int, list[int]]:
        """The offset and ids of one array. Slurm limits the index, not just the number of ids."""
        if _options.chain_length(rqmt) > 1:
            task_ids = task_ids[:1]  # a job that depends on an array waits for all of it
        highest = self._highest_index if task_ids[-1] > 1 else 1
        offset = 0 if task_ids[0] <= highest else task_ids[0] - 1
        return offset, [task_id for task_id in task_ids if task_id - offset <= highest]

    @functools.cached_property
    def _highest_index(self) -> int:
        config = "\n".join(self._ask(["scontrol", "show", "config"]).lines)
        size, most = (re.search(rf"{key}\s*=\s*(\d+)", config) for key in ("MaxArraySize", "max_array_tasks"))
        return max(1, min((int(size[1]) if size else _DEFAULT_ARRAY_SIZE) - 1, int(most[1]) if most else 1 << 30))

    def _render(
        self, call: _Call, task_ids: Sequence[int], offset: int, rqmt: Rqmt, token: str = ""
    ) -> _script.Request:
        tag = Tag.new(offset, [key_of(self._work_dir, call.name)])
        tag = tag._replace(token=token or tag.token)
        options = self.options(dict(rqmt))
        request = _script.array_request(call, task_ids, self._job_name(call.name), tag, rqmt, options, _passed_on())
        JobFolder(os.path.dirname(os.path.join(gs.BASE_DIR, call.logpath))).write_batch_script(request.script)
        return request

    def _sis_bundle_size(self, rqmt: Rqmt) -> int:
        needs_own_job = _options.worker_count(rqmt) > 1 or any(rqmt.get(key) for key in ("chain", "warning", "requeue"))
        if self._bundle == 1 or needs_own_job or rqmt.get("time", math.inf) > _LONGEST_BUNDLED_H:
            return 1
        names = _placement.partition_names(rqmt)
        limits_h = [one._limit("time") for one in self._partitions() if one.name in names]
        limits_h += [self._site_limits().get(name, {}).get("time", math.inf) for name in names or [""]]
        return max(1, int(min(self._bundle, min(limits_h) * 60 / _options.minutes(rqmt))))

    def _sis_submit_bundle(self, members: Sequence[tuple[_Call, int]], rqmt: Rqmt) -> list[tuple[str, Any]]:
        accepted = self._sbatch.found([(call.name, task_id) for call, task_id in members])
        rest = [(call, task_id) for call, task_id in members if (call.name, task_id) not in accepted]
        if rest:
            for call, task_id in rest:
                self._render(call, [task_id], self._first_array([task_id], rqmt)[0], rqmt)  # for submitting it by hand
            tag = Tag.new(None, [key_of(self._work_dir, call.name, task_id) for call, task_id in rest])
            options = self.options(rqmt | {"time": len(rest) * _options.minutes(rqmt) / 60})
            keys = [(call.name, task_id) for call, task_id in rest]
            prepare_bundle_logs()
            request = _script.bundle_request(rest, tag, rqmt, options, _passed_on())
            accepted |= self._sbatch.submit(request, keys, _account(rqmt))
        self._sbatch.forget_found(list(accepted))
        return [(self._sis_kind, _engine_info({task_id: accepted[call.name, task_id]})) for call, task_id in members]

    # After submission

    def _entry(self, name: str, task_id: int) -> Entry | None:
        return next(iter(self._entries(name, task_id)), None)

    def _entries(self, name: str, task_id: int) -> list[Entry]:
        known = {} if self._queue.last is None else self._queue.last.by_key
        work_dir = self._work_dir
        return known.get((key_of(work_dir, name), task_id)) or known.get((key_of(work_dir, name, task_id), None), [])

    def _sis_would_list(self, intent: Intent, unlisted_s: float) -> bool:
        listing = self._queue.last
        return listing is not None and (listing.asked_at_wall > intent.time or unlisted_s > _CLOCK_SKEW_S)

    def _sis_expect_end(self, submit_info: Rqmt, task_id: int) -> None:
        for job in _jobs_in(submit_info, task_id):
            self._accounting.expect(job.element(task_id))

    def _sis_why_waiting(self, task: Task, task_id: int) -> str:
        entry = self._entry(task.task_name(), task_id)
        return "" if entry is None or entry.reason == "None" else entry.reason

    def _sis_state_of(self, claim: Claim) -> str | None:
        job = _allocation.element_and_restart(claim.allocation)
        if job is None or claim.allocation is None:
            return None
        seen_at = self._claim_seen_at.setdefault(claim.allocation, time.monotonic())
        listing = self._queue.listing()
        if listing is None:
            return gs.STATE_RUNNING
        entry = listing.by_id.get(job[0])
        if listing.asked_at > seen_at or listing.asked_at_wall > claim.time + _CLOCK_SKEW_S:
            return gs.STATE_UNKNOWN if entry is None else entry.state
        # A listing from before the claim cannot know of its job's start, unless it has the end as well.
        return gs.STATE_UNKNOWN if entry is not None and entry.has_ended and job[1] == 0 else gs.STATE_RUNNING

    def _sis_is_requeue_of(self, claim: Claim) -> bool:
        return gs.active_engine is self and _allocation.has_replaced(self._inherited, claim.allocation)

    def _sis_was_cancelled(self, files: TaskFiles, history: History) -> bool:
        own, claim = self._sis_allocation(), history.last.claim if history.last else None
        started = _allocation.element_and_restart(claim.allocation if claim else None)
        if own is not None and claim is not None and claim.allocation == own.id and started is not None:
            shown = _control.show(self._ask, started[0])
            return shown is not None and shown.was_cancelled(started[1])
        jobs = _jobs_in(history.submissions[-1], files.task_id) if history.submissions else []
        jobs = _from_last_started(jobs, files.task_id, history)
        elements = [job.element(files.task_id) for job in jobs]
        if started is not None and started[0] not in elements:  # it was submitted by hand
            return self._is_cancelled(started[0])
        if not jobs:
            return False
        if self._is_cancelled(elements[0]):  # without cgroups, that is also how a memory kill may be recorded
            output = _output(JobFolder(files.job_folder).engine_logs, files.task_name, jobs[0], files.task_id)
            return not _accounting.termination_info((), output).get("out_of_memory")
        return len(elements) > 1 and all(map(self._is_cancelled, elements[1:]))

    def _is_cancelled(self, element: str) -> bool:
        listing = self._queue.listing()
        entry = None if listing is None else listing.by_id.get(element)
        return self._accounting.was_cancelled(element) if entry is None else entry.was_cancelled

    def _sis_release(self, claim: Claim) -> None:
        job, own = _allocation.element_and_restart(claim.allocation), self._sis_allocation()
        shown = None if job is None else _control.show(self._ask, job[0])
        if job is None or shown is None or shown.restarts != job[1]:
            return
        listing = self._queue.renewed() if shown.tag is not None else None
        behind = [] if listing is None else [one for one in listing.live if one.follows(job[0], shown.tag)]
        ends_by_itself = own is not None and own.id == claim.allocation and claim.workers == 1
        itself = [(job[0], shown.name)] if shown.is_running(job[1]) and not ends_by_itself else []
        _control.release(self._ask, [*((entry.id, entry.name) for entry in reversed(behind)), *itself])

    def _sis_explain_no_start(self, submit_info: Rqmt, task_id: int, outcome: Outcome) -> Outcome:
        job, listing = next(iter(_jobs_in(submit_info, task_id)), None), self._queue.last
        entry = None if job is None or listing is None else listing.by_id.get(job.element(task_id))
        if entry is None or entry.slurm_state == "COMPLETED":
            return outcome
        detail = f"its Slurm job {entry.id} ended as {entry.slurm_state} before the task had started"
        if entry.slurm_state == "DEADLINE":
            return Outcome(Cause.FAILED, f"{detail}. Ask for a later deadline, or for less time")
        return outcome._replace(detail=detail)

    def _sis_explain_loss(self, claim: Claim, outcome: Outcome) -> Outcome:
        job, listing = _allocation.element_and_restart(claim.allocation), self._queue.last
        entry = None if job is None or listing is None else listing.by_id.get(job[0])
        if entry is None or not entry.has_ended or entry.slurm_state == "COMPLETED":
            return outcome
        return outcome._replace(detail=f"its Slurm job {entry.id} on {claim.process.host} ended as {entry.slurm_state}")

    def _sis_cancel(self, name: str, task_ids: Sequence[int]) -> None:
        jobs = {job.element(n) for n in task_ids if (job := self._sbatch.accepted.get((name, n)))}
        if jobs:
            self._queue.renewed()  # for the rest of a chain
        self._queue.listing()
        jobs |= {entry.id for task_id in task_ids for entry in self._entries(name, task_id)}
        reply = self._ask(["scancel", *sorted(jobs, reverse=True)]) if jobs else None
        if reply is not None and reply.status != 0:
            raise UserError(f"Slurm did not cancel {name}: {reply.errors}. Try again, or use scancel.")

    # In a worker

    def _sis_allocation(self) -> _Allocation | None:
        return _allocation.allocation_from(self._inherited) if gs.active_engine is self else None

    def _sis_requeue(self, rqmt: Rqmt) -> str | None:
        own = self._sis_allocation()
        job = _allocation.element_and_restart(own.id if own else None)
        if job is None or self._has_asked_to_requeue or not _options.may_requeue(rqmt):
            return None
        self._has_asked_to_requeue = True
        excluded = _options.excluded(self._with_avoidable(rqmt)) if "avoid" in rqmt else []
        return _control.requeue(self._ask, job[0], excluded)

    def _sis_launcher_environment(self) -> Mapping[str, str]:
        return _allocation.launcher_environment(self._inherited)

    def _sis_environment(self, rqmt: Rqmt) -> Mapping[str, str]:
        started_in = os.environ.get(_script.PARTITION_VARIABLE) or os.environ.get("SLURM_JOB_PARTITION")
        env = {key: os.environ[key] for key in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES") if key in os.environ}
        partition_env = next((one.env for one in self._partitions() if one.name == started_in), {})
        return env | self._env | {key: str(value) for key, value in partition_env.items()}

    # Helpers

    def _ask(self, command: list[str], stdin: str | None = None) -> _shell.Reply:
        return _shell.decoded(*self.system_call(command, stdin))

    def _job_name(self, name: str) -> str:
        return (name if self.job_name_mapping is None else self.job_name_mapping(name)).replace("/", ".")

    @functools.cached_property
    def _work_dir(self) -> str:
        return os.path.realpath(work_dir_path())


def _account(rqmt: Rqmt) -> Hashable:
    return tuple(str(rqmt.get(key)) for key in ("partition", "account", "qos", "sbatch_args"))


def _passed_on() -> dict[str, str]:
    """What a worker needs to build the same engine, even through a gateway or from another shell."""
    return {key: os.environ[key] for key in (_cluster_file.VARIABLE, "SIS_GLOBAL_SETTINGS_FILE") if key in os.environ}


def _engine_info(accepted: Mapping[int, Accepted]) -> list[tuple[list[int], str]]:
    """The original's form for the submit log. A shifted array's id ends in its offset."""
    ids: dict[str, list[int]] = {}
    for task_id, job in sorted(accepted.items()):
        ids.setdefault(f"{job.array_id}+{job.offset}" if job.offset else job.array_id, []).append(task_id)
    return [(task_ids, job) for job, task_ids in ids.items()]


def _jobs_in(submit_info: Rqmt, task_id: int) -> list[Accepted]:
    """One, or those of a chain in their order."""
    info = submit_info.get("engine_info") if submit_info.get("engine_name") == "slurm" else None
    jobs = []
    for entry in info if isinstance(info, list) else ():
        match entry:
            case ([*task_ids], job) if task_id in task_ids and (found := re.fullmatch(r"(\d+)(?:\+(\d+))?", str(job))):
                jobs.append(Accepted(found[1], int(found[2] or 0), at=0))
    return jobs


def _from_last_started(jobs: list[Accepted], task_id: int, history: History) -> list[Accepted]:
    claimed = [_allocation.element_and_restart(one.claim.allocation) for one in history.attempts if one.claim]
    started = {job[0] for job in claimed if job is not None}
    return jobs[max((place for place, job in enumerate(jobs) if job.element(task_id) in started), default=0) :]


def _output(logs: str, task_name: str, job: Accepted, task_id: int) -> str:
    """The last lines that Slurm wrote about a job, and with spares about each of its nodes."""
    own = _script.output_file(logs, task_name, job.array_id, task_id, 0)
    slurms = _script.output_file(logs, task_name, job.array_id, task_id - job.offset, job.offset)
    of_nodes = [path for name in _files.listing(logs) if (path := f"{logs}/{name}").startswith(f"{own}.")]
    return "\n".join(_files.tail(file, 30) for file in {own, slurms, *of_nodes})
