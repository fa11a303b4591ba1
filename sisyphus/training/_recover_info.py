"""What a checkpoint holds beside its roles. It needs no torch."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sisyphus._errors import UserError
from sisyphus.store import _checkpoints, _records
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
        info = None if flaw else _records.read(f"{path}/{_checkpoints.RECOVER_INFO}", cls._parse)
        if info is None:
            cause = flaw or f"{_checkpoints.RECOVER_INFO} is damaged"
            raise UserError(f"The checkpoint {path} cannot be loaded: {cause}. Use another step-N folder.")
        return info

    @classmethod
    def _parse(cls, data: dict[str, Any]) -> "RecoverInfo":
        steps = {name: _records.build(StepInfo, data[name]) for name in ("last_step", "next_step")}
        return _records.build(cls, data | steps)
