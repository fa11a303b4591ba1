"""Sees one attempt through on this node. It turns what it observes into events, and does what `states.step` says."""

import contextlib
import enum
import math
import os
import signal
import time
from collections.abc import Iterator

from sisyphus import global_settings as gs
from sisyphus.attempts.claims import ClaimedAttempt
from sisyphus.attempts.logs import Echo
from sisyphus.backend import Allocation
from sisyphus.backend.adapter import backend_of
from sisyphus.base.descendants import Shutdown
from sisyphus.base.ipc import Signals
from sisyphus.base.process import beat_interval_s, host_name
from sisyphus.engine import EngineBase
from sisyphus.store.gang_files import GenerationFiles
from sisyphus.store.records import Cause, Outcome
from sisyphus.store.task_files import TaskFiles
from sisyphus.worker import states
from sisyphus.worker.children import Children
from sisyphus.worker.conclusion import Conclusion
from sisyphus.worker.generation import GracefulStop, announce, grace_s, join_gang, open_log
from sisyphus.worker.node import NodeProcesses
from sisyphus.worker.standbys import Standbys
from sisyphus.worker.states import Do, Event, Seen
from sisyphus.worker.task_run import TaskRun
from sisyphus.worker.usage import UsageRecorder
from sisyphus.worker.watchdog import Teardown, long_timeout_s

_SHUTDOWN_PAUSE_S = 0.02
_ECHO_PAUSE_S = 0.2
_START_UP_SLACK_S = 10  # the scheduler counts time from a little before we do
_MOST_LOOKS = 3  # on a slow file server every look is late
_USER_REQUESTS = {"USR1": Seen.USER_WARNING, "KILL": Seen.USER_KILL}


class OutputMode(enum.Enum):
    """Where the task writes."""

    LOG = enum.auto()
    LOG_AND_ECHO = enum.auto()
    TERMINAL = enum.auto()


class _Fence:
    """Whether the attempt is still this allocation's."""

    def __init__(self, files: TaskFiles, claimed: ClaimedAttempt) -> None:
        self.is_current = True
        self._files, self._number, self._allocation_id = files, claimed.number, str(claimed.claim.allocation)
        self._checked_at = claimed.admitted_at

    def check(self) -> bool:
        self._checked_at = time.monotonic()
        with contextlib.suppress(OSError):  # no answer is not "no"
            self.is_current = self.is_current and self._files.is_current(self._number, self._allocation_id)
        return self.is_current

    def check_if_stale(self) -> bool:
        """This process may have stood still since the last look, or during it."""
        for _ in range(_MOST_LOOKS):
            if time.monotonic() - self._checked_at > beat_interval_s(gs.HEARTBEAT_TIMEOUT):
                self.check()
        return self.is_current


