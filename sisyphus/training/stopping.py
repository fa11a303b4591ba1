"""Takes note of a request to stop, and lets the ranks agree on the step after which they do."""

import contextlib
import math
import os
import signal
import threading
import time
from types import FrameType

from sisyphus import runtime
from sisyphus.store import board
from sisyphus.training import agreement

SIGNALS = (signal.SIGUSR1, signal.SIGTERM)

_LOOK_INTERVAL_S = 1  # for the stop flag, which lies on the shared filesystem
_is_requested = False
_looked_at = -math.inf
_noted: set[int] = set()


def take_note_of(*signals: signal.Signals) -> None:
    """A handler that the script has set before is still called."""
    if threading.current_thread() is threading.main_thread():
        for number in set(signals) - _noted:
            _noted.add(number)
            _chain_handler(number)


def _chain_handler(number: signal.Signals) -> None:
    earlier, owner = signal.getsignal(number), os.getpid()

    def handle(_number: int, frame: FrameType | None) -> None:
        if os.getpid() == owner:
            _note()
        elif number == signal.SIGTERM and not callable(earlier):  # a forked child, which its pool wants to end
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if callable(earlier):
            earlier(number, frame)

    signal.signal(number, handle)


def _note() -> None:
    global _is_requested
    _is_requested = True
    with contextlib.suppress(OSError):  # it would surface in whatever line the signal interrupted
        runtime.raise_flag(board.ALERTED)


def should_stop() -> bool:
    """Whether any rank was asked to stop. All ranks call it after the same steps, and get the same answer."""
    return agree(False)[0]


def agree(other: bool) -> tuple[bool, bool]:
    """Whether to stop, and whether `other` holds on any rank, for the price of one exchange."""
    global _looked_at
    take_note_of(*SIGNALS)
    if time.monotonic() - _looked_at >= _LOOK_INTERVAL_S:
        _looked_at = time.monotonic()
        if runtime.stop_requested():
            _note()
    is_stopping, other = agreement.on_any_rank(_is_requested, other)
    if is_stopping:
        _note()
    return is_stopping, other


def shield_worker(worker_id: int = 0) -> None:
    """A DataLoader's `worker_init_fn`. A worker that died of the signal would crash its rank before the save."""
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_end_at_parents_term, args=(os.getppid(),), daemon=True).start()


def _end_at_parents_term(parent: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
        pass
    os._exit(0)
