"""Digests that were costly to compute, in work/.uphill/digests/. It may be deleted, and need not be writable."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable
from typing import Any

from sisyphus.base import filesystem
from sisyphus.base.settings_files import private_folder

_FOLDER = "digests"

_derived: dict[tuple[str, bytes], Any] = {}


def read(key: bytes) -> Any:
    """None if there is no entry, or a damaged one."""
    with contextlib.suppress(OSError, ValueError), open(_file(key), "rb") as file:
        return json.loads(file.read())
    return None


def write(key: bytes, value: Any) -> bool:
    """It makes no work directory, in whose place the user may want a link."""
    file = _file(key)
    folder = os.path.dirname(file)
    with contextlib.suppress(OSError):
        filesystem.make_subfolder(os.path.dirname(folder))
        filesystem.make_subfolder(folder)
        filesystem.write_atomically(file, json.dumps(value).encode())
        return True
    return False


def derived(kind: str, source: bytes, compute: Callable[[], Any]) -> Any:
    """What follows from `source` alone, as plain JSON. Its content is the key, so no entry is ever out of date."""
    if (kind, source) not in _derived:
        key = kind.encode() + b"\0" + source
        value = read(key)
        if value is None:
            write(key, value := compute())
        _derived[kind, source] = value
    return _derived[kind, source]


def _file(key: bytes) -> str:
    return f"{private_folder(_FOLDER)}/{hashlib.sha256(key).hexdigest()}"
