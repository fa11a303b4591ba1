"""The processes of an attempt on this node: the task's process, and those that it asks for."""

import contextlib
import os
import re
import signal
import sys
import time
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import psutil

from sisyphus import global_settings as gs
from sisyphus.store import _files
from sisyphus.store._records import Cause, Outcome
from sisyphus.store._task_files import TaskFiles
from sisyphus.worker import _descendants, _task_process
from sisyphus.worker._channel import Channel
from sisyphus.worker._logs import BANNER_MARK, banner, note, redirect_output
from sisyphus.worker._processes import ProcessSpec
from sisyphus.worker._signals import STOP_SIGNALS, Signals
from sisyphus.worker._task_process import KILLED, Assignment

# How torch reports that some other rank has died. That one is the failure worth showing, and it may exit later.
_ECHO = re.compile(r"Connection (closed|reset) by peer|Broken pipe|ncclRemoteError|remote process exited|DistNetworkE")
_ECHO_PATIENCE_S = 10
_ECHO_LINES = 60  # NCCL adds its C++ stack below the message
_EXIT_PATIENCE_S = 60  # for threads and exit handlers of a task whose method has returned
_KEEPER_AFTER_S = 0.1  # a shorter task is not worth another fork; the manager sweeps up after it


class _Child(NamedTuple):
    name: str
    log: str | None


