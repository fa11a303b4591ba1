"""Runs `async def` configs in slices, between the manager's own steps."""

import asyncio
from collections.abc import Awaitable
from typing import Any


class AsyncConfigs:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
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
        while self._unfinished and not self._loop.is_running():
            self._loop.call_soon(self._loop.stop)
            self._loop.run_forever()
            if not self._loop._ready:  # type: ignore[attr-defined]  # asyncio has no public "run until idle"
                break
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
        return self.unfinished and any(not t.cancelled() for t in self._loop._scheduled)  # type: ignore[attr-defined]

    def close(self) -> None:
        tasks = asyncio.all_tasks(self._loop)
        for task in tasks:
            task.cancel()
        if tasks:
            self._loop.run_until_complete(asyncio.wait(tasks))
        self._unfinished.clear()
