"""What is said on the side, as warnings and as progress, and how numbers and lists stand in any message."""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from sisyphus.base import filesystem
from sisyphus.base.errors import user_line

log = logging.getLogger("sisyphus")

_MOST_LINES_OF_A_KIND = 5
_FIRST_AFTER_S = 2
_LONGEST_PAUSE_S = 15
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x1b\][^\x07\x1b\n]*\x07|[\x00-\x08\x0b-\x1f\x7f-\x9f]")

_shown: set[tuple[str, str]] = set()
_held_back: dict[str, dict[str, tuple[str, int]]] | None = None
_silent = False
_collected: list[tuple[str, str, str]] | None = None


def printable(text: str) -> str:
    """A log or a job's name must not be able to steer the user's terminal."""
    return _ESCAPES.sub("", text)


def warn(kind: str, message: str, where: str | None = None) -> None:
    """Warns once per kind and place. The place defaults to the user's line that led here."""
    where = user_line() if where is None else where
    if _collected is not None and not _silent:
        _collected.append((kind, message, where))
        return
    if _silent or (kind, where) in _shown:
        return
    line = f"{where}: {message}" if where else message
    if _held_back is None:
        _shown.add((kind, where))
        log.warning("%s", line)
        return
    places = _held_back.setdefault(kind, {})
    if where not in places and len(places) == _MOST_LINES_OF_A_KIND:
        where = next(reversed(places))
    first, count = places.get(where, (line, 0))
    places[where] = (first, count + 1)


def is_new(subject: str) -> bool:
    """True the first time only."""
    new = (subject, "") not in _shown
    _shown.add((subject, ""))
    return new


@contextmanager
def folded() -> Iterator[None]:
    """Holds warnings back until the end, so that each line can say how often it applied."""
    global _held_back
    if _held_back is not None:
        yield
        return
    held = _held_back = {}
    try:
        yield
    finally:
        _held_back = None
        for kind, places in held.items():
            for where, (line, count) in places.items():
                _shown.add((kind, where))
                log.warning("%s%s", line, f" (and {count - 1} more like it)" if count > 1 else "")


@contextmanager
def silenced() -> Iterator[None]:
    """For code that reads unfinished results on purpose, such as a report."""
    global _silent
    before, _silent = _silent, True
    try:
        yield
    finally:
        _silent = before


@contextmanager
def collected() -> Iterator[list[tuple[str, str, str]]]:
    """Gives the arguments of each `warn`, which shows nothing meanwhile."""
    global _collected
    before, _collected = _collected, []
    try:
        yield _collected
    finally:
        _collected = before


class Held:
    """Holds back all that is logged, for a try that may be given up and leave no trace."""

    def __enter__(self) -> "Held":
        self._shown = set(_shown)
        self._records: dict[logging.LogRecord, None] = {}
        self._handlers = list(logging.getLogger().handlers)
        for handler in self._handlers:
            handler.addFilter(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def filter(self, record: logging.LogRecord) -> bool:
        self._records[record] = None
        return False

    def release(self) -> None:
        for handler in self._handlers:
            handler.removeFilter(self)
        records, self._records = self._records, {}
        for record in records:
            logging.getLogger().handle(record)

    def drop(self) -> None:
        self._records.clear()
        _shown.intersection_update(self._shown)
        self.release()


class ProgressLine:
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


@contextmanager
def watched(describe: Callable[[], str]) -> Iterator[None]:
    """For a step that cannot stop to tell."""
    progress, over = ProgressLine(describe), threading.Event()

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


def duration(hours: float) -> str:
    seconds = max(0, hours * 3600)
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{hours:.1f} h"


def some(names: Sequence[str], limit: int = 3) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def counted(number: float, noun: str) -> str:
    return f"{number:.10g} {noun}{'' if number == 1 else 's'}"


def readable_size(size: float) -> str:
    for unit in "KMG":
        size /= 1024
        if size < 1000:
            return f"{size:.1f}{unit}"
    return f"{size / 1024:.1f}T"


def note(file: str, text: str) -> None:
    """Adds a line to a log, if it can."""
    with suppress(OSError):
        filesystem.append_line(file, f"[{timestamp()}] {text}")


def timestamp() -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S")
