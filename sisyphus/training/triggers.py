"""When to save, to evaluate or to stop. All ranks get the same answer after the same step."""

import contextlib
import math
import numbers
import os
import signal
import threading
import time
from types import FrameType
from typing import Any, NamedTuple

from sisyphus import runtime
from sisyphus.base.errors import BadValue
from sisyphus.store import gang_files
from sisyphus.training import agreement
from sisyphus.training.progress import StepInfo, as_step, whole_number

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
        runtime.raise_flag(gang_files.ALERTED)


def was_asked_to_stop() -> bool:
    """This process, as far as it has noticed."""
    return _is_requested or runtime.has_stop_flag()


def should_stop() -> bool:
    """Whether any rank was asked to stop. All ranks call it after the same steps, and get the same answer."""
    return _agree(None)[0]


def _agree(step: int | None, *others: bool) -> list[bool]:
    """In one exchange: whether to stop after `step`, whether it is the last, and which others hold on any rank."""
    global _looked_at
    take_note_of(*SIGNALS)
    if time.monotonic() - _looked_at >= _LOOK_INTERVAL_S:
        _looked_at = time.monotonic()
        if runtime.has_stop_flag():
            _note()
    # Perhaps only one rank reports its progress, and so knows the total.
    own = (_is_requested, runtime.has_reached_pause(step), runtime.is_last_step(step))
    is_requested, has_reached_pause, is_last, *answers = agreement.on_any_rank(*own, *others)
    if is_requested:
        _note()
    if is_pausing := has_reached_pause and not is_last:
        runtime.say_pausing()
    return [is_requested or is_pausing, is_last, *answers]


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


class Timer:
    """Due every so many steps, epochs or seconds of training, or by any of several."""

    def __init__(self, *, steps: int | None = None, epochs: int | None = None, seconds: float | None = None) -> None:
        if steps is None and epochs is None and seconds is None:
            raise BadValue("A Timer needs steps, epochs or seconds, as in Timer(seconds=600).")
        if seconds is not None and not (isinstance(seconds, numbers.Real) and float(seconds) > 0):
            raise BadValue(f"A Timer's seconds cannot be {seconds!r}. Give a number above 0.")
        self._steps = None if steps is None else whole_number("A Timer's steps", steps, least=1)
        self._epochs = None if epochs is None else whole_number("A Timer's epochs", epochs, least=1)
        self._seconds = None if seconds is None else float(seconds)
        self._last_due: int | None = None
        self._since = time.monotonic()

    def is_due(self, step: StepInfo | int) -> bool:
        """With `seconds`, all ranks must ask after the same steps: rank 0's clock decides for them."""
        return self._is_due(as_step(step), self._seconds is not None and agreement.on_any_rank(self._has_run_out())[0])

    def _is_due(self, step: StepInfo, by_clock: bool) -> bool:
        if step.global_step != self._last_due and (by_clock or self._is_due_by_count(step)):
            self._last_due, self._since = step.global_step, time.monotonic()
        return step.global_step == self._last_due

    def _is_due_by_count(self, step: StepInfo) -> bool:
        by_steps = self._steps is not None and step.global_step % self._steps == 0
        return by_steps or (self._epochs is not None and step.ends_epoch and step.epoch % self._epochs == 0)

    def _has_run_out(self) -> bool:
        return self._seconds is not None and agreement.rank() == 0 and time.monotonic() - self._since >= self._seconds


def timer_state(timer: Timer) -> dict[str, Any]:
    return {"last_due": timer._last_due, "seconds": time.monotonic() - timer._since}


def restore_timer(timer: Timer, state: dict[str, Any]) -> None:
    timer._last_due, timer._since = state["last_due"], time.monotonic() - state["seconds"]


class AfterStep(NamedTuple):
    is_stopping: bool
    is_last: bool
    is_due: bool
    has_failed: bool


def after_step(timer: Timer | None, step: StepInfo, has_failed: bool) -> AfterStep:
    """All answers for the price of one exchange."""
    has_run_out = timer is not None and timer._has_run_out()
    is_stopping, is_last, by_clock, has_failed = _agree(step.global_step, has_run_out, has_failed)
    return AfterStep(is_stopping, is_last, timer is not None and timer._is_due(step, by_clock), has_failed)
