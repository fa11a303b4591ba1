"""From a task's requirements to its partition, and to the options of sbatch."""

import dataclasses
import math
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.backend import Refused, Request, Submission
from sisyphus.backend.values import Rqmt
from sisyphus.base import notices, units
from sisyphus.base.errors import UserError
from sisyphus.engines import sizes
from sisyphus.engines.batch import requests
from sisyphus.engines.batch.requests import cpu_count, joined
from sisyphus.engines.partitions import Partition
from sisyphus.engines.slurm import sbatch_args

# Requirements that become the option of the same name.
_PASSED_ON = (
    *("partition", "account", "qos", "nodelist", "exclude", "begin", "deadline"),
    *("mail_user", "mail_type", "comment"),
)
_WARNING_SLACK_S = 60
_LONGEST_WARNING_S = 65535
_NOT_FOR_USERS = {
    "input": "Uphill finds its jobs in the queue by their standard input",
    "wrap": "it would replace the task",
    "test-only": "no job would be queued. To see what would be, use sis plan",
}
_FIXING_THE_SIZE = {
    **dict.fromkeys(("nodes", "ntasks", "ntasks-per-node"), "Remove it"),
    **dict.fromkeys(("gpus", "gpus-per-task"), "Use --gpus-per-node"),
}
_OF_THE_FIRST_JOB = ("begin", "deadline", "dependency", "requeue")


def node_count(rqmt: Mapping[str, Any]) -> int:
    return max(units.node_count(dict(rqmt)), int(rqmt.get("multi_node_slots") or 1))


def worker_count(rqmt: Mapping[str, Any]) -> int:
    return node_count(rqmt) + units.spare_count(dict(rqmt))


def may_requeue(rqmt: Rqmt) -> bool:
    return rqmt.get("requeue") is not False and checked(rqmt).get("requeue") is not False


def minutes(rqmt: Mapping[str, Any]) -> int:
    return max(1, int(rqmt["time"] * 60 + 1e-6))  # 0 would mean no limit


def checked(rqmt: Rqmt) -> Rqmt:
    """A copy in one form, which has the values that `sbatch_args` override."""
    if rqmt.get("comment"):
        rqmt = rqmt | {"comment": str(rqmt["comment"])}
    rqmt = requests.checked(rqmt, "sbatch", (*_PASSED_ON, "gpu_bind", "gpu_type", "gpu_name"))
    return sbatch_args.followed(rqmt, worker_count(rqmt)) if "sbatch_args" in rqmt else rqmt


def resource_options(rqmt: Rqmt, memory_option: str | None) -> list[str]:
    nodes = worker_count(rqmt)
    own = sbatch_args.effective(sbatch_args.of(rqmt), rqmt)
    is_elastic = rqmt.get("min_nodes") is not None
    if is_elastic:  # one task a node is the default. With --ntasks-per-node, Slurm 22.05 would give only the fewest
        options = [f"--nodes={units.min_node_count(rqmt)}-{nodes}"]
    else:
        options = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]
    if not sbatch_args.last(own, *sbatch_args.CPU):
        options.append(f"--cpus-per-task={cpu_count(rqmt)}")
    if memory_option is not None and "mem" in rqmt and not sbatch_args.last(own, *sbatch_args.MEMORY):
        options.append(f"{memory_option}={max(1, math.ceil(rqmt['mem']))}G")  # 0 would mean the whole node
    if "time" in rqmt:
        options.append(f"--time={minutes(rqmt)}")
    options += _gres(rqmt, own)
    options += [f"--{key.replace('_', '-')}={joined(rqmt[key])}" for key in _PASSED_ON if rqmt.get(key)]
    if rqmt.get("mail_user") and not rqmt.get("mail_type"):
        options.append("--mail-type=END,FAIL")
    if exclusive := rqmt.get("exclusive"):
        options.append(f"--exclusive={exclusive}" if isinstance(exclusive, str) else "--exclusive")
    if isinstance(rqmt.get("requeue"), bool):
        options.append("--requeue" if rqmt["requeue"] else "--no-requeue")
    if units.spare_count(rqmt) or is_elastic:
        options.append("--no-kill")
    return [*options, "--export=ALL", *sbatch_args.without(own, ["gres"])]


