"""The order of the samples. Its position is one offset for all ranks, so it survives a change of their number."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from sisyphus import runtime
from sisyphus.base import filesystem, versioned_json
from sisyphus.base.errors import BadValue, UserError
from sisyphus.model import task_context
from sisyphus.store.gang_files import ALERTED, RESIZING
from sisyphus.store.records import UsableSizes
from sisyphus.training import agreement, triggers
from sisyphus.training.launch import log
from sisyphus.training.progress import FIRST, RecoverInfo, StepInfo, step_after, whole_number
from sisyphus.training.world import current_world

_batch_sizes: set[int] = set()  # of all samplers so far, or two could send the training from one size to the other


class Sampler:
    """Deals out `batch_size` samples per step among the data-parallel ranks. A short last batch is left out."""

    def __init__(self, samples: Sized | int, batch_size: int, *, seed: int = 0, shuffle: bool = True) -> None:
        world = current_world()
        self._rank, self._ranks = world.data_rank, world.data_size
        self._length = whole_number("A Sampler's length", len(samples) if isinstance(samples, Sized) else samples, 0)
        self._batch_size = whole_number("A Sampler's batch_size, which is over all ranks,", batch_size, self._ranks)
        self._seed = whole_number("A Sampler's seed", seed, least=0) if shuffle else None
        self._skipped: frozenset[int] = frozenset()
        self._next = FIRST
        self._offset = 0  # in the epoch's order, skipped samples included
        self._check_enough(self._skipped)

    def steps(
        self, loader: "DataLoader[Any] | None" = None, *, total: int | None = None, epochs: int | None = None
    ) -> Iterator[tuple[StepInfo, Any]]:
        """Each step that is left, with this rank's indices or, from `loader`, its batch. It reports progress.

        `total` and `epochs` count from the start of the training, and not from the restart.
        """
        if loader is not None and loader.batch_sampler is not self:
            raise UserError("steps() got a loader with another order. Make it with DataLoader(batch_sampler=sampler).")
        _keep_to_even_shares(self._batch_size, self._ranks)
        ends = [total, None if epochs is None else epochs * len(self)]
        last = min((end for end in ends if end is not None), default=None)
        while True:
            skipped = self._skipped
            batches = None if loader is None else _started(loader)
            for step, indices, offset in self._upcoming():
                if (total is not None and step.global_step > total) or (epochs is not None and step.epoch > epochs):
                    return
                batch = indices if batches is None else next(batches)
                self._next, self._offset = step_after(step), offset
                is_last = step.global_step == total or (step.ends_epoch and step.epoch == epochs)
                runtime.note_step(step.global_step, step.global_step if is_last else None)  # `last` is an estimate
                yield step, batch
                runtime.report_progress(step.global_step, last)
                if self._skipped != skipped:
                    break  # what the loader has fetched ahead is out of date
            del batches  # ends its workers before new ones fork

    def skip(self, ids: Iterable[int]) -> None:
        """Leaves these samples out from the next step on. All ranks call it, and the ids of all count."""
        own = [whole_number("A sample's id", one, least=0) for one in ids]
        skipped = self._skipped.union(*agreement.gathered(own))
        self._check_enough(skipped)
        self._skipped = skipped

    def __iter__(self) -> Iterator[list[int]]:
        """For the DataLoader, which reads ahead. So only `steps` moves the position."""
        return (indices for _, indices, _ in self._upcoming())

    def __len__(self) -> int:
        """The steps in an epoch."""
        return self._usable(self._skipped) // self._batch_size

    def _usable(self, skipped: frozenset[int]) -> int:
        return self._length - sum(one < self._length for one in skipped)

    def _check_enough(self, skipped: frozenset[int]) -> None:
        if self._usable(skipped) < self._batch_size:
            raise BadValue(
                f"A Sampler cannot fill a batch of {self._batch_size} from {self._usable(skipped)} samples. "
                "Use more data or a smaller batch."
            )

    def _upcoming(self) -> Iterator[tuple[StepInfo, list[int], int]]:
        """Without end: the step, this rank's share, and the offset after it."""
        step, offset, size = self._next, self._offset, self._batch_size
        while True:
            order = _order(self._length, self._seed, step.epoch)
            places: Any = range(offset, self._length)
            if self._skipped:
                places = offset + np.flatnonzero(~np.isin(order[offset:], list(self._skipped)))
            starts = range(0, len(places) - size + 1, size)
            if not starts:  # a larger batch, or a skip, has used up the rest
                step = StepInfo(step.epoch + 1, 1, step.global_step)
            for start in starts:
                step = step._replace(ends_epoch=start == starts[-1])
                share = order[places[start : start + size][self._rank :: self._ranks]].tolist()
                yield step, share, 0 if step.ends_epoch else int(places[start + size - 1]) + 1
                step = step_after(step)
            offset = 0


