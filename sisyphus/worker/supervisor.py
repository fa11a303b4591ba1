"""Sees one attempt through on this node, from the claim to the verdict."""

import contextlib
import enum
import math
import os
import signal
import time
from collections.abc import Callable

from sisyphus import global_settings as gs
from sisyphus.attempts.claims import Ticket
from sisyphus.attempts.lease import beat_interval_s
from sisyphus.attempts.logs import Echo
from sisyphus.attempts.policy import STOPPED_BY_USER
from sisyphus.base.descendants import Shutdown
from sisyphus.base.process import host_name
from sisyphus.engine import Allocation, EngineBase
from sisyphus.rendezvous.gang import Generation, Settlement
from sisyphus.store.job_folder import JobFolder
from sisyphus.store.records import Cause, Outcome
from sisyphus.store.task_files import TaskFiles
from sisyphus.worker.arrival import Arrival
from sisyphus.worker.children import Children
from sisyphus.worker.conclusion import Conclusion
from sisyphus.worker.node import Node
from sisyphus.worker.run import Run
from sisyphus.worker.signals import Signals
from sisyphus.worker.stop import Stop, grace_s
from sisyphus.worker.teardown import Teardown
from sisyphus.worker.usage import UsageRecorder
from sisyphus.worker.watchdog import long_timeout_s

_SHORT_PAUSE_S = 0.02
_ECHO_PAUSE_S = 0.2
_START_UP_SLACK_S = 10  # the scheduler counts time from a little before we do
_PATIENCE_IN_TIMEOUTS = 4
_MOST_LOOKS = 3  # on a slow file server every look is late


class Output(enum.Enum):
    """Where the task writes."""

    LOG = enum.auto()
    LOG_AND_ECHO = enum.auto()
    TERMINAL = enum.auto()


