"""Blocks group jobs for display. They have no effect on ids."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from sisyphus.identity.hidden_state import whole_hash

__all__ = ["Block", "block", "set_root_block", "sub_block"]

open_blocks: tuple[Block, ...] = ()  # the innermost block of each open nesting


class Block:
    """A named group. Inside `with`, every job that is constructed joins it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.children: list[Any] = []
        self._outer: list[tuple[Block, ...]] = []

    def __enter__(self) -> None:
        global open_blocks
        self._outer.append(open_blocks)
        open_blocks = (self,)

    def __exit__(self, *exception: object) -> None:
        global open_blocks
        open_blocks = self._outer.pop()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.children)

    def __repr__(self) -> str:
        return f"<Block {self.name}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> Block:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Block, (self.name,)  # without its jobs, which would all end up in one job's saved file


def sub_block(name: str) -> Block:
    """A new block inside the open one."""
    child = Block(name)
    for parent in open_blocks:
        parent.children.append(child)
    return child


def set_root_block(name: str) -> Block:
    """Closes all blocks and opens a new outermost one."""
    global open_blocks
    root = Block(name)
    open_blocks = (root,)
    return root


class block:
    """A block as a context manager, or as a decorator, where `cache` memoises by the hash of the arguments."""

    def __init__(self, name: str | None = None, cache: bool = False) -> None:
        self._name = name
        self._cache = cache
        self._entered: list[Block] = []

    def __enter__(self) -> None:
        self._entered.append(sub_block(self._name or ""))
        self._entered[-1].__enter__()

    def __exit__(self, *exception: object) -> None:
        self._entered.pop().__exit__()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        results: dict[Hashable, Any] = {}

        @functools.wraps(function)
        def in_block(*args: Any, **kwargs: Any) -> Any:
            key = whole_hash((args, kwargs)) if self._cache else None
            if key in results:
                return results[key]
            with sub_block(self._name or function.__name__):
                result = function(*args, **kwargs)
            if key is not None:
                results[key] = result
            return result

        return in_block