class Node:
    def __init__(self, files: TaskFiles, allocation_id: str, signals: Signals, grace_s: float) -> None:
        self.outputs: list[str] | None = None
        self.peak_rss_kb = 0
        self.cpu_s = 0.0
        self._files = files
        self._label = _descendants.node_label(allocation_id)
        self._signals = signals
        self._grace_s = grace_s
        self._children: dict[int, _Child] = {}
        self._channel: Channel | None = None
        self._keeper: _descendants.Keeper | None = None
        self._task = _Child("the task", None)
        self._started_at: float | None = None
        self._awaited: set[int] = set()
        self._returned_at: float | None = None
        self._reported = False
        self._failures: list[tuple[float, Outcome]] = []  # with the time from which each may be announced
        self._has_descendants = False
        self._number = 0
        self._place = ""  # named only if there are several nodes
        self._echo_patience_s: float = _ECHO_PATIENCE_S

    def start(self, assignment: Assignment, log: str | None, number: int) -> None:
        """Without a log, the task keeps this process's terminal."""
        self._number = number
        self._channel, theirs = Channel.pair()
        ours = self._channel
        several = len(assignment.context.hosts) > 1
        place = f"node {assignment.context.node_rank} ({assignment.context.hosts[assignment.context.node_rank]})"
        self._place = f" on {place}" if several else ""
        self._task = _Child("the task", log)
        if len(set(assignment.context.hosts)) > 1:  # the death of another host shows only when its lease runs out
            self._echo_patience_s += gs.HEARTBEAT_TIMEOUT

        def run() -> NoReturn:
            ours.close()
            _task_process.main(assignment, theirs, reopen_log=lambda: redirect_output(log))

        _descendants.inherit_orphans()
        self._started_at = time.monotonic()
        self._fork(self._task, run)
        theirs.close()

    def sources(self) -> list[int]:
        return [self._channel.fileno()] if self._channel is not None and self._channel.is_open else []

    @property
    def pause_s(self) -> float:
        waiting_for_time = self._keeper is None or self._failures or self._returned_at is not None
        return _KEEPER_AFTER_S if waiting_for_time else float("inf")

    def advance(self, now: float) -> Outcome | None:
        """This node's result, once there is one."""
        if self._started_at is None:
            return None
        ended = self._reap()
        self._read_messages(now)  # after reaping, so that all an ended process said is in
        for pid, child, status in ended:
            self._note_exit(pid, child, status, now)
        if self._keeper is None and self._children and now - self._started_at >= _KEEPER_AFTER_S:
            self._keeper = _descendants.Keeper(self._label, self._grace_s)
        if self._failures:
            due, failure = min(self._failures, key=lambda entry: entry[0])
            better_may_come = self._place or self._awaited
            return failure if due <= now or not better_may_come else None
        if self._returned_at is None or (self._children and now - self._returned_at <= _EXIT_PATIENCE_S):
            return None
        if self._children and self._task.log is not None:
            note(self._task.log, f"The task returned {_EXIT_PATIENCE_S} s ago. Its remaining threads are now ended.")
        return Outcome(Cause.SUCCEEDED)

    def remaining(self) -> set[int]:
        self._reap()
        if not self._has_descendants and not self._place:
            return set()
        pids = _descendants.own_and_abandoned(self._label)
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if child.status() != psutil.STATUS_ZOMBIE:
                    pids.add(child.pid)
        return pids - {self._keeper.pid} if self._keeper is not None else pids

    def close(self) -> None:
        if self._keeper is not None:
            self._keeper.dismiss()
        if self._channel is not None:
            self._channel.close()

    def _fork(self, child: _Child, body: Callable[[], NoReturn]) -> int:
        supervisor = os.getpid()
        sys.stdout.flush()
        sys.stderr.flush()
        # Until the child has its own handlers, a signal meant for it would only leave a note in its copy of ours.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        pid = os.fork()
        if pid:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            self._children[pid] = child
            return pid
        try:
            self._signals.restore()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            _descendants.bind_to_supervisor(supervisor, self._label)
            redirect_output(child.log)
            body()
        except BaseException as error:
            print(f"Could not start {child.name}: {error}", file=sys.stderr, flush=True)
        finally:
            os._exit(127)

    def _execute(self, spec: ProcessSpec) -> int:
        log = self._files.process_log(spec.name.replace(" ", ""))
        banner(log, self._number, f"{spec.name}{self._place}", spec.argv)

        def run() -> NoReturn:
            os.chdir(spec.cwd)
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on
                signal.signal(number, signal.SIG_DFL)
            try:
                os.execvpe(spec.argv[0], spec.argv, spec.env)
            except OSError as error:
                raise OSError(f"{spec.argv[0]}: {error.strerror}") from None

        return self._fork(_Child(spec.name, log), run)

    def _reap(self) -> list[tuple[int, _Child, int]]:
        ended: list[tuple[int, _Child, int]] = []
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                pid, self._has_descendants = 0, False
            else:
                self._has_descendants = True
            if pid == 0:
                return ended
            self.peak_rss_kb = max(self.peak_rss_kb, usage.ru_maxrss // (1024 if sys.platform == "darwin" else 1))
            self.cpu_s += usage.ru_utime + usage.ru_stime
            if pid in self._children:
                ended.append((pid, self._children.pop(pid), os.waitstatus_to_exitcode(status)))

    def _read_messages(self, now: float) -> None:
        for message in self._channel.receive() if self._channel is not None else ():
            if "start" in message:
                self._awaited = {self._execute(ProcessSpec(**spec)) for spec in message["start"]}
                continue
            outcome = Outcome.parse(message["outcome"])
            self._reported = True
            if outcome.cause is Cause.SUCCEEDED:
                self._returned_at, self.outputs = now, message["outputs"]
            else:
                detail = f"{outcome.detail.removesuffix('.')},{self._place}" if self._place else outcome.detail
                self._fail(self._task, outcome._replace(detail=detail), now)

    def _note_exit(self, pid: int, child: _Child, status: int, now: float) -> None:
        self._awaited.discard(pid)
        if child is self._task:
            if not self._reported:
                self._fail(child, _outcome_of_status(f"the task's process{self._place}", status), now)
        elif status != 0:
            self._fail(child, _outcome_of_status(f"{child.name}{self._place}", status), now)
        elif not self._awaited and not self._failures and self._channel is not None:
            with contextlib.suppress(ConnectionError):
                self._channel.send({"succeeded": True})

    def _fail(self, child: _Child, outcome: Outcome, now: float) -> None:
        has_peers = bool(self._place) or child is not self._task
        is_echo = has_peers and child.log is not None and _ends_in_echo(child.log)
        log = None if child.log is None else os.path.basename(child.log)
        self._failures.append((now + self._echo_patience_s if is_echo else now, outcome._replace(log=log)))


def _ends_in_echo(log: str) -> bool:
    this_attempt = f"\n{_files.tail(log, _ECHO_LINES)}".rpartition(f"\n{BANNER_MARK}")[2]
    return _ECHO.search(this_attempt) is not None


def _outcome_of_status(subject: str, status: int) -> Outcome:
    if status in KILLED:
        return Outcome(Cause.INTERRUPTED, f"{subject} was killed, perhaps for using too much memory", None, True)
    if status == 0:  # like sys.exit(), and as in the original
        return Outcome(Cause.INTERRUPTED, f"{subject} exited with status 0 before its method had returned")
    if status > 0:
        return Outcome(Cause.FAILED, f"{subject} exited with status {status}")
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    return Outcome(Cause.INTERRUPTED if -status in STOP_SIGNALS else Cause.FAILED, f"{subject} was ended by {name}")
