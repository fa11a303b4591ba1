"""What a site has configured. Grid Engine gives resources and slots no fixed meaning, so it has to be asked."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sisyphus.backend import DeferSubmission
from sisyphus.base import units
from sisyphus.engines.batch.scheduler import TIMED_OUT, Ask, Scheduler

GRID_ENGINE = Scheduler(
    kind="sge",
    name="Grid Engine",
    cancel_command="qdel",
    index_separator=".",
    partition_variable="QUEUE",
    job_id=re.compile(r"\s*(?:Your job(?:-array)? )?(\d+)(?:\.\d+-\d+:\d+)?(?: \(.*\) has been submitted)?\s*"),
    limit_reached=re.compile(r"only \d+ jobs are allowed", re.IGNORECASE),
    no_answer=re.compile(r"commlib|unable to (contact|send message to) qmaster|gdi request|timeout", re.IGNORECASE),
)

_DEFAULT_ARRAY_SIZE = 75000
_INSTANCE = re.compile(r"(\S+)@(\S+)\s+\S+\s+\d+/\d+/\d+\s+\S+\s+\S+\s*(\S*)")
_FIXED_LIMIT = re.compile(r"\s+\wf:(h_rt|h_vmem)=(\S+)")


class Resource(NamedTuple):
    is_exact: bool  # a request must equal what the host has
    per_slot: bool
    per_job: bool  # booked on a job's first host only


class Site:
    """Each question is asked once. While the qmaster is silent, they raise DeferSubmission."""

    def __init__(self, ask: Ask) -> None:
        self._ask = ask
        self._answers: dict[tuple[str, ...], list[str]] = {}

    def resources(self) -> dict[str, Resource]:
        """Empty where users may not look."""
        rows = [line.split() for line in self._lines("qconf", "-sc") if not line.startswith("#")]
        return {row[0]: Resource(row[3] == "==", row[5] == "YES", row[5] == "JOB") for row in rows if len(row) >= 6}

    def slots_per_host(self, environment: str) -> int | None:
        """None unless this parallel environment has a fixed allocation rule, and lets a job start on its hosts."""
        fields = _fields(self._lines("qconf", "-sp", environment))
        rule = fields.get("allocation_rule", "")
        return int(rule) if rule.isdecimal() and fields.get("control_slaves") == "TRUE" else None

    def master(self) -> str | None:
        """The host of the scheduler. Unlike a name for the cluster, every site has one."""
        return next((line.strip() for line in reversed(self._lines("qconf", "-sss")) if line.strip()), None)

    def environments(self) -> list[str]:
        return [line.strip() for line in self._lines("qconf", "-spl")]

    def largest_array(self) -> float:
        size = _fields(self._lines("qconf", "-sconf")).get("max_aj_tasks", "")
        return (int(size) or math.inf) if size.isdecimal() else _DEFAULT_ARRAY_SIZE

    def limits(self) -> dict[str, dict[str, float]]:
        """The longest `time` and the largest `mem` by queue. A job that names none may go to any."""
        limits: dict[str, dict[str, float]] = {}
        queue = ""
        for line in self._lines("qstat", "-F", "h_rt,h_vmem", "-s", "z"):
            if instance := _INSTANCE.match(line):
                queue = instance[1]
            elif limit := _FIXED_LIMIT.match(line):
                key = "time" if limit[1] == "h_rt" else "mem"
                for known in (limits.setdefault(queue, {}), limits.setdefault("", {})):
                    known[key] = max(known.get(key, 0), _amount(key, limit[2]))
        return limits

    def usable_hosts(self, queues: Sequence[str]) -> set[str]:
        reply = self._ask(["qselect", *(["-q", ",".join(queues)] if queues else [])])
        out_of_order = self._ask(["qselect", "-qs", "cdDEosSCu"])
        return {line.partition("@")[2] for line in set(reply.lines) - set(out_of_order.lines) if "@" in line}

    def _lines(self, *command: str) -> list[str]:
        if command not in self._answers:
            reply = self._ask(list(command))
            if reply.status == TIMED_OUT or (reply.status != 0 and GRID_ENGINE.no_answer.search(reply.text)):
                raise DeferSubmission
            self._answers[command] = reply.lines if reply.status == 0 else []
        return self._answers[command]


def _fields(lines: Iterable[str]) -> dict[str, str]:
    return {row[0]: row[1] for row in map(str.split, lines) if len(row) > 1}


def _amount(key: str, text: str) -> float:
    """In hours or gigabytes. A duration may start with days."""
    try:
        if key == "mem":
            return units.gigabytes(text.upper())
        parts = reversed([int(part) for part in text.split(":")])
        return sum(part * seconds for part, seconds in zip(parts, (1, 60, 3600, 86400), strict=False)) / 3600
    except (ValueError, OverflowError):
        return math.inf
