"""Completes a task's requirements with its partition and with what recovery needs of Slurm."""

import dataclasses
import math
import os
import re
from collections.abc import Mapping, Sequence

from sisyphus import global_settings as gs
from sisyphus.base import notices, units
from sisyphus.engine import Refused
from sisyphus.engines.batch import requests
from sisyphus.engines.partitions import Partition
from sisyphus.engines.slurm import sbatch_args, sbatch_options
from sisyphus.store.records import Rqmt
from sisyphus.task import Task, job_of, policy_of

_WARNING_SLACK_S = 60
_LONGEST_WARNING_S = 65535
_NOT_FOR_USERS = {
    "input": "Uphill finds its jobs in the queue by their standard input",
    "wrap": "it would replace the task",
    "test-only": "no job would be queued. To see what would be, use sis plan",
}


def place(
    table: Sequence[Partition],
    task: Task,
    rqmt: Rqmt,
    asked: Rqmt,
    site_limits: requests.SiteLimits,
    env: Mapping[str, str],
) -> Rqmt:
    """`env` is what sbatch will see."""
    by_variable = ["time", "gpu", "exclusive", "clusters", *([] if table else ["partition"])]
    given = sbatch_args.with_variables(rqmt, env, by_variable)
    rqmt = sbatch_options.checked(given)
    pinned = {key: rqmt[key] for key in ("time", "mem") if key in rqmt and rqmt[key] != given.get(key)}
    chosen, rqmt = requests.place(table, task, rqmt, asked | pinned, sbatch_options.worker_count(rqmt), site_limits)
    before, rqmt = rqmt, with_partitions(rqmt, chosen, outranking=sbatch_args.of(given))
    _warn_of_lowered(task, before, rqmt)
    rqmt = _fitted_to_task(rqmt, task)
    if rqmt.get("gpu_type") and not rqmt.get("gpu_name") and not (chosen and all(one.gpu_type for one in chosen)):
        rqmt["gpu_name"] = rqmt["gpu_type"]  # no partition stands for the type, so Slurm has to pick the GPUs
    return sbatch_options.checked(sbatch_args.with_variables(_with_recovery(rqmt, task), env, ["requeue"]))


def with_partitions(rqmt: Rqmt, chosen: Sequence[Partition], outranking: Sequence[sbatch_args.Option] = ()) -> Rqmt:
    """`outranking` are the task's own options, of which some have become requirements by now."""
    names = {option.name for option in outranking} | ({"comment"} & rqmt.keys())
    chosen = [
        dataclasses.replace(
            one, sbatch_args=sbatch_args.without(sbatch_args.of({"sbatch_args": one.sbatch_args}), names)
        )
        for one in chosen
    ]
    return sbatch_options.checked(requests.with_partitions(rqmt, chosen, "sbatch_args"))


def _warn_of_lowered(task: Task, before: Rqmt, after: Rqmt) -> None:
    """A partition's options are meant to override the engine's defaults, but a task's own wish may be a need."""
    for key in ("cpu", "mem", "gpu", "time"):
        gets = units.amount(after, key) if key in after else math.inf
        if key in before and gets < units.amount(before, key) and gets < (own := units.amount(task.rqmt(), key)):
            partition = requests.partition_names(after)[0]
            message = (
                f"{job_of(task)} asks for {key}={own:g}, but the sbatch_args of partition {partition} lower that to "
                f"{gets:g}, as for any task like it. Remove the option there, or override it in the task's sbatch_args."
            )
            notices.warn(f"{key} lowered by {partition}", message, where="")


def _fitted_to_task(rqmt: Rqmt, task: Task) -> Rqmt:
    """Refuses the options that no bookkeeping could follow."""
    options, workers = sbatch_args.of(rqmt), sbatch_options.worker_count(rqmt)
    why = ""
    for option in filter(None, (sbatch_args.last(options, one.name) for one in options)):
        if option.name == "nodes" and option.value not in (str(workers), f"{workers}-{workers}"):
            why = f"the task is to run on {workers}. Set rqmt['nodes'] instead"
        elif option.name == "chdir" and not _is_setup(option.value):
            why = "a worker must start in the setup's folder. Remove it"
        elif option.name == "array" and not re.fullmatch(rf"{_all_ids(task)}(:1)?(%\d+)?", option.value):
            why = f"the task has the ids {_all_ids(task)}. Remove it, or add only a limit to them, such as %4"
        elif option.name in _NOT_FOR_USERS and option.value != os.devnull:
            why = f"{_NOT_FOR_USERS[option.name]}. Remove it"
        if why:
            raise Refused(f"sbatch_args has {' '.join(option.words)}, but {why}.")
    if (array := sbatch_args.last(options, "array")) and "%" in array.value:
        rqmt = rqmt | {"array_throttle": int(array.value.partition("%")[2])}
    return rqmt | {"sbatch_args": sbatch_args.without(options, ["array", "input"])} if options else rqmt


def _all_ids(task: Task) -> str:
    return f"1-{len(task.task_ids())}"


def _is_setup(folder: str) -> bool:
    return os.path.realpath(os.path.join(gs.BASE_DIR, folder)) == os.path.realpath(gs.BASE_DIR)


def warn_of_unused_gpu_mem(table: Sequence[Partition], task: Task, rqmt: Rqmt) -> None:
    names = requests.partition_names(rqmt)
    if rqmt.get("gpu") and rqmt.get("gpu_mem") and not any(one.gpu_mem for one in table if one.name in names):
        cause = f"partition {names[0]} is declared without it" if table else "SlurmEngine has no table of partitions"
        message = (
            f"gpu_mem={rqmt['gpu_mem']} of {job_of(task)} has no effect, nor that of any task like it: {cause}, "
            "and Slurm does not know how large a GPU is. Give each Partition its gpu_mem; "
            "`sis init --slurm` drafts the table."
        )
        notices.warn("unused gpu_mem", message, where="")


def _with_recovery(rqmt: Rqmt, task: Task) -> Rqmt:
    rqmt = {key: value for key, value in rqmt.items() if key != "warning"}
    rules = policy_of(task).recovery
    if rules is None:
        return rqmt
    if rules.warning > 0 and not sbatch_args.last(sbatch_args.of(rqmt), "signal"):
        # Slurm's could reach so short a job as it starts. Without it, the worker keeps the time itself.
        is_too_early = rules.warning + _WARNING_SLACK_S > rqmt.get("time", math.inf) * 3600
        rqmt["warning"] = 0 if is_too_early else min(math.ceil(rules.warning), _LONGEST_WARNING_S)
    return {"requeue": True} | rqmt
