"""Where an index lies, and its format: a checksum, then lines of JSON, each of which is parsed only if it is needed."""

import contextlib
import hashlib
import json
import logging
import os
import sys
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from sisyphus import __version__
from sisyphus import global_settings as gs
from sisyphus.base import filesystem
from sisyphus.base.settings_files import private_folder, work_dir_path
from sisyphus.index.dependencies import Dependencies

_FORMAT = 1
_KEPT_S = 2 * 24 * 3600  # an index is good only on its own day


class Index(NamedTuple):
    dependencies: Dependencies
    warnings: list[tuple[int, str]]  # that loading has logged, each with its level
    graph: dict[str, Any]  # what concerns all jobs
    jobs: list[bytes]  # a line for each


def path_for(configs: Sequence[str]) -> str:
    """Each user has their own, since variables and permissions differ."""
    default = gs.CONFIG_FILE_DEFAULT if os.path.isfile(gs.CONFIG_FILE_DEFAULT) else gs.CONFIG_FUNCTION_DEFAULT
    key = ascii([_FORMAT, __version__, sys.executable, os.getcwd(), list(configs) or [default]])
    return private_folder(f"index/{os.getuid()}.{hashlib.sha256(key.encode()).hexdigest()[:16]}")


def can_write(path: str) -> bool:
    folders = (os.path.dirname(path), os.path.dirname(os.path.dirname(path)), work_dir_path())
    return os.access(next(filter(os.path.exists, folders), work_dir_path()), os.W_OK | os.X_OK)


def line_of(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def encode(index: Index) -> bytes:
    body = b"\n".join([line_of([index.dependencies, index.warnings]), line_of(index.graph), *index.jobs])
    return _checksum(body) + body


def write(path: str, data: bytes) -> None:
    """Only its owner may read it. It makes no work directory, since the user may be about to make that a link."""
    folder = os.path.dirname(path)
    filesystem.make_subfolder(os.path.dirname(folder))
    filesystem.make_subfolder(folder)
    with filesystem.draft_beside(path) as draft:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
        os.replace(draft, path)
    for other in (os.path.join(folder, name) for name in filesystem.listing(folder)):
        if filesystem.age_s(other) > _KEPT_S:
            discard(other)


def discard(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def read_if_current(path: str) -> Index | None:
    """Says at debug level why not."""
    try:
        with open(path, "rb") as file:
            checksum, body = file.readline(), file.read()
            is_own = os.fstat(file.fileno()).st_uid == os.getuid()
    except OSError as error:
        logging.debug("The index %s is not used: %s.", path, error.strerror)
        return None
    if not is_own or checksum != _checksum(body):
        logging.debug("The index %s is not used: it is %s.", path, "damaged" if is_own else "someone else's")
        return None
    head, graph, *jobs = body.split(b"\n")
    try:
        fields, warnings = json.loads(head)
        dependencies = Dependencies(*fields)
        change = dependencies.change()  # Uphill's own files are among them, so the rest is as this code writes it
    except (ValueError, TypeError, LookupError):
        change = "its format"
    if change is not None:
        logging.debug("The index %s is not used: %s has changed.", path, change)
        return None
    return Index(dependencies, warnings, json.loads(graph), jobs)


def _checksum(body: bytes) -> bytes:
    return b"%d %08x\n" % (len(body), zlib.crc32(body))