def _gres(rqmt: Rqmt, own: list[sbatch_args.Option]) -> list[str]:
    """Only the last --gres counts, so one that asks for scratch space would take the GPUs away."""
    given = [option for name in sbatch_args.GPU if (option := sbatch_args.last(own, name))]
    resources = [option.value for option in given if option.name == "gres"]
    if rqmt.get("gpu") and not any(map(sbatch_args.gpus_in, given)):
        gpus = ":".join(filter(None, ["gpu", rqmt.get("gpu_name"), str(rqmt["gpu"])]))
        resources = [gpus, *(one for one in resources if one.lower() != "none")]
    return [f"--gres={','.join(resources)}"] if resources else []


def place(
    table: Sequence[Partition], request: Request, site_limits: requests.SiteLimits, env: Mapping[str, str]
) -> Rqmt:
    """`env` is what sbatch will see."""
    by_variable = ["time", "gpu", "exclusive", "clusters", *([] if table else ["partition"])]
    given = sbatch_args.with_variables(dict(request.resources), env, by_variable)
    rqmt = checked(given)
    pinned: Rqmt = {key: rqmt[key] for key in ("time", "mem") if key in rqmt and rqmt[key] != given.get(key)}
    chosen, rqmt = requests.place(table, request, rqmt, {**request.asked, **pinned}, worker_count(rqmt), site_limits)
    before, rqmt = rqmt, with_partitions(rqmt, chosen, outranking=sbatch_args.of(given))
    _warn_of_lowered(request, before, rqmt)
    rqmt = _fitted_to_task(rqmt, request.id_count)
    if rqmt.get("gpu_type") and not rqmt.get("gpu_name") and not (chosen and all(one.gpu_type for one in chosen)):
        rqmt["gpu_name"] = rqmt["gpu_type"]  # no partition stands for the type, so Slurm has to pick the GPUs
    if request.warning_s is not None:  # it recovers
        rqmt = {"requeue": True} | rqmt
    return checked(sbatch_args.with_variables(rqmt, env, ["requeue"]))


def with_partitions(rqmt: Rqmt, chosen: Sequence[Partition], outranking: Sequence[sbatch_args.Option] = ()) -> Rqmt:
    """`outranking` are the task's own options, of which some have become requirements by now."""
    names = {option.name for option in outranking} | ({"comment"} & rqmt.keys())
    chosen = [
        dataclasses.replace(
            one, sbatch_args=sbatch_args.without(sbatch_args.of({"sbatch_args": one.sbatch_args}), names)
        )
        for one in chosen
    ]
    return checked(requests.with_partitions(rqmt, chosen, "sbatch_args"))


def _warn_of_lowered(request: Request, before: Rqmt, after: Rqmt) -> None:
    """A partition's options are meant to override the engine's defaults, but a task's own wish may be a need."""
    for key in ("cpu", "mem", "gpu", "time"):
        gets = units.amount(after, key) if key in after else math.inf
        if key in before and gets < units.amount(before, key) and gets < (own := units.amount(request.own, key)):
            partition = requests.partition_names(after)[0]
            message = (
                f"{request.job} asks for {key}={own:g}, but the sbatch_args of partition {partition} lower that to "
                f"{gets:g}, as for any task like it. Remove the option there, or override it in the task's sbatch_args."
            )
            notices.warn(f"{key} lowered by {partition}", message, where="")


def _fitted_to_task(rqmt: Rqmt, id_count: int) -> Rqmt:
    """Refuses the options that no bookkeeping could follow."""
    options, workers = sbatch_args.of(rqmt), worker_count(rqmt)
    why = ""
    for option in filter(None, (sbatch_args.last(options, one.name) for one in options)):
        if option.name in _FIXING_THE_SIZE and rqmt.get("min_nodes") is not None:
            why = f"with min_nodes the number of nodes varies. {_FIXING_THE_SIZE[option.name]}"
        elif option.name == "nodes" and option.value not in (str(workers), f"{workers}-{workers}"):
            why = f"the task is to run on {workers}. Set rqmt['nodes'] instead"
        elif option.name == "chdir" and not _is_setup(option.value):
            why = "a worker must start in the setup's folder. Remove it"
        elif option.name == "array" and not re.fullmatch(rf"1-{id_count}(:1)?(%\d+)?", option.value):
            why = f"the task has the ids 1-{id_count}. Remove it, or add only a limit to them, such as %4"
        elif option.name in _NOT_FOR_USERS and option.value != os.devnull:
            why = f"{_NOT_FOR_USERS[option.name]}. Remove it"
        if why:
            raise Refused(f"sbatch_args has {' '.join(option.words)}, but {why}.")
    dropped = ["input"] if array_limit(rqmt) else ["input", "array"]
    return rqmt | {"sbatch_args": sbatch_args.without(options, dropped)} if options else rqmt


