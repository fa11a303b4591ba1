"""Lets an `async def` config wait for results before it builds the rest of the graph."""

import contextlib
from collections.abc import Awaitable, Iterator
from typing import TYPE_CHECKING, Any

from sisyphus import block
from sisyphus.graph import OutputTarget, graph
from sisyphus.loader import config_manager

if TYPE_CHECKING:
    import asyncio

__all__ = ["async_context", "async_gather", "async_run"]


class _Awaited(OutputTarget):
    def __init__(self, obj: Any, done: "asyncio.Future[None]") -> None:
        super().__init__("async_run", obj)
        self._done = done

    def _reached(self) -> None:
        if not self._done.done():
            self._done.set_result(None)


@contextlib.contextmanager
def async_context() -> Iterator[None]:
    """Put it around an `await`, during which other configs open blocks of their own."""
    blocks, config = block.open_blocks, config_manager.current_config
    try:
        yield
    finally:
        block.open_blocks, config_manager.current_config = blocks, config


async def async_run(obj: Any) -> None:
    """Adds the paths in `obj` to the graph and waits until they are available."""
    import asyncio

    done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    target = _Awaited(obj, done)
    graph.add_target(target)
    if target.required:
        with async_context():
            await done


async def async_gather(*aws: Awaitable[Any]) -> list[Any]:
    import asyncio

    with async_context():
        return list(await asyncio.gather(*aws))
