"""Asks the ranks on this node to save and stop."""

import contextlib
import math
import signal

from sisyphus.attempts import acceptance
from sisyphus.attempts.acceptance import Wish
from sisyphus.attempts.claims import ClaimedAttempt
from sisyphus.attempts.verdicts import newest_step
from sisyphus.base import descendants, filesystem
from sisyphus.base.notices import note
from sisyphus.store import gang_files
from sisyphus.worker.generation import grace_s
from sisyphus.worker.node import NodeProcesses
from sisyphus.worker.task_process import Assignment

_HANDLER_PAUSE_S = 0.25  # a rank that is still starting may install its handler later


class SaveRequest:
    """By the stop flag, and by SIGUSR1 for each rank once it has a handler."""

    def __init__(self, node: NodeProcesses, assignment: Assignment, claimed: ClaimedAttempt) -> None:
        self.is_warning = False  # of the time limit or the user's stop, as opposed to a resize
        self.repeat_at = math.inf
        self._node = node
        self._files, self._context = assignment.files, assignment.context
        self._policy, self._number = claimed.spec.policy, claimed.number
        self._shared = gang_files.GenerationFiles(self._context.board)
        self._is_made = False
        self._signalled: set[int] = set()
        self._accept_by = math.inf

    def make(self) -> None:
        if not self._is_made:
            filesystem.touch(self._context.stop_flag)
            self._is_made, self.repeat_at = True, 0

    def warn(self) -> None:
        if self.is_warning:
            return
        with contextlib.suppress(OSError):  # then it is tried again
            self._shared.raise_flag(gang_files.WARNED)
            self.make()
            self.is_warning = True
            if self._context.node_rank == 0:
                reason = "The user has stopped it" if self._files.is_stopped() else "The time limit is near"
                note(self._files.log, f"{reason}. The task is asked to save and stop.")

    def was_heard(self) -> bool:
        return self._is_made and (bool(self._signalled) or gang_files.ALERTED in self._shared.flags())

    def advance(self, now: float, has_ended: bool) -> None:
        if now >= self.repeat_at:
            self._signal_ranks(now)
            if not has_ended and self._context.node_rank == 0:
                self._limit_wait_for_acceptance(now)

    def _signal_ranks(self, now: float) -> None:
        """Only those that have a handler, because USR1 kills all others."""
        self.repeat_at = now + _HANDLER_PAUSE_S
        for pid in self._node.user_pids() - self._signalled:
            if handlers := descendants.handlers_of(signal.SIGUSR1, pid):
                self._shared.raise_flag(gang_files.ALERTED)
                descendants.send(handlers, signal.SIGUSR1)
                self._signalled.add(pid)

    def _limit_wait_for_acceptance(self, now: float) -> None:
        """Here and not in `sis stop`, which the user may have interrupted. Without a checkpoint, nothing is ended."""
        if acceptance.wish_of(self._files) is not Wish.WITHIN_GRACE:
            self._accept_by = math.inf
        elif now < self._accept_by:
            self._accept_by = min(self._accept_by, now + grace_s(self._policy))
        elif newest_step(self._files, self._policy) is None:
            acceptance.withdraw_wish(self._files, self._number)
        else:
            acceptance.make_wish(self._files, Wish.OVERDUE, "TERM")
