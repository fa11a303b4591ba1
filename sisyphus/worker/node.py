"""The processes of one generation on this node: the task's process, and those that it asks for."""

import contextlib
import math
import os
import signal
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from sisyphus.attempts.logs import banner
from sisyphus.backend.containers import PID_FILE_VARIABLE
from sisyphus.base import descendants
from sisyphus.base.ipc import Channel, Message
from sisyphus.base.notices import note
from sisyphus.base.process import ProcessId
from sisyphus.store.gang_files import DONE, GenerationFiles
from sisyphus.store.records import Cause, Outcome
from sisyphus.worker import rank_shim
from sisyphus.worker.children import Children
from sisyphus.worker.failures import Failures, outcome_of_exit
from sisyphus.worker.processes import LAUNCHER, OPTIONAL, RANK, WORKER, ProcessSpec
from sisyphus.worker.standbys import Standbys
from sisyphus.worker.task_process import Assignment
from sisyphus.worker.watchdog import Rank, Teardown

_EXIT_PATIENCE_S = 60  # for threads and exit handlers of a task whose method has returned
_LAST_CHORE_S = 10
SHORT_TASK_S = 0.1  # a shorter one is not worth the fork of a reaper; the manager sweeps up after it
_LATECOMERS_PATIENCE_S = 3  # the node that failed first may be slow to say so
_FIRST_TO_FAIL = "uphill: the node that failed first"
_CONTROLLER_IS_DONE = "uphill: the controller is done"


def _is_srun(spec: ProcessSpec) -> bool:
    """srun passes on neither TERM nor the warning, and answers TERM by killing its whole step.

    Ours is a launcher, or wraps one command in a container. A user's own srun is a command like any other.
    """
    is_ours = spec.role == LAUNCHER or PID_FILE_VARIABLE in spec.env
    return is_ours and os.path.basename(spec.argv[0]) == "srun"


class ContainerSteps:
    """Finds the commands that run in Slurm's containers. They are on this host, but no descendants of their srun."""

    def __init__(self) -> None:
        self._commands: dict[str, ProcessId] = {}  # by the file that named it

    def has_started(self, spec: ProcessSpec) -> bool:
        return (file := spec.env.get(PID_FILE_VARIABLE)) is not None and os.path.exists(file)

    def command_of(self, spec: ProcessSpec, pid: int) -> int | None:
        """The process that signals for `pid` should go to: in most cases itself. None if that has ended."""
        file = spec.env.get(PID_FILE_VARIABLE)
        if file is None or not _is_srun(spec):
            return pid
        if file not in self._commands:
            try:
                with open(file) as text:
                    self._commands[file] = ProcessId.of(int(text.read()))
            except (OSError, ValueError):
                return pid  # the step is still starting
        command = self._commands[file]
        if not command.is_alive():
            return None
        # A process older than its srun is another one: the container counts its own pids.
        return command.pid if command.started >= ProcessId.of(pid).started else pid


@dataclass
class _Shim:
    channel: Channel
    rank: int | None = None
    process: ProcessId | None = None  # the rank's
    has_ended: bool = False