class Supervisor:
    def __init__(
        self,
        files: TaskFiles,
        engine: EngineBase,
        allocation: Allocation,
        ticket: Ticket,
        signals: Signals,
        output: Output,
    ) -> None:
        self._files = files
        self._engine = engine
        self._allocation = allocation
        self._ticket = ticket
        self._policy = ticket.terms.policy
        self._signals = signals
        self._output = output
        self._arrival = Arrival(files, allocation, ticket)
        self._conclusion = Conclusion(files, engine, ticket)
        self._children = Children(allocation.id, signals, grace_s(self._policy))
        self._usage: UsageRecorder | None = None
        self._echo: Echo | None = None
        self._run: Run | None = None
        self._outputs: list[str] | None = None
        self._served = -1  # the last generation that this node has seen to
        self._is_current = True
        self._is_leaving = self._has_launched = self._ran_ranks = False
        self._users_signal: str | None = None
        self._beat_at = time.monotonic() + beat_interval_s(gs.HEARTBEAT_TIMEOUT)
        self._checked_at = ticket.admitted_at
        if self._is_still_current():
            self._arrival.open_log()
        self._gang = self._arrival.join_gang()

    def run(self) -> Outcome | None:
        """How the attempt ended, if it fell to this node to say so."""
        gang = self._gang
        try:
            self._pause(self._ticket.pause_s())
            while True:
                self._until(lambda: self._is_out() or self._unserved() is not None or gang.settlement is not None)
                if (generation := self._unserved()) is not None:
                    self._serve(generation)
                elif self._is_out():
                    if self._is_current:
                        gang.leave()
                    return None
                elif gang.settlement is not None and (outcome := self._settle_patiently(gang.settlement)):
                    return outcome
        finally:
            gang.close()
            if self._echo is not None:
                self._echo.advance()

    def _unserved(self) -> Generation | None:
        latest = self._gang.latest
        return latest if latest is not None and latest.number > self._served else None

    def _is_superseded(self) -> bool:
        return not self._is_current or self._gang.is_presumed_dead

    def _must_kill(self) -> bool:
        """What may already have a successor gets no time to write more."""
        return self._is_superseded() or self._users_signal == "KILL"

    def _is_out(self) -> bool:
        """Also passes a request to stop on to the gang."""
        gang, received = self._gang, self._signals.received
        if (received is not None or self._users_signal not in (None, "USR1")) and not self._is_superseded():
            if gang.latest is not None and gang.latest.node_rank is None and gang.latest.end is None:
                self._is_leaving = True  # a spare's host may be going down, and the others need not
            elif received is None:
                gang.give_up(Outcome(Cause.INTERRUPTED, STOPPED_BY_USER))
            elif not self._is_leaving:
                is_late = time.time() > (self._allocation.end_time or math.inf) - _START_UP_SLACK_S
                detail = f"its worker on {host_name()} received {received.name}{' at the time limit' * is_late}"
                gang.give_up(Outcome(Cause.INTERRUPTED, detail))
        return self._is_superseded() or gang.is_dropped or self._is_leaving

    def _is_warned(self) -> bool:
        return self._signals.is_warned or self._users_signal == "USR1" or time.time() >= self._warn_at()

    def _warn_at(self) -> float:
        """Also where the scheduler sends a warning, since a wrapper or a container may swallow that."""
        rules, allocation = self._policy.recovery, self._allocation
        if rules is None or not rules.warning or allocation.end_time is None:
            return math.inf
        return max(allocation.end_time - rules.warning, (self._ticket.claim.time + allocation.end_time) / 2)

    def _serve(self, generation: Generation) -> None:
        gang = self._gang
        self._served = generation.number
        self._usage = self._usage or UsageRecorder(
            self._files, self._engine, self._ticket.terms.rqmt, self._ticket.number
        )
        if generation.node_rank is None:
            return
        try:
            if not self._has_ended() and self._start(generation, generation.node_rank):
                self._until(self._watch_run)
        finally:
            self._stop_processes()
        if not self._is_superseded():
            gang.confirm_stop()

    def _has_ended(self) -> bool:
        return self._is_out() or self._gang.latest is None or self._gang.latest.end is not None

    def _start(self, generation: Generation, node_rank: int) -> bool:
        assignment, log, name = self._arrival.announce(generation, node_rank)
        if node_rank == 0 and self._usage is not None:
            self._usage.write()
        if self._output is Output.LOG_AND_ECHO and self._echo is None:
            self._echo = Echo(log)
        self._sweep_host()
        if self._is_still_current():
            teardown = Teardown(assignment.context, long_timeout_s(self._policy.recovery))
            node = Node(self._children, assignment, None if self._output is Output.TERMINAL else log, name, teardown)
            self._run = Run(node, self._gang, assignment, self._policy, self._ticket.number)
        return self._run is not None

    def _sweep_host(self) -> None:
        """A spare may share its host with the dead node that it replaces, and with what that has left."""
        if self._ticket.claim.spares:
            self._until(Shutdown(self._remaining, 0).advance, _SHORT_PAUSE_S)

    def _watch_run(self) -> bool:
        assert self._run is not None
        if self._is_warned():
            self._run.warn()
        outcome = self._run.look(time.monotonic())
        # A signal outranks the task's own result: told to stop, a task may fail, or return with half its work done.
        if outcome is not None and not self._has_ended():
            self._run.report(outcome)
        return self._has_ended()

    def _remaining(self) -> set[int]:
        return self._children.remaining(has_neighbours=self._ticket.claim.workers > 1 or self._has_launched)

    def _stop_processes(self) -> None:
        gang, run, self._run = self._gang, self._run, None
        self._has_launched = run is not None and run.node.has_launcher
        if run is not None and not self._must_kill() and self._remaining():
            end = (gang.latest and gang.latest.end) or Outcome(Cause.INTERRUPTED)
            run.announce_stop(end)
            # SIGINT has usually reached the whole group, and the task is now tidying up.
            term_after_s = grace_s(self._policy) if self._signals.received is signal.SIGINT else 0
            stop = Stop(run.node, end, self._policy, term_after_s, self._remaining)
            self._until(lambda: self._must_kill() or stop.advance(), _SHORT_PAUSE_S)
        if run is None or self._must_kill():
            self._until(Shutdown(self._remaining, 0).advance, _SHORT_PAUSE_S)
        if run is not None:
            run.node.close()
            self._outputs, self._ran_ranks = run.node.outputs, run.node.ran_ranks
            if run.node.has_succeeded and not self._is_superseded():
                gang.report_success()
        self._children.dismiss_keeper()

    def _settle_patiently(self, settlement: Settlement) -> Outcome | None:
        """A disk that is full, or a file server that is away, for a moment must not cost a finished task."""
        deadline = time.monotonic() + _PATIENCE_IN_TIMEOUTS * gs.HEARTBEAT_TIMEOUT
        while self._check_current():
            try:
                return self._settle(settlement)
            except OSError:
                if time.monotonic() > deadline or self._signals.received is not None:
                    raise
                self._signals.wait(beat_interval_s(gs.HEARTBEAT_TIMEOUT))
        return None

    def _settle(self, settlement: Settlement) -> Outcome | None:
        gang, files, ticket = self._gang, self._files, self._ticket
        may_be_cut_short = self._is_warned() or self._ran_ranks
        outcome = self._conclusion.outcome_of_attempt(settlement, gang.latest, gang.obstacle, may_be_cut_short)
        if outcome is None:
            self._pause(self._conclusion.pause_s)
            if gang.obstacle is None:
                gang.allow_restart()
            return None
        usage = self._usage or UsageRecorder(files, self._engine, ticket.terms.rqmt, ticket.number)
        usage.finish(self._children.peak_rss_kb, self._children.cpu_s, outcome.out_of_memory)
        if outcome.cause is Cause.SUCCEEDED:
            one_host = gang.latest is not None and len(set(gang.latest.roster.hosts)) == 1
            JobFolder(files.job_folder).record_output_sizes(self._outputs if one_host else None)
        if self._conclusion.give_verdict(outcome, was_signalled=self._signals.received is not None):
            self._conclusion.tell_engine(has_lost_nodes=gang.has_lost_nodes and ticket.claim.spares > 0)
        return outcome

    def _pause(self, seconds: float) -> None:
        end = time.monotonic() + seconds

        def is_over() -> bool:
            if self._users_signal == "USR1":  # nothing is running that could save
                self._gang.give_up(Outcome(Cause.INTERRUPTED, STOPPED_BY_USER))
            return time.monotonic() >= end or self._is_out() or self._gang.obstacle is not None

        self._until(is_over, 0.1)

    def _until(self, condition: Callable[[], bool], longest_pause_s: float = math.inf) -> None:
        """Keeps up the heartbeats and the usage file while it waits."""
        while not condition():
            now = time.monotonic()
            with contextlib.suppress(OSError):  # a file server's hiccup must not end healthy work
                self._keep_up(now)
            if condition():
                return
            pauses, sources = [longest_pause_s, self._beat_at - now], []
            if not self._is_superseded():
                pauses += [self._gang.pause_s, *([self._usage.pause_s(now)] if self._usage and self._is_first else [])]
                sources += self._gang.sources()
            if self._run is not None:
                pauses += [self._run.pause_s(now), *([] if self._is_warned() else [self._warn_at() - time.time()])]
                sources += self._run.node.sources()
            pauses += [] if self._echo is None else [_ECHO_PAUSE_S]
            self._signals.wait(max(min(pauses), 0.001), sources)

    @property
    def _is_first(self) -> bool:
        return self._gang.latest is not None and self._gang.latest.node_rank == 0

    def _keep_up(self, now: float) -> None:
        gang, is_due = self._gang, now >= self._beat_at
        if self._echo is not None:
            self._echo.advance()
        if is_due:
            self._beat_at = now + beat_interval_s(gs.HEARTBEAT_TIMEOUT)
        awaits_verdict = gang.obstacle is not None or (gang.latest is not None and gang.latest.end is not None)
        if is_due or (awaits_verdict and self._ticket.claim.workers > 1):
            self._check_current()
        if not self._is_superseded():
            gang.advance(now)
        if self._is_superseded():
            return
        if is_due:
            self._users_signal = self._files.stop_signal()
            # More than one writes it, so that it goes on while a lost master is replaced.
            if gang.latest is None or gang.latest.node_rank in (0, 1, None):
                self._files.write_heartbeat(self._ticket.number, int.from_bytes(os.urandom(6), "big"))
        if self._usage is not None and self._is_first:
            self._usage.advance(now)

    def _is_still_current(self) -> bool:
        """Looks again if this process may have stood still since the last look, or during it."""
        for _ in range(_MOST_LOOKS):
            if time.monotonic() - self._checked_at > beat_interval_s(gs.HEARTBEAT_TIMEOUT):
                self._check_current()
        return self._is_current

    def _check_current(self) -> bool:
        self._checked_at = time.monotonic()
        with contextlib.suppress(OSError):  # no answer is not "no"
            self._is_current = self._is_current and self._files.is_current(self._ticket.number, self._allocation.id)
        return self._is_current
