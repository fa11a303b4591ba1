"""What a site has configured, and the options of qsub for it. Grid Engine gives resources no fixed meaning."""

import datetime
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from sisyphus.backend import DeferSubmission, Refused
from sisyphus.backend.values import Rqmt
from sisyphus.base import units
from sisyphus.base.errors import BadValue
from sisyphus.engines.batch import requests
from sisyphus.engines.batch.requests import cpu_count, hosts_in, joined
from sisyphus.engines.batch.scheduler import TIMED_OUT, Ask, Dialect

GRID_ENGINE = Dialect(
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


_PASSED_ON = ("partition", "account", "nodelist", "exclude", "mail_user", "file_size")
_SECONDS = {"": 1, "second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 604800}
_FROM_NOW = re.compile(rf"now(?:\+(\d+)({'|'.join(_SECONDS)})s?)?")
_DEFAULT_FILE_SIZE_GB = 50


class ParallelSlots(NamedTuple):
    """What is asked of a parallel environment."""

    environment: str
    total: int
    sharing: int  # how many of them share one node's memory and GPUs


def checked(rqmt: Rqmt) -> Rqmt:
    """A copy in one form, with the queue taken out of `qsub_args`."""
    rqmt = requests.checked(rqmt, "qsub", _PASSED_ON)
    args = rqmt.get("qsub_args", [])
    if "-q" in args[:-1] and "-soft" not in args:
        place = args.index("-q")
        rqmt |= {"partition": args[place + 1], "qsub_args": args[:place] + args[place + 2 :]}
    if rqmt.get("begin"):
        _moment(rqmt["begin"])
    if "rss" in rqmt:
        units.gigabytes(rqmt["rss"])
    return rqmt


def seconds(rqmt: Mapping[str, Any]) -> int:
    return max(1, int(rqmt["time"] * 3600 + 1e-6))


def resource_options(
    rqmt: Rqmt, slots: ParallelSlots | None, resources: Mapping[str, Resource], memory_resources: Sequence[str]
) -> list[str]:
    """Without `resources`, the site is taken to be set up as the original expects."""
    sharing = 1 if slots is None else slots.sharing
    wanted: dict[str, Any] = {}
    for name in memory_resources if "mem" in rqmt else ():
        gigabytes = units.gigabytes(rqmt.get("rss", rqmt["mem"])) if name == "h_rss" else rqmt["mem"]
        wanted[name] = _memory(gigabytes, sharing)
    size = rqmt.get("file_size", _DEFAULT_FILE_SIZE_GB)
    has_unit = isinstance(size, str) and size[-1:].isalpha()
    wanted["h_fsize"] = size if has_unit else f"{math.ceil(units.amount({'file_size': size}, 'file_size'))}G"
    if rqmt.get("gpu") or "gpu" in resources or not resources:
        wanted["gpu"] = _share(rqmt.get("gpu") or 0, resources.get("gpu"), sharing)
    if counts_cpus(resources):
        wanted["num_proc"] = _share(cpu_count(rqmt), resources.get("num_proc"), sharing)
    if "time" in rqmt:
        wanted["h_rt"] = seconds(rqmt)
    if hosts := _hosts(rqmt):
        wanted["hostname"] = hosts
    if rqmt.get("exclusive"):
        wanted["exclusive"] = "true"
    options = [word for name, value in wanted.items() for word in ("-l", f"{name}={value}")]
    options += [] if slots is None else ["-pe", slots.environment, str(slots.total)]
    for key, option in (("partition", "-q"), ("account", "-A"), ("mail_user", "-M")):
        options += [option, joined(rqmt[key])] if rqmt.get(key) else []
    options += ["-m", "ea" if rqmt.get("mail_user") else "n"]
    options += ["-a", _moment(rqmt["begin"]).strftime("%Y%m%d%H%M.%S")] if rqmt.get("begin") else []
    options += ["-r", "y" if rqmt["requeue"] else "n"] if isinstance(rqmt.get("requeue"), bool) else []
    return [*options, *requests.words(rqmt.get("qsub_args"), "qsub_args")]


def counts_cpus(resources: Mapping[str, Resource]) -> bool:
    """As installed, num_proc picks hosts with exactly that many CPUs, and a request for it would wait forever."""
    return not resources or ("num_proc" in resources and not resources["num_proc"].is_exact)


def _share(amount: int, resource: Resource | None, sharing: int) -> int:
    return math.ceil(amount / sharing) if resource is not None and resource.per_slot else amount


def _memory(gigabytes: float, sharing: int) -> str:
    """Grid Engine multiplies a limit by the slots on the host."""
    whole = max(1, math.ceil(gigabytes))
    return f"{whole // sharing}G" if whole % sharing == 0 else f"{math.ceil(whole * 1024 / sharing)}M"


def _hosts(rqmt: Rqmt) -> str:
    allowed, barred = hosts_in(rqmt.get("nodelist")), hosts_in(rqmt.get("exclude"))
    return "&".join(f"{sign}({'|'.join(hosts)})" for sign, hosts in (("", allowed), ("!", barred)) if hosts)


def _moment(begin: Any) -> datetime.datetime:
    """In local time."""
    if from_now := _FROM_NOW.fullmatch(str(begin)):
        return datetime.datetime.now() + datetime.timedelta(seconds=int(from_now[1] or 0) * _SECONDS[from_now[2] or ""])
    try:
        return datetime.datetime.fromisoformat(joined(begin)).astimezone()
    except ValueError:
        raise BadValue(f'begin={begin!r} is not a time. Give one like "2030-01-31T08:00" or "now+2hours".') from None


def refusal_of_environment(name: str, fitting: Sequence[str]) -> Refused:
    remedy = f"Give nodes_pe={fitting[0]!r} to the engine" if fitting else "Ask the site's administrators to add one"
    return Refused(
        f"several nodes need a parallel environment with a number as its allocation_rule and control_slaves TRUE, "
        f"and {name!r} is not one. {remedy}."
    )
