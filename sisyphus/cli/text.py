"""Lays out the commands' plain text."""

import re
from collections.abc import Iterable, Iterator, Sequence

from sisyphus import global_constants as s
from sisyphus.base.notices import printable
from sisyphus.manager.scheduler import FAILED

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
    from tabulate import tabulate

    filled = filter(any, zip(*(map(one_line, row) for row in rows), strict=True))
    table = tabulate(zip(*filled, strict=True), tablefmt="plain", disable_numparse=True)
    return (indent + line for line in table.splitlines())
