"""Starts, reaps and finds the processes below a supervisor."""

import contextlib
import os
import select
import signal
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from sisyphus.attempts.logs import redirect_descriptors
from sisyphus.backend import interpreters
from sisyphus.base import descendants, settings_files
from sisyphus.base.ipc import STOP_SIGNALS, Channel, Message, Signals
from sisyphus.worker.exit import flush_output
from sisyphus.worker.processes import ProcessSpec

SUPERVISOR_VARIABLE = "UPHILL_SUPERVISOR"  # the descriptor of a channel, which makes `sis worker` a task's process

_early_task: tuple[int, Channel] | None = None  # a task's process that waits for its order
_reserve: dict[int, Channel] = {}  # a resident's, for the tasks of later attempts; by pid


def fork_task_early(body: Callable[[Channel], NoReturn]) -> None:
    """Spares the first task the start of a Python.

    Only before any user code has run: a fork loses that code's threads, and keeps the locks that they held.
    """
    global _early_task
    _early_task = _fork(body)


def fill_reserve(body: Callable[[Channel], NoReturn], count: int) -> None:
    """Several at once, because after a fork this process pays again for each page that it writes to."""
    for _ in range(count):
        pid, channel = _fork(body)
        _reserve[pid] = channel


def take_from_reserve(message: Message) -> bool:
    """Makes one the early task, and sends it the message. False if none is left."""
    global _early_task
    while _reserve:
        pid = next(iter(_reserve))
        _early_task = pid, _reserve.pop(pid)
        with contextlib.suppress(ConnectionError):  # a signal has ended it while it waited
            _early_task[1].send(message)
            return True
        dismiss_early_task()
    return False


def has_reserve() -> bool:
    return bool(_reserve)


def dismiss_reserve() -> None:
    while _reserve:
        _dismiss(*_reserve.popitem())


def _fork(body: Callable[[Channel], NoReturn]) -> tuple[int, Channel]:
    ours, theirs = Channel.pair()
    flush_output()
    pid = os.fork()
    if pid == 0:
        try:
            for channel in (ours, *_reserve.values()):
                channel.close()
            _reserve.clear()
            body(theirs)
        finally:
            os._exit(127)
    theirs.close()
    return pid, ours


def await_order(supervisor: Channel) -> None:
    """Meanwhile its output goes nowhere, because a manager takes any process with that output for a worker."""
    output, nowhere = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    select.select([supervisor], [], [])
    os.dup2(output, 1)
    os.close(output)
    os.close(nowhere)


def hear_early_task() -> Message | None:
    """Waits for its answer. None if it has ended."""
    answers = [] if _early_task is None else _early_task[1].receive(block=True)
    return answers[0] if answers else None


def _take_early_task(order: Message) -> tuple[int, Channel] | None:
    """Gives it the order. None if there is none, or if a signal has ended it while it waited."""
    global _early_task
    if _early_task is None:
        return None
    (pid, channel), _early_task = _early_task, None
    try:
        channel.send(order)
    except ConnectionError:
        channel.close()
        return None
    return pid, channel


def dismiss_early_task() -> None:
    global _early_task
    if _early_task is not None:
        _dismiss(*_early_task)
    _early_task = None


def _dismiss(pid: int, channel: Channel) -> None:
    with contextlib.suppress(ChildProcessError):  # it has been reaped, and the number may be another's
        if os.waitpid(pid, os.WNOHANG)[0] == 0:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    channel.close()


def _resource_tracker_pid() -> int | None:
    """multiprocessing starts it if settings.py makes a queue or lock. It ignores SIGTERM, and ends when we do."""
    tracker = getattr(sys.modules.get("multiprocessing.resource_tracker"), "_resource_tracker", None)
    return getattr(tracker, "_pid", None)


