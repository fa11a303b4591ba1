"""Copies the scalars of TensorBoard's event files into a training's metrics. It runs in node 0's task process."""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from sisyphus import runtime
from sisyphus.base import filesystem, notices, versioned_json
from sisyphus.base.settings_files import PRIVATE
from sisyphus.store import metrics_file

_RECORD = "event_files.json"
_PAUSE_S = 1


class _Scalar(NamedTuple):
    time: float
    step: int
    folder: str
    tag: str
    value: float


class EventFiles:
    """Each event is copied once, also across restarts."""

    def __init__(self, job_folder: str, out_dir: str) -> None:
        self._metrics, self._record = metrics_file.file_of(job_folder), f"{job_folder}/{PRIVATE}/{_RECORD}"
        self._out_dir = out_dir
        record = versioned_json.read(self._record, dict) if filesystem.is_visible(self._record) else None
        self._copied: dict[str, list[int]] = (record or {}).get("copied", {})  # by file: its size, and how many events
        self._names: dict[str, dict[str, str]] = (record or {}).get("names", {})  # by folder and tag
        self._loaders: dict[str, tuple[Any, int]] = {}  # and how many events each has given
        self._writing: set[str] = set()  # the folders of this run
        self._step = -1
        self._look_at = 0.0

    def catch_up(self) -> None:
        """Before the script starts: what an earlier run has written last."""
        self._writing.update(self._names.keys() & {os.path.dirname(file) for file, _ in self._grown()})
        self._copy()
        self._writing.clear()

    def follow(self, at_once: bool = False) -> None:
        if at_once or time.monotonic() >= self._look_at:
            if (step := self._copy()) > self._step:
                self._step = step
                runtime.report_progress(step)
            self._look_at = time.monotonic() + _PAUSE_S

    def _copy(self) -> int:
        """Returns the highest step among the new values."""
        try:
            grown = list(self._grown())
            scalars = sorted((one for file, size in grown for one in self._read(file, size)), key=lambda one: one.time)
            by_step: dict[int, dict[str, float]] = defaultdict(dict)
            latest: dict[str, int] = {}
            for one in scalars:
                name = self._name(one)
                if one.step < latest.get(name, one.step):  # it has gone back, so the order matters
                    self._append(by_step)
                by_step[one.step][name], latest[name] = one.value, one.step
            self._append(by_step)
            if grown:
                record = {"copied": self._copied, "names": self._names}
                filesystem.write_atomically(self._record, versioned_json.encode(record))
            return max((one.step for one in scalars), default=-1)
        except Exception as error:  # the library has errors of its own, and none is a reason to lose a training
            if notices.is_new(f"event files {type(error)}"):
                logging.warning("Some metrics could not be copied from the event files: %r", error)
            return -1

    def _append(self, by_step: dict[int, dict[str, float]]) -> None:
        for step in sorted(by_step):
            metrics_file.append(self._metrics, step, by_step.pop(step))

    def _grown(self) -> Iterator[tuple[str, int]]:
        for parent, _, names in sorted(os.walk(self._out_dir)):
            for path in (f"{parent}/{name}" for name in sorted(names) if "tfevents" in name):
                filesystem.forget_size(path)
                file, size = os.path.relpath(path, self._out_dir), os.path.getsize(path)
                if size != self._copied.get(file, [0])[0]:
                    yield file, size

    def _read(self, file: str, size: int) -> Iterator[_Scalar]:
        from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
        from tensorboard.compat.proto.summary_pb2 import DATA_CLASS_SCALAR
        from tensorboard.util.tensor_util import make_ndarray

        loader, count = self._loaders.get(file) or (EventFileLoader(f"{self._out_dir}/{file}"), 0)
        copied = self._copied.get(file, [0, 0])[1]
        for event in loader.Load():
            count += 1
            for value in event.summary.value if count > copied else ():
                # Lightning logs the placeholder hp_metric at every start.
                if value.metadata.data_class == DATA_CLASS_SCALAR and value.tag != "hp_metric":
                    number = float(make_ndarray(value.tensor).item())
                    yield _Scalar(event.wall_time, event.step, os.path.dirname(file), value.tag, number)
        self._loaders[file], self._copied[file] = (loader, count), [size, max(count, copied)]

    def _name(self, one: _Scalar) -> str:
        """The tag, unless another folder of this run has it. A restart's new folder continues the old one's curves."""
        self._writing.add(one.folder)
        names = self._names.setdefault(one.folder, {})
        if one.tag not in names:
            is_taken = any(self._names.get(folder, {}).get(one.tag) == one.tag for folder in self._writing)
            names[one.tag] = f"{os.path.basename(one.folder) or 'out'}/{one.tag}" if is_taken else one.tag
        return names[one.tag]
