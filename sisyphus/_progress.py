"""Says how far a long step has come. A step that is quick says nothing."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator

_FIRST_AFTER_S = 2
_LONGEST_PAUSE_S = 15


class Progress:
    """Plain lines, further and further apart, so that they mix well with what a config prints."""

    def __init__(self, describe: Callable[[], str]) -> None:
        self._describe = describe
        self._began = time.monotonic()
        self._pause_s: float = _FIRST_AFTER_S
        self.due_at = self._began + self._pause_s
        self._last = ""

    def tell_if_due(self) -> None:
        now = time.monotonic()
        if now < self.due_at:
            return
        self._pause_s = min(1.5 * self._pause_s, _LONGEST_PAUSE_S)
        self.due_at = now + self._pause_s
        if (text := self._describe()) != self._last:  # or it would keep interrupting a debugger
            self._last = text
            logging.info("%s after %.0f s", text, now - self._began)


@contextlib.contextmanager
def watched(describe: Callable[[], str]) -> Iterator[None]:
    """For a step that cannot stop to tell."""
    progress, over = Progress(describe), threading.Event()

    def watch() -> None:
        while not over.wait(progress.due_at - time.monotonic()):
            progress.tell_if_due()

    thread = threading.Thread(target=watch, name="progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
