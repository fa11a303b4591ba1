"""What a checkpoint holds beside its roles. It needs no torch."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sisyphus._errors import UserError
from sisyphus.store import _checkpoints, _checksums, _records
from sisyphus.store._records import CheckpointLayout
from sisyphus.training._steps import FIRST, StepInfo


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
        flaw = _checkpoints.flaw_of(path, CheckpointLayout())
        if not flaw and not _checkpoints.is_ours(path):
            flaw = "training.Checkpoints did not write it"
        flaw = flaw or _checksums.damage(path, _checkpoints.blocks_of(path, [_checkpoints.RECOVER_INFO]))
        info = None if flaw else _records.read(f"{path}/{_checkpoints.RECOVER_INFO}", cls._parse)
        if info is None:
            raise unusable(path, flaw or f"{_checkpoints.RECOVER_INFO} is damaged")
        return info

    @classmethod
    def _parse(cls, data: dict[str, Any]) -> "RecoverInfo":
        steps = {name: _records.build(StepInfo, data[name]) for name in ("last_step", "next_step")}
        return _records.build(cls, data | steps)


def unusable(path: str, flaw: str) -> UserError:
    return UserError(f"The checkpoint {path} cannot be loaded: {flaw}. Use another step-N folder.")
