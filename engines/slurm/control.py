"""How Slurm answers, and what can be done to a job that has started: queue it again, end it, or ask who ended it."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sisyphus.engines.batch.scheduler import Scheduler
from sisyphus.engines.batch.shell import Ask

SLURM = Scheduler(
    kind="slurm",
    name="Slurm",
    cancel_command="scancel",
    index_separator="_",
    partition_variable="SLURM_JOB_PARTITION",
    job_id=re.compile(r"\s*(?:Submitted batch job )?(\d+)(?:(?:;| on cluster )(?P<cluster>\S+))?\s*"),
    limit_reached=re.compile(r"MaxSubmit|SubmitJobs?Limit"),
    no_answer=re.compile(
        r"timed out|Unable to contact|temporarily|Zero Bytes|Connection (refused|reset|closed)|Transport endpoint"
        r"|Communication connection failure|Unexpected message received|backup controller in standby",
        re.IGNORECASE,
    ),
    may_hide_jobs=True,  # with PrivateData
)
RELEASED = ".released"  # ends the name of a job that we cancelled because nothing was left for it to do

_FIELD = re.compile(r"(?:^|\s)(JobName|JobState|Reason|Restarts|PreemptTime|ExcNodeList)=(\S*)")


class Shown(NamedTuple):
    """What the controller says about one job right now."""

    name: str
    state: str
    reason: str
    restarts: int
    preempted: bool
    excluded: str

    def is_running(self, restart: int) -> bool:
        return self.state in ("RUNNING", "SUSPENDED") and self.restarts == restart

    def was_cancelled(self, restart: int) -> bool:
        """While its processes are being ended a job is only COMPLETING, but every other cause leaves a trace."""
        has_other_cause = self.reason != "None" or self.restarts != restart or self.preempted
        is_cancelled = self.state == "CANCELLED" or (self.state == "COMPLETING" and not has_other_cause)
        return is_cancelled and not self.name.endswith(RELEASED)


def show(ask: Ask, element: str) -> Shown | None:
    fields: dict[str, str] = {}
    for key, value in _FIELD.findall("\n".join(ask(["scontrol", "show", "job", element]).lines)):
        fields.setdefault(key, value)  # a user's comment comes later, and may hold anything
    if not fields.get("Restarts", "").isdecimal():
        return None
    return Shown(
        fields.get("JobName", ""),
        fields.get("JobState", ""),
        fields.get("Reason", ""),
        int(fields["Restarts"]),
        fields.get("PreemptTime", "None") != "None",
        fields.get("ExcNodeList", "").removeprefix("(null)"),
    )


def requeue(ask: Ask, element: str, excluded: Sequence[str] | None) -> str:
    """By its element's id: the plain job id may be that of the whole array. None leaves its excluded hosts alone."""
    reply = ask(["scontrol", "requeue", element])
    # The TERM that follows a requeue reaches scontrol too, perhaps before it has had its answer.
    if reply.status > 0:
        return f"Slurm did not requeue {element} ({reply.errors}). A manager will submit the task again."
    if excluded is not None:
        ask(["scontrol", "update", f"JobId={element}", f"ExcNodeList={','.join(excluded)}"])
    return f"Asked Slurm to requeue {element}."


def release(ask: Ask, jobs: Iterable[tuple[str, str]]) -> None:
    """Cancels jobs, given by id and name. A new name tells this from a user's scancel, even in the accounting."""
    names = dict(jobs)
    for element, name in names.items():
        ask(["scontrol", "update", f"JobId={element}", f"JobName={name.removesuffix(RELEASED)}{RELEASED}"])
    if names:
        ask(["scancel", *names])


def usable_nodes(ask: Ask, partitions: Sequence[str]) -> set[str]:
    """Those that are up, in these partitions or in the default one."""
    rows = [line.split() for line in ask(["sinfo", "--noheader", "--Node", "--all", "--format=%N %P %t"]).lines]
    return {
        row[0]
        for row in rows
        if len(row) == 3
        and (row[1].rstrip("*") in partitions if partitions else row[1].endswith("*"))
        and re.fullmatch(r"(alloc|comp|idle|mix|plnd)[-+~#%!]?", row[2])
    }
