"""Where a training stands. It needs no torch."""

import operator
from typing import Any, NamedTuple

from sisyphus._errors import BadValue


class StepInfo(NamedTuple):
    """One step of the optimizer. All three numbers count from 1."""

    epoch: int
    epoch_step: int
    global_step: int
    ends_epoch: bool = False

    def _following(self) -> "StepInfo":
        if self.ends_epoch:
            return StepInfo(self.epoch + 1, 1, self.global_step + 1)
        return StepInfo(self.epoch, self.epoch_step + 1, self.global_step + 1)


FIRST = StepInfo(1, 1, 1)


def as_step(step: "StepInfo | int") -> StepInfo:
    """A script that only counts steps is in one long epoch."""
    if isinstance(step, StepInfo):
        counts = (whole_number("A part of a StepInfo", count, least=0) for count in step[:3])  # JSON has no NumPy
        return StepInfo._make((*counts, bool(step.ends_epoch)))
    number = whole_number("A step", step, least=0)
    return StepInfo(1, number, number)


def whole_number(subject: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or operator.index(value) < least:
        raise BadValue(f"{subject} cannot be {value!r}. Give a whole number from {least} up.")
    return operator.index(value)
