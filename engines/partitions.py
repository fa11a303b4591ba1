"""A cluster's partitions, the file in which a site shares them, and the choice of one for a task."""

import dataclasses
import difflib
import functools
import math
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sisyphus.backend import Refused
from sisyphus.backend.values import Rqmt
from sisyphus.base import units
from sisyphus.base.errors import BadValue, UserError
from sisyphus.base.filesystem import read_handwritten

_LIMITS = {"time": "max_time", "mem": "max_mem"}  # what is raised after a task ran out, and may be capped instead


@dataclasses.dataclass(frozen=True)
class Partition:
    """What a partition offers, and what its tasks need. A limit that is left out does not apply."""

    __module__ = "sisyphus.engines"

    name: str
    _: dataclasses.KW_ONLY
    gpus_per_node: int | None = None
    gpu_mem: float | str | None = None  # gigabytes on each GPU
    gpu_type: str | None = None
    cpus_per_gpu: int | None = None  # a task gets at least this many
    max_time: float | str | None = None  # hours
    max_mem: float | str | None = None  # gigabytes on each node
    max_nodes: int | None = None
    exclusive: bool = False
    account: str | None = None
    qos: str | None = None
    env: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    sbatch_args: Sequence[str] | str = ()
    qsub_args: Sequence[str] | str = ()

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or len(self.name.replace(",", " ").split()) != 1:
            raise BadValue(f"{self.name!r} is not the name of one partition. Declare each partition by itself.")
        for field, convert in (("gpu_mem", units.gigabytes), ("max_mem", units.gigabytes), ("max_time", _hours)):
            if getattr(self, field) is not None:
                try:
                    object.__setattr__(self, field, convert(getattr(self, field)))
                except BadValue as error:
                    raise BadValue(f"Partition {self.name!r}, {field}: {error}") from None
        for fields, kinds, wanted in (
            (("gpus_per_node", "cpus_per_gpu", "max_nodes"), (int, type(None)), "a whole number"),
            (("gpu_type", "account", "qos"), (str, type(None)), "a string"),
            (("exclusive",), (bool,), "true or false"),
            (("env",), (dict,), "a table of variables"),
            (("sbatch_args", "qsub_args"), (list, tuple, str), "a list of strings"),
        ):
            for field in fields:
                value = getattr(self, field)
                if type(value) not in kinds and not (field == "env" and isinstance(value, Mapping)):
                    raise BadValue(f"Partition {self.name!r} has {field}={value!r}. Give {wanted}.")

        self._check_values()

    def _check_values(self) -> None:
        for field in ("gpus_per_node", "gpu_mem", "cpus_per_gpu", "max_time", "max_mem", "max_nodes"):
            value = getattr(self, field)
            if value is not None and (value < 0 or (value == 0 and field.startswith("max_"))):
                raise BadValue(f"Partition {self.name!r} has {field}={value:g}. Give more than 0, or leave it out.")
        for key, value in self.env.items():
            if not isinstance(key, str) or not key or "=" in key or isinstance(value, Mapping | list):
                raise BadValue(f"Partition {self.name!r} has {key!r}: {value!r} in env. Give names with plain values.")


def has_gpus(partition: Partition) -> bool:
    return partition.gpus_per_node != 0 and bool(partition.gpus_per_node or partition.gpu_mem or partition.gpu_type)


def limit_of(partition: Partition, key: str) -> float:
    """The most `time` or `mem` that a task can have there."""
    return float(getattr(partition, _LIMITS[key]) or math.inf)


def _hours(time: Any) -> float:
    """Also as Slurm prints it: 7-00:00:00."""
    match = re.fullmatch(r"(\d{1,9})-(\d+:\d+:\d+)", time) if isinstance(time, str) else None
    return units.hours(time) if match is None else 24 * int(match[1]) + units.hours(match[2])


def choose(
    table: Sequence[Partition], names: Sequence[str], rqmt: Rqmt, nodes: int, may_cap: Mapping[str, float]
) -> tuple[list[Partition], Rqmt]:
    """The partitions to submit to, and the request as they can take it.

    `names` are the user's choice, if any. `may_cap` has, for keys that may be lowered to fit, the least they may be.
    """
    declared = {partition.name: partition for partition in table}
    wants_gpus = bool(rqmt.get("gpu"))
    if names:
        candidates = [declared.get(name) or Partition(name) for name in names]
    else:
        candidates = [partition for partition in table if wants_gpus or not has_gpus(partition)] or list(table)

    def objections(partition: Partition, request: Rqmt) -> list[str]:
        if partition.name not in declared:
            return []
        return list(_objections(partition, request, nodes, any(one.gpu_type for one in table)))

    fitting = [partition for partition in candidates if not objections(partition, rqmt)]
    if fitting:
        return fitting if names else fitting[:1], rqmt
    least = rqmt | {key: min(value, rqmt[key]) for key, value in may_cap.items() if key in rqmt}
    nearly = [partition for partition in candidates if not objections(partition, least)]
    if nearly:
        best = max(nearly, key=lambda one: [min(limit_of(one, key), rqmt.get(key, 0)) for key in _LIMITS])
        return [best], rqmt | {key: min(rqmt[key], limit_of(best, key)) for key in _LIMITS if key in rqmt}
    reasons = {partition.name: objections(partition, rqmt) for partition in candidates}
    lines = [f"  {p.name}: {'; '.join(reasons.get(p.name) or ['it is kept for tasks with GPUs'])}" for p in table]
    lines = [line for line, partition in zip(lines, table, strict=True) if not names or partition.name in names]
    only_time = any(not objections(partition, rqmt | {"time": 0}) for partition in candidates)
    remedy = (
        "Ask for less time, or let the task resume." if only_time else "Ask for less, or declare a partition that fits."
    )
    raise Refused("\n".join(["no partition fits.", *lines, remedy]))


