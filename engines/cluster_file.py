"""Reads the partitions from a TOML file that a site shares."""

import dataclasses
import difflib
import functools
import re
import sys
from collections import Counter
from typing import Any

from sisyphus.base.errors import BadValue, UserError
from sisyphus.engines.partitions import Partition
from sisyphus.engines.text_file import read_text

VARIABLE = "UPHILL_CLUSTER"

_HEADING = re.compile(r"^[ \t]*\[\[?[ \t]*partitions?\b", re.IGNORECASE | re.MULTILINE)
_FORM = 'Write each partition as a [[partition]] table with a name, as in name = "gpu".'


@functools.cache
def read_partitions(path: str) -> tuple[Partition, ...]:
    try:
        return tuple(map(_partition, _tables(_parse(path))))
    except OSError as error:
        raise UserError(
            f"The cluster file {path} cannot be read: {error.strerror}. "
            f"Correct {VARIABLE}, or partitions= in settings.py."
        ) from None
    except ValueError as error:
        raise UserError(f"The cluster file {path} is not valid: {error}") from None


def _parse(path: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    # TOML keeps no order between headings in different cases, and the order decides.
    text = _HEADING.sub(lambda heading: heading[0].lower(), read_text(path))
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise BadValue(f"its brackets are nested too deeply. {_FORM}") from None
    except tomllib.TOMLDecodeError as error:
        hint = ". It holds non-breaking spaces: replace them with plain ones." * ("\xa0" in text)
        raise BadValue(f"{error}{hint}") from None
    if "\ufffd" in repr(document):
        raise BadValue("one of its values is not UTF-8. Save the file in that encoding.")
    return document


def _tables(document: dict[str, Any]) -> list[dict[str, Any]]:
    tables: list[dict[str, Any]] = []
    for key, value in document.items():
        if key.lower() not in ("partition", "partitions"):
            raise BadValue(f"it has the unknown entry {key!r}. {_FORM}")
        if isinstance(value, dict):  # [partition.NAME]
            value = [{"name": name, **table} if isinstance(table, dict) else table for name, table in value.items()]  # noqa: PLW2901
        if not isinstance(value, list) or not all(isinstance(table, dict) for table in value):
            raise BadValue(f"{key!r} holds something other than partitions. {_FORM}")
        tables += value
    if not tables:
        raise BadValue(f"it declares no partition. {_FORM}")
    return tables


def _partition(table: dict[str, Any]) -> Partition:
    keys = [key.lower().replace("-", "_") for key in table]
    if twice := [key for key, count in Counter(keys).items() if count > 1]:
        raise BadValue(f"a partition has the key {twice[0]!r} in two spellings. Keep one.")
    table = dict(zip(keys, table.values(), strict=True))
    known = [field.name for field in dataclasses.fields(Partition)]
    if "name" not in table:
        raise BadValue(f"a partition has no name. {_FORM}")
    for key in table.keys() - known:
        near = difflib.get_close_matches(key, known, n=1)
        hint = f"Did you mean {near[0]}?" if near else f"The keys are: {', '.join(known)}."
        raise BadValue(f"partition {table['name']!r} has the unknown key {key!r}. {hint}")
    return Partition(**table)
