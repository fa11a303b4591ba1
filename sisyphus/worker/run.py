"""One generation on this node: it passes warnings to the ranks and results to the gang."""

import contextlib
import math
import re
import signal

from sisyphus.attempts.logs import note
from sisyphus.base import descendants
from sisyphus.rendezvous.gang import Gang
from sisyphus.store import board, faulty_hosts, filesystem
from sisyphus.store.records import Cause, Outcome, Policy
from sisyphus.worker.failures import last_words
from sisyphus.worker.node import Node
from sisyphus.worker.task_process import Assignment
from sisyphus.worker.watchdog import Watchdog, long_timeout_s

_HANDLER_PAUSE_S = 0.25  # a rank that is still starting may install its handler later


class Run:
    def __init__(self, node: Node, gang: Gang, assignment: Assignment, policy: Policy, number: int) -> None:
        self.node = node
        self._gang = gang
        self._files, self._context = assignment.files, assignment.context
        self._policy = policy
        self._board = board.Board(self._context.board)
        self._warned_pids: set[int] = set()
        self._warn_again_at = math.inf
        self._is_warned = False
        self._watchdog: Watchdog | None = None
        rules = policy.recovery
        if rules is not None and self._context.node_rank == 0:
            with contextlib.suppress(OSError):
                filesystem.remove(self._files.progress_file(number))  # an earlier generation's
            if rules.hang_timeout is not None:
                self._watchdog = Watchdog(
                    self._files, number, self._context, policy.checkpoints, rules.hang_timeout, long_timeout_s(rules)
                )

    def pause_s(self, now: float) -> float:
        look_at = math.inf if self._watchdog is None else self._watchdog.look_at
        return min(self.node.pause_s, self._warn_again_at - now, look_at - now)

    def look(self, now: float) -> Outcome | None:
        """What there is to report."""
        outcome = self.node.advance(now)
        with contextlib.suppress(OSError):
            if now >= self._warn_again_at:
                self._warn_ranks(now)
            if self._watchdog is not None and (hang := self._watchdog.advance(now)) is not None:
                return outcome if outcome is not None and outcome.cause is not Cause.SUCCEEDED else hang
        return outcome

    def report(self, outcome: Outcome) -> None:
        if outcome.cause is Cause.SUCCEEDED:
            self._gang.report_success()
        elif self._is_warned and not outcome.hung and (self._warned_pids or board.ALERTED in self._board.flags()):
            # Scripts exit in many ways once they have saved. A true failure will show again in the next attempt.
            detail = f"it stopped after the warning of its time limit ({outcome.detail})"
            self._gang.report_failure(Outcome(Cause.INTERRUPTED, detail, outcome.log, planned=True))
        elif self.node.lacks_step and self._gang.has_lost_nodes:
            # With enable_stepmgr, steps are managed on the batch host. So a restart here would fail too.
            detail = f"Slurm starts no more steps in this job, which has lost a node ({outcome.detail})"
            self._gang.give_up(Outcome(Cause.INTERRUPTED, detail, outcome.log))
        else:
            outcome = self._blamed(outcome)
            self._gang.report_failure(outcome, is_unfit=outcome.faulty_host is not None)

    def announce_stop(self, end: Outcome) -> None:
        with contextlib.suppress(OSError):
            filesystem.touch(self._context.stop_flag)
            if end.cause is not Cause.SUCCEEDED and self.node.user_pids():
                self._board.raise_flag(board.ALERTED)

    def warn(self) -> None:
        if self._is_warned:
            return
        with contextlib.suppress(OSError):  # then it is tried again
            self._board.raise_flag(board.WARNED)
            filesystem.touch(self._context.stop_flag)
            self._is_warned, self._warn_again_at = True, 0
            if self._context.node_rank == 0:
                reason = "The user has stopped it" if self._files.is_stopped() else "The time limit is near"
                note(self._files.log, f"{reason}. The task is asked to save and stop.")

    def _warn_ranks(self, now: float) -> None:
        """Only those that have a handler, because USR1 kills all others."""
        self._warn_again_at = now + _HANDLER_PAUSE_S
        for pid in self.node.user_pids() - self._warned_pids:
            if handlers := descendants.handlers_of(signal.SIGUSR1, pid):
                self._board.raise_flag(board.ALERTED)
                descendants.send(handlers, signal.SIGUSR1)
                self._warned_pids.add(pid)

    def _blamed(self, outcome: Outcome) -> Outcome:
        rules = self._policy.recovery
        if rules is None or outcome.log is None or outcome.cause is not Cause.FAILED:
            return outcome
        log = f"{self._files.job_folder}/{outcome.log}"
        # Without the banner and the command, where a rule's own words may stand.
        text = "\n".join(last_words(log).splitlines()[2:]) if rules.node_faults else ""
        rule = next((rule for rule in rules.node_faults if re.search(rule, text)), None)
        if rule is None:
            return outcome
        host = self._context.node_names[self._context.node_rank]
        with contextlib.suppress(OSError):
            faulty_hosts.blame(host, rules.avoid_for, log)
        return outcome._replace(detail=f"{outcome.detail}, which the rule {rule!r} blames on {host}", faulty_host=host)
