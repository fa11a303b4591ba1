"""How a scheduler is called, what it answers, and how its jobs are named in our records."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from sisyphus.engines.batch.tags import Tag
from sisyphus.store.records import Rqmt
from sisyphus.store.task_files import History

# What a batch script tells its workers.
END_VARIABLE = "UPHILL_END_TIME"
PARTITION_VARIABLE = "UPHILL_PARTITION"
EARLIER_VARIABLE = "UPHILL_EARLIER_JOBS"  # of its chain, separated by colons


class Request(NamedTuple):
    argv: list[str]
    script: str
    tag: Tag

    def behind(self, earlier: list[str], options: list[str]) -> "Request":
        """As a later job of a chain."""
        script = self.script.replace("\n\nexport ", f"\n\nexport {EARLIER_VARIABLE}={':'.join(earlier)}\nexport ", 1)
        return Request([*self.argv, *options], script, self.tag)


class Accepted(NamedTuple):
    array_id: str
    offset: int  # task id less array index
    at: float = 0
    token: str = ""
    cluster: str = ""  # if the reply named one


class Start(NamedTuple):
    """One run of an array's item. The number grows when the scheduler runs it again."""

    element: str
    number: int


class Scheduler(NamedTuple):
    kind: str  # in records
    name: str
    cancel_command: str
    index_separator: str
    partition_variable: str
    job_id: re.Pattern[str]  # the line with which it accepts a job
    limit_reached: re.Pattern[str]
    no_answer: re.Pattern[str]
    may_hide_jobs: bool = False  # from all but their owner

    def element(self, job: Accepted, task_id: int) -> str:
        return f"{job.array_id}{self.index_separator}{task_id - job.offset}"

    def allocation_id(self, start: Start) -> str:
        return f"{self.kind}-{start.element}.{start.number}"

    def start_of(self, allocation_id: str | None) -> Start | None:
        found = re.fullmatch(rf"{self.kind}-(.+)\.(\d+)", allocation_id or "")
        return None if found is None else Start(found[1], int(found[2]))

    def jobs_in(self, submit_info: Rqmt, task_id: int) -> list[Accepted]:
        """From an entry of the submit log: one job, or those of a chain in their order."""
        info = submit_info.get("engine_info") if submit_info.get("engine_name") == self.kind else None
        jobs = []
        for entry in info if isinstance(info, list) else ():
            match entry:
                case ([*task_ids], job) if task_id in task_ids and (found := _LOGGED_JOB.fullmatch(str(job))):
                    jobs.append(Accepted(found[1], int(found[2] or 0)))
        return jobs

    def from_last_started(self, jobs: list[Accepted], task_id: int, history: History) -> list[Accepted]:
        starts = [self.start_of(attempt.claim.allocation) for attempt in history.attempts if attempt.claim]
        started = {start.element for start in starts if start is not None}
        return jobs[max((n for n, job in enumerate(jobs) if self.element(job, task_id) in started), default=0) :]


_LOGGED_JOB = re.compile(r"(\d+)(?:\+(\d+))?(?:;\S+)?")


def engine_info(accepted: Mapping[int, Accepted]) -> list[tuple[list[int], str]]:
    """The original's form for the submit log. An id is followed by its array's offset and its cluster, if any."""
    ids: dict[str, list[int]] = {}
    for task_id, job in sorted(accepted.items()):
        logged = f"{job.array_id}+{job.offset}" if job.offset else job.array_id
        ids.setdefault(f"{logged};{job.cluster}" if job.cluster else logged, []).append(task_id)
    return [(task_ids, job) for job, task_ids in ids.items()]
