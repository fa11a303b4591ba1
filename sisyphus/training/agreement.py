"""Small exchanges among all ranks. They go over Gloo, so they never wait for a GPU."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from sisyphus.base.errors import UserError

_Value = TypeVar("_Value")


class _OfThread(threading.local):
    group: Any = None


_timeout: timedelta | None = None
_thread = _OfThread()


def rank() -> int:
    if _thread.group is not None:
        return int(_thread.group.rank())
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    if _thread.group is not None:
        return int(_thread.group.size())
    return dist.get_world_size() if dist.is_initialized() else 1


def set_timeout(timeout: timedelta | None) -> None:
    global _timeout
    _timeout = timeout


def group() -> Any:
    """None is the default group. The first call is collective."""
    if _thread.group is not None:
        _require_alive(_thread.group)  # or torch would have each rank save as if it were alone
        return _thread.group
    if dist.is_initialized() and dist.get_backend() != "gloo":
        return _gloo_beside(dist.group.WORLD, _timeout, "steps")
    return None


def background_group() -> Any:
    """For a thread, whose exchanges would otherwise interleave with the script's. The first call is collective."""
    return _gloo_beside(dist.group.WORLD, _timeout, "background")


@functools.cache
def _gloo_beside(_default_group: Any, timeout: timedelta | None, _purpose: str) -> Any:
    return dist.new_group(backend="gloo", timeout=timeout)


@contextlib.contextmanager
def over(own: Any) -> Iterator[None]:
    """This thread's exchanges use that group."""
    _thread.group = own
    try:
        yield
    except Exception:
        _require_alive(own)  # the better explanation
        raise
    finally:
        _thread.group = None


def alone() -> contextlib.AbstractContextManager[None]:
    """On rank 0: exchanges that need no other rank."""
    if size() == 1:
        return contextlib.nullcontext()
    return over(dist.new_group([0], backend="gloo", use_local_synchronization=True))


def _require_alive(own: Any) -> None:
    try:
        dist.get_backend(own)
    except (ValueError, TypeError):  # by release
        raise UserError(
            "The process group was destroyed while a checkpoint was being saved in the background. "
            "Call checkpoints.wait() before destroy_process_group()."
        ) from None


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
