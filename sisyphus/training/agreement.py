"""Small exchanges among all ranks. They go over Gloo, so they never wait for a GPU."""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from sisyphus.base.errors import UserError

_Value = TypeVar("_Value")

_timeout: timedelta | None = None


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def set_timeout(timeout: timedelta | None) -> None:
    global _timeout
    _timeout = timeout


def group() -> Any:
    """None is the default group. The first call is collective."""
    return _gloo_beside(dist.group.WORLD, _timeout) if dist.is_initialized() and dist.get_backend() != "gloo" else None


@functools.cache
def _gloo_beside(_default_group: Any, timeout: timedelta | None) -> Any:
    return dist.new_group(backend="gloo", timeout=timeout)


def on_any_rank(*conditions: bool) -> list[bool]:
    if size() == 1:
        return list(conditions)
    votes = torch.tensor(conditions, dtype=torch.int32, device="cpu")
    dist.all_reduce(votes, group=group())
    return [count > 0 for count in votes.tolist()]


def gathered(value: _Value) -> list[_Value]:
    """By rank."""
    values = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value, group=group())
    return values


def by_first_rank(function: Callable[[], _Value]) -> _Value:
    """Calls it on rank 0 alone. All ranks get its result, or its complaint."""
    outcome: list[Any] = [None, None]
    if rank() == 0:
        try:
            outcome[0] = function()
        except (OSError, UserError) as error:
            outcome[1] = error
    if size() > 1:
        dist.broadcast_object_list(outcome, src=0, group=group())
    if outcome[1] is not None:
        raise outcome[1]
    result: _Value = outcome[0]
    return result


def by_every_rank(function: Callable[[], _Value]) -> list[_Value]:
    """All ranks get all results, by rank, or the first complaint."""
    outcome: list[Any] = [None, None]
    try:
        outcome[0] = function()
    except (OSError, UserError) as error:
        outcome[1] = error
    outcomes = gathered(outcome)
    for _, complaint in outcomes:
        if complaint is not None:
            raise complaint
    return [result for result, _ in outcomes]
