"""From requirements to the options of sbatch."""

import math

from sisyphus.base import units
from sisyphus.engines.batch import requests
from sisyphus.engines.batch.requests import cpu_count, joined
from sisyphus.engines.slurm import sbatch_args
from sisyphus.store.records import Rqmt

# Requirements that become the option of the same name.
_PASSED_ON = (
    *("partition", "account", "qos", "nodelist", "exclude", "begin", "deadline"),
    *("mail_user", "mail_type", "comment"),
)


def node_count(rqmt: Rqmt) -> int:
    return max(units.node_count(rqmt), int(rqmt.get("multi_node_slots") or 1))


def worker_count(rqmt: Rqmt) -> int:
    return node_count(rqmt) + units.spare_count(rqmt)


def may_requeue(rqmt: Rqmt) -> bool:
    return rqmt.get("requeue") is not False and checked(rqmt).get("requeue") is not False


def excluded(rqmt: Rqmt) -> list[str]:
    return [joined(rqmt[key]) for key in ("exclude", "avoid") if rqmt.get(key)]


def minutes(rqmt: Rqmt) -> int:
    return max(1, int(rqmt["time"] * 60 + 1e-6))  # 0 would mean no limit


def checked(rqmt: Rqmt) -> Rqmt:
    """A copy in one form, which has the values that `sbatch_args` override."""
    if rqmt.get("comment"):
        rqmt = rqmt | {"comment": str(rqmt["comment"])}
    rqmt = requests.checked(rqmt, "sbatch", (*_PASSED_ON, "gpu_bind", "gpu_type", "gpu_name"))
    return sbatch_args.followed(rqmt, worker_count(rqmt)) if "sbatch_args" in rqmt else rqmt


def resource_options(rqmt: Rqmt, memory_option: str | None) -> list[str]:
    nodes, rqmt = worker_count(rqmt), rqmt | {"exclude": excluded(rqmt)}
    own = sbatch_args.effective(sbatch_args.of(rqmt), rqmt)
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
    if rqmt.get("warning"):  # Slurm sends it to every process of every step, and URG harms none
        options.append(f"--signal=URG@{rqmt['warning']}")
    if units.spare_count(rqmt):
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