def _objections(partition: Partition, rqmt: Rqmt, nodes: int, types_declared: bool) -> Iterator[str]:
    gpus = rqmt.get("gpu") or 0
    if gpus and not has_gpus(partition):
        yield "it has no GPUs"
    elif gpus:
        if partition.gpus_per_node is not None and gpus > partition.gpus_per_node:
            yield f"gpu={gpus} is more than its {partition.gpus_per_node} per node"
        gpu_mem = _gpu_mem(rqmt)
        if partition.gpu_mem is not None and gpu_mem > float(partition.gpu_mem):
            yield f"gpu_mem={gpu_mem:g} is more than its {partition.gpu_mem:g} GB"
        wanted = rqmt.get("gpu_type")
        if wanted and types_declared and str(wanted).lower() != (partition.gpu_type or "").lower():
            yield f"gpu_type={wanted!r} is not its {partition.gpu_type!r}"
    if partition.max_nodes is not None and nodes > partition.max_nodes:
        yield f"nodes={nodes} is more than its {partition.max_nodes}"
    for key, unit in (("time", "h"), ("mem", "GB")):
        if rqmt.get(key, 0) > limit_of(partition, key):
            yield f"{key}={rqmt[key]:g} is more than its {_LIMITS[key]} of {limit_of(partition, key):g} {unit}"


def _gpu_mem(rqmt: Rqmt) -> float:
    try:
        return units.gigabytes(rqmt.get("gpu_mem") or 0)
    except BadValue as error:
        raise Refused(f"gpu_{error}") from None


# The cluster file

VARIABLE = "UPHILL_CLUSTER"

_FORM = 'Write each partition as a [[partition]] table with a name, as in name = "gpu".'


@functools.cache
def read_partitions(path: str) -> tuple[Partition, ...]:
    try:
        return tuple(map(_partition, _tables(_parse(path))))
    except OSError as error:
        raise UserError(
            f"The cluster file {path} cannot be read: {error.strerror}. "
            f"Correct {VARIABLE}, or partitions= in settings.py."
        ) from None
    except ValueError as error:
        raise UserError(f"The cluster file {path} is not valid: {error}") from None


def _parse(path: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    text = "\n".join(map(_with_lower_case_heading, read_handwritten(path).split("\n")))
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise BadValue(f"its brackets are nested too deeply. {_FORM}") from None
    except tomllib.TOMLDecodeError as error:
        hint = ". It holds non-breaking spaces: replace them with plain ones." if "\xa0" in text else ""
        raise BadValue(f"{error}{hint}") from None
    if "\ufffd" in repr(document):
        raise BadValue("one of its values is not UTF-8. Save the file in that encoding.")
    return document


def _with_lower_case_heading(line: str) -> str:
    """TOML keeps no order between headings in different cases, and the order decides."""
    word = line.lstrip(" \t[")[: len("partitions")]
    is_heading = line.lstrip().startswith("[") and word.lower().startswith("partition")
    return line.replace(word, word.lower(), 1) if is_heading else line


def _tables(document: dict[str, Any]) -> list[dict[str, Any]]:
    tables: list[dict[str, Any]] = []
    for key, value in document.items():
        if key.lower() not in ("partition", "partitions"):
            raise BadValue(f"it has the unknown entry {key!r}. {_FORM}")
        if isinstance(value, dict):  # [partition.NAME]
            value = [{"name": name, **table} if isinstance(table, dict) else table for name, table in value.items()]  # noqa: PLW2901
        if not isinstance(value, list) or not all(isinstance(table, dict) for table in value):
            raise BadValue(f"{key!r} holds something other than partitions. {_FORM}")
        tables += value
    if not tables:
        raise BadValue(f"it declares no partition. {_FORM}")
    return tables


def _partition(table: dict[str, Any]) -> Partition:
    keys = [key.lower().replace("-", "_") for key in table]
    if twice := [key for key, count in Counter(keys).items() if count > 1]:
        raise BadValue(f"a partition has the key {twice[0]!r} in two spellings. Keep one.")
    table = dict(zip(keys, table.values(), strict=True))
    known = [field.name for field in dataclasses.fields(Partition)]
    if "name" not in table:
        raise BadValue(f"a partition has no name. {_FORM}")
    for key in table.keys() - known:
        near = difflib.get_close_matches(key, known, n=1)
        hint = f"Did you mean {near[0]}?" if near else f"The keys are: {', '.join(known)}."
        raise BadValue(f"partition {table['name']!r} has the unknown key {key!r}. {hint}")
    return Partition(**table)
