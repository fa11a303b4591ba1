"""What one rank has to write of one role, as a planner of torch's checkpoints that can do without the live state.

The stagers of torch's `async_save` would not resume exactly: by release, they leave CPU tensors shared with the
training, or turn a Counter into a dict. They also copy the whole state on every replica.
"""

import dataclasses
import io
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, WriteItem

from sisyphus.checkpoints import wholeness
from sisyphus.training import agreement

Copies = Mapping[MetadataIndex, torch.Tensor | io.BytesIO]


class Snapshot(DefaultSavePlanner):
    """Refers to the live state until `copy` is called."""

    def __init__(self, state: dict[str, Any]) -> None:
        # Where replicas differ, as in the statistics of a batch norm, DistributedDataParallel goes on with rank 0's.
        super().__init__(dedup_save_to_lowest_rank=True)
        super().set_up_planner(state, is_coordinator=agreement.rank() == 0)
        self._own = super().create_local_plan()
        self.is_copied = False
        self._copies: Copies = {}
        self._failure: Exception | None = None

    def outline(self) -> list[str]:
        """Equal on ranks that hold the same pieces."""
        return wholeness.of(repr([(item.index.fqn, item.index.offset) for item in self._own.items]).encode())

    def leave_to_a_lower_rank(self) -> None:
        self._own = dataclasses.replace(self._own, items=[])

    def copy(self, spare: Copies) -> Copies:
        """Into host memory. That of earlier copies is used again, since new pages cost more than filling them."""
        try:
            self._copies = {
                item.index: _copied(self.resolve_data(item), spare.get(item.index)) for item in self._own.items
            }
        except Exception as error:
            self._failure = error
        self.state_dict, self.is_copied = {}, True
        return self._copies

    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        """It has its state."""

    def create_local_plan(self) -> SavePlan:
        if self._failure is not None:  # from here, the library tells all ranks
            raise self._failure
        return self._own

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
        return self._copies[write_item.index] if self.is_copied else super().resolve_data(write_item)


def _copied(data: torch.Tensor | io.BytesIO, spare: torch.Tensor | io.BytesIO | None) -> torch.Tensor | io.BytesIO:
    if isinstance(data, io.BytesIO):  # pickled just now
        return data
    with torch.inference_mode():  # or a copy made during an evaluation could not be overwritten after it
        if isinstance(spare, torch.Tensor) and (spare.shape, spare.dtype) == (data.shape, data.dtype):
            return spare.copy_(data)
        return data.detach().to("cpu", copy=True)
