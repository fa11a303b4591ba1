"""A Grid Engine cluster: what it says of our jobs and of how they ended."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import re
import time
from typing import TYPE_CHECKING, Any

from sisyphus.backend import Answer, DeferSubmission, Ending, Handle, QueueState
from sisyphus.engines.batch.cluster import Cluster
from sisyphus.engines.batch.queue import Listing, QueueEntry, interval_s
from sisyphus.engines.sge import qstat
from sisyphus.engines.sge.site import GRID_ENGINE, Site

if TYPE_CHECKING:
    from sisyphus.engines.sge.engine import SonOfGridEngine


class GridEngineCluster(Cluster):
    scheduler = GRID_ENGINE
    engine: SonOfGridEngine

    def __init__(self, engine: SonOfGridEngine, max_queued: int | None, max_submit_rate: float | None) -> None:
        super().__init__(engine, max_queued, max_submit_rate)
        self.site = Site(self.ask)
        self._ask_for_master_at = 0.0
        self._qstat = qstat.Qstat(self.ask, engine.ignore_jobs)
        self._accounting = qstat.Accounting(self.ask)

    def name(self) -> str | None:
        if time.monotonic() >= self._ask_for_master_at:
            with contextlib.suppress(DeferSubmission):
                return self.site.master()
            self._ask_for_master_at = time.monotonic() + interval_s()
        return None

    def first_array(self, task_ids: list[int]) -> tuple[int, list[int]]:
        """One call takes one range, with one step."""
        if len(task_ids) == 1:
            return 0, task_ids
        step = task_ids[1] - task_ids[0]
        in_step = itertools.takewhile(lambda pair: pair[1] == task_ids[0] + pair[0] * step, enumerate(task_ids))
        return 0, [task_id for place, task_id in in_step if place < self.site.largest_array()]

    def job_name(self, name: str) -> str:
        return re.sub(r"^(?=[\d.])|[^\w.=+-]", "_", super().job_name(name), flags=re.ASCII)

    def read_queue(self, before: Listing | None) -> list[QueueEntry]:
        return self._qstat.read(self.engine.auto_clean_eqw and self.queue.in_background, self.queue.colleagues)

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

    def ending(self, handle: Handle) -> Ending:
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
