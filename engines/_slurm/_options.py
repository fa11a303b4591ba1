"""From requirements to the options of sbatch."""

import math
import os
from collections.abc import Sequence

from sisyphus import _units
from sisyphus.engines._batch import _requests
from sisyphus.engines._batch._requests import cpu_count, joined, words
from sisyphus.store._records import Rqmt

# Requirements that become the option of the same name.
_PASSED_ON = ("partition", "account", "qos", "nodelist", "exclude", "begin", "deadline", "mail_user", "mail_type")


def node_count(rqmt: Rqmt) -> int:
    return max(_units.node_count(rqmt), int(rqmt.get("multi_node_slots") or 1))


def worker_count(rqmt: Rqmt) -> int:
    return node_count(rqmt) + _units.spare_count(rqmt)


def may_requeue(rqmt: Rqmt) -> bool:
    return rqmt.get("requeue") is not False and "--no-requeue" not in words(rqmt.get("sbatch_args"), "sbatch_args")


def excluded(rqmt: Rqmt) -> list[str]:
    return [joined(rqmt[key]) for key in ("exclude", "avoid") if rqmt.get(key)]


def cluster(rqmt: Rqmt) -> str | None:
    """The one that a job is sent to by name."""
    args = words(rqmt.get("sbatch_args"), "sbatch_args")
    named = _take(args, "--clusters", "-M")[1] or _take(args, "--cluster", None)[1]
    return named or os.environ.get("SBATCH_CLUSTERS") or None


def minutes(rqmt: Rqmt) -> int:
    return max(1, int(rqmt["time"] * 60 + 1e-6))  # 0 would mean no limit


def checked(rqmt: Rqmt) -> Rqmt:
    """A copy in one form, with the partition and the comment taken out of `sbatch_args`."""
    rqmt = _requests.checked(rqmt, "sbatch", (*_PASSED_ON, "comment", "gpu_bind", "gpu_type", "gpu_name"))
    if "sbatch_args" in rqmt:
        args = rqmt["sbatch_args"]
        taken = {"partition": "-p", "comment": None} | ({"exclude": "-x"} if rqmt.get("avoid") else {})
        for key, short in taken.items():
            args, value = _take(args, f"--{key}", short)
            if value is not None:
                rqmt[key] = value
        rqmt["sbatch_args"] = args
    return rqmt


def _take(args: Sequence[str], long: str, short: str | None) -> tuple[list[str], str | None]:
    """The arguments without one option, and its last value."""
    rest, value = [], None
    remaining = iter(args)
    for arg in remaining:
        if arg in (long, short):
            value = next(remaining, None)
        elif arg.startswith(f"{long}="):
            value = arg.partition("=")[2]
        elif short is not None and arg.startswith(short):
            value = arg.removeprefix(short)
        else:
            rest.append(arg)
    return rest, value


def resource_options(rqmt: Rqmt, memory_option: str | None) -> list[str]:
    nodes, rqmt = worker_count(rqmt), rqmt | {"exclude": excluded(rqmt)}
    options = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", f"--cpus-per-task={cpu_count(rqmt)}"]
    if memory_option is not None and "mem" in rqmt:
        options.append(f"{memory_option}={max(1, math.ceil(rqmt['mem']))}G")  # 0 would mean the whole node
    if "time" in rqmt:
        options.append(f"--time={minutes(rqmt)}")
    if rqmt.get("gpu"):
        options.append(":".join(filter(None, ["--gres=gpu", rqmt.get("gpu_name"), str(rqmt["gpu"])])))
    options += [f"--{key.replace('_', '-')}={joined(rqmt[key])}" for key in _PASSED_ON if rqmt.get(key)]
    if rqmt.get("mail_user") and not rqmt.get("mail_type"):
        options.append("--mail-type=END,FAIL")
    if exclusive := rqmt.get("exclusive"):
        options.append(f"--exclusive={exclusive}" if isinstance(exclusive, str) else "--exclusive")
    if isinstance(rqmt.get("requeue"), bool):
        options.append("--requeue" if rqmt["requeue"] else "--no-requeue")
    if rqmt.get("warning"):  # Slurm sends it to every process of every step, and URG harms none
        options.append(f"--signal=URG@{rqmt['warning']}")
    options += ["--no-kill"] * (_units.spare_count(rqmt) > 0)
    return [*options, "--export=ALL", *words(rqmt.get("sbatch_args"), "sbatch_args")]
