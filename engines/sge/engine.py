"""Runs tasks on a Grid Engine cluster."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.base import notices, units
from sisyphus.engine import NEVER_LISTED, Allocation, Call, DeferSubmission, Refused, Submitted
from sisyphus.engines.batch import requests
from sisyphus.engines.batch.engine import BatchEngine, Partitions
from sisyphus.engines.batch.queue import Entry, Listing, interval_s
from sisyphus.engines.batch.scheduler import Request
from sisyphus.engines.batch.tags import Tag
from sisyphus.engines.sge import accounting, qstat, qsub_options, script
from sisyphus.engines.sge.site import GRID_ENGINE, Site
from sisyphus.store.records import Claim, Outcome, Rqmt
from sisyphus.task import Task


class SonOfGridEngine(BatchEngine):
    """Submits each task as a job array. docs/reference/grid-engine.md explains the arguments and requirements."""

    __module__ = "sisyphus.engines"

    _scheduler = GRID_ENGINE
    _sis_capabilities = frozenset({"nodes", "spare_nodes", "multi_node_slots", "nodelist", "exclude", "begin", "chain"})
    _sis_cancel_kills = True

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
    ) -> None:
        super().__init__(default_rqmt, gateway, partitions, env, max_queued, max_submit_rate, command_timeout)
        self.auto_clean_eqw = auto_clean_eqw
        self.ignore_jobs = [ignore_jobs] if isinstance(ignore_jobs, str) else list(map(str, ignore_jobs or ()))
        self.pe_name = pe_name
        self._nodes_pe = nodes_pe
        self._cpus_pe = cpus_pe
        self._memory_resources = [memory_resources] if isinstance(memory_resources, str) else list(memory_resources)
        self._site = Site(self._ask)
        self._ask_for_master_at = 0.0
        self._qstat = qstat.Qstat(self._ask, self.ignore_jobs)
        self._accounting = accounting.Accounting(self._ask)

    def options(self, rqmt: Rqmt) -> list[str]:
        """The options of qsub for these requirements."""
        return qsub_options.resource_options(rqmt, self._slots(rqmt), self._site.resources(), self._memory_resources)

    def get_task_id(self, task_id: int | None) -> int:
        return (script.task_id_from(os.environ) or 1) if task_id is None else task_id

    def get_job_node_hostnames(self) -> list[str]:
        return script.hosts_of_slots(self._inherited) or super().get_job_node_hostnames()

    def get_task_termination_info(self, task: Task, task_id: int, submit_info: Rqmt) -> dict[str, Any]:
        job = self._last_started(task, task_id, submit_info)
        if job is None:
            return {}
        record = self._accounting.record(GRID_ENGINE.element(job, task_id), submit_info.get("time", 0))
        return accounting.termination_info(record, submit_info.get("time", math.inf) * 3600)

    # Before submission

    def _sis_fit(self, task: Task, rqmt: Rqmt, asked: Rqmt) -> Rqmt:
        if expanded := re.search(r"\$(HOME|USER|JOB_ID|JOB_NAME|HOSTNAME|TASK_ID)", gs.BASE_DIR):
            raise Refused(f"Grid Engine would expand the {expanded[0]} in {gs.BASE_DIR}. Rename that folder.")
        rqmt, workers = qsub_options.checked(rqmt), self._sis_worker_count(rqmt)
        chosen, rqmt = requests.place(self._partitions(), task, rqmt, asked, workers, self._limits)
        rqmt = requests.with_partitions(rqmt, chosen, "qsub_args")
        with contextlib.suppress(DeferSubmission):  # the submission waits for the answer
            self.options(dict(rqmt))
            if workers > 1 and rqmt.get("gpu"):
                self._warn_of_unbooked_gpus()
        if rqmt.get("avoid"):
            usable = self._site.usable_hosts(requests.partition_names(rqmt))
            usable &= set(requests.hosts_in(rqmt.get("nodelist")) or usable)
            rqmt["avoid"] = requests.avoidable(rqmt, usable, workers)
        return rqmt

    def _warn_of_unbooked_gpus(self) -> None:
        resource = self._site.resources().get("gpu")
        if resource is not None and resource.per_job:
            message = (
                "This Grid Engine counts gpu per job, so a task on several nodes books GPUs on its first host only, "
                "and may share those of the others. "
                "Ask the site's administrators to make gpu consumable per slot (YES)."
            )
            notices.warn("gpus per job", message, where="")

    def _limits(self) -> dict[str, dict[str, float]]:
        try:
            return self._site.limits()
        except DeferSubmission:
            return {}

    def _slots(self, rqmt: Rqmt) -> qsub_options.Slots | None:
        workers, slots = self._sis_worker_count(rqmt), int(units.amount(rqmt, "multi_node_slots"))
        if workers > 1 and slots > 1:
            raise Refused("it has multi_node_slots beside nodes or spare_nodes, but a job has one -pe. Keep one.")
        if workers > 1:
            name = self._nodes_pe or self.pe_name
            per_host = self._site.slots_per_host(name)
            if per_host is None:
                fitting = [one for one in self._site.environments() if self._site.slots_per_host(one)]
                raise qsub_options.refusal_of_environment(name, fitting)
            return qsub_options.Slots(name, workers * per_host, per_host)
        if slots:
            return qsub_options.Slots(self.pe_name, slots, 1)
        cpus = requests.cpu_count(rqmt)
        return qsub_options.Slots(self._cpus_pe, cpus, cpus) if self._cpus_pe and cpus > 1 else None

    def _first_array(self, task_ids: list[int]) -> tuple[int, list[int]]:
        """One call takes one range, with one step."""
        if len(task_ids) == 1:
            return 0, task_ids
        step = task_ids[1] - task_ids[0]
        in_step = itertools.takewhile(lambda pair: pair[1] == task_ids[0] + pair[0] * step, enumerate(task_ids))
        return 0, [task_id for place, task_id in in_step if place < self._site.largest_array()]

    def _request(self, call: Call, task_ids: Sequence[int], tag: Tag, rqmt: Rqmt) -> Request:
        # As with the original, a job does not get the manager's environment. The settings in it still count.
        env = {key: value for key, value in os.environ.items() if re.fullmatch(r"SIS_\w+", key)} | self._passed_on()
        return script.array_request(call, task_ids, self._job_name(call.name), tag, rqmt, self.options(dict(rqmt)), env)

    def _after(self, earlier: list[str]) -> list[str]:
        return ["-hold_jid", ",".join(earlier)]

    def _job_name(self, name: str) -> str:
        return re.sub(r"^(?=[\d.])|[^\w.=+-]", "_", super()._job_name(name), flags=re.ASCII)

    # After submission

    def _read_queue(self, before: Listing | None) -> list[Entry]:
        return self._qstat.read(self.auto_clean_eqw and self._queue.in_background, self._queue.colleagues)

    def _cluster(self) -> str | None:
        if time.monotonic() >= self._ask_for_master_at:
            with contextlib.suppress(DeferSubmission):
                return self._site.master()
            self._ask_for_master_at = time.monotonic() + interval_s()
        return None

    def _sis_expect_end(self, submit_info: Rqmt, task_id: int) -> None:
        for job in GRID_ENGINE.jobs_in(submit_info, task_id):
            self._accounting.expect(GRID_ENGINE.element(job, task_id), submit_info.get("time", 0))

    def _sis_state_of(self, claim: Claim, submitted: Submitted) -> str | None:
        state = super()._sis_state_of(claim, submitted)
        if state == NEVER_LISTED and submitted.cluster is not None and claim.process.uid == os.getuid():
            return gs.STATE_UNKNOWN  # surely the place to look, and an ended job leaves the queue at once
        return None if self._is_unreachable(claim) else state  # only its daemon may be away, so heartbeats decide

    def _is_unreachable(self, claim: Claim) -> bool:
        start = GRID_ENGINE.start_of(claim.allocation)
        entry = None if start is None else self._listed(start.element)
        return entry is not None and entry.own_state == qstat.UNREACHABLE

    def _sis_explain_loss(self, claim: Claim, outcome: Outcome) -> Outcome:
        start = GRID_ENGINE.start_of(claim.allocation)
        if start is None:
            return outcome
        end = "is on a host that does not answer" if self._is_unreachable(claim) else "ended without a verdict"
        return outcome._replace(detail=f"its Grid Engine job {start.element}, started on {claim.process.host}, {end}")

    def _sis_release(self, claim: Claim, keep_chain: bool = False) -> None:
        start = GRID_ENGINE.start_of(claim.allocation)
        if start is None:
            return
        listing = None if keep_chain else self._queue.renewed()
        jobs = [] if listing is None else [entry.id for entry in listing.chained_to(start.element)]
        jobs += [] if self._ends_by_itself(claim) else [start.element]
        if jobs:
            self._ask(["qdel", *jobs])

    # In a worker

    def _sis_allocation(self) -> Allocation | None:
        return script.allocation_from(self._inherited) if gs.active_engine is self else None
