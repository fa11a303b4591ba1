"""The path of one checkpoint of a training that may still be running."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, cast

from sisyphus import global_settings as gs
from sisyphus.checkpoints import kept_copies
from sisyphus.job import Job
from sisyphus.model.traits import EarlyPath, traits_of

if TYPE_CHECKING:
    from sisyphus.graph import OutputTarget, SISGraph
    from sisyphus.jobs.selection.checkpointed import CheckpointedJob, CheckpointTraits, Retention

_MOST_STEPS_SHOWN = 8


class CheckpointPath(EarlyPath):
    """Saved jobs name this class and module. In them it has no creator, and is a plain path."""

    creator: CheckpointedJob | None
    _training = ""  # its folder, which a saved job knows no other way

    def __init__(self, training: CheckpointedJob, step: int | None) -> None:
        """None is the last one."""
        super().__init__(_name(step), training)
        self._step = step
        self._training = training._sis_path()

    def copy(self) -> CheckpointPath:
        """A file inside a checkpoint comes and goes with it."""
        twin = object.__new__(CheckpointPath)
        vars(twin).update(self._attributes())
        return twin

    def get_path(self) -> str:
        if self.creator is None or (step := self._resolved(self.creator)) is None:
            return super().get_path()
        location = retention_of(self.creator).kept.location(step, self.creator._sis_is_finished)
        return location + self.path.removeprefix(_name(self._step))

    def available(self, debug_info: Any = None) -> bool:
        if self.creator is None:
            return super().available()
        step = self._resolved(self.creator)
        return step is not None and retention_of(self.creator).kept.has(step)

    def secure(self) -> None:
        if self.creator is not None and self._step is not None:
            retention_of(self.creator).secure(self._step)

    def _resolved(self, training: CheckpointedJob) -> int | None:
        return retention_of(training).kept.newest() if self._step is None and training._sis_finished() else self._step

    def hold_for(self, holder: Job | OutputTarget, graph: SISGraph) -> None:
        if self.creator is not None and self._step is not None:
            retention_of(self.creator).pin(holder_name(holder), self._step)

    def release_for(self, holder: Job | OutputTarget) -> None:
        if self.creator is not None and isinstance(holder, Job):  # the next manager wants a target's path again
            retention_of(self.creator).unpin(holder_name(holder))

    def outlasts_reopening(self) -> bool:
        return self._step is not None

    def versions(self) -> dict[str, str | None]:
        return series_of(self._training)

    def why_missing(self) -> str | None:
        training = self.creator
        if training is None:
            return None
        finished, kept = training._sis_finished(), retention_of(training).kept
        was_whole = self._step in kept.survey().seen
        if not (finished or was_whole) or self.available():
            return None
        if self._step is None:
            return f"{training} is finished, but has no whole checkpoint. Check where and when its script saves."
        if was_whole:
            fault = "was pruned while no job was waiting for it"
        elif flaw := kept.flaw_of(self._step):
            fault = f"is not whole, although the training is finished: {flaw}"
        else:
            fault = "was never written, and the training is finished"
        others = sorted(filter(kept.has, kept.ever_whole()))
        shown = ", ".join(map(str, others[-_MOST_STEPS_SHOWN:]))
        if len(others) > _MOST_STEPS_SHOWN:
            shown = f"..., {shown}"
        remedy = f"Ask for one that it has: {shown}" if others else "It has no other either"
        return f"Checkpoint {self._step} of {training} {fault}. {remedy}."


def retention_of(training: CheckpointedJob) -> Retention:
    return cast("CheckpointTraits", traits_of(training)).retention


def is_same_checkpoint(path: object, other: CheckpointPath) -> bool:
    return isinstance(path, CheckpointPath) and (path.creator, path._step) == (other.creator, other._step)


def series_of(training: str) -> dict[str, str | None]:
    what = f"checkpoints of {os.path.basename(training)}, which has since started afresh"
    return {what: kept_copies.series_of(os.path.join(gs.BASE_DIR, training)) if training else None}


def holder_name(holder: Job | OutputTarget) -> str:
    return holder._sis_id() if isinstance(holder, Job) else f"target {holder.name}"


def _name(step: int | None) -> str:
    return kept_copies.LAST if step is None else kept_copies.name_of(step)
