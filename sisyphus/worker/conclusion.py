"""What the master does when a generation is over on all nodes: it restarts, or gives the attempt's verdict."""

import contextlib
import os
import time
from typing import TYPE_CHECKING

from sisyphus import global_settings as gs
from sisyphus.attempts import acceptance, joins
from sisyphus.attempts.claims import ClaimedAttempt
from sisyphus.attempts.policy import (
    PAUSED,
    RESIZED,
    STOPPED_BY_USER,
    is_crash,
    is_failure,
    judge,
    may_restart,
    needs_user,
    pause_before_restart_s,
    retry_counts,
    with_verdict,
)
from sisyphus.attempts.verdicts import newest_step, own_ending, publish_verdict, stop_if_cancelled
from sisyphus.backend import Resources
from sisyphus.backend.adapter import backend_of
from sisyphus.base.errors import UserError
from sisyphus.base.notices import note
from sisyphus.checkpoints import finding, set_aside
from sisyphus.checkpoints.kept_copies import series_of
from sisyphus.checkpoints.set_aside import Trial
from sisyphus.engine import EngineBase
from sisyphus.rendezvous.gang import Gang
from sisyphus.store import faulty_hosts, training_notes
from sisyphus.store.gang_files import ALERTED, CUT_SHORT, DONE, PAUSING, RESIZING, WARNED, GenerationFiles
from sisyphus.store.hints import notify_managers
from sisyphus.store.job_folder import JobFolder
from sisyphus.store.records import Cause, Outcome, Policy, Restart, Step
from sisyphus.store.task_files import History, TaskFiles
from sisyphus.worker.processes import settled_flags

if TYPE_CHECKING:
    from sisyphus.worker.messenger import Messenger

_FAILED_RESTARTS = 2  # one alone may be bad luck


