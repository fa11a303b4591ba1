"""What the console's functions share in dealing with the user."""

from collections.abc import Collection
from typing import Any

from sisyphus._errors import BadValue


def ask(prompt: str) -> str:
    """The answer in lower case. No input is an empty answer."""
    try:
        return input(prompt).strip().lower()
    except (EOFError, RuntimeError):  # the latter if stdin is closed
        print()
        return ""


def check_mode(mode: str, known: Collection[str]) -> None:
    if mode not in known:
        raise BadValue(f"There is no mode {mode!r}, so nothing was changed. Give one of: {', '.join(known)}.")


def one_or_many(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set | frozenset) else [value]
