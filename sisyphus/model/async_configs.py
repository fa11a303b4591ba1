"""Runs `async def` configs in slices, between the manager's own steps."""

import asyncio
import selectors
from collections.abc import Awaitable, Callable
from typing import Any


class _Selector(selectors.DefaultSelector):
    """A loop asks it to block only when it has nothing to run, and with a timeout only when a timer is set."""

    instead_of_blocking: Callable[[], None] | None = None
    has_timer = False

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if self.instead_of_blocking is None:
            return super().select(timeout)
        self.has_timer = bool(timeout)
        events = super().select(0)
        if timeout != 0 and not events:
            self.instead_of_blocking()
        return events


class AsyncConfigs:
    def __init__(self) -> None:
        self._selector = _Selector()
        self._loop = asyncio.SelectorEventLoop(self._selector)
        self._loop.set_exception_handler(self._note_lost_task)
        self._unfinished: list[asyncio.Future[Any]] = []
        self.has_lost_a_task = False  # one that a config started, and whose exception nobody saw

    def _note_lost_task(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        self.has_lost_a_task = True
        loop.default_exception_handler(context)

    def start(self, config: Awaitable[Any]) -> None:
        self._unfinished.append(asyncio.ensure_future(config, loop=self._loop))
        self.advance()

    def advance(self) -> None:
        """Runs until every config waits again, and raises what one of them raised."""
        if self._unfinished and not self._loop.is_running():
            self._selector.instead_of_blocking = self._loop.stop
            self._loop.run_forever()
        for config in [config for config in self._unfinished if config.done()]:
            self._unfinished.remove(config)
            config.result()

    @property
    def unfinished(self) -> bool:
        return bool(self._unfinished)

    @property
    def has_tasks(self) -> bool:
        """Also those that a config has started, and not waited for."""
        return bool(asyncio.all_tasks(self._loop))

    @property
    def sleeping(self) -> bool:
        """Whether time alone will wake one of the configs."""
        return self.unfinished and self._selector.has_timer

    def close(self) -> None:
        self._selector.instead_of_blocking = None
        tasks = asyncio.all_tasks(self._loop)
        for task in tasks:
            task.cancel()
        if tasks:
            self._loop.run_until_complete(asyncio.wait(tasks))
        self._unfinished.clear()
