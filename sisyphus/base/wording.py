"""Numbers and lists as they stand in messages."""

from collections.abc import Sequence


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
