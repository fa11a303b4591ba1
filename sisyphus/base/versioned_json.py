"""Writes and reads the JSON of Uphill's own records, each of which carries the number of its format."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from sisyphus.base import notices
from sisyphus.base.errors import UserError
from sisyphus.base.filesystem import forget_size, read_published
from sisyphus.base.units import from_numpy

FORMAT = 1

_SCALARS = frozenset({str, int, float, bool, type(None)})
_ENCODER = json.JSONEncoder(default=str)
_Record = TypeVar("_Record")


class NewerFormat(UserError):
    pass


@contextlib.contextmanager
def passing_over_newer() -> Iterator[None]:
    """Around the reading of a record that only informs, so that it stops nothing."""
    try:
        yield
    except NewerFormat as error:
        notices.warn("newer format", str(error), "")


def build(kind: type[_Record], data: dict[str, Any]) -> _Record:
    """Ignores unknown fields, so that a later release can add some within one format."""
    fields: tuple[str, ...] = kind._fields  # type: ignore[attr-defined]
    return kind(**{name: data[name] for name in fields if name in data})


def read_flat(path: str, kind: type[_Record]) -> _Record | None:
    """For a record whose fields are all plain JSON."""
    return read(path, lambda data: build(kind, data))


def plain(value: Any) -> Any:
    if type(value) in _SCALARS:
        return value
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else from_numpy(value)


def encode(record: Any) -> bytes:
    return _ENCODER.encode({"format": FORMAT, **plain(record)}).encode() + b"\n"


def decode(data: bytes | None, parse: Callable[[dict[str, Any]], _Record], source: str) -> _Record | None:
    """None for a record that is gone or damaged, as a power cut may leave it."""
    try:
        fields = json.loads(data or b"")
        if fields["format"] > FORMAT:
            raise NewerFormat(
                f"{source} has format {fields['format']}, but this release of Uphill knows only format {FORMAT}. "
                "Upgrade Uphill to continue this job."
            )
        return parse(fields)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        return None


def read(path: str, parse: Callable[[dict[str, Any]], _Record]) -> _Record | None:
    data = read_published(path)
    record = decode(data, parse, path)
    if record is None and data is not None:
        forget_size(path)  # it may just have been replaced with a longer one
        record = decode(data := read_published(path), parse, path)
    if record is None and data is not None:
        warn_of_damage(path)
    return record


def warn_of_damage(path: str) -> None:
    notices.warn("damaged", "this record is damaged, as a power cut may leave it, and is ignored.", path)
