"""Reads the requirements that mean the same to every scheduler, and finds a task its partition."""

import contextlib
import math
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from sisyphus.backend import Refused, Request, Resources
from sisyphus.backend.values import Rqmt
from sisyphus.base import notices, units
from sisyphus.base.errors import BadValue
from sisyphus.base.hostlist import TooLarge, expand_hosts
from sisyphus.engines import sizes
from sisyphus.engines.partitions import Partition, choose

SiteLimits = Callable[[], dict[str, dict[str, float]]]  # the most `time` and `mem` by partition; "" is the default

_OPTION_AND_VALUE = re.compile(r"(--?[\w-]+)\s+(.*)")


def cpu_count(rqmt: Mapping[str, Any]) -> int:
    return max(1, math.ceil(units.amount(rqmt, "cpu")))


def whole_gigabytes(resources: Resources) -> int:
    """As both schedulers are asked for it. 0 if the task names no `mem`."""
    return max(1, math.ceil(resources.mem)) if "mem" in resources else 0


def amounts(rqmt: Resources) -> str:
    """Worth telling, since a job such as a gang works them out itself."""
    return ", ".join(f"{key}={rqmt[key]}" for key in ("nodes", "gpu", "cpu", "mem", "time") if rqmt.get(key))


def hosts_in(value: Any) -> list[str]:
    return expand_hosts(joined(value)) if value else []


def check_host_counts(rqmt: Resources) -> None:
    """A list in a form that we cannot read is left to the scheduler."""
    for key in ("nodelist", "exclude"):
        try:
            hosts_in(rqmt.get(key))
        except TooLarge:
            raise
        except BadValue:
            continue


def partition_names(rqmt: Mapping[str, Any]) -> list[str]:
    return [name.strip() for name in joined(rqmt.get("partition") or "").split(",") if name.strip()]


def joined(value: Any) -> str:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return ",".join(sorted(map(str, value)) if isinstance(value, set | frozenset) else map(str, value))
    return value.isoformat(timespec="seconds") if hasattr(value, "timestamp") else str(value)


def words(args: Any, key: str) -> list[str]:
    if isinstance(args, str):
        try:
            return shlex.split(args)
        except ValueError as error:
            raise Refused(f"{key}={args!r} cannot be split: {error}. Give a list of strings.") from None
    matches = [(arg, _OPTION_AND_VALUE.fullmatch(arg)) for arg in map(str, args or ())]  # such as ["-p gpu"]
    return [word for arg, match in matches for word in ([match[1], match[2]] if match else [arg])]


def checked(rqmt: Rqmt, command: str, passed_on: Iterable[str]) -> Rqmt:
    """A copy in one form. `passed_on` are the keys whose text reaches the command."""
    for key in ("cpu", "mem", "time"):
        units.amount(rqmt, key)
    units.count(rqmt, "chain", "jobs", least=1)
    rqmt, own_args = dict(rqmt), f"{command}_args"
    if "gpu" in rqmt:
        rqmt["gpu"] = int(units.amount(rqmt, "gpu"))
    if own_args in rqmt:
        rqmt[own_args] = words(rqmt[own_args], own_args)
    for key in (*passed_on, own_args):
        if re.search(r"[\n\r\0]", joined(rqmt.get(key) or "")):
            raise Refused(f"{key}={rqmt[key]!r} holds a line break, which no option of {command} can. Remove it.")
    return rqmt


