"""Signals only leave a note and wake the loop, which acts at a safe point."""

import contextlib
import os
import select
import signal
from collections.abc import Iterable
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Signals:
    def __init__(self, noted: Iterable[int] = ()) -> None:
        self.received: signal.Signals | None = None
        self.is_warned = False
        self._wakeups, self._waker = os.pipe()
        os.set_blocking(self._wakeups, False)
        os.set_blocking(self._waker, False)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        self._before: dict[int, Any] = {signal.SIGCHLD: signal.signal(signal.SIGCHLD, lambda *_: None)}
        for number in noted:
            self.note(number)

    def note(self, number: int) -> None:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
            self._before[number] = signal.signal(number, self._handle)

    def note_warning(self) -> None:
        """Schedulers send it to every process of a task, so it is one that harms none."""
        self._before[signal.SIGURG] = signal.signal(signal.SIGURG, lambda *_: setattr(self, "is_warned", True))

    def ignore(self, number: int) -> None:
        """With a handler, because children would inherit SIG_IGN."""
        self._before[number] = signal.signal(number, lambda *_: None)

    def _handle(self, number: int, frame: object) -> None:
        self.received = self.received or signal.Signals(number)

    def wait(self, timeout_s: float | None, sources: Iterable[int] = ()) -> None:
        """Returns early when a signal arrives, a child ends or a source is readable."""
        select.select([self._wakeups, *sources], [], [], None if timeout_s is None else max(timeout_s, 0))
        with contextlib.suppress(BlockingIOError):
            os.read(self._wakeups, 4096)

    def restore(self) -> None:
        """Also the first thing to do in a forked child."""
        signal.set_wakeup_fd(-1)
        for number, handler in self._before.items():
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else handler or signal.SIG_DFL)
        os.close(self._wakeups)
        os.close(self._waker)
