"""The metrics that a training script logs: one JSON object per line, only ever appended.

A restart repeats steps. So a value replaces the earlier ones of its name from its step on, and a line with
`rewind` takes back everything after that step.
"""

import bisect
import contextlib
import json
import math
import os
import re
import threading
import time
from array import array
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


class Curve:
    """The points of one name, in the order of steps. As columns, which take a fifth of the memory."""

    def __init__(self, steps: Iterable[float] = (), values: Iterable[float] = (), times: Iterable[float] = ()) -> None:
        self.steps, self.values, self.times = array("d", steps), array("d", values), array("d", times)

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: int) -> Point:
        return Point(int(self.steps[index]), self.values[index], self.times[index])

    def __iter__(self) -> Iterator[Point]:
        return map(Point, map(int, self.steps), self.values, self.times)

    def _drop_from(self, step: float) -> None:
        kept = bisect.bisect_left(self.steps, step)
        del self.steps[kept:], self.values[kept:], self.times[kept:]


_Record = float | tuple[float, float, dict[str, float]]  # the step of a rewind; or step, time and values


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
    return {name: list(curve) for name, curve in Follower(path, names).curves().items()}


class Follower:
    """For whoever asks again and again: it reads only what has been added since. Any thread may ask."""

    def __init__(self, path: str, names: Collection[str] | None = None) -> None:
        self._path, self._names = path, names
        self._lock = threading.Lock()
        self._found: dict[str, Curve] = {}
        self._offset = 0
        self._last_read = b""  # which tells this file from one that has taken its place

    def curves(self) -> dict[str, Curve]:
        """A curve never changes once it is given out. While nothing is added, the same ones are given again."""
        if not filesystem.is_visible(self._path):
            return {}
        with self._lock, open(self._path, "rb") as file:
            file.seek(self._offset - len(self._last_read))
            if file.read(len(self._last_read)) != self._last_read:
                self._found, self._offset, self._last_read = {}, file.seek(0), b""
            for index, block in enumerate(_blocks(file)):
                if index == 0:
                    self._found = {name: Curve(one.steps, one.values, one.times) for name, one in self._found.items()}
                _replay(self._found, _all_records(_lines_with(self._names, block), self._path), self._names)
                if whole := block[: block.rfind(b"\n") + 1]:  # an unfinished line is read again, which does no harm
                    self._offset, self._last_read = self._offset + len(whole), whole[-1024:]
                if whole != block:
                    break
            return {name: curve for name, curve in self._found.items() if curve}


def latest(path: str, names: Collection[str] | None = None) -> dict[str, Point]:
    """Reads back from the end until it has all `names`. Without any it gives those of the last few lines."""
    with versioned_json.passing_over_newer():
        if not filesystem.is_visible(path):
            return {}
        if names is not None:
            return _latest_of(path, set(names))
        found: dict[str, Curve] = {}
        _replay(found, _records(filesystem.tail(path, _LINES_FOR_LATEST).encode().splitlines(), path))
        return {name: curve[-1] for name, curve in found.items() if curve}
    return {}


def _latest_of(path: str, missing: set[str]) -> dict[str, Point]:
    found: dict[str, Point] = {}
    last_step = math.inf  # that no rewind has taken back
    with open(path, "rb") as file:
        for block in _blocks_from_the_end(file):
            for record in _records(reversed(_lines_with(missing, block)), path):
                if isinstance(record, float):
                    last_step = min(last_step, record)
                elif record[0] <= last_step:
                    step, at, values = record
                    found |= {name: Point(int(step), value, at) for name, value in values.items() if name in missing}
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
                found.update(*(one[2] for one in _records(by_shape.values(), path) if isinstance(one, tuple)))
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


def _parse(record: dict[str, Any]) -> _Record:
    if _REWIND in record:
        return float(int(record[_REWIND]))
    values = record["values"]
    for name, value in values.items():
        values[name] = float(value)
    return float(int(record["step"])), float(record["time"]), values


def _records(lines: Iterable[bytes], source: str) -> Iterator[_Record]:
    return (record for line in lines if (record := versioned_json.decode(line, _parse, source)) is not None)


def _all_records(lines: list[bytes], source: str) -> Iterable[_Record]:
    """Parsing them as one list is three times quicker. If any is odd, each is looked at alone."""
    lines = list(filter(None, lines))
    with contextlib.suppress(Exception):
        records = json.loads(b"[%b]" % b",".join(lines))
        if len(records) == len(lines) and {record["format"] for record in records} == {versioned_json.FORMAT}:
            return list(map(_parse, records))
    return _records(lines, source)


def _replay(found: dict[str, Curve], records: Iterable[_Record], names: Collection[str] | None = None) -> None:
    for record in records:
        if isinstance(record, float):
            for curve in found.values():
                curve._drop_from(record + 1)
            continue
        step, at, values = record
        for name, value in values.items():
            if names is None or name in names:
                curve = found[name] if name in found else found.setdefault(name, Curve())
                if curve.steps and curve.steps[-1] >= step:
                    curve._drop_from(step)
                curve.steps.append(step)
                curve.values.append(value)
                curve.times.append(at)