def place(
    table: Sequence[Partition],
    request: Request,
    rqmt: Rqmt,
    asked: Mapping[str, Any],
    workers: int,
    site_limits: SiteLimits,
) -> tuple[list[Partition], Rqmt]:
    """The partitions to submit to, and the request with the limits that they set."""
    raised = {key: asked[key] for key in ("time", "mem") if rqmt.get(key, 0) > asked.get(key, math.inf)}
    if raised and not request.has_started:
        raised = {}  # check_engine_limits asked for more, which is not ours to take back
    if not request.is_resumable or request.resources.chain > 1:
        rqmt = rqmt | {"requeue": False}
    chosen: list[Partition] = []
    if table:
        wanted_time = rqmt.get("time")
        may_cap = raised | ({"time": 0} if request.is_resumable else {})
        chosen, rqmt = _choose_largest(table, request, rqmt, workers, may_cap)
        if rqmt.get("time") != wanted_time and "time" not in raised:
            capped = f"time={wanted_time:g} is capped at the {rqmt['time']:g} h of {chosen[0].name}"
            notices.warn("capped time", f"{capped}; the task can resume.", request.origin)
    return chosen, _capped(rqmt, raised, [one.name for one in chosen] or partition_names(rqmt), site_limits)


def _choose_largest(
    table: Sequence[Partition], request: Request, rqmt: Rqmt, workers: int, may_cap: Mapping[str, float]
) -> tuple[list[Partition], Rqmt]:
    """If no partition takes all of an elastic task's nodes, they are cut down to the most that one does."""
    counts = sizes.worker_counts(request.resources) if request.resources.is_elastic else [workers]
    limits = {one.max_nodes for one in table if one.max_nodes is not None and one.max_nodes in counts}
    *larger, least = sorted({counts[0], counts[-1], *limits}, reverse=True)
    for count in larger:
        with contextlib.suppress(Refused):
            chosen, rqmt = choose(table, partition_names(rqmt), rqmt, count, may_cap)
            break
    else:
        count = least
        chosen, rqmt = choose(table, partition_names(rqmt), rqmt, count, may_cap)
    if count == counts[0]:
        return chosen, rqmt
    sizes.warn_if_always_short(request, count, f"partition {chosen[0].name}")
    return chosen, dict(sizes.with_workers(Resources(rqmt), count))


def _capped(rqmt: Rqmt, raised: Mapping[str, float], names: list[str], site_limits: SiteLimits) -> Rqmt:
    """A scheduler would refuse more than it has, or keep the job waiting forever."""
    rqmt = dict(rqmt)
    for key, least in raised.items():
        limits = [site_limits().get(name, {}).get(key, math.inf) for name in names or [""]]
        rqmt[key] = min(rqmt[key], max(least, *limits))
    return rqmt


def with_partitions(rqmt: Rqmt, chosen: Sequence[Partition], own_args: str) -> Rqmt:
    """One submission has one set of options, so of several partitions the first decides. The task's own values win."""
    if not chosen:
        return rqmt
    first = chosen[0]
    given = {key: getattr(first, key) for key in ("account", "qos", "exclusive") if getattr(first, key)}
    rqmt = given | rqmt | {"partition": ",".join(partition.name for partition in chosen)}
    if first.cpus_per_gpu and rqmt.get("gpu"):
        rqmt["cpu"] = max(cpu_count(rqmt), first.cpus_per_gpu * rqmt["gpu"])
    if getattr(first, own_args):
        rqmt[own_args] = words(getattr(first, own_args), own_args) + rqmt.get(own_args, [])
    return rqmt


def for_options(resources: Resources) -> Rqmt:
    """What `options()` gets, to which a host that is avoided is one more to exclude."""
    rqmt = dict(resources)
    if resources.avoid:
        rqmt["exclude"] = ",".join(joined(hosts) for hosts in (rqmt.get("exclude"), resources.avoid) if hosts)
    return rqmt


def avoidable(resources: Resources, usable: set[str], workers: int) -> list[str]:
    """As many of the hosts to avoid as the job can do without, the last named first."""
    usable = usable - set(resources.exclude)
    # A worker may know its host by a longer or shorter name than the scheduler does.
    by_name = {host.partition(".")[0]: host for host in usable} | {host: host for host in usable}
    named = [by_name.get(host) or by_name.get(host.partition(".")[0]) for host in resources.avoid]
    hosts = [host for host in dict.fromkeys(reversed(named)) if host]
    return sorted(hosts[: max(len(usable) - workers, 0)])
