"""From requirements to the options of qsub."""

import datetime
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sisyphus.backend import Refused
from sisyphus.backend.values import Rqmt
from sisyphus.base import units
from sisyphus.base.errors import BadValue
from sisyphus.engines.batch import requests
from sisyphus.engines.batch.requests import cpu_count, hosts_in, joined
from sisyphus.engines.sge.site import Resource

_PASSED_ON = ("partition", "account", "nodelist", "exclude", "mail_user", "file_size")
_SECONDS = {"": 1, "second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 604800}
_FROM_NOW = re.compile(rf"now(?:\+(\d+)({'|'.join(_SECONDS)})s?)?")
_DEFAULT_FILE_SIZE_GB = 50


class Slots(NamedTuple):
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
    rqmt: Rqmt, slots: Slots | None, resources: Mapping[str, Resource], memory_resources: Sequence[str]
) -> list[str]:
    """Without `resources`, the site is taken to be set up as the original expects."""
    sharing = 1 if slots is None else slots.sharing
    wanted: dict[str, Any] = {}
    for name in memory_resources if "mem" in rqmt else ():
        wanted[name] = _memory(
            units.gigabytes(rqmt.get("rss", rqmt["mem"])) if name == "h_rss" else rqmt["mem"], sharing
        )
    size = rqmt.get("file_size", _DEFAULT_FILE_SIZE_GB)
    wanted["h_fsize"] = (
        size
        if isinstance(size, str) and size[-1:].isalpha()
        else f"{math.ceil(units.amount({'file_size': size}, 'file_size'))}G"
    )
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