class Supervisor:
    def __init__(
        self,
        files: TaskFiles,
        engine: EngineBase,
        allocation: Allocation,
        claimed: ClaimedAttempt,
        signals: Signals,
        children: Children,
        output: OutputMode,
    ) -> None:
        self._files, self._engine, self._allocation, self._claimed = files, engine, allocation, claimed
        self._signals, self._children, self._output = signals, children, output
        self._conclusion = Conclusion(files, engine, claimed)
        self._fence = _Fence(files, claimed)
        rules = claimed.spec.policy.recovery
        self._standbys = Standbys(children, are_wanted=rules is not None and rules.standby)
        self._usage: UsageRecorder | None = None
        self._echo: Echo | None = None
        self._run: TaskRun | None = None  # until its processes are gone
        self._closed: NodeProcesses | None = None  # those of the latest generation that this node has stopped
        self._shutdown: Shutdown | GracefulStop | None = None  # while processes are being ended
        self._user_signal: str | None = None
        self._signalled: Outcome | None = None
        self._beat_at = time.monotonic() + beat_interval_s(gs.HEARTBEAT_TIMEOUT)
        if self._fence.check_if_stale():
            open_log(files, allocation, claimed)
        self._gang = join_gang(files, allocation, claimed, self._standbys.are_wanted)
        self._state: states.State = states.Delaying()
        self._timer_at = time.monotonic() + claimed.pause_s()

    def run(self) -> Outcome | None:
        """How the attempt ended, if it fell to this node to say so."""
        try:
            return self._loop()
        except BaseException:
            self._handle(Seen.CRASH)
            self._loop()
            raise
        finally:
            self._standbys.close()
            if self._standbys.are_wanted:
                self._children.dismiss_reaper()
            self._gang.close()
            if self._echo is not None:
                self._echo.advance()

    @property
    def gave_verdict(self) -> bool:
        return self._conclusion.gave_verdict

    def _loop(self) -> Outcome | None:
        while not isinstance(self._state, states.Done):
            if self._react():
                continue
            with contextlib.suppress(OSError):  # a file server's hiccup must not end healthy work
                self._keep_up(time.monotonic())
            with contextlib.suppress(OSError):
                self._keep_standbys(time.monotonic())
            if not self._react():
                self._wait()
        return self._state.outcome

    def _react(self) -> bool:
        """True if the state has changed. The new one must then hear the most urgent events first."""
        return any(self._handle(event) for event in self._events())

    def _handle(self, event: Event) -> bool:
        before = self._state
        self._state, actions = states.step(before, event)
        for action in actions:
            if (result := self._perform(action)) is not None:
                self._handle(result)
        return self._state is not before

    def _events(self) -> Iterator[Event]:
        """All that holds, the most urgent first. Each is looked at only after those before it have been acted on."""
        gang = self._gang
        if self._is_superseded():
            yield Seen.SUPERSEDED
        # Read before the signals, which outrank it: told to stop, a task may fail, or return with half its work done.
        result = None if self._running is None else self._running.look(time.monotonic())
        is_spare = gang.latest is not None and gang.latest.node_rank is None and gang.latest.end is None
        yield Seen.SPARE if is_spare else Seen.NOT_SPARE
        if self._is_warned():
            yield Seen.WARNING
        if (received := self._signals.received) is not None:
            self._signalled = self._signalled or self._outcome_of(received)
            yield states.Signalled(self._signalled)
        if self._user_signal is not None:
            yield _USER_REQUESTS.get(self._user_signal, Seen.USER_STOP)
        if gang.latest is not None and gang.latest.node_rank is not None:
            yield states.InRoster(gang.latest)
        if result is not None and self._generation_end() is None:
            yield states.TaskEnded(result)
        if (end := self._generation_end()) is not None:
            yield states.GenerationEnded(end)
        if gang.is_dropped:
            yield Seen.DROPPED
        if self._shutdown is not None and self._shutdown.advance():
            self._shutdown = None
            yield Seen.PROCESSES_GONE
        if gang.obstacle is not None:
            yield Seen.NO_RESTART
        if gang.all_stopped is not None:
            yield Seen.ALL_STOPPED
        if time.monotonic() >= self._timer_at:
            yield Seen.TIMER

    def _outcome_of(self, received: signal.Signals) -> Outcome:
        if backend_of(self._engine).node().is_over_memory():
            return Outcome(Cause.INTERRUPTED, f"it exceeded its memory limit on {host_name()}", out_of_memory=True)
        is_late = time.time() > (self._allocation.end_time or math.inf) - _START_UP_SLACK_S
        when = " at the time limit" if is_late else ""
        return Outcome(Cause.INTERRUPTED, f"its worker on {host_name()} received {received.name}{when}")

    def _perform(self, action: states.Action) -> Event | None:
        """Returns the action's result, if it has one at once."""
        gang, run, policy = self._gang, self._run, self._claimed.spec.policy
        match action:
            case Do.MEASURE_USAGE:
                self._recorder()
            case Do.CLEAR_HOST:
                # Only a spare or a survivor may share its host with a dead node.
                return self._perform(Do.KILL) if self._claimed.claim.survives_losses else Seen.PROCESSES_GONE
            case Do.START_TASK:
                return self._start_task()
            case Do.WARN if run:
                run.save_request.warn()
            case states.Report(outcome) if run:
                run.report(outcome)
            case states.GiveUp(outcome):
                gang.give_up(outcome)
            case states.StopTask(outcome) if run:
                if not self._remaining():
                    return Seen.PROCESSES_GONE
                # SIGINT has usually reached the whole group, and the task is now tidying up.
                term_after_s = grace_s(policy) if self._signals.received is signal.SIGINT else 0
                run.announce_stop(outcome)
                self._shutdown = GracefulStop(run.node, outcome, policy, term_after_s, self._remaining)
            case Do.KILL | states.StopTask():
                self._shutdown = Shutdown(self._remaining, grace_s=0)
            case Do.CLOSE_TASK:
                self._run = self._closed = None
                if run is not None:
                    run.node.close()
                    self._closed = run.node
                if not self._standbys.are_wanted:  # which the reaper would end as it goes
                    self._children.dismiss_reaper()
            case Do.CONFIRM_STOP:
                if self._closed is not None and self._closed.has_succeeded:
                    gang.report_success()
                gang.confirm_stop()
            case Do.CONCLUDE:
                return self._conclude()
            case Do.TIME_PAUSE:
                self._timer_at = time.monotonic() + self._conclusion.pause_s
            case Do.TIME_RETRY:
                self._timer_at = time.monotonic() + beat_interval_s(gs.HEARTBEAT_TIMEOUT)
            case Do.ALLOW_RESTART:
                gang.allow_restart()
            case Do.LEAVE:
                gang.leave()
            case states.Raise(error):
                raise error
            case _:
                raise AssertionError(f"{self._state} cannot perform {action}")
        return None

    def _start_task(self) -> Event | None:
        assignment, log, name = announce(self._files, self._allocation, self._claimed, self._gang)
        if self._is_first:
            self._recorder().write()
        if self._output is OutputMode.LOG_AND_ECHO and self._echo is None:
            self._echo = Echo(log)
        if not self._fence.check_if_stale():
            return Seen.SUPERSEDED
        teardown = Teardown(assignment.context, long_timeout_s(self._claimed.spec.policy.recovery))
        own_log = None if self._output is OutputMode.TERMINAL else log
        node = NodeProcesses(self._children, assignment, own_log, name, teardown, self._standbys)
        self._run = TaskRun(node, self._gang, assignment, self._claimed)
        return None

    def _conclude(self) -> Event:
        if not self._fence.check():
            return Seen.SUPERSEDED
        ran_ranks, outputs = (False, None) if self._closed is None else (self._closed.ran_ranks, self._closed.outputs)
        try:
            outcome = self._conclusion.outcome_of_attempt(self._gang, may_be_cut_short=self._is_warned() or ran_ranks)
            if outcome is not None:
                self._recorder().finish(self._children.peak_rss_kb, self._children.cpu_s, outcome.out_of_memory)
                self._conclusion.end_attempt(self._gang, outcome, outputs, self._signals.received is not None)
        except OSError as error:
            return states.WriteFailed(error)
        return states.Concluded(outcome)

    def _keep_up(self, now: float) -> None:
        """In every state: the heartbeats, the gang's files and the usage file."""
        gang, is_due = self._gang, now >= self._beat_at
        if self._echo is not None:
            self._echo.advance()
        if is_due:
            self._beat_at = now + beat_interval_s(gs.HEARTBEAT_TIMEOUT)
        awaits_verdict = gang.obstacle is not None or self._generation_end() is not None
        if is_due or (awaits_verdict and self._claimed.claim.has_registry):
            self._fence.check()
        if not self._is_superseded():
            gang.advance(now)
        if self._is_superseded():
            return
        if is_due:
            self._user_signal = self._files.stop_signal()
            # More than one writes it, so that it goes on while a lost master is replaced.
            if gang.latest is None or gang.latest.node_rank in (0, 1, None):
                self._files.write_heartbeat(self._claimed.number, int.from_bytes(os.urandom(6), "big"))
        if self._usage is not None and self._is_first:
            self._usage.advance(now)

    def _keep_standbys(self, now: float) -> None:
        if (latest := self._gang.latest) is None:
            return
        shared = GenerationFiles(self._files.registry_folder(self._claimed.number, latest.number))
        # Spares copy the last node, because a gang's first also has the controller.
        is_model = self._claimed.claim.survives_losses and latest.node_rank == len(latest.roster.ids) - 1
        self._standbys.advance(now, shared if is_model else None)
        if isinstance(self._state, states.Spare):
            self._standbys.follow(now, shared)
            if self._standbys.are_warm(now):
                self._gang.report_warm()

    def _wait(self) -> None:
        now = time.monotonic()
        pauses = [self._beat_at - now, self._standbys.pause_s(now, isinstance(self._state, states.Spare))]
        sources = self._standbys.sources()
        if isinstance(self._state, states.Delaying | states.Pausing | states.AwaitingDisk):
            pauses.append(self._timer_at - now)
        if not self._is_superseded():
            pauses.append(self._gang.pause_s)
            sources += self._gang.sources()
            if self._usage is not None and self._is_first:
                pauses.append(self._usage.pause_s(now))
        if self._running is not None:
            pauses.append(self._running.pause_s(now))
            sources += self._running.node.sources()
            if not self._is_warned():
                pauses.append(self._warn_at() - time.time())
        if self._shutdown is not None:
            pauses.append(_SHUTDOWN_PAUSE_S)
        if self._echo is not None:
            pauses.append(_ECHO_PAUSE_S)
        self._signals.wait(max(min(pauses), 0.001), sources)

    @property
    def _running(self) -> TaskRun | None:
        return self._run if isinstance(self._state, states.Running) else None

    @property
    def _is_first(self) -> bool:
        return self._gang.latest is not None and self._gang.latest.node_rank == 0

    def _generation_end(self) -> Outcome | None:
        return None if self._gang.latest is None else self._gang.latest.end

    def _is_superseded(self) -> bool:
        return not self._fence.is_current or self._gang.is_presumed_dead

    def _is_warned(self) -> bool:
        return self._signals.is_warned or self._user_signal == "USR1" or time.time() >= self._warn_at()

    def _warn_at(self) -> float:
        """Also where the scheduler sends a warning, since a wrapper or a container may swallow that."""
        rules, end_time = self._claimed.spec.policy.recovery, self._allocation.end_time
        if rules is None or not rules.warning or end_time is None:
            return math.inf
        return max(end_time - rules.warning, (self._claimed.claim.time + end_time) / 2)

    def _remaining(self) -> set[int]:
        has_launched = self._run is not None and self._run.node.has_launcher
        pids = self._children.remaining(has_neighbours=self._claimed.claim.has_registry or has_launched)
        return pids - self._standbys.pids() - self._conclusion.pids()

    def _recorder(self) -> UsageRecorder:
        if self._usage is None:
            self._usage = UsageRecorder(self._files, self._engine, self._claimed.spec.resources, self._claimed.number)
        return self._usage
