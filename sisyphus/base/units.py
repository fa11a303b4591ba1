"""Numbers as users give them, and how much is accepted. docs/reference/limits.md states those figures."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

from sisyphus.base.errors import BadValue

MOST_HOSTS = 100_000  # in a list or a file
LONGEST_HOST_NAME = 255
MOST_IN_A_COUNT = 100_000  # nodes, processes, jobs of a chain, tasks of a job
MOST_TASK_IDS = 1_000_000
LARGEST_TEXT_FILE = 16 << 20
LONGEST_LOG_LINE = 1 << 20
LONGEST_LOG_TAIL = 16 << 20
_GIGABYTES = {"K": 1024**-2, "M": 1024**-1, "G": 1, "T": 1024}
_LARGEST_AMOUNT = 1e15  # in bytes or seconds, it is still a finite number


def is_numpy_scalar(value: Any) -> bool:
    return any(base.__name__ == "generic" and base.__module__ == "numpy" for base in type(value).__mro__)


def from_numpy(value: Any) -> Any:
    """The Python number for one of NumPy's, so that it can be recorded. Any other value as it is."""
    if type(value).__module__ != "numpy" or not is_numpy_scalar(value):
        return value
    if value.dtype.kind == "b":
        return bool(value)
    if value.dtype.kind == "m":  # a timedelta64 counts as Integral, but has a unit
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    return complex(value) if isinstance(value, numbers.Complex) else value


def gigabytes(mem: Any) -> float:
    factor = _GIGABYTES.get(mem[-1:]) if isinstance(mem, str) else None
    number = number_in(mem if factor is None else mem[:-1])
    if number is None:
        raise BadValue(f'mem={mem!r} is not an amount of memory. Give gigabytes, as in 4, "4G" or "512M".')
    return number * (factor or 1)


def hours(time: Any) -> float:
    parts = time.split(":") if isinstance(time, str) else [time]
    numbers = [number for number in map(number_in, parts) if number is not None]
    total = float(sum(number / 60**place for place, number in enumerate(numbers[:3])))
    if len(parts) not in (1, 3) or len(numbers) != len(parts) or math.isnan(total):
        raise BadValue(f'time={time!r} is not a duration. Give hours, as in 1.5, or "H:M:S", as in "1:30:00".')
    return total


def number_in(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return None if math.isnan(number) else number


def normalised(rqmt: dict[str, Any]) -> dict[str, Any]:
    """Converts `mem` and `time` in place, and NumPy's numbers to Python's."""
    rqmt.update({key: from_numpy(value) for key, value in rqmt.items()})
    for key, convert in (("mem", gigabytes), ("time", hours)):
        if key in rqmt:
            rqmt[key] = convert(rqmt[key])
    return rqmt


def node_count(rqmt: dict[str, Any]) -> int:
    return count(rqmt, "nodes", "nodes", least=1)


def min_node_count(rqmt: dict[str, Any]) -> int:
    """All of its nodes, unless it is elastic."""
    nodes = node_count(rqmt)
    return nodes if rqmt.get("min_nodes") is None else min(count(rqmt, "min_nodes", "nodes", least=1), nodes)


def spare_count(rqmt: dict[str, Any]) -> int:
    return count(rqmt, "spare_nodes", "nodes", least=0)


def count(rqmt: dict[str, Any], key: str, unit: str, least: int) -> int:
    number = from_numpy(rqmt.get(key))
    if number is None:
        return least
    if isinstance(number, bool) or not isinstance(number, int | float) or number < least or number % 1:
        raise BadValue(f"{key}={number!r} is not a number of {unit}. Give a whole number from {least} up.")
    if number > MOST_IN_A_COUNT:
        raise BadValue(f"{key}={number!r} is more than the limit of {MOST_IN_A_COUNT} {unit}. Ask for fewer.")
    return int(number)


def amount(rqmt: Mapping[str, Any], key: str) -> float:
    number = number_in(rqmt.get(key) or 0)
    if number is None or not 0 <= number < _LARGEST_AMOUNT or (key == "gpu" and number % 1):
        wanted = "whole number" if key == "gpu" else "number"
        raise BadValue(f"{key}={rqmt[key]!r} is not an amount. Give a {wanted} from 0 up.")
    return number


def port_range(setting: object) -> range | None:
    if setting is None:
        return None
    ends = setting.split("-") if isinstance(setting, str) else setting
    if isinstance(setting, range):
        ends = [setting.start, setting.stop - 1]
    if isinstance(ends, list | tuple) and len(ends) == 2 and all(str(end).strip().isdecimal() for end in ends):
        first, last = map(int, ends)
        if 0 < first <= last - 2 and last < 65536:
            return range(first, last + 1)
    raise BadValue(
        f"MASTER_PORT_RANGE = {setting!r} is not a range of at least 3 ports. "
        "Give the first and the last, as in (29500, 29599)."
    )