def _keep_to_even_shares(batch_size: int, ranks: int) -> None:
    """Ranks average their gradients alike, so with shares of unequal length another size would train another model."""
    context = task_context.current()
    if context is None or not context.sizes:
        return
    nodes, full = len(context.hosts), context.sizes[-1]
    _batch_sizes.add(batch_size)
    even = [size for size in range(1, full + 1) if math.gcd(*_batch_sizes) * nodes % (ranks * size) == 0]
    if agreement.rank() == 0:
        filesystem.write_atomically(context.sizes_file, versioned_json.encode(UsableSizes(even)))
        if skipped := [str(size) for size in context.sizes[:-1] if size not in even]:
            log.warning(
                "A batch of %d cannot be shared evenly on %s nodes, so that size is not used.",
                batch_size,
                " or ".join(skipped),
            )
        if full not in even:
            log.warning(
                "A batch of %d cannot be shared evenly on all %d nodes, so fewer weigh its samples otherwise.",
                batch_size,
                full,
            )
    if nodes != full and nodes not in even:
        agreement.gathered(None)  # the master must find the file
        runtime.raise_flag(RESIZING)
        runtime.raise_flag(ALERTED)
        raise SystemExit(0)


def position_of(sampler: Sampler) -> dict[str, Any]:
    return {"offset": sampler._offset, "length": sampler._length, "seed": sampler._seed}


def skipped_by(sampler: Sampler) -> list[int]:
    return sorted(sampler._skipped)


def restore_position(sampler: Sampler, info: RecoverInfo) -> bool:
    """False if the position was one in other data. Then a new epoch starts."""
    position, sampler._next = info.data_position or {}, info.next_step
    is_same = (position.get("length"), position.get("seed")) == (sampler._length, sampler._seed)
    sampler._offset = position["offset"] if is_same else 0
    if not is_same and sampler._next.epoch_step > 1:
        sampler._next = StepInfo(sampler._next.epoch + 1, 1, sampler._next.global_step)
    if position.get("length") == sampler._length:
        sampler._skipped |= frozenset(info.skipped_samples)
    sampler._check_enough(sampler._skipped)
    return is_same


@functools.lru_cache(maxsize=1)
def _order(length: int, seed: int | None, epoch: int) -> Any:
    """NumPy promises never to change what RandomState draws, so a run may resume after an upgrade."""
    return np.arange(length) if seed is None else np.random.RandomState([seed % 2**32, epoch]).permutation(length)


def _started(loader: "DataLoader[Any]") -> Iterator[Any]:
    own_init = loader.worker_init_fn
    loader.worker_init_fn = functools.partial(_start_worker, own_init)
    try:
        with torch.random.fork_rng(devices=[]):  # a loader draws a seed, which an unbroken run would not draw here
            return iter(loader)
    finally:
        loader.worker_init_fn = own_init


def _start_worker(own_init: Callable[[int], None] | None, worker_id: int) -> None:
    triggers.shield_worker(worker_id)
    if own_init is not None:
        own_init(worker_id)
