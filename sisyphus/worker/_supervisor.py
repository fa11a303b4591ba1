"""Sees one attempt through on this node, from the claim to the verdict."""

import contextlib
import enum
import signal
import time
from collections.abc import Callable

from sisyphus import global_settings as gs
from sisyphus._process import host_name
from sisyphus._task_context import TaskContext
from sisyphus.engine import EngineBase, _Allocation
from sisyphus.rendezvous._gang import Gang, RegistryGang, SoloGang
from sisyphus.rendezvous._lease import beat_interval_s
from sisyphus.store import _files
from sisyphus.store._inbox import notify_managers
from sisyphus.store._job_folder import JobFolder
from sisyphus.store._records import Cause, Outcome
from sisyphus.store._registry_files import RegistryFiles, Roster
from sisyphus.store._task_files import TaskFiles
from sisyphus.worker._admission import Ticket
from sisyphus.worker._code_version import recipes_commit
from sisyphus.worker._descendants import Shutdown
from sisyphus.worker._logs import Echo, banner, note
from sisyphus.worker._node import Node
from sisyphus.worker._signals import Signals
from sisyphus.worker._task_process import Assignment
from sisyphus.worker._usage import UsageRecorder
from sisyphus.worker._verdicts import give_verdict

_GENERATION = 0  # an attempt does not restart inside its allocation
_SHORT_PAUSE_S = 0.02
_ECHO_PAUSE_S = 0.2
_START_UP_SLACK_S = 10  # the scheduler counts time from a little before we do
_PATIENCE_IN_TIMEOUTS = 4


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
        allocation: _Allocation,
        ticket: Ticket,
        signals: Signals,
        output: Output,
    ) -> None:
        self._files = files
        self._engine = engine
        self._allocation = allocation
        self._ticket = ticket
        self._signals = signals
        self._output = output
        self._node = Node(files, allocation.id, signals, gs.STOP_GRACE_PERIOD)
        self._usage: UsageRecorder | None = None
        self._echo: Echo | None = None
        self._is_current = True
        self._beats = 0
        self._beat_at = time.monotonic() + beat_interval_s(gs.HEARTBEAT_TIMEOUT)
        self._open_log()
        self._gang = self._join_gang()

    def run(self) -> Outcome | None:
        """How the attempt ended, or None if it was taken from this node."""
        gang = self._gang
        try:
            self._until(lambda: gang.roster is not None or self._should_stop())
            if gang.roster is not None and gang.node_rank is None:
                return None  # more nodes came than were asked for
            if gang.roster is not None and gang.node_rank is not None and not self._should_stop():
                self._start(gang.roster, gang.node_rank)
                self._until(self._has_result)
            self._until(self._should_stop)
        finally:
            self._stop_processes()
            self._node.close()
            gang.close()
        if self._is_current:
            gang.confirm_stop()
            self._until(lambda: gang.may_give_verdict or not self._check_current())
        if gang.end is not None and gang.may_give_verdict:
            self._conclude_patiently(gang.end)
        if self._echo is not None:
            self._echo.advance()
        return gang.end

    def _open_log(self) -> None:
        if not self._ticket.is_owner:
            return
        history = self._ticket.history
        if history.error:
            self._files.set_failed_try_aside(history.failed_tries)
        facts = [f"task {self._files.task_name}.{self._files.task_id}"]
        if self._allocation.hosts:  # a scheduler's, where a call of git costs nothing beside the wait in its queue
            facts.append(f"job {self._allocation.id} on {' '.join(self._allocation.hosts)}")
            facts.append(f"recipes at {recipes_commit(self._files.job_folder) or 'no git commit'}")
        banner(self._files.log, self._ticket.number, ", ".join(facts))
        notify_managers(self._files)

    def _join_gang(self) -> Gang:
        if self._ticket.nodes == 1:
            return SoloGang()
        return RegistryGang(
            RegistryFiles(self._files.registry_folder(self._ticket.number, _GENERATION)),
            self._ticket.nodes,
            heartbeat_timeout_s=gs.HEARTBEAT_TIMEOUT,
            rendezvous_timeout_s=gs.RENDEZVOUS_TIMEOUT,
            expected_hosts=self._allocation.hosts,
        )

    def _start(self, roster: Roster, node_rank: int) -> None:
        files, ticket = self._files, self._ticket
        log = files.log
        if ticket.nodes > 1:
            log = files.node_log(node_rank)
            banner(log, ticket.number, f"node {node_rank} of {ticket.nodes}")
            if node_rank == 0:
                meeting = f"{', '.join(roster.hosts)} meet at {roster.master_addr}:{roster.master_port}"
                note(files.log, f"The nodes {meeting}. Each has a log of its own.")
        if node_rank == 0:
            self._usage = UsageRecorder(files, self._engine, ticket.terms.rqmt, ticket.number)
            self._usage.write()
        if self._output is Output.LOG_AND_ECHO:
            self._echo = Echo(log)
        context = TaskContext(
            task_id=files.task_id,
            hosts=roster.hosts,
            node_rank=node_rank,
            master_addr=roster.master_addr,
            master_port=roster.master_port,
            generation=_GENERATION,
            restart_count=ticket.restart_count,
            cpus=ticket.terms.rqmt.get("cpu", 1),
            end_time=self._allocation.end_time,
            stop_flag=files.stop_flag(ticket.number, _GENERATION, node_rank),
            progress_file=files.progress_file(ticket.number),
            board=files.registry_folder(ticket.number, _GENERATION),
        )
        intent = ticket.history.last_intent
        elsewhere = intent is None or intent.submitter.host != host_name()
        assignment = Assignment(files, self._engine, ticket.terms.rqmt, context, elsewhere)
        self._node.start(assignment, None if self._output is Output.TERMINAL else log, ticket.number)

    def _has_result(self) -> bool:
        outcome = self._node.advance(time.monotonic())
        # A signal outranks the task's own result: told to stop, a task may fail, or return with half its work done.
        if self._should_stop():
            return True
        if outcome is not None:
            self._gang.report(outcome)
        return outcome is not None

    def _should_stop(self) -> bool:
        received = self._signals.received
        if received is not None and self._gang.end is None and self._is_current:
            is_late = time.time() > (self._allocation.end_time or float("inf")) - _START_UP_SLACK_S
            detail = f"its worker on {host_name()} received {received.name}{' at the time limit' * is_late}"
            self._gang.report(Outcome(Cause.INTERRUPTED, detail))
        return self._gang.end is not None or not self._is_current

    def _stop_processes(self) -> None:
        if not self._node.remaining():
            return
        if self._is_current and self._gang.node_rank is not None:
            with contextlib.suppress(OSError):
                _files.touch(self._files.stop_flag(self._ticket.number, _GENERATION, self._gang.node_rank))
        # SIGINT has usually reached the whole group, and the task is now tidying up. A task that has lost its
        # attempt may already have a successor, and gets no time to write more.
        grace_s = gs.STOP_GRACE_PERIOD if self._is_current else 0
        shutdown = Shutdown(self._node.remaining, grace_s, grace_s if self._signals.received is signal.SIGINT else 0)
        self._until(shutdown.advance, _SHORT_PAUSE_S)

    def _conclude_patiently(self, outcome: Outcome) -> None:
        """A disk that is full, or a file server that is away, for a moment must not cost a finished task."""
        deadline = time.monotonic() + _PATIENCE_IN_TIMEOUTS * gs.HEARTBEAT_TIMEOUT
        while self._check_current():
            try:
                self._conclude(outcome)
                return
            except OSError:
                if time.monotonic() > deadline or self._signals.received is not None:
                    raise
                self._signals.wait(beat_interval_s(gs.HEARTBEAT_TIMEOUT))

    def _conclude(self, outcome: Outcome) -> None:
        files, ticket = self._files, self._ticket
        succeeded = outcome.cause is Cause.SUCCEEDED
        if outcome.cause is Cause.LOST and self._gang.roster is None:
            outcome = outcome._replace(cause=Cause.NOT_RUN)
        if self._usage is None:
            self._usage = UsageRecorder(files, self._engine, ticket.terms.rqmt, ticket.number)
        self._usage.finish(self._node.peak_rss_kb, self._node.cpu_s, outcome.out_of_memory)
        if succeeded:
            one_host = self._gang.roster is not None and len(set(self._gang.roster.hosts)) == 1
            JobFolder(files.job_folder).record_output_sizes(self._node.outputs if one_host else None)
        other_log = f" (see {outcome.log})" if outcome.log not in (None, files.name("log")) else ""
        note(
            files.log,
            "Finished."
            if succeeded
            else f"{outcome.cause.value.replace('_', ' ').capitalize()}: {outcome.detail}{other_log}",
        )
        history = ticket.history._replace(started=True, error=False) if succeeded else files.history()
        give_verdict(files, ticket.number, ticket.terms.policy, history, outcome)
        notify_managers(files)

    def _until(self, condition: Callable[[], bool], longest_pause_s: float = float("inf")) -> None:
        """Keeps up the heartbeats and the usage file while it waits."""
        while not condition():
            now = time.monotonic()
            with contextlib.suppress(OSError):  # a file server's hiccup must not end healthy work
                self._keep_up(now)
            if condition():
                return
            pauses = [longest_pause_s, self._gang.pause_s, self._node.pause_s, self._beat_at - now]
            pauses += [] if self._usage is None else [self._usage.pause_s(now)]
            pauses += [] if self._echo is None else [_ECHO_PAUSE_S]
            sources = self._node.sources() if condition == self._has_result else []
            self._signals.wait(max(min(pauses), 0.001), sources)

    def _keep_up(self, now: float) -> None:
        if self._echo is not None:
            self._echo.advance()
        if now >= self._beat_at:
            self._beat_at = now + beat_interval_s(gs.HEARTBEAT_TIMEOUT)
            if self._check_current() and self._gang.node_rank in (0, None):
                self._beats += 1
                self._files.write_heartbeat(self._ticket.number, self._beats)
        if self._is_current:
            self._gang.advance(now)
            if self._usage is not None:
                self._usage.advance(now)

    def _check_current(self) -> bool:
        with contextlib.suppress(OSError):  # no answer is not "no"
            self._is_current = self._is_current and self._files.is_current(self._ticket.number, self._allocation.id)
        return self._is_current
