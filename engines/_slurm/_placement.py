"""Completes a task's requirements with its partition and what that brings."""

import math
from collections.abc import Callable, Sequence

from sisyphus import _notices
from sisyphus.engines._partitions import Partition, choose
from sisyphus.engines._slurm import _options
from sisyphus.store._records import Rqmt
from sisyphus.task import Task

SiteLimits = Callable[[], dict[str, dict[str, float]]]

_LONGEST_WARNING_S = 65535


def place(table: Sequence[Partition], task: Task, rqmt: Rqmt, asked: Rqmt, site_limits: SiteLimits) -> Rqmt:
    rqmt = _options.checked(rqmt)
    raised = {key: asked[key] for key in ("time", "mem") if rqmt.get(key, 0) > asked.get(key, math.inf)}
    if raised and not task.started():
        raised = {}  # check_engine_limits asked for more, which is not ours to take back
    if not task.resumeable() or _options.chain_length(rqmt) > 1:
        rqmt["requeue"] = False
    chosen: list[Partition] = []
    if table:
        wanted_time = rqmt.get("time")
        may_cap = raised | ({"time": 0} if task.resumeable() else {})
        chosen, rqmt = choose(table, partition_names(rqmt), rqmt, _options.worker_count(rqmt), may_cap)
        rqmt = _with_partitions(rqmt, chosen)
        if rqmt.get("time") != wanted_time and "time" not in raised:
            message = (
                f"time={wanted_time:g} is capped at the {rqmt['time']:g} h of {chosen[0].name}; the task can resume."
            )
            _notices.warn("capped time", message, task._origin)
    if rqmt.get("gpu_type") and not rqmt.get("gpu_name") and not (chosen and all(one.gpu_type for one in chosen)):
        rqmt["gpu_name"] = rqmt["gpu_type"]  # no partition stands for the type, so Slurm has to pick the GPUs
    for key, least in raised.items():  # Slurm would refuse more than it has, or keep the job waiting forever
        limits = [site_limits().get(name, {}).get(key, math.inf) for name in partition_names(rqmt) or [""]]
        rqmt[key] = min(rqmt[key], max(least, *limits))
    return _with_recovery(rqmt, task)


def _with_recovery(rqmt: Rqmt, task: Task) -> Rqmt:
    rules = task._own_policy and task._own_policy.recovery
    warning_s = 0 if not rules else min(math.ceil(rules.warning), _LONGEST_WARNING_S)
    has_own_signal = any(arg.startswith("--signal") for arg in rqmt.get("sbatch_args", ()))
    rqmt = {key: value for key, value in rqmt.items() if key != "warning"}
    if warning_s > 0 and not has_own_signal:
        rqmt["warning"] = warning_s
    return rqmt if not rules else {"requeue": True} | rqmt


def avoidable(rqmt: Rqmt, usable: set[str]) -> list[str]:
    """As many of the hosts in `avoid` as the job can do without, the last named first."""
    usable = usable - set(_options.hosts_in(rqmt.get("exclude")))
    wanted = set(_options.hosts_in(rqmt.get("nodelist")))
    hosts = [host for host in dict.fromkeys(reversed(_options.hosts_in(rqmt.get("avoid")))) if host in usable - wanted]
    return sorted(hosts[: max(len(usable) - _options.worker_count(rqmt), 0)])


def partition_names(rqmt: Rqmt) -> list[str]:
    return [name.strip() for name in _options.joined(rqmt.get("partition") or "").split(",") if name.strip()]


def _with_partitions(rqmt: Rqmt, chosen: Sequence[Partition]) -> Rqmt:
    """One submission has one set of options, so of several partitions the first decides. The task's own values win."""
    first = chosen[0]
    given = {key: getattr(first, key) for key in ("account", "qos", "exclusive") if getattr(first, key)}
    rqmt = given | rqmt | {"partition": ",".join(partition.name for partition in chosen)}
    if first.cpus_per_gpu and rqmt.get("gpu"):
        rqmt["cpu"] = max(_options.cpu_count(rqmt), first.cpus_per_gpu * rqmt["gpu"])
    if first.sbatch_args:
        rqmt["sbatch_args"] = _options.words(first.sbatch_args) + rqmt.get("sbatch_args", [])
    return rqmt