class Children:
    def __init__(self, allocation_id: str, signals: Signals, grace_s: float) -> None:
        self.label = descendants.node_label(allocation_id)
        self.peak_rss_kb = 0
        self.cpu_s = 0.0
        self.reaper: descendants.Reaper | None = None
        self._signals = signals
        self._grace_s = grace_s
        self._has_any = False
        self._ended: dict[int, int] = {}

    def start_task(self, order: Message, log: str | None) -> tuple[int, Channel]:
        """In the process that was started early, or else in a new one."""
        descendants.inherit_orphans()
        order = order | {"supervisor": os.getpid(), "label": self.label, "log": log}
        python = order.get("python")
        if python is not None:
            dismiss_early_task()
        elif early := _take_early_task(order):
            return early
        pid, channel = self._execute_task(log, python)
        with contextlib.suppress(ConnectionError):  # its exit status will tell
            channel.send(order)
        return pid, channel

    def start_task_early(self) -> None:
        """For the next generation. It loads Uphill, and none of the user's code."""
        global _early_task
        _early_task = _early_task or self._execute_task(log=None)

    def _execute_task(self, log: str | None, python: str | None = None) -> tuple[int, Channel]:
        """A new Python with this worker's command. Never a fork: settings.py has run."""
        ours, theirs = Channel.pair()
        os.set_inheritable(theirs.fileno(), True)
        start = settings_files.start
        assert start is not None
        argv, env = [sys.executable, *sys.orig_argv[1:]], start.env | {SUPERVISOR_VARIABLE: str(theirs.fileno())}
        if python is not None:
            argv, env = interpreters.task_command(python, start.argv), interpreters.without_our_packages(env)
        pid = self.execute(ProcessSpec("the task", argv, env, start.cwd), log)
        theirs.close()
        return pid, ours

    def execute(self, spec: ProcessSpec, log: str | None) -> int:
        supervisor = os.getpid()
        # Until the child has its own handlers, a signal meant for it would only leave a note in its copy of ours.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        pid = os.fork()
        if pid:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            return pid
        try:  # without sys.stdout, sys.stderr and logging, whose locks a thread of settings.py may have held
            self._signals.restore()
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            descendants.bind_to_supervisor(supervisor, self.label)
            redirect_descriptors(log)
            os.chdir(spec.cwd)
            try:
                os.execvpe(spec.argv[0], spec.argv, spec.env)
            except OSError as error:
                raise OSError(f"{spec.argv[0]}: {error.strerror}") from None
        except BaseException as error:
            os.write(2, os.fsencode(f"Could not start {spec.name}: {error}\n"))
        finally:
            os._exit(127)

    def start_reaper(self) -> None:
        """For a task that takes its time. The reserve would only hold memory, and count as the task's."""
        dismiss_reserve()
        self.reaper = self.reaper or descendants.Reaper(self.label, self._grace_s)

    def dismiss_reaper(self) -> None:
        if self.reaper is not None:
            self.reaper.dismiss(has_work=not self.are_gone())
        self.reaper = None

    def ended(self) -> dict[int, int]:
        """Statuses by pid, since the last call. Adopted orphans are among them."""
        self._reap()
        ended, self._ended = self._ended, {}
        return ended

    def are_gone(self) -> bool:
        """All but the reserve and the reaper. Since orphans come here, that takes no look at other processes."""
        self._reap()
        if not self._has_any:
            return True
        helpers = {*_reserve, self.reaper and self.reaper.pid}
        return threading.active_count() == 1 and descendants.own_children() <= helpers

    def remaining(self, has_neighbours: bool) -> set[int]:
        """With what a launcher has started for this node, and what dead nodes of the attempt have left on this host."""
        import psutil

        if self.are_gone() and not has_neighbours:
            return set()
        pids = descendants.own_and_abandoned(self.label)
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if child.status() != psutil.STATUS_ZOMBIE:
                    pids.add(child.pid)
        own = {self.reaper and self.reaper.pid, _resource_tracker_pid(), _early_task and _early_task[0], *_reserve}
        return pids - own

    def _reap(self) -> None:
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                self._has_any = False
                return
            self._has_any = True
            if pid == 0:
                return
            if pid in _reserve:
                _reserve.pop(pid).close()
                continue
            self.peak_rss_kb = max(self.peak_rss_kb, usage.ru_maxrss // (1024 if sys.platform == "darwin" else 1))
            self.cpu_s += usage.ru_utime + usage.ru_stime
            self._ended[pid] = os.waitstatus_to_exitcode(status)
