"""The metrics that a training script logs: one JSON object per line, only ever appended.

A restart repeats steps. So a value replaces the earlier ones of its name from its step on, and a line with
`rewind` takes back everything after that step.
"""

import json
import math
import os
import re
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import IO, Any, NamedTuple

from sisyphus.base import filesystem, versioned_json
from sisyphus.global_constants import JOB_OUTPUT

NAME = "metrics.jsonl"  # under output/

_LINES_FOR_LATEST = 200
_BLOCK = 1 << 18
_REWIND = "rewind"
_NUMBER = re.compile(rb": [-+.\de]+(?=[,}])")


class Point(NamedTuple):
    step: int
    value: float
    time: float


def file_of(job_folder: str) -> str:
    return f"{job_folder}/{JOB_OUTPUT}/{NAME}"


def append(path: str, step: int, values: Mapping[str, float]) -> None:
    # JSON has no NaN
    portable = {name: value if math.isfinite(value) else str(value) for name, value in values.items()}
    _append(path, {"step": step, "time": round(time.time(), 3), "values": portable})


def rewind(path: str, step: int) -> None:
    """The training goes on from the state after `step`."""
    if filesystem.is_visible(path):
        _append(path, {_REWIND: step})


def _append(path: str, record: dict[str, Any]) -> None:
    with open(filesystem.open_for_append(path), "ab") as file:
        line = versioned_json.encode(record)
        file.write(b"\n" + line if _ends_in_mid_line(path) else line)


def _ends_in_mid_line(path: str) -> bool:
    with open(path, "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
        return file.read(1) not in (b"", b"\n")


def curves(path: str, names: Collection[str] | None = None) -> dict[str, list[Point]]:
    """By name, in the order of steps. Empty if nothing was logged. With `names`, no other line is parsed."""
    return Follower(path, names).curves()


class Follower:
    """For whoever asks again and again: it reads only what has been added since. Any thread may ask."""

    def __init__(self, path: str, names: Collection[str] | None = None) -> None:
        self._path, self._names = path, names
        self._lock = threading.Lock()
        self._found: dict[str, list[Point]] = {}
        self._offset = 0
        self._last_read = b""  # which tells this file from one that has taken its place

    def curves(self) -> dict[str, list[Point]]:
        if not filesystem.is_visible(self._path):
            return {}
        with self._lock, open(self._path, "rb") as file:
            file.seek(self._offset - len(self._last_read))
            if file.read(len(self._last_read)) != self._last_read:
                self._found, self._offset, self._last_read = {}, file.seek(0), b""
            for block in _blocks(file):
                _replay(self._found, _records(_lines_with(self._names, block), self._path, self._names))
                if whole := block[: block.rfind(b"\n") + 1]:  # an unfinished line is read again, which does no harm
                    self._offset, self._last_read = self._offset + len(whole), whole[-1024:]
                if whole != block:
                    break
            return {name: points.copy() for name, points in self._found.items() if points}


def latest(path: str, names: Collection[str] | None = None) -> dict[str, Point]:
    """Reads back from the end until it has all `names`. Without any it gives those of the last few lines."""
    with versioned_json.passing_over_newer():
        if not filesystem.is_visible(path):
            return {}
        if names is not None:
            return _latest_of(path, set(names))
        found: dict[str, list[Point]] = {}
        _replay(found, _records(filesystem.tail(path, _LINES_FOR_LATEST).encode().splitlines(), path))
        return {name: points[-1] for name, points in found.items() if points}
    return {}


def _latest_of(path: str, missing: set[str]) -> dict[str, Point]:
    found: dict[str, Point] = {}
    last_step = math.inf  # that no rewind has taken back
    with open(path, "rb") as file:
        for block in _blocks_from_the_end(file):
            for record in _records(reversed(_lines_with(missing, block)), path, missing):
                if isinstance(record, int):
                    last_step = min(last_step, record)
                else:
                    found |= {name: point for name, point in record.items() if point.step <= last_step}
                    missing.difference_update(found)
                if not missing:
                    return found
    return found


def logged_names(path: str) -> set[str]:
    """Of the lines that differ only in their numbers, one is parsed."""
    found: set[str] = set()
    if filesystem.is_visible(path):
        with open(path, "rb") as file, versioned_json.passing_over_newer():
            for block in _blocks(file):
                by_shape = dict(zip(_NUMBER.sub(b":", block).split(b"\n"), block.split(b"\n"), strict=True))
                found.update(*(one for one in _records(by_shape.values(), path) if isinstance(one, dict)))
    return found


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    """Of whole lines."""
    while block := file.read(_BLOCK) + file.readline():
        yield block


def _blocks_from_the_end(file: IO[bytes]) -> Iterator[bytes]:
    end, rest = file.seek(0, os.SEEK_END), b""
    while end:
        start = file.seek(max(0, end - _BLOCK))
        rest, _, block = (file.read(end - start) + rest).partition(b"\n")
        yield block
        end = start
    yield rest


def _lines_with(names: Collection[str] | None, block: bytes) -> list[bytes]:
    """And the rewinds. Searching is a hundred times quicker than parsing."""
    if names is None:
        return block.split(b"\n")
    keys = [key for name in (*names, _REWIND) if (key := json.dumps(name).encode()) in block]
    return list(filter(re.compile(b"|".join(map(re.escape, keys))).search, block.split(b"\n"))) if keys else []


def _records(
    lines: Iterable[bytes], source: str, names: Collection[str] | None = None
) -> Iterator[int | dict[str, Point]]:
    """The step of a rewind, or points by name."""

    def parse(record: dict[str, Any]) -> int | dict[str, Point]:
        if _REWIND in record:
            return int(record[_REWIND])
        step, at, values = int(record["step"]), float(record["time"]), record["values"].items()
        return {name: Point(step, float(value), at) for name, value in values if names is None or name in names}

    return (record for line in lines if (record := versioned_json.decode(line, parse, source)) is not None)


def _replay(found: dict[str, list[Point]], records: Iterable[int | dict[str, Point]]) -> None:
    for record in records:
        if isinstance(record, int):
            for points in found.values():
                _drop_from(points, record + 1)
        else:
            for name, point in record.items():
                _drop_from(points := found.setdefault(name, []), point.step)
                points.append(point)


def _drop_from(points: list[Point], step: int) -> None:
    while points and points[-1].step >= step:
        points.pop()
