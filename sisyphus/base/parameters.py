"""Checks and conversions for the parameters of the functions that users call."""

from collections.abc import Collection
from typing import Any

from sisyphus.base.errors import BadValue


def check_mode(mode: str, known: Collection[str]) -> None:
    if mode not in known:
        raise BadValue(f"There is no mode {mode!r}, so nothing was changed. Give one of: {', '.join(known)}.")


def one_or_many(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set | frozenset) else [value]
