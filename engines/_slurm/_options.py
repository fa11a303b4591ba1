"""From requirements to the options of sbatch."""

import math
import re
import shlex
from collections.abc import Iterable, Sequence
from typing import Any

from sisyphus import _units
from sisyphus.engine import _Refused
from sisyphus.rendezvous._hostlist import expand_hosts
from sisyphus.store._records import Rqmt

# Requirements that become the option of the same name.
_PASSED_ON = ("partition", "account", "qos", "nodelist", "exclude", "begin", "deadline", "mail_user", "mail_type")
_OPTION_AND_VALUE = re.compile(r"(--?[\w-]+)\s+(.*)")


def node_count(rqmt: Rqmt) -> int:
    return max(_units.node_count(rqmt), int(rqmt.get("multi_node_slots") or 1))


def worker_count(rqmt: Rqmt) -> int:
    return node_count(rqmt) + _units.spare_count(rqmt)


def chain_length(rqmt: Rqmt) -> int:
    return _units.count(rqmt, "chain", "jobs", least=1)


def may_requeue(rqmt: Rqmt) -> bool:
    return rqmt.get("requeue") is not False and "--no-requeue" not in words(rqmt.get("sbatch_args"))


def hosts_in(value: Any) -> list[str]:
    return expand_hosts(joined(value)) if value else []


def excluded(rqmt: Rqmt) -> list[str]:
    return [joined(rqmt[key]) for key in ("exclude", "avoid") if rqmt.get(key)]


def cpu_count(rqmt: Rqmt) -> int:
    return max(1, math.ceil(_units.amount(rqmt, "cpu")))


def minutes(rqmt: Rqmt) -> int:
    return max(1, int(rqmt["time"] * 60 + 1e-6))  # 0 would mean no limit


def checked(rqmt: Rqmt) -> Rqmt:
    """A copy in one form, with the partition and the comment taken out of `sbatch_args`."""
    for key in ("cpu", "mem", "time"):
        _units.amount(rqmt, key)
    chain_length(rqmt)
    rqmt = dict(rqmt)
    if "gpu" in rqmt:
        rqmt["gpu"] = int(_units.amount(rqmt, "gpu"))
    if "sbatch_args" in rqmt:
        args = words(rqmt["sbatch_args"])
        taken = {"partition": "-p", "comment": None} | ({"exclude": "-x"} if rqmt.get("avoid") else {})
        for key, short in taken.items():
            args, value = _take(args, f"--{key}", short)
            if value is not None:
                rqmt[key] = value
        rqmt["sbatch_args"] = args
    for key in (*_PASSED_ON, "comment", "gpu_bind", "gpu_type", "gpu_name", "sbatch_args"):
        if re.search(r"[\n\r\0]", joined(rqmt.get(key) or "")):
            raise _Refused(f"{key}={rqmt[key]!r} holds a line break, which no option of sbatch can. Remove it.")
    return rqmt


def words(args: Any) -> list[str]:
    if isinstance(args, str):
        try:
            return shlex.split(args)
        except ValueError as error:
            raise _Refused(f"sbatch_args={args!r} cannot be split: {error}. Give a list of strings.") from None
    matches = [(arg, _OPTION_AND_VALUE.fullmatch(arg)) for arg in map(str, args or ())]  # such as ["-p gpu"]
    return [word for arg, match in matches for word in ([match[1], match[2]] if match else [arg])]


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


def joined(value: Any) -> str:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return ",".join(sorted(map(str, value)) if isinstance(value, set | frozenset) else map(str, value))
    return value.isoformat(timespec="seconds") if hasattr(value, "timestamp") else str(value)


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
    return [*options, "--export=ALL", *words(rqmt.get("sbatch_args"))]