class LaunchedRanks:
    """The supervisor's end of the ranks that a launcher starts. `rank_shim.py` is the other."""

    def __init__(self, meeting: str, node_rank: int, orders: dict[int, Message]) -> None:
        self.unstarted = dict(orders)
        self._shims: list[_Shim] = []
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(rank_shim.address(meeting, node_rank))
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)

    def sources(self) -> list[int]:
        channels = [shim.channel.fileno() for shim in self._shims if shim.channel.is_open]
        return [descriptor for descriptor in (self._listener.fileno(), *channels) if descriptor >= 0]

    def pids(self) -> dict[int | None, int]:
        """Of those that are running, by rank."""
        return {shim.rank: shim.process.pid for shim in self._shims if shim.process is not None and not shim.has_ended}

    def ended(self, adopted: dict[int, int]) -> Iterator[tuple[int, int]]:
        """Ranks and their statuses. `adopted` has those of processes that outlived their shims, by pid."""
        self._accept()
        for shim in self._shims:
            status = self._listen_to(shim)
            if status is None and not shim.channel.is_open and not (shim.process and shim.process.is_alive()):
                # Without word of it, whatever ended the shim is taken to have interrupted the rank.
                status = adopted.get(shim.process.pid if shim.process else 0, -signal.SIGTERM)
            if status is not None and shim.rank is not None and not shim.has_ended:
                shim.has_ended = True
                yield shim.rank, status

    def _accept(self) -> None:
        with contextlib.suppress(OSError):  # until none is waiting
            while True:
                connection = self._listener.accept()[0]
                if rank_shim.is_own_user(connection):
                    self._shims.append(_Shim(Channel(connection)))
                else:
                    connection.close()

    def _listen_to(self, shim: _Shim) -> int | None:
        status = None
        for message in shim.channel.receive():
            if message.get("rank") in self.unstarted:
                shim.rank = message["rank"]
                with contextlib.suppress(ConnectionError):
                    shim.channel.send(self.unstarted.pop(message["rank"]))
            elif "pid" in message:
                shim.process = ProcessId.of(message["pid"])
            elif "status" in message:
                status = message["status"]
            else:
                shim.channel.close()
        return status

    def close(self) -> None:
        self._listener.close()
        for shim in self._shims:
            shim.channel.close()


class _Process(NamedTuple):
    spec: ProcessSpec
    log: str


