"""Watches the task on this node for one generation, and tells the gang how it has ended."""

import contextlib
import math
import re

from sisyphus.attempts.claims import ClaimedAttempt
from sisyphus.attempts.policy import PAUSED, RESIZED
from sisyphus.base import filesystem
from sisyphus.rendezvous.gang import Gang
from sisyphus.store import faulty_hosts, gang_files
from sisyphus.store.records import Cause, Outcome
from sisyphus.worker.failures import last_words
from sisyphus.worker.node import NodeProcesses
from sisyphus.worker.planned_stops import PlannedStops
from sisyphus.worker.save_request import SaveRequest
from sisyphus.worker.task_process import Assignment
from sisyphus.worker.watchdog import Watchdog


class TaskRun:
    def __init__(self, node: NodeProcesses, gang: Gang, assignment: Assignment, claimed: ClaimedAttempt) -> None:
        policy, number = claimed.spec.policy, claimed.number
        self.node = node
        self.save_request = SaveRequest(node, assignment, claimed)
        self._stops = PlannedStops(assignment, claimed)
        self._gang = gang
        self._files, self._context = assignment.files, assignment.context
        self._policy = policy
        self._watchdog: Watchdog | None = None
        rules = policy.recovery
        if rules is not None and self._context.node_rank == 0:
            with contextlib.suppress(OSError):
                filesystem.remove(self._files.progress_file(number))  # an earlier generation's
            if rules.hang_timeout is not None:
                self._watchdog = Watchdog(self._files, number, self._context, policy, rules.hang_timeout)

    def pause_s(self, now: float) -> float:
        hang_at = math.inf if self._watchdog is None else self._watchdog.look_at
        return min(self.node.pause_s, min(self.save_request.repeat_at, self._stops.look_at, hang_at) - now)

    def look(self, now: float) -> Outcome | None:
        """What there is to report."""
        outcome, request = self.node.advance(now), self.save_request
        with contextlib.suppress(OSError):
            of_gang = () if self._gang.latest is None else self._gang.latest.requests
            if gang_files.WARNED in of_gang:  # a node that has joined has a later time limit of its own
                request.warn()
            elif of_gang:
                request.make()
            request.advance(now, has_ended=outcome is not None)
            if outcome is None and (stop := self._stops.due(now, self._gang.can_grow and not request.is_warning)):
                return stop
            if self._watchdog is not None and (hang := self._watchdog.advance(now)) is not None:
                return outcome if outcome is not None and outcome.cause is not Cause.SUCCEEDED else hang
        return outcome

    def report(self, outcome: Outcome) -> None:
        # Scripts exit in many ways once they have saved. A true failure will show again in the next run.
        may_have_saved = not outcome.hung and self.save_request.was_heard()
        if outcome.cause is Cause.SUCCEEDED:
            self._gang.report_success()
        elif outcome is PAUSED:
            self._gang.report_failure(outcome)
        elif self._stops.has_saved_for_its_pause():
            self._gang.report_failure(PAUSED._replace(detail=f"{PAUSED.detail} ({outcome.detail})", log=outcome.log))
        elif may_have_saved and self.save_request.is_warning:
            detail = f"it stopped after the warning of its time limit ({outcome.detail})"
            self._gang.report_failure(Outcome(Cause.INTERRUPTED, detail, outcome.log, planned=True))
        elif may_have_saved and not outcome.resizing:
            self._gang.report_failure(RESIZED._replace(detail=f"{RESIZED.detail} ({outcome.detail})", log=outcome.log))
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
                gang_files.GenerationFiles(self._context.board).raise_flag(gang_files.ALERTED)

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