class Conclusion:
    def __init__(self, files: TaskFiles, engine: EngineBase, claimed: ClaimedAttempt) -> None:
        self._files = files
        self._backend = backend_of(engine)
        self._claimed = claimed
        self._policy = claimed.spec.policy
        self._messenger: Messenger | None = None
        self.gave_verdict = False

    def pids(self) -> set[int]:
        """Of the senders of notifications, which the end of a generation spares."""
        return set() if self._messenger is None else self._messenger.pids()

    def _notify_user(self) -> None:
        if gs.NOTIFY:
            from sisyphus.worker import messenger

            self._messenger = self._messenger or messenger.Messenger(self._files, self._claimed)
            self._messenger.tell()

    def outcome_of_attempt(self, gang: Gang, may_be_cut_short: bool) -> Outcome | None:
        """None if a new generation is to follow. That is then on record."""
        all_stopped, latest, obstacle = gang.all_stopped, gang.latest, gang.obstacle
        assert all_stopped is not None
        if latest is None or all_stopped.outcome is None:
            assert obstacle is not None
            return obstacle._replace(cause=Cause.NOT_RUN) if obstacle.cause is Cause.LOST else obstacle
        outcome = self._checked(all_stopped.outcome, all_stopped.all_succeeded, latest.number, may_be_cut_short)
        files, number = self._files, self._claimed.number
        if outcome.cause is Cause.SUCCEEDED:
            return outcome._replace(detail=self._warning(latest.number)) if may_be_cut_short else outcome
        if self._policy.recovery is None and outcome.cause is not Cause.LOST:
            return outcome
        if any(restart.generation == latest.number for restart in files.restarts(number)):
            return obstacle
        restart = Restart(outcome, newest_step(files, self._policy), time.time(), latest.number)
        restart = _reconsider_checkpoint(files, self._policy, number, restart)
        outcome = restart.outcome
        if obstacle is not None or not may_restart(self._policy, files.history(), number, restart):
            claim = self._claimed.claim
            if obstacle is None or obstacle.cause is not Cause.LOST or not claim.survives_losses:
                return outcome
            lack = "too few nodes are left" if claim.sizes else "no spare is left"
            return outcome._replace(detail=f"{outcome.detail}, and {lack}")
        if files.record_restart(number, restart):
            after = f" in {self.pause_s:g} s" if self.pause_s else ""
            note(files.log, f"{self._described(outcome)}. Restarting{after} in the same allocation.")
            notify_managers(files)
            self._notify_user()
        return None

    @property
    def pause_s(self) -> float:
        """Once the restart is on record."""
        with contextlib.suppress(OSError):
            has_stepped = self._files.progress(self._claimed.number) is not None
            return pause_before_restart_s(self._policy.recovery, self._files.history(), has_stepped)
        return 0

    def _warning(self, generation: int) -> str:
        """Of what went wrong after the work was done."""
        warnings = GenerationFiles(self._files.registry_folder(self._claimed.number, generation)).warnings()
        more = f", and {len(warnings) - 1} more like it" if warnings[1:] else ""
        return f"{warnings[0]}{more}" if warnings else ""

    def _checked(self, outcome: Outcome, all_succeeded: bool, generation: int, may_be_cut_short: bool) -> Outcome:
        """Told to stop, a script may exit with 0 halfway. Only its own word says that it is done."""
        policy = self._policy
        may_be_cut_short |= policy.checkpoints is not None
        if not may_be_cut_short or not all_succeeded or outcome.cause not in (Cause.SUCCEEDED, Cause.INTERRUPTED):
            return outcome
        done_file = policy.done_file and os.path.join(self._files.job_folder, policy.done_file)
        flags = settled_flags(self._files.registry_folder(self._claimed.number, generation), done_file)
        if DONE in flags:
            return Outcome(Cause.SUCCEEDED)
        is_plain = policy.checkpoints is None
        if outcome.cause is not Cause.SUCCEEDED or (ALERTED if is_plain else CUT_SHORT) not in flags:
            return outcome
        if PAUSING in flags:
            return PAUSED
        if WARNED in flags:
            return Outcome(Cause.INTERRUPTED, "it stopped after the warning of its time limit", planned=True)
        if RESIZING in flags and ALERTED in flags:
            return RESIZED
        if policy.done_file is not None:
            return Outcome(Cause.INTERRUPTED, f"it exited with status 0, but there is no {policy.done_file}")
        return Outcome(Cause.INTERRUPTED, "it exited with status 0 after a signal, without saying that it was done")

    def end_attempt(self, gang: Gang, outcome: Outcome, outputs: list[str] | None, was_signalled: bool) -> None:
        step = newest_step(self._files, self._policy)
        if outcome.cause is Cause.SUCCEEDED:
            one_host = gang.latest is not None and len(set(gang.latest.roster.hosts)) == 1
            JobFolder(self._files.job_folder).record_output_sizes(outputs if one_host else None)
            # A reopening, or an acceptance that came to nothing, may have left the record.
            if self._policy.checkpoints is not None:
                training_notes.set_cut_short(self._files.job_folder, None)
        else:
            outcome = acceptance.as_wished(self._files, self._claimed.number, self._policy, outcome, step)
        self.gave_verdict = self._give_verdict(outcome, step, was_signalled)
        if self.gave_verdict:
            self._cancel_joining_nodes()
            if outcome.cause is not Cause.SUCCEEDED:
                self._notify_user()
            if self._messenger is not None and not outcome.planned:  # a requeue must come before the time limit
                self._messenger.finish()
            self._tell_engine(has_lost_nodes=gang.has_lost_nodes and self._claimed.claim.survives_losses)

    def _cancel_joining_nodes(self) -> None:
        """A manager does this too, but none may be running."""
        if self._claimed.claim.sizes and not self._backend.queues_in_manager:
            try:
                joins.cancel_leftovers(self._backend, self._files, self._files.history(), self._claimed.number)
            except (OSError, UserError) as error:
                note(self._files.log, f"The nodes that were to join may still be queued: {error}")

    def _give_verdict(self, outcome: Outcome, step: int | None, was_signalled: bool) -> bool:
        files, claimed = self._files, self._claimed
        succeeded = outcome.cause is Cause.SUCCEEDED
        if outcome.planned and files.is_stopped():
            outcome = outcome._replace(detail=STOPPED_BY_USER)
        if was_signalled and not succeeded and self._stop_if_cancelled():
            note(files.log, "Its job was cancelled, so it is not started again.")
        if succeeded and outcome.detail:
            note(files.log, f"Warning: {outcome.detail}.")
        note(files.log, "Finished." if succeeded else self._described(outcome))
        history = claimed.history._replace(started=True, error=False) if succeeded else files.history()
        is_ours = publish_verdict(files, claimed.number, self._policy, history, outcome, step)
        notify_managers(files, but=claimed.local_manager)
        return is_ours

    def _tell_engine(self, has_lost_nodes: bool) -> None:
        """After the verdict, since the scheduler may answer by ending this process."""
        files, claimed, resources = self._files, self._claimed, self._claimed.spec.resources
        if self._policy.recovery is None and not has_lost_nodes and not resources.get("chain"):
            return
        verdict = files.verdict(claimed.number)
        goes_on = verdict.step is Step.SUBMIT
        if goes_on and verdict.outcome.planned and self._policy.recovery is not None and not claimed.request:
            resources = Resources(resources, avoid=faulty_hosts.current() or None)
            if answer := self._backend.node().requeue(resources, faulty_hosts.expired()):
                note(files.log, answer)
                return
        if has_lost_nodes or (resources.get("chain") and not goes_on):
            self._backend.node().release(str(claimed.claim.allocation), claimed.claim.workers, keep_chain=goes_on)

    def _stop_if_cancelled(self) -> bool:
        files, history = self._files, self._files.history()
        return stop_if_cancelled(files, own_ending(self._backend, files, history), self._policy, history)

    def _described(self, outcome: Outcome) -> str:
        other_log = f" (see {outcome.log})" if outcome.log not in (None, self._files.name("log")) else ""
        if outcome.resizing:
            return f"{outcome.detail[0].upper()}{outcome.detail[1:]}{other_log}"
        return f"{outcome.cause.value.replace('_', ' ').capitalize()}: {outcome.detail}{other_log}"


