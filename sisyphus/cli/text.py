"""Lays out the commands' plain text."""

import re
from collections.abc import Iterable, Iterator, Sequence

from sisyphus import global_constants as s
from sisyphus.manager.scheduler import FAILED
from sisyphus.ui.terminal.text import printable

_COLOURS = {
    **dict.fromkeys((*FAILED, s.STATE_QUEUE_ERROR, s.STATE_INACCESSIBLE, s.STATE_INPUT_MISSING), 31),
    **dict.fromkeys((s.STATE_QUEUE, s.STATE_HOLD, s.STATE_INTERRUPTED_RESUMABLE), 33),
    s.STATE_RUNNING: 36,
    s.STATE_FINISHED: 32,
}
_STATE_CELL = re.compile(rf"(?:^|(?<=  ))({'|'.join(_COLOURS)})(?=  |$)")


def coloured(line: str) -> str:
    return _STATE_CELL.sub(lambda state: f"\x1b[{_COLOURS[state[0]]}m{state[0]}\x1b[0m", line, count=1)


def one_line(value: object) -> str:
    return "" if value is None else " ".join(printable(str(value)).split())


def columns(rows: Iterable[Sequence[object]], indent: str = "") -> Iterator[str]:
    """Columns that are empty throughout take no room."""
    cells = [[one_line(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width).rstrip()


def duration(hours: float) -> str:
    seconds = max(0, hours * 3600)
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{hours:.1f} h"


def some(names: Sequence[str], limit: int = 3) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def counted(number: float, noun: str) -> str:
    return f"{number:.10g} {noun}{'' if number == 1 else 's'}"