class NodeProcesses:
    def __init__(
        self,
        children: Children,
        assignment: Assignment,
        log: str | None,
        run: str,
        teardown: Teardown,
        standbys: Standbys,
    ) -> None:
        """Starts the task. Without a log, it keeps this process's terminal. `run` names this one in banners."""
        self.outputs: list[str] | None = None
        self.has_launcher = False
        self.lacks_step = False  # an srun has failed before its step began
        self.is_stopping = False  # then nothing more is started
        self._children, self._standbys = children, standbys
        self._files, self._context = assignment.files, assignment.context
        self._log = log
        self._run = run
        self._teardown = teardown
        hosts, rank = self._context.hosts, self._context.node_rank
        self._place = f" on node {rank} ({hosts[rank]})" if len(hosts) > 1 else ""
        self._own: dict[int, _Process] = {}  # by pid
        self._foreign: dict[int, _Process] = {}  # by the launcher's number
        self._launched: LaunchedRanks | None = None
        self._steps = ContainerSteps()
        self._failures = Failures()
        self._grave_failures = Failures()  # the same without those of workers
        self.ran_ranks = self._is_task_waiting = self._has_reported = False
        self._has_rank_failed = self._is_patient = False
        self._returned_at: float | None = None
        self._has_last_chore = False
        self._last_chore_by: float | None = None
        self._started_at = time.monotonic()
        pid, self._channel = children.start_task(assignment.order(), log)
        self._task_pid: int | None = pid

    def sources(self) -> list[int]:
        launched = [] if self._launched is None else self._launched.sources()
        return [self._channel.fileno(), *launched] if self._channel.is_open else launched

    @property
    def pause_s(self) -> float:
        is_exiting = self._task_pid is not None and self._returned_at is not None
        is_young = self._task_pid is not None and self._children.reaper is None
        if is_young or is_exiting or self._failures or self._foreign:
            return SHORT_TASK_S
        return self._teardown.look_at - time.monotonic() if self.ran_ranks else math.inf

    @property
    def has_succeeded(self) -> bool:
        return self._returned_at is not None

    @property
    def is_finishing(self) -> bool:
        """Its ranks have succeeded, and the task is doing the rest."""
        return self._task_pid is not None and self.ran_ranks and not self._is_task_waiting

    @property
    def holds_step(self) -> bool:
        """An srun of this node is running, and ending it would kill ranks, perhaps on other nodes."""
        return any(_is_srun(process.spec) and self._has_step_begun(process.spec) for _, process in self._running())

    def user_pids(self) -> set[int]:
        """The ranks and workers that are running."""
        pids = (self._steps.command_of(one.spec, pid) for pid, one in self._running() if one.spec.role != LAUNCHER)
        return {pid for pid in pids if pid is not None}

    def _running(self) -> list[tuple[int, _Process]]:
        pids = {} if self._launched is None else self._launched.pids()
        return [*self._own.items(), *((pids[rank], one) for rank, one in self._foreign.items() if rank in pids)]

    def _has_step_begun(self, spec: ProcessSpec) -> bool:
        if spec.role == LAUNCHER:
            return self._launched is not None and not self._launched.unstarted
        return self._steps.has_started(spec)

    def advance(self, now: float) -> Outcome | None:
        """This node's result, once there is one. A failure of a worker or a launcher may still follow a success."""
        ended = self._children.ended()
        for message in self._channel.receive():  # after reaping, so that all an ended process said is in
            self._hear(message, now)
        for rank, status in () if self._launched is None else self._launched.ended(ended):
            self._note_exit(self._foreign.pop(rank), status, now)
        for pid, status in ended.items():
            if pid in self._own and not self.is_stopping and (other := self._standbys.replace(pid)):
                self._own[other] = self._own.pop(pid)
            elif pid in self._own:
                self._note_exit(self._own.pop(pid), status, now)
            elif pid == self._task_pid:
                self._note_end_of_task(status, now)
        if self.ran_ranks and not self.is_stopping and now >= self._teardown.look_at:
            with contextlib.suppress(OSError):
                self._teardown.advance(self._awaited_ranks(), now)
        if self._is_task_waiting and not self._has_rank_failed and not self._awaited_ranks():
            self._is_task_waiting = False
            with contextlib.suppress(ConnectionError):
                self._channel.send({"succeeded": True})
        if (self._task_pid is not None or self._own) and now - self._started_at >= SHORT_TASK_S:
            self._children.start_reaper()
        return self._result(now)

    def finish_chores(self, now: float) -> bool:
        """Once the ranks are gone, a task that is to be killed may first collect what they left. True once it has."""
        if not (self._has_last_chore and self._is_task_waiting):
            return True
        if self._last_chore_by is None:
            self._last_chore_by = now + _LAST_CHORE_S
            with contextlib.suppress(ConnectionError):
                self._channel.send({"succeeded": False})
        return now >= self._last_chore_by

    def let_go(self) -> None:
        """Of what waits for the supervisor's word, and so would not end on SIGTERM."""
        self.is_stopping = True
        if self._launched is not None:
            self._launched.close()
        if self._is_task_waiting and self._task_pid is not None:
            descendants.send({self._task_pid}, signal.SIGKILL)

    def close(self) -> None:
        self.is_stopping = True
        self.advance(time.monotonic())  # for the last words of the task
        self.let_go()
        self._channel.close()
        self._standbys.forget_ranks()

    def _awaited_ranks(self) -> list[Rank]:
        pids = {} if self._launched is None else self._launched.pids()
        processes = [*self._own.items(), *((pids.get(rank), process) for rank, process in self._foreign.items())]
        ranks = (self._as_rank(process, pid) for pid, process in processes if process.spec.role == RANK)
        return [rank for rank in ranks if rank.subject not in self._teardown.given_up]

    def _as_rank(self, process: _Process, pid: int | None = None) -> Rank:
        command = None if pid is None else self._steps.command_of(process.spec, pid)
        return Rank(f"{process.spec.name}{self._place}", process.spec.env, process.log, command)

    def _result(self, now: float) -> Outcome | None:
        better_may_come = self._place or self._awaited_ranks() or self._is_patient
        if failure := self._first_failure(now if better_may_come else math.inf):
            return failure
        if self._returned_at is None or (self._task_pid is not None and now - self._returned_at <= _EXIT_PATIENCE_S):
            return None
        if self._task_pid is not None and self._log is not None:
            note(self._log, f"The task returned {_EXIT_PATIENCE_S} s ago. Its remaining threads are now ended.")
        self._task_pid = None
        return Outcome(Cause.SUCCEEDED)

    def _first_failure(self, now: float) -> Outcome | None:
        """Once a controller is done, its workers may fail, however long the task then takes to end."""
        first, grave = self._failures.first(now), self._grave_failures.first(now)
        shared = GenerationFiles(self._context.board)
        with contextlib.suppress(OSError):
            if first != grave and (shared.get(_CONTROLLER_IS_DONE) or DONE in shared.flags()):
                return grave
        return first

    def _note_failure(self, outcome: Outcome, log: str | None, at: float, has_peers: bool, role: str = RANK) -> None:
        for failures in (self._failures,) if role == WORKER else (self._failures, self._grave_failures):
            failures.add(outcome, log, at, has_peers)

    def _hear(self, message: Message, now: float) -> None:
        if "has_last_chore" in message:
            self._has_last_chore = message["has_last_chore"]
            return
        if "start" in message:
            self._is_task_waiting = self.ran_ranks = True
            self._start([ProcessSpec(**spec) for spec in message["start"]])
            return
        outcome = Outcome.parse(message["outcome"])
        self._has_reported, self._is_task_waiting = True, False
        if outcome.cause is Cause.SUCCEEDED:
            self._returned_at, self.outputs = now, message["outputs"]
        else:
            detail = f"{outcome.detail.removesuffix('.')},{self._place}" if self._place else outcome.detail
            self._note_failure(outcome._replace(detail=detail), self._log, now, bool(self._place))

    def _start(self, specs: list[ProcessSpec]) -> None:
        if self.is_stopping:
            self._has_rank_failed = True
            self.let_go()
            return
        for place, spec in enumerate(specs):
            process = _Process(spec, self._files.process_log(spec.name.replace(" ", "")))
            banner(process.log, self._run, f"{spec.name}{self._place}", spec.argv)
            self._is_patient |= spec.patience_s > 0
            self.has_launcher |= spec.role == LAUNCHER
            if spec.launched_as is None:
                self._own[self._standbys.start(place, spec, process.log)] = process
            else:
                self._standbys.decline(process.log, 'only launcher="direct" has standbys')
                self._foreign[spec.launched_as] = process
        if self._foreign:
            common = {"label": self._children.label}
            orders = {rank: one.spec._asdict() | common | {"log": one.log} for rank, one in self._foreign.items()}
            if self._launched is not None:
                self._launched.close()
            self._launched = LaunchedRanks(self._context.meeting, self._context.node_rank, orders)

    def _note_end_of_task(self, status: int, now: float) -> None:
        self._task_pid, self._is_task_waiting = None, False
        if not self._has_reported:
            outcome = outcome_of_exit(f"the task's process{self._place}", status, self._log)
            self._note_failure(outcome, self._log, now, bool(self._place))

    def _note_exit(self, process: _Process, status: int, now: float) -> None:
        spec, subject = process.spec, f"{process.spec.name}{self._place}"
        if status != 0 and not self._is_excused(process, status):
            outcome = outcome_of_exit(subject, status, process.log)
        elif spec.role == LAUNCHER and self._launched is not None and self._launched.unstarted:
            outcome = Outcome(Cause.FAILED, f"{subject} ended without starting its ranks. Check launcher_args")
        else:
            if spec.role == RANK and spec.patience_s:
                with contextlib.suppress(OSError):
                    GenerationFiles(self._context.board).set(_CONTROLLER_IS_DONE, True)
            return
        if spec.role != OPTIONAL:
            self.lacks_step |= _is_srun(spec) and not self._has_step_begun(spec)
            self._has_rank_failed |= spec.role == RANK
            self._note_failure(outcome, process.log, now + self._patience_s(spec), has_peers=True, role=spec.role)
        elif not self.is_stopping:
            note(self._files.log, f"Ignored: {outcome.detail}")

    def _is_excused(self, process: _Process, status: int) -> bool:
        """Then its shim stays until the generation is over, so that no launcher ends the other ranks."""
        rank = self._as_rank(process)
        if rank.subject in self._teardown.given_up:
            return True
        if process.spec.role == LAUNCHER or self.is_stopping:
            return False
        return self._teardown.excuses(rank, status)

    def _patience_s(self, spec: ProcessSpec) -> float:
        """In a gang, one failure causes the next within milliseconds, and nodes keep time less well than that."""
        if spec.patience_s and spec.role != LAUNCHER and self._place:
            shared, own = GenerationFiles(self._context.board), self._context.node_rank
            with contextlib.suppress(OSError):
                if shared.get(_FIRST_TO_FAIL, own) != own:
                    return spec.patience_s + _LATECOMERS_PATIENCE_S
                shared.set(_FIRST_TO_FAIL, own)
        return spec.patience_s
