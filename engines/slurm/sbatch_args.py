"""Reads a user's own options as sbatch does, so that the requirements say what the job really gets."""

import math
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from sisyphus.backend.values import Rqmt
from sisyphus.engines.batch.requests import cpu_count, words

# Of each group sbatch takes only one.
CPU = ("cpus-per-task", "cpus-per-gpu")
MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
GPU = ("gres", "gpus", "gpus-per-node", "gpus-per-task")

_SHORT = {
    "a": "array",
    "b": "begin",
    "c": "cpus-per-task",
    "d": "dependency",
    "D": "chdir",
    "G": "gpus",
    "i": "input",
    "J": "job-name",
    "M": "clusters",
    "n": "ntasks",
    "N": "nodes",
    "p": "partition",
    "t": "time",
    "w": "nodelist",
    "x": "exclude",
}
_WITH_VALUE = {*_SHORT.values(), *CPU, *MEMORY, *GPU, "comment", "deadline", "ntasks-per-node", "signal", "wrap"}
_KNOWN = {*_WITH_VALUE, "exclusive", "requeue", "no-requeue", "test-only"}
_SHORT_OPTION = re.compile(r"(-[HOQsvW]*)([A-Za-z])(.*)", re.DOTALL)  # behind any that take no value
_GPUS_IN_GRES = re.compile(r"(?:^|,)(?:gres[:/])?gpu(?::[^:,]*?)??(?::(\d{1,9}))?(?=,|$)")
_GPU_COUNTS = re.compile(r"(?:^|[:,])(\d{1,9})(?=,|$)")
_GIGABYTES = {"K": 1024**-2, "": 1024**-1, "M": 1024**-1, "G": 1, "T": 1024}

# The options that have a variable, by the requirement whose own option would outrank it.
_VARIABLES = {
    "partition": {"SBATCH_PARTITION": "partition"},
    "time": {"SBATCH_TIMELIMIT": "time"},
    "exclusive": {"SBATCH_EXCLUSIVE": "exclusive"},
    "requeue": {"SBATCH_NO_REQUEUE": "no-requeue", "SBATCH_REQUEUE": "requeue"},
    "clusters": {"SBATCH_CLUSTERS": "clusters"},
    "gpu": {f"SBATCH_{name.upper().replace('-', '_')}": name for name in GPU},
}


class Option(NamedTuple):
    name: str  # the long one; empty if it is none of our concern
    value: str
    words: list[str]  # as they were given


def of(rqmt: Mapping[str, Any]) -> list[Option]:
    return list(parse(words(rqmt.get("sbatch_args"), "sbatch_args")))


def parse(args: Iterable[str]) -> Iterator[Option]:
    remaining = iter(args)
    for arg in remaining:
        name, value, has_value = "", "", True
        if arg.startswith("--"):
            given, equals, value = arg[2:].partition("=")
            meant = [given] if given in _KNOWN else [one for one in _KNOWN if one.startswith(given)]
            name, has_value = meant[0] if len(meant) == 1 else "", bool(equals)
        elif (short := _SHORT_OPTION.fullmatch(arg)) and short[2] in _SHORT:
            if short[1] != "-":
                yield Option("", "", [short[1]])
            name, value, has_value = _SHORT[short[2]], short[3], bool(short[3])
            arg = f"-{short[2]}{value}"  # noqa: PLW2901
        if name not in _WITH_VALUE or has_value:
            yield Option(name, value, [arg])
        elif (following := next(remaining, None)) is not None:
            yield Option(name, following, [arg, following])
        else:
            yield Option("", "", [arg])  # for sbatch to complain about


def last(options: Iterable[Option], *names: str) -> Option | None:
    return next((option for option in reversed(list(options)) if option.name in names), None)


def without(options: Iterable[Option], names: Container[str] = ()) -> list[str]:
    return [word for option in options if not option.name or option.name not in names for word in option.words]


def with_variables(rqmt: Rqmt, env: Mapping[str, str], keys: Iterable[str]) -> Rqmt:
    """Spells out the SBATCH_* variables that would apply, for the records and for a worker that lacks them."""
    given = {"gpu" if option.name in GPU else option.name.removeprefix("no-") for option in of(rqmt)}
    args = []
    for key in keys:
        if key in given or rqmt.get(key) or rqmt.get(key) is False:
            continue
        for variable, name in _VARIABLES[key].items():
            if name.endswith("requeue") and variable in env:  # whatever its value
                args.append(f"--{name}")
            elif env.get(variable) or (name == "exclusive" and variable in env):
                args.append(f"--{name}={env[variable]}".removesuffix("="))
    return rqmt | {"sbatch_args": [*args, *without(of(rqmt))]} if args else rqmt


