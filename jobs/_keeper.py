"""Keeps a training's checkpoints for the jobs that need them, in its node 0 and in each manager."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from sisyphus import _notices
from sisyphus.job import Job
from sisyphus.store import _pins
from sisyphus.store._kept import Kept
from sisyphus.store._records import CheckpointLayout


class Keeper:
    """A pin waits here until the training has a folder, and is written again if that folder is cleared."""

    def __init__(self, job: Job, layout: Callable[[], CheckpointLayout]) -> None:
        self._job = job
        self._layout = layout
        self._pins: dict[str, set[int | None]] = {}  # by holder; None stands for every step
        self._unwritten: set[str] = set()

    @property
    def folder(self) -> str:
        return self._job._sis_folder().path

    @property
    def kept(self) -> Kept:
        return Kept(self.folder, self._layout())

    @property
    def has_pins(self) -> bool:
        return bool(self._pins)

    def pin(self, holder: str, step: int | None = None) -> None:
        self._pins.setdefault(holder, set()).add(step)
        self._unwritten.add(holder)
        self.write_pins()

    def unpin(self, holder: str, step: int | None = None) -> None:
        if step is None:
            self._pins.pop(holder, None)
            self._unwritten.discard(holder)
        with self.forgiving():
            _pins.unpin(self.folder, holder, step)

    def write_pins(self, again: bool = False) -> None:
        if again:
            self._unwritten.update(self._pins)
        if not self._unwritten or not self._job._sis_setup():
            return
        with self.forgiving():
            # A finished training prunes nothing, and its folder may be someone else's.
            at_risk = self.kept.survey().kept if self._job._sis_folder().is_finished() else None
            for holder in self._unwritten:
                for step in self._pins[holder]:
                    if at_risk is None or step in at_risk or (step is None and at_risk):
                        _pins.pin(self.folder, holder, step)
            self._unwritten.clear()

    def secure(self, step: int) -> None:
        """Before a manager hands a checkpoint out. The training may have failed, and then has no node 0."""
        if self.has_pins and not self._job._sis_finished():
            self.write_pins()
            with self.forgiving():
                self.kept.keep(step)

    @contextlib.contextmanager
    def forgiving(self) -> Iterator[None]:
        """Trouble with a copy must end neither the training nor the manager."""
        try:
            yield
        except OSError as error:
            if _notices.is_new(f"keeping {self.folder} {error.errno}"):
                logging.warning(
                    "The checkpoints of %s cannot be kept for the jobs that need them: %s", self._job, error
                )
