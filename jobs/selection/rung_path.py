"""A run's arrival at a rung of a sweep. It needs the training only so far, and a failure ends the wait too."""

from __future__ import annotations

import functools
import os
import shlex
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.attempts.policy import decide, saved_step
from sisyphus.base import filesystem
from sisyphus.base.errors import UserError
from sisyphus.jobs.recovery import RecoverableJob
from sisyphus.jobs.selection.checkpoint_path import retention_of, series_of
from sisyphus.jobs.selection.standings import Result, result_of
from sisyphus.model.traits import EarlyPath
from sisyphus.store import metrics_file, training_notes
from sisyphus.store.job_folder import folder_of
from sisyphus.store.records import Step
from sisyphus.store.task_files import History
from sisyphus.task import policy_of, recorded_task

_TASK = "run"


class RungPath(EarlyPath):
    """Saved jobs name this class and module. In them it has no creator, and holds the result that a manager saw."""

    creator: RecoverableJob | None
    accepts_failure = True
    _has_arrived = False
    _failure = ""
    _versions_at_arrival: Mapping[str, str | None] = MappingProxyType({})

    def __init__(
        self, run: RecoverableJob, name: str, step: int | None, metric: str, may_close: Callable[[], bool]
    ) -> None:
        """`may_close`: whether the rung waits for nothing but runs that have failed."""
        super().__init__(f"rung/{name}", run)
        self.horizon = step
        self._metric = metric
        self._may_close = may_close
        self._training = run._sis_path()
        self.layout = retention_of(run).layout()

    @property
    def folder(self) -> str:
        return os.path.join(gs.BASE_DIR, self._training)

    def get_path(self) -> str:
        return f"{self.folder}/{gs.JOB_OUTPUT}"

    def __repr__(self) -> str:
        return f"<{self._training} at {'its end' if self.horizon is None else f'step {self.horizon}'}>"

    def available(self, debug_info: Any = None) -> bool:
        """A failure counts only at the last moment, so a run that is retried before then takes part."""
        if self._failure or self.has_arrived():
            return True
        if (failure := self.failure()) and self._may_close():
            self._failure = failure
        return bool(self._failure)

    def has_arrived(self) -> bool:
        """Whether it could go on from the rung, and its metrics up to there are final."""
        if not self._has_arrived and not self._failure and self.creator is not None:
            self._has_arrived = self.creator._sis_finished() or self._has_passed(self.creator)
            self._versions_at_arrival = self.versions() if self._has_arrived else {}
        return self._has_arrived

    def check_not_started_afresh(self) -> None:
        """A manager remembers an arrival, but would now read the metrics of a run that has hardly begun."""
        if any(self._versions_at_arrival.values()) and self._versions_at_arrival != self.versions():
            raise UserError(f"{self.creator} was cleared after this manager saw it reach a rung. Restart the manager.")

    def _has_passed(self, run: RecoverableJob) -> bool:
        if self.horizon is None:
            return False
        history = _history(run)
        if (saved_step(history) or 0) >= self.horizon:
            return True
        if history.open_attempt is None or (retention_of(run).kept.newest() or 0) < self.horizon:
            return False
        # Something else needs it, so it runs on. Only a later step shows that it has logged all of this one.
        return any(one.step > self.horizon for one in metrics_file.latest(metrics_file.file_of(self.folder)).values())

    def failure(self) -> str:
        """Why it has failed for good, if it has. A stop is no failure, and nor is one of its inputs."""
        if self._failure or self.creator is None:
            return self._failure
        history = _history(self.creator)
        verdict = None if history.last is None else history.last.verdict
        if verdict is None or verdict.step is not Step.FAIL or history.stopped:
            return ""
        decision = decide(policy_of(recorded_task(self.creator, _TASK, 1)), history)
        return f"failed: {decision.why or decision.state}".splitlines()[0] if decision.step is Step.FAIL else ""

    @functools.cached_property
    def result(self) -> Result:
        """Once it is available."""
        if self._failure:
            return Result(None, self._failure)
        step, accepted = self.horizon, training_notes.cut_short(self.folder)
        remark = ""
        if accepted is not None and (step is None or accepted.step < step):
            step = accepted.step  # it may have logged steps that it never saved
            remark = f"cut short at step {step}"
        points = metrics_file.curves(self.fresh_metrics(), [self._metric]).get(self._metric, [])
        result = result_of([(point.step, point.value) for point in points], step)
        return result._replace(remark=", ".join(filter(None, [result.remark, remark])))

    def fresh_metrics(self) -> str:
        """The file's path. A choice lasts, so it must not rest on what this host remembers of it."""
        file = metrics_file.file_of(self.folder)
        if not filesystem.is_visible(file):
            filesystem.refresh(os.path.dirname(file))
        if filesystem.is_visible(file):
            filesystem.forget_size(file)
        return file

    def why_missing(self) -> str | None:
        history = None if self.creator is None else _history(self.creator)
        if history is None or not history.stopped or history.open_attempt is not None:  # it may yet be accepted
            return None
        job = shlex.quote(self._training)
        return (
            f"A sweep waits for {self.creator}, which was stopped. Have it judged by what it has logged with "
            f"`sis stop --accept {job}`, continue it with `sis retry {job}`, or take it out of the sweep."
        )

    def outlasts_reopening(self) -> bool:
        """If it was cut short no earlier than the rung, its values up to there are all that it will have."""
        accepted = training_notes.cut_short(self.folder)
        return self.horizon is not None and accepted is not None and accepted.step >= self.horizon

    def versions(self) -> dict[str, str | None]:
        return series_of(self._training)

    def __sis_state__(self) -> dict[str, Any]:
        return {"training": self._training, "step": self.horizon}

    def __deepcopy__(self, memo: dict[int, Any]) -> RungPath:
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = {"creator": None, "path": self.get_path(), "_training": self._training, "layout": self.layout}
        seen = {"_has_arrived": True, "result": self.result} if self.available() else {}
        return state | seen | {"horizon": self.horizon}


def _history(run: RecoverableJob) -> History:
    return folder_of(run).task(_TASK, 1).history()