def within(request: Request, rqmt: Rqmt, nodes: Collection[str]) -> Rqmt:
    """For an elastic task, whose partitions have these nodes, if Slurm has named any.

    Slurm would wait for each host of a --nodelist, so the others are excluded instead.
    """
    if int(rqmt.get("multi_node_slots") or 1) > 1:
        raise Refused("it has multi_node_slots beside min_nodes, but those slots cannot vary. Use nodes instead.")
    rqmt = sbatch_args.with_exclude_as_key(rqmt)
    options, only = sbatch_args.of(rqmt), requests.hosts_in(rqmt.get("nodelist"))
    if (option := sbatch_args.last(options, "nodelist")) and "/" in option.value:
        raise Refused(f"sbatch_args has {' '.join(option.words)}, but with min_nodes that must name hosts, not a file.")
    if only and not nodes:
        raise UserError("sinfo names no node of the task's partition, so its nodelist cannot be kept. Check both.")
    if unknown := ", ".join(sorted(set(only) - set(nodes))):
        raise Refused(f"its nodelist has {unknown}, but its partition does not. Correct one of them.")
    excluded = {*requests.hosts_in(rqmt.get("exclude")), *(set(nodes) - set(only) if only else ())}
    if only:
        rqmt = {key: value for key, value in rqmt.items() if key != "nodelist"}
        rqmt |= {"exclude": sorted(excluded), "sbatch_args": sbatch_args.without(options, ["nodelist"])}
    if nodes:
        found, least = len(set(nodes) - excluded), units.min_node_count(rqmt)
        if found < least:
            raise Refused(f"it needs min_nodes={least}, but may use only {found} of Slurm's nodes. Ask for less.")
        sizes.warn_if_always_short(request, found, "its partition")
    return rqmt


def for_joining(rqmt: Rqmt) -> Rqmt:
    """Without what would hold it back or bring it back, and without mail about an end that is none."""
    rqmt = {key: value for key, value in rqmt.items() if key not in ("mail_user", "mail_type")}
    return rqmt | {"sbatch_args": sbatch_args.without(sbatch_args.of(rqmt), _OF_THE_FIRST_JOB)}


def array_limit(rqmt: Mapping[str, Any]) -> str:
    """How many of its ids may run at once, if the user says."""
    option = sbatch_args.last(sbatch_args.of(rqmt), "array")
    return "" if option is None else option.value.partition("%")[2]


def _is_setup(folder: str) -> bool:
    return os.path.realpath(os.path.join(gs.BASE_DIR, folder)) == os.path.realpath(gs.BASE_DIR)


def warn_of_unused_gpu_mem(table: Sequence[Partition], request: Request, rqmt: Rqmt) -> None:
    names = requests.partition_names(rqmt)
    if rqmt.get("gpu") and rqmt.get("gpu_mem") and not any(one.gpu_mem for one in table if one.name in names):
        cause = f"partition {names[0]} is declared without it" if table else "SlurmEngine has no table of partitions"
        message = (
            f"gpu_mem={rqmt['gpu_mem']} of {request.job} has no effect, nor that of any task like it: {cause}, "
            "and Slurm does not know how large a GPU is. Give each Partition its gpu_mem; "
            "`sis init --slurm` drafts the table."
        )
        notices.warn("unused gpu_mem", message, where="")


def warning_options(submission: Submission) -> list[str]:
    """Slurm sends the signal to every process of every step, and URG harms none."""
    warning_s, resources = submission.warning_s, submission.resources
    if not warning_s or sbatch_args.last(sbatch_args.of(resources), "signal"):
        return []
    if warning_s + _WARNING_SLACK_S > resources.get("time", math.inf) * 3600:
        return []  # it could reach so short a job as it starts. Without it, the worker keeps the time itself
    return [f"--signal=URG@{min(math.ceil(warning_s), _LONGEST_WARNING_S)}"]
