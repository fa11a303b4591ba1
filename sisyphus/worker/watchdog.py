"""Notices a training that is alive but gets nowhere."""

import contextlib
import os

from sisyphus.attempts.lease import Lease
from sisyphus.checkpoints import finding
from sisyphus.model.task_context import TaskContext
from sisyphus.store import filesystem
from sisyphus.store.board import DONE, ENDING, Board, TeardownFiles
from sisyphus.store.records import Cause, CheckpointLayout, Outcome, RecoveryRules
from sisyphus.store.task_files import TaskFiles

_LOOKS_PER_TIMEOUT = 5
_STARTUP_IN_TIMEOUTS = 5
_SHORTEST_STARTUP_S = 60


def long_timeout_s(rules: RecoveryRules | None) -> float:
    """For the phases without steps: starting, saving and exiting."""
    if rules is None or rules.hang_timeout is None:
        return _SHORTEST_STARTUP_S
    return rules.startup_timeout or max(_STARTUP_IN_TIMEOUTS * rules.hang_timeout, _SHORTEST_STARTUP_S)


class Watchdog:
    """Runs on the master, where rank 0 reports its steps."""

    def __init__(
        self,
        files: TaskFiles,
        number: int,
        context: TaskContext,
        layout: CheckpointLayout | None,
        timeout_s: float,
        long_s: float,
    ) -> None:
        self.look_at = 0.0
        self._files = files
        self._number = number
        self._board, self._teardown = Board(context.board), TeardownFiles(context.board)
        self._nodes = len(context.hosts)
        self._layout = layout
        self._timeout_s = timeout_s
        self._long_s = long_s
        self._silence, self._long_silence, self._startup = Lease(timeout_s), Lease(self._long_s), Lease(self._long_s)

    def advance(self, now: float) -> Outcome | None:
        if now < self.look_at:
            return None
        self.look_at = now + min(self._timeout_s, self._long_s) / _LOOKS_PER_TIMEOUT
        progress = self._files.progress(self._number)
        checkpoint = self._newest_checkpoint()
        signs = (self._log_sizes() if progress is None else progress.step, checkpoint, self._teardown.count_done())
        can_write = filesystem.can_write(self._files.job_folder)
        self._silence.observe(signs, now, can_write)
        self._long_silence.observe(signs, now, can_write)
        self._startup.observe(None, now, can_write)
        is_starting = progress is None and not self._startup.expired  # output alone does not say that it has started
        is_past_last_step = (progress is not None and progress.step == progress.total) or DONE in self._board.flags()
        is_saving = is_past_last_step or (checkpoint is not None and not checkpoint[1])
        if not self._silence.expired or is_starting or (is_saving and not self._long_silence.expired):
            return None
        if self._teardown.count_nodes(ENDING) == self._nodes:
            return None  # the work is done, and each node sees its own ranks out
        sign = "wrote no output" if progress is None else f"stayed at step {progress.step:g}"
        detail = f"it hung: it {sign} for more than {self._timeout_s:g} s. Each rank's log ends with its Python stack"
        return Outcome(Cause.FAILED, detail, hung=True)

    def _newest_checkpoint(self) -> tuple[int, bool] | None:
        """Its step, and whether it is whole."""
        if self._layout is None:
            return None
        folder = finding.folder_of(self._files.job_folder, self._layout)
        newest = max(finding.candidates(folder, self._layout), default=None)
        return None if newest is None else (newest[0], not finding.flaw_of(newest[1], self._layout))

    def _log_sizes(self) -> int:
        total = 0
        for log in self._files.further_logs():
            with contextlib.suppress(OSError), open(log, "rb") as file:  # on NFS, stat alone may be a minute old
                total += file.seek(0, os.SEEK_END)
        return total
