"""Finds the moment to stop a training that does not stop by itself, for a pause or for more nodes."""

import math

from sisyphus.attempts.claims import ClaimedAttempt
from sisyphus.attempts.policy import PAUSED, RESIZED
from sisyphus.attempts.verdicts import newest_step
from sisyphus.base.notices import note
from sisyphus.checkpoints import finding
from sisyphus.store import gang_files, metrics_file
from sisyphus.store.records import Outcome
from sisyphus.worker.task_process import Assignment
from sisyphus.worker.watchdog import AwaitedCheckpoint


class PlannedStops:
    def __init__(self, assignment: Assignment, claimed: ClaimedAttempt) -> None:
        policy = claimed.spec.policy
        self._files, self._policy, self._number = assignment.files, policy, claimed.number
        self._shared = gang_files.GenerationFiles(assignment.context.board)
        self._next_checkpoint: AwaitedCheckpoint | None = None  # while the gang can grow
        self._pause_checkpoint: AwaitedCheckpoint | None = None
        if policy.pause_at is not None and policy.checkpoints is not None and assignment.context.node_rank == 0:
            self._pause_checkpoint = AwaitedCheckpoint(self._files.job_folder, policy.checkpoints, policy.pause_at)

    @property
    def look_at(self) -> float:
        return math.inf if self._pause_checkpoint is None else self._pause_checkpoint.look_at

    def due(self, now: float, can_grow: bool) -> Outcome | None:
        if self._should_grow_now(now, can_grow):
            return RESIZED
        return PAUSED if self._has_overrun_its_pause(now) else None

    def has_saved_for_its_pause(self) -> bool:
        if self._policy.pause_at is None or gang_files.PAUSING not in self._shared.flags():
            return False
        return (newest_step(self._files, self._policy) or 0) >= self._policy.pause_at

    def _should_grow_now(self, now: float, can_grow: bool) -> bool:
        """A script that cannot save on request loses the least if it is stopped right after a save of its own."""
        if not can_grow or self._policy.checkpoints is None:
            self._next_checkpoint = None
            return False
        if self._next_checkpoint is None:
            newest = finding.newest_whole(self._files.job_folder, self._policy.checkpoints)
            least = 0 if newest is None else newest.step + 1
            self._next_checkpoint = AwaitedCheckpoint(self._files.job_folder, self._policy.checkpoints, least)
            note(self._files.log, "More nodes are ready. They join once the training has saved.")
        return self._next_checkpoint.newest(now) is not None and not self._is_finishing()

    def _has_overrun_its_pause(self, now: float) -> bool:
        """Only a sign of a later step shows that all metrics up to the pause are written."""
        saved = None if self._pause_checkpoint is None else self._pause_checkpoint.newest(now)
        if saved is None or self._is_finishing():
            return False
        logged = metrics_file.latest(metrics_file.file_of(self._files.job_folder))
        steps = [point.step for point in logged.values()] or [saved]
        return max(steps) > (self._policy.pause_at or 0)

    def _is_finishing(self) -> bool:
        progress = self._files.progress(self._number)
        return gang_files.DONE in self._shared.flags() or (progress is not None and progress.step == progress.total)
