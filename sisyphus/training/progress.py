"""Where a training stands, and what a checkpoint holds beside its roles. It needs no torch."""

import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sisyphus.base import versioned_json
from sisyphus.base.errors import BadValue, UserError
from sisyphus.checkpoints import finding, wholeness
from sisyphus.store.records import CheckpointLayout


class StepInfo(NamedTuple):
    """One step of the optimizer. All three numbers count from 1."""

    epoch: int
    epoch_step: int
    global_step: int
    ends_epoch: bool = False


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


class RecoverInfo(NamedTuple):
    """The defaults describe a training that has not begun."""

    last_step: StepInfo | None = None
    next_step: StepInfo = FIRST
    timers: Mapping[str, dict[str, Any]] = {}
    data_position: Mapping[str, Any] | None = None
    skipped_samples: Sequence[int] = ()
    random_states: Sequence[dict[str, Any]] = ()  # by rank
    roles: Sequence[str] = ()

    @classmethod
    def read(cls, checkpoint: "str | os.PathLike[str]") -> "RecoverInfo":
        path = os.fspath(checkpoint)
        flaw = flaw_of(path) or wholeness.damage(path, finding.blocks_of(path, [finding.RECOVER_INFO]))
        info = None if flaw else versioned_json.read(f"{path}/{finding.RECOVER_INFO}", cls._parse)
        if info is None:
            raise unusable(path, flaw or f"{finding.RECOVER_INFO} is damaged")
        return info

    @classmethod
    def _parse(cls, data: dict[str, Any]) -> "RecoverInfo":
        steps = {name: versioned_json.build(StepInfo, data[name]) for name in ("last_step", "next_step")}
        return versioned_json.build(cls, data | steps)


def with_settings(info: RecoverInfo, settings: Mapping[str, str]) -> dict[str, Any]:
    """The record to save. They are no field of the tuple, whose length users' code and job ids rest on."""
    return {**info._asdict(), "settings": dict(settings)}


def saved_settings(checkpoint: str) -> dict[str, str]:
    """Those with which its optimizers and schedulers began."""
    return (
        versioned_json.read(f"{checkpoint}/{finding.RECOVER_INFO}", lambda data: dict(data.get("settings", {}))) or {}
    )


def unusable(path: str, flaw: str) -> UserError:
    return UserError(f"The checkpoint {path} cannot be loaded: {flaw}. Use another step-N folder.")


def step_after(step: StepInfo) -> StepInfo:
    if step.ends_epoch:
        return StepInfo(step.epoch + 1, 1, step.global_step + 1)
    return StepInfo(step.epoch, step.epoch_step + 1, step.global_step + 1)


def flaw_of(path: str) -> str:
    flaw = finding.flaw_of(path, CheckpointLayout())
    return flaw or ("" if finding.is_ours(path) else "training.Checkpoints did not write it")
