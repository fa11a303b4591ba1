"""Says when it is time to save or to evaluate."""

import numbers
import time
from typing import Any

from sisyphus.base.errors import BadValue
from sisyphus.training import agreement
from sisyphus.training.progress import StepInfo, as_step, whole_number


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

    def _state(self) -> dict[str, Any]:
        return {"last_due": self._last_due, "seconds": time.monotonic() - self._since}

    def _restore(self, state: dict[str, Any]) -> None:
        self._last_due, self._since = state["last_due"], time.monotonic() - state["seconds"]