def _reconsider_checkpoint(files: TaskFiles, policy: Policy, number: int, restart: Restart) -> Restart:
    """Tries the checkpoint before the newest, once, when restarts keep failing. The result tells of any change.

    This is for checkpoints without checksums, whose damage shows in no other way. The newest moves aside for the trial,
    since a framework may look for it by itself. It comes back if the one before does no better.
    """
    layout, rules, step, folder = policy.checkpoints, policy.recovery, restart.checkpoint, files.job_folder
    if layout is None or rules is None or step is None or not is_failure(restart.outcome):
        return restart
    progress = files.progress(number)
    has_trained = progress is not None and progress.step > step
    trial = set_aside.read(folder)
    if trial is not None and trial.series != series_of(folder):  # the training has since started afresh
        trial = None
    if trial is not None and (trial.attempt, trial.generation) == (number, restart.generation):
        return restart  # this very run has begun it
    if trial is not None and trial.is_open:
        has_failed = step == trial.before and not has_trained
        set_aside.close(folder, layout, trial, undo=has_failed)
        if has_failed:
            news = f"Checkpoint {step} did no better than {trial.step}, so that is back in its place"
            return restart._replace(outcome=_telling(restart.outcome, news), checkpoint=trial.step)

    history = files.history()
    verdict = judge(policy, history, number, restart.outcome, restart.time, step)
    found = retry_counts(with_verdict(history, number, verdict._replace(marker=None)))
    retries_left = rules.retries + 1 - found.failures
    is_due = retries_left > 0 and found.failed_restarts >= (1 if retries_left == 1 else _FAILED_RESTARTS)
    if not is_due or has_trained or not is_crash(restart.outcome) or _is_spent(trial, step, history):
        return restart
    whole = (one for one in finding.in_folder(finding.root_of(folder, layout), layout) if not one.flaw)
    newest, before = next(whole, None), next((one for one in whole if one.step < step), None)
    if newest is None or before is None or finding.has_checksums(newest.path):
        return restart
    aside = set_aside.begin(folder, layout, before, Trial(step, before.step, number, restart.generation))
    news = f"Restarts from checkpoint {step} keep failing, so it moves to {aside} and the one before is tried"
    return restart._replace(outcome=_telling(restart.outcome, news), checkpoint=before.step)


def _is_spent(trial: Trial | None, step: int, history: History) -> bool:
    """There is one trial until the training has got further, or the user has stepped in."""
    if trial is None:
        return False
    since = [attempt for attempt in history.attempts if attempt.number >= trial.attempt]
    return step <= trial.step and not any(attempt.reopened or needs_user(attempt) for attempt in since)


def _telling(outcome: Outcome, news: str) -> Outcome:
    return outcome._replace(detail=f"{outcome.detail.removesuffix('.')}. {news}")
