"""The base of jobs whose checkpoints other jobs use, even while they run."""

import contextlib
import functools
import logging
import numbers
import os
from collections.abc import Callable, Iterator
from typing import Any

from sisyphus.base import notices
from sisyphus.base.errors import BadValue
from sisyphus.checkpoints import kept_copies
from sisyphus.checkpoints.kept_copies import KeptCheckpoints
from sisyphus.job import Job
from sisyphus.job_path import Path
from sisyphus.jobs.selection.checkpoint_path import CheckpointPath
from sisyphus.jobs.selection.results import Builder, CheckpointResults, Collections
from sisyphus.model.traits import Traits, traits_of
from sisyphus.store.job_folder import folder_of
from sisyphus.store.records import CheckpointLayout


class Retention:
    """Pins a training's checkpoints. A pin waits here until there is a folder, and is rewritten after a clearing."""

    def __init__(self, job: Job, layout: Callable[[], CheckpointLayout]) -> None:
        self._job = job
        self.layout = layout
        self._pins: dict[str, set[int | None]] = {}  # by holder; None stands for every step
        self._unwritten: set[str] = set()

    @property
    def folder(self) -> str:
        return folder_of(self._job).path

    @property
    def kept(self) -> KeptCheckpoints:
        return KeptCheckpoints(self.folder, self.layout())

    def pin(self, holder: str, step: int | None = None) -> None:
        self._pins.setdefault(holder, set()).add(step)
        self._unwritten.add(holder)
        self.write_pins()

    def unpin(self, holder: str, step: int | None = None) -> None:
        if step is None:
            self._pins.pop(holder, None)
            self._unwritten.discard(holder)
        with self.forgiving():
            kept_copies.unpin(self.folder, holder, step)

    def write_pins(self, again: bool = False) -> None:
        if again:
            self._unwritten.update(self._pins)
        if not self._unwritten or not self._job._sis_setup():
            return
        with self.forgiving():
            # A finished training prunes nothing, and its folder may be someone else's.
            at_risk = self.kept.survey().kept if folder_of(self._job).is_finished() else None
            for holder in self._unwritten:
                for step in self._pins[holder]:
                    if at_risk is None or step in at_risk or (step is None and at_risk):
                        kept_copies.pin(self.folder, holder, step)
            self._unwritten.clear()

    def secure(self, step: int) -> None:
        """Before a manager hands a checkpoint out. The training may have failed, and then has no node 0."""
        if self._pins and not self._job._sis_finished():
            self.write_pins()
            with self.forgiving():
                self.kept.keep(step)

    @contextlib.contextmanager
    def forgiving(self) -> Iterator[None]:
        """Trouble with a copy must end neither the training nor the manager."""
        try:
            yield
        except OSError as error:
            if notices.is_new(f"keeping {self.folder} {error.errno}"):
                logging.warning(
                    "The checkpoints of %s cannot be kept for the jobs that need them: %s", self._job, error
                )


class CheckpointedJob(Job):
    """It stores nothing in a saved job, so it needs no __init__, and jobs saved without it still load."""

    def checkpoint(self, step: int) -> Path:
        """Available as soon as that checkpoint is whole, and kept for as long as a job waits for it."""
        if isinstance(step, bool) or not isinstance(step, numbers.Integral) or step < 0:
            raise BadValue(
                f"checkpoint() got the step {step!r}. Give a whole number from 0 up, or use last_checkpoint."
            )
        return CheckpointPath(self, int(step))

    @property
    def last_checkpoint(self) -> Path:
        """The newest whole checkpoint, available when the job is finished."""
        return CheckpointPath(self, None)

    def on_checkpoint(self, fn: Callable[[int, Path], Any], *, name: str | None = None) -> CheckpointResults:
        """Has the manager call `fn(step, checkpoint)` for each checkpoint, and compute the paths that it returns."""
        return self._sis_collections.get_or_add(Builder(fn, name))

    # For subclasses

    def _checkpoint_layout(self) -> CheckpointLayout:
        return CheckpointLayout()

    def _keep_checkpoints(self, final: bool) -> None:
        """For node 0: often while the script runs, and with `final` once it has succeeded."""
        kept = self._sis_retention.kept
        with self._sis_retention.forgiving():
            kept.catch_up()
            kept.release()
            if final:
                kept.finish()

    def _start_afresh(self) -> None:
        """For node 0, before a script that must not resume. Finished jobs that used the old checkpoints go stale."""
        count, aside = self._sis_retention.kept.set_aside()
        if count:
            where = os.path.relpath(aside, self._sis_retention.folder)
            logging.warning("Starting afresh: moved %s to %s.", notices.counted(count, "old checkpoint"), where)

    # Known to this process alone

    @functools.cached_property
    def _sis_retention(self) -> Retention:
        return Retention(self, self._checkpoint_layout)

    @functools.cached_property
    def _sis_collections(self) -> Collections:
        return Collections(self)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return {name: value for name, value in state.items() if name not in ("_sis_retention", "_sis_collections")}

    def _sis_setup_directory(self, force: bool = False) -> None:
        super()._sis_setup_directory(force)
        self._sis_retention.write_pins(again=True)
        self._sis_collections.pins_were_rewritten()


class CheckpointTraits(Traits):
    job: CheckpointedJob
    is_training = True

    @property
    def retention(self) -> Retention:
        return self.job._sis_retention

    def grow(self) -> None:
        self.job._sis_collections.grow()

    def tend(self) -> None:
        self.retention.write_pins()
        self.job._sis_collections.hand_over()
        with self.retention.forgiving():
            self.retention.kept.release()


traits_of.register(CheckpointedJob, CheckpointTraits)