def followed(rqmt: Rqmt, nodes: int) -> Rqmt:
    """With the values that `sbatch_args` give. One that we cannot read is left to sbatch, which will refuse it."""
    options, rqmt = of(rqmt), dict(rqmt)
    taken = set()  # those that we may have to change, and so pass on ourselves
    for key in ("partition", "comment"):
        if option := last(options, key):
            rqmt[key] = option.value
            taken.add(key)
    if (option := last(options, "time")) and (minutes := _minutes(option.value)) is not None:
        if minutes:
            rqmt["time"] = minutes / 60
            taken.add("time")
        else:
            rqmt.pop("time", None)
    if (option := last(options, "nodelist")) and "/" not in option.value:  # or it names a file
        rqmt["nodelist"] = option.value
    if option := last(options, "exclusive"):
        rqmt["exclusive"] = True if option.value in ("", "exclusive") else option.value
    if option := last(options, "requeue", "no-requeue"):
        rqmt["requeue"] = option.name == "requeue"
    if counts := [n for name in GPU if (one := last(options, name)) and (n := gpus_in(one, nodes)) is not None]:
        rqmt["gpu"] = max(counts)
    rqmt |= _cpu(effective(options, rqmt), rqmt)
    rqmt |= _mem(effective(options, rqmt), rqmt)
    return rqmt | {"sbatch_args": without(options, taken)}


def with_exclude_as_key(rqmt: Rqmt) -> Rqmt:
    """Only the last --exclude counts, so the user's must join the hosts that we add."""
    option = last(options := of(rqmt), "exclude")
    return rqmt | {"exclude": option.value, "sbatch_args": without(options, ["exclude"])} if option else rqmt


def effective(options: list[Option], rqmt: Rqmt) -> list[Option]:
    """Without those that sbatch would refuse: all but the last of a group, and amounts per GPU where there is none."""
    options = [one for one in options if rqmt.get("gpu") or not one.name.endswith("-per-gpu")]
    winners = {name: last(options, *group) for group in (CPU, MEMORY) for name in group}
    return [one for one in options if winners.get(one.name, one) is one]


def gpus_in(option: Option, nodes: int = 1) -> int | None:
    """On each node. None if it does not say."""
    counts = (_GPUS_IN_GRES if option.name == "gres" else _GPU_COUNTS).findall(option.value)
    if not counts:
        return None
    count = sum(int(one or 1) for one in counts)
    return math.ceil(count / nodes) if option.name == "gpus" else count


def _cpu(options: list[Option], rqmt: Rqmt) -> Rqmt:
    option = last(options, *CPU)
    if option is None or not re.fullmatch(r"\d{1,9}", option.value):
        return {}
    return {"cpu": int(option.value) * (rqmt["gpu"] if option.name == "cpus-per-gpu" else 1)}


def _mem(options: list[Option], rqmt: Rqmt) -> Rqmt:
    option = last(options, *MEMORY)
    size = option and re.fullmatch(r"(\d{1,15})(?:([KMGT])B?)?", option.value.upper())
    if not option or not size or not int(size[1]):  # 0 means all that the node has
        return {}
    times = {"mem": 1, "mem-per-cpu": cpu_count(rqmt), "mem-per-gpu": rqmt.get("gpu", 0)}[option.name]
    return {"mem": int(size[1]) * _GIGABYTES[size[2] or ""] * times}


def _minutes(text: str) -> int | None:
    """0 is no limit. Without days, the forms are M, M:S and H:M:S. With days, the hours come first."""
    if text.lower() in ("-1", "infinite", "unlimited"):
        return 0
    match = re.fullmatch(r"(?:(\d{1,9})-)?(\d{1,9}(?::\d{1,9}){0,2})", text)
    if match is None:
        return None
    parts = [int(part) for part in match[2].split(":")]
    if match[1] is None and len(parts) < 3:
        parts.insert(0, 0)
    hours, minutes, seconds = [*parts, 0, 0][:3]
    return (int(match[1] or 0) * 24 + hours) * 60 + minutes + math.ceil(seconds / 60)
