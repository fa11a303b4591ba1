"""Lays out the commands' plain text."""

import re
import sys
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
    """Columns that are empty throughout take no room. Scripts read these lines, so none is wrapped or cut."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    filled = filter(any, zip(*(map(one_line, row) for row in rows), strict=True))
    grid, console = Table.grid(padding=(0, 2)), Console()
    for row in zip(*filled, strict=True):
        grid.add_row(*map(Text, row))
    for line in console.render_lines(grid, console.options.update_width(sys.maxsize), pad=False) if grid.rows else ():
        yield indent + "".join(segment.text for segment in line).rstrip()
