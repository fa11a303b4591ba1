"""Warnings about what is accepted but probably a mistake. Repeats are folded into one line."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from sisyphus._errors import user_line

log = logging.getLogger("sisyphus")

_MOST_LINES_OF_A_KIND = 5

_shown: set[tuple[str, str]] = set()
_held_back: dict[str, dict[str, tuple[str, int]]] | None = None
_silent = False


def warn(kind: str, message: str, where: str | None = None) -> None:
    """Warns once per kind and place. The place defaults to the user's line that led here."""
    where = user_line() if where is None else where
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
