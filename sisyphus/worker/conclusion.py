"""What the master does when a generation is over on all nodes: it restarts, or gives the attempt's verdict."""

import os
import time

from sisyphus.attempts.claims import Ticket
from sisyphus.attempts.logs import note
from sisyphus.attempts.policy import STOPPED_BY_USER, may_restart
from sisyphus.attempts.verdicts import give_verdict, newest_step, stop_if_cancelled
from sisyphus.engine import EngineBase
from sisyphus.rendezvous.gang import Generation, Settlement
from sisyphus.store import faulty_hosts
from sisyphus.store.board import ALERTED, CUT_SHORT, DONE, WARNED, Board, TeardownFiles
from sisyphus.store.inbox import notify_managers
from sisyphus.store.records import Cause, Outcome, Restart, Step
from sisyphus.store.task_files import TaskFiles
from sisyphus.worker.done_file import settled_flags
from sisyphus.worker.fallback import reconsider_checkpoint


class Conclusion:
    def __init__(self, files: TaskFiles, engine: EngineBase, ticket: Ticket) -> None:
        self._files = files
        self._engine = engine
        self._ticket = ticket
        self._policy = ticket.terms.policy

    def outcome_of_attempt(
        self, settlement: Settlement, latest: Generation | None, obstacle: Outcome | None, may_be_cut_short: bool
    ) -> Outcome | None:
        """None if a new generation is to follow. That is then on record."""
        if latest is None or settlement.outcome is None:
            assert obstacle is not None
            return obstacle._replace(cause=Cause.NOT_RUN) if obstacle.cause is Cause.LOST else obstacle
        outcome = self._checked(settlement.outcome, settlement.all_succeeded, latest.number, may_be_cut_short)
        files, number = self._files, self._ticket.number
        if outcome.cause is Cause.SUCCEEDED:
            return outcome._replace(detail=self._warning(latest.number)) if may_be_cut_short else outcome
        if self._policy.recovery is None and outcome.cause is not Cause.LOST:
            return outcome
        if any(restart.generation == latest.number for restart in files.restarts(number)):
            return obstacle
        restart = Restart(outcome, newest_step(files, self._policy), time.time(), latest.number)
        restart = reconsider_checkpoint(files, self._policy, number, restart)
        outcome = restart.outcome
        if obstacle is not None or not may_restart(self._policy, files.history(), number, restart):
            is_short = obstacle is not None and obstacle.cause is Cause.LOST and self._ticket.claim.spares
            return outcome._replace(detail=f"{outcome.detail}, and no spare is left") if is_short else outcome
        if files.record_restart(number, restart):
            after = f" in {self.pause_s:g} s" if self.pause_s else ""
            note(files.log, f"{self._described(outcome)}. Restarting{after} in the same allocation.")
            notify_managers(files)
        return None

    @property
    def pause_s(self) -> float:
        return 0 if self._policy.recovery is None else self._policy.recovery.after

    def _warning(self, generation: int) -> str:
        """Of what went wrong after the work was done."""
        warnings = TeardownFiles(self._files.registry_folder(self._ticket.number, generation)).warnings()
        more = f", and {len(warnings) - 1} more like it" if warnings[1:] else ""
        return f"{warnings[0]}{more}" if warnings else ""

    def _checked(self, outcome: Outcome, all_succeeded: bool, generation: int, may_be_cut_short: bool) -> Outcome:
        """Told to stop, a script may exit with 0 halfway. Only its own word says that it is done."""
        policy = self._policy
        may_be_cut_short |= policy.checkpoints is not None
        if not may_be_cut_short or not all_succeeded or outcome.cause not in (Cause.SUCCEEDED, Cause.INTERRUPTED):
            return outcome
        done_file = policy.done_file and os.path.join(self._files.job_folder, policy.done_file)
        board = Board(self._files.registry_folder(self._ticket.number, generation))
        flags = settled_flags(board, done_file)
        if DONE in flags:
            return Outcome(Cause.SUCCEEDED)
        is_plain = policy.checkpoints is None
        if outcome.cause is not Cause.SUCCEEDED or (ALERTED if is_plain else CUT_SHORT) not in flags:
            return outcome
        if WARNED in flags:
            return Outcome(Cause.INTERRUPTED, "it stopped after the warning of its time limit", planned=True)
        if policy.done_file is not None:
            return Outcome(Cause.INTERRUPTED, f"it exited with status 0, but there is no {policy.done_file}")
        return Outcome(Cause.INTERRUPTED, "it exited with status 0 after a signal, without saying that it was done")

    def give_verdict(self, outcome: Outcome, was_signalled: bool) -> bool:
        files, ticket = self._files, self._ticket
        succeeded = outcome.cause is Cause.SUCCEEDED
        if outcome.planned and files.is_stopped():
            outcome = outcome._replace(detail=STOPPED_BY_USER)
        if was_signalled and not succeeded and stop_if_cancelled(files, self._engine, self._policy, files.history()):
            note(files.log, "Its job was cancelled, so it is not started again.")
        if succeeded and outcome.detail:
            note(files.log, f"Warning: {outcome.detail}.")
        note(files.log, "Finished." if succeeded else self._described(outcome))
        history = ticket.history._replace(started=True, error=False) if succeeded else files.history()
        is_ours = give_verdict(files, ticket.number, self._policy, history, outcome)
        notify_managers(files)
        return is_ours

    def tell_engine(self, has_lost_nodes: bool) -> None:
        """After the verdict, since the scheduler may answer by ending this process."""
        files, ticket, rqmt = self._files, self._ticket, self._ticket.terms.rqmt
        if self._policy.recovery is None and not has_lost_nodes and not rqmt.get("chain"):
            return
        verdict = files.verdict(ticket.number)
        goes_on = verdict.step is Step.SUBMIT
        if goes_on and verdict.outcome.planned and self._policy.recovery is not None:
            faulty = faulty_hosts.current()
            if answer := self._engine._sis_requeue(rqmt | {"avoid": faulty} if faulty else rqmt):
                note(files.log, answer)
                return
        if has_lost_nodes or (rqmt.get("chain") and not goes_on):
            self._engine._sis_release(ticket.claim, keep_chain=goes_on)

    def _described(self, outcome: Outcome) -> str:
        other_log = f" (see {outcome.log})" if outcome.log not in (None, self._files.name("log")) else ""
        return f"{outcome.cause.value.replace('_', ' ').capitalize()}: {outcome.detail}{other_log}"
