"""Completes a task's requirements with its partition and with what recovery needs of Slurm."""

import math
from collections.abc import Sequence

from sisyphus.engines._batch import _requests
from sisyphus.engines._partitions import Partition
from sisyphus.engines._slurm import _options
from sisyphus.store._records import Rqmt
from sisyphus.task import Task

_WARNING_SLACK_S = 60
_LONGEST_WARNING_S = 65535


def place(table: Sequence[Partition], task: Task, rqmt: Rqmt, asked: Rqmt, site_limits: _requests.SiteLimits) -> Rqmt:
    rqmt = _options.checked(rqmt)
    chosen, rqmt = _requests.place(table, task, rqmt, asked, _options.worker_count(rqmt), site_limits)
    rqmt = _with_partitions(rqmt, chosen)
    if rqmt.get("gpu_type") and not rqmt.get("gpu_name") and not (chosen and all(one.gpu_type for one in chosen)):
        rqmt["gpu_name"] = rqmt["gpu_type"]  # no partition stands for the type, so Slurm has to pick the GPUs
    return _with_recovery(rqmt, task)


def _with_partitions(rqmt: Rqmt, chosen: Sequence[Partition]) -> Rqmt:
    return _requests.with_partitions(rqmt, chosen, "sbatch_args")


def _with_recovery(rqmt: Rqmt, task: Task) -> Rqmt:
    rqmt = {key: value for key, value in rqmt.items() if key != "warning"}
    rules = None if task._own_policy is None else task._own_policy.recovery
    if rules is None:
        return rqmt
    if rules.warning > 0 and not any(arg.startswith("--signal") for arg in rqmt.get("sbatch_args", ())):
        # Slurm's could reach so short a job as it starts. Without it, the worker keeps the time itself.
        is_too_early = rules.warning + _WARNING_SLACK_S > rqmt.get("time", math.inf) * 3600
        rqmt["warning"] = 0 if is_too_early else min(math.ceil(rules.warning), _LONGEST_WARNING_S)
    return {"requeue": True} | rqmt
