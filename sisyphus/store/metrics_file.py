"""The metrics that a training script logs: one JSON object per line, only ever appended.

A restart repeats steps. So a value replaces the earlier ones of its name from its step on, and a line with
`rewind` takes back everything after that step.
"""

import math
import os
import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from sisyphus import global_constants as names
from sisyphus.base import filesystem, versioned_json

NAME = "metrics.jsonl"  # under output/

_LINES_FOR_LATEST = 200


class Point(NamedTuple):
    step: int
    value: float
    time: float


def file_of(job_folder: str) -> str:
    return f"{job_folder}/{names.JOB_OUTPUT}/{NAME}"


def append(path: str, step: int, values: Mapping[str, float]) -> None:
    # JSON has no NaN
    portable = {name: value if math.isfinite(value) else str(value) for name, value in values.items()}
    _append(path, {"step": step, "time": round(time.time(), 3), "values": portable})


def rewind(path: str, step: int) -> None:
    """The training goes on from the state after `step`."""
    if filesystem.is_visible(path):
        _append(path, {"rewind": step})


def _append(path: str, record: dict[str, Any]) -> None:
    with open(filesystem.open_for_append(path), "ab") as file:
        line = versioned_json.encode(record)
        file.write(b"\n" + line if _ends_in_mid_line(path) else line)


def _ends_in_mid_line(path: str) -> bool:
    with open(path, "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
        return file.read(1) not in (b"", b"\n")


def curves(path: str) -> dict[str, list[Point]]:
    """By name, in the order of steps. Empty if nothing was logged."""
    if not filesystem.is_visible(path):
        return {}
    with open(path, "rb") as file:
        return _replay(file, path)


def latest(path: str) -> dict[str, Point]:
    """Reads only the end of the file, so it may miss a name that was last logged long ago."""
    lines = filesystem.tail(path, _LINES_FOR_LATEST).encode().splitlines() if filesystem.is_visible(path) else []
    with versioned_json.passing_over_newer():
        return {name: points[-1] for name, points in _replay(lines, path).items()}
    return {}


def _replay(lines: Iterable[bytes], source: str) -> dict[str, list[Point]]:
    found: dict[str, list[Point]] = {}
    for line in lines:
        record = versioned_json.decode(line, _parse, source)
        if isinstance(record, int):
            for points in found.values():
                _drop_from(points, record + 1)
        elif record is not None:
            for name, point in record.items():
                _drop_from(found.setdefault(name, []), point.step)
                found[name].append(point)
    return {name: points for name, points in found.items() if points}


def _parse(record: dict[str, Any]) -> int | dict[str, Point]:
    if "rewind" in record:
        return int(record["rewind"])
    step, at = int(record["step"]), float(record["time"])
    return {name: Point(step, float(value), at) for name, value in dict(record["values"]).items()}


def _drop_from(points: list[Point], step: int) -> None:
    while points and points[-1].step >= step:
        points.pop()
