"""A process that a worker forks before it runs settings.py, to spare its first task the start of a Python."""

import contextlib
import os
import select
import signal
from collections.abc import Callable
from typing import NoReturn

from sisyphus.worker.channel import Channel, Message
from sisyphus.worker.exit import flush_output

_waiting: tuple[int, Channel] | None = None


def fork(body: Callable[[Channel], NoReturn]) -> None:
    """Only before any user code has run: a fork loses that code's threads, and keeps the locks that they held."""
    global _waiting
    ours, theirs = Channel.pair()
    flush_output()
    pid = os.fork()
    if pid == 0:
        try:
            ours.close()
            _await_order(theirs)
            body(theirs)
        finally:
            os._exit(127)
    theirs.close()
    _waiting = pid, ours


def _await_order(supervisor: Channel) -> None:
    """Meanwhile its output goes nowhere, because a manager takes any process with that output for a worker."""
    output, nowhere = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    select.select([supervisor], [], [])
    os.dup2(output, 1)
    os.close(output)
    os.close(nowhere)


def take_standby(order: Message) -> tuple[int, Channel] | None:
    """Gives it the order. None if there is none, or if a signal has ended it while it waited."""
    global _waiting
    if _waiting is None:
        return None
    (pid, channel), _waiting = _waiting, None
    try:
        channel.send(order)
    except ConnectionError:
        channel.close()
        return None
    return pid, channel


def dismiss() -> None:
    if _waiting is not None:
        pid = _waiting[0]
        with contextlib.suppress(ChildProcessError):  # it has been reaped, and the number may be another's
            if os.waitpid(pid, os.WNOHANG)[0] == 0:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
