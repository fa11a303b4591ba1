"""Forks, reaps and finds the processes below a supervisor."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

import psutil

from sisyphus.worker import _descendants
from sisyphus.worker._logs import redirect_output
from sisyphus.worker._processes import ProcessSpec
from sisyphus.worker._signals import STOP_SIGNALS, Signals


class Children:
    def __init__(self, allocation_id: str, signals: Signals, grace_s: float) -> None:
        self.label = _descendants.node_label(allocation_id)
        self.peak_rss_kb = 0
        self.cpu_s = 0.0
        self.keeper: _descendants.Keeper | None = None
        self._signals = signals
        self._grace_s = grace_s
        self._has_any = False
        self._ended: dict[int, int] = {}

    def fork(self, name: str, log: str | None, body: Callable[[], NoReturn]) -> int:
        supervisor = os.getpid()
        _descendants.inherit_orphans()
        sys.stdout.flush()
        sys.stderr.flush()
        # Until the child has its own handlers, a signal meant for it would only leave a note in its copy of ours.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        pid = os.fork()
        if pid:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            return pid
        try:
            self._signals.restore()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            _descendants.bind_to_supervisor(supervisor, self.label)
            redirect_output(log)
            body()
        except BaseException as error:
            print(f"Could not start {name}: {error}", file=sys.stderr, flush=True)
        finally:
            os._exit(127)

    def execute(self, spec: ProcessSpec, log: str) -> int:
        def run() -> NoReturn:
            os.chdir(spec.cwd)
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on
                signal.signal(number, signal.SIG_DFL)
            try:
                os.execvpe(spec.argv[0], spec.argv, spec.env)
            except OSError as error:
                raise OSError(f"{spec.argv[0]}: {error.strerror}") from None

        return self.fork(spec.name, log, run)

    def hire_keeper(self) -> None:
        self.keeper = self.keeper or _descendants.Keeper(self.label, self._grace_s)

    def dismiss_keeper(self) -> None:
        if self.keeper is not None:
            self.keeper.dismiss()
        self.keeper = None

    def ended(self) -> dict[int, int]:
        """Statuses by pid, since the last call. Adopted orphans are among them."""
        self._reap()
        ended, self._ended = self._ended, {}
        return ended

    def remaining(self, has_neighbours: bool) -> set[int]:
        """With what a launcher has started for this node, and what dead nodes of the attempt have left on this host."""
        self._reap()
        if not self._has_any and not has_neighbours:
            return set()
        pids = _descendants.own_and_abandoned(self.label)
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if child.status() != psutil.STATUS_ZOMBIE:
                    pids.add(child.pid)
        return pids - {self.keeper.pid} if self.keeper is not None else pids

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
            self.peak_rss_kb = max(self.peak_rss_kb, usage.ru_maxrss // (1024 if sys.platform == "darwin" else 1))
            self.cpu_s += usage.ru_utime + usage.ru_stime
            self._ended[pid] = os.waitstatus_to_exitcode(status)
