"""The patterns by which users describe their own checkpoints: `*`, `{step}` and `{rank}` in relative paths."""

import functools
import re
import string
from collections.abc import Iterator

from sisyphus.store import _files


def fields(pattern: str) -> list[str]:
    """The names in braces. Raises ValueError if the braces do not pair up."""
    return [name for _, name, _, _ in string.Formatter().parse(pattern) if name is not None]


@functools.lru_cache(maxsize=256)
def _expression(part: str) -> re.Pattern[str]:
    pieces = [r"(?!\.)"] if part.startswith("*") else []  # as in a shell; drafts are hidden files
    for text, name, _, _ in string.Formatter().parse(part):
        pieces.append(".*?".join(map(re.escape, text.split("*"))))
        if name is not None:
            pieces.append(r"([0-9]+)")
    return re.compile("".join(pieces))


def matches(folder: str, pattern: str) -> Iterator[tuple[int, str]]:
    """Each path below `folder` that fits, with the number that stands for `{step}`."""
    found = [(0, folder)]
    for part in pattern.split("/"):
        expression = _expression(part)
        found = [
            (int(match[1]) if match.groups() else step, f"{parent}/{match[0]}")
            for step, parent in found
            for match in filter(None, map(expression.fullmatch, _files.listing(parent)))
        ]
    return iter(found)


def first_missing(folder: str, wanted: str, world_size: int) -> str | None:
    """`wanted` names something in `folder`, or with `{rank}` something for each rank."""
    names = [wanted.format(rank=rank) for rank in range(world_size if fields(wanted) else 1)]
    listed = _files.listing(folder)
    for name in names:
        literal = name.replace("{", "{{").replace("}", "}}")
        if name not in listed and not any(matches(folder, literal)):
            return name
    return None
