"""When a generation made its steps, and for how long its saves blocked. Its first rank keeps the record."""

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from sisyphus.base import filesystem, versioned_json

NAME = "timing"  # in the generation's folder


class Timing(NamedTuple):
    """Its times are by a clock that stands still during saves: seconds since 1970, less `saving_s` at that moment."""

    saving_s: float = 0
    first_step: float | None = None
    first_step_at: float = 0
    stride: float = 0  # from the first reported step to the next
    step: float = 0  # the latest
    step_at: float = 0
    busy_until: float = 0  # the latest step or save

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "Timing":
        return cls(**{name: float(data[name]) for name in cls._fields if data.get(name) is not None})


class Stopwatch:
    """Nothing is left to write at the end, which a kill would skip."""

    def __init__(self, folder: str) -> None:
        self._folder, self._path = folder, f"{folder}/{NAME}"
        self._timing = Timing()
        self._is_saving = False
        with contextlib.suppress(OSError), versioned_json.passing_over_newer():
            if filesystem.is_visible(self._path):  # the task has run another script before this one
                self._timing = versioned_json.read(self._path, Timing.parse) or Timing()

    def note_step(self, step: float, is_due: bool) -> None:
        """The first two are always written."""
        timing = self._timing
        now = time.time() - timing.saving_s
        if timing.first_step is None:
            timing, is_due = timing._replace(first_step=step, first_step_at=now), True
        elif not timing.stride and step > timing.first_step:
            timing, is_due = timing._replace(stride=step - timing.first_step), True
        self._timing = timing._replace(step=step, step_at=now, busy_until=now)
        if is_due:
            self._write()

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        if self._is_saving:
            yield
            return
        self._is_saving, began, now = True, time.monotonic(), time.time() - self._timing.saving_s
        try:
            yield
        finally:
            self._is_saving = False
            saving_s = self._timing.saving_s + time.monotonic() - began
            self._timing = self._timing._replace(saving_s=saving_s, busy_until=now)
            self._write()

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # a full disk is no reason to lose a training here
            filesystem.make_subfolder(self._folder)
            filesystem.write_atomically(self._path, versioned_json.encode(self._timing))


@functools.cache
def stopwatch(folder: str) -> Stopwatch:
    """This process's own, for the generation that has this folder."""
    return Stopwatch(folder)
