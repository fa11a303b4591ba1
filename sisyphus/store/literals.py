"""The original's files that hold Python literals or pickles: submit logs, usage files, variables, saved jobs."""

import ast
import contextlib
import gzip
import math
import os
import pickle
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from sisyphus.base import notices
from sisyphus.base.errors import UserError, UserTypeError
from sisyphus.base.filesystem import age_s, append_line, read_published, write_atomically
from sisyphus.base.units import from_numpy
from sisyphus.base.versioned_json import warn_of_damage
from sisyphus.store.records import Rqmt

GZIP_ERRORS = (EOFError, gzip.BadGzipFile, zlib.error)
_GZIP_MAGIC = b"\x1f\x8b"
_PICKLE_PROTOCOL = 4  # readable by every Python that a worker's container may hold
_USAGE_SETTLES_S = 60  # while a worker keeps rewriting the file, another host may see a part of it
_LONG_SUBMIT_LOG = 8192
SUBMISSION_NOTES = ("engine_name", "engine_info", "completed_fraction")
_REMEDY = "Restore the file, or run the job that made it again."


class Damaged(UserError, EOFError):
    """Also an EOFError, which a recipe written for the original may be catching."""


def as_literal(value: Any) -> Any:
    """The original crashes on a line that is no literal, so anything else is recorded as text."""
    if value is None or type(value) in (str, int, bool) or (type(value) is float and math.isfinite(value)):
        return value
    if isinstance(value, dict):
        return {as_literal(key): as_literal(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(as_literal(item) for item in value)
    value = from_numpy(value)
    return value if parse_literal(repr(value)) is not None else str(value)


def parse_literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):  # the last two for deep nesting
        return None


def read_submit_log(path: str, only: int | None = None) -> dict[int, list[Rqmt]]:
    """Each task id's submissions, oldest first. Damaged lines are skipped. Ids other than `only` may be left out."""
    by_id: dict[int, list[Rqmt]] = defaultdict(list)
    text = (read_published(path) or b"").decode(errors="replace")
    for line in text.splitlines() if only is None or len(text) < _LONG_SUBMIT_LOG else _lines_of(only, text):
        match parse_literal(line):
            case ([*task_ids], dict(entry)) if all(isinstance(task_id, int) for task_id in task_ids):
                for task_id in task_ids:
                    by_id[task_id].append(entry)
            case _ if line.strip():
                notices.warn("damaged", "one of its lines is damaged, and is skipped.", path)
    return dict(by_id)


def _lines_of(task_id: int, text: str) -> Iterator[str]:
    """Those that name the id, as if they named no other. To parse all would cost each item the size of its array."""
    for found in re.finditer(rf"{task_id}(?<=[\[ ]{task_id})[,\]]", text):
        start = text.rfind("\n", 0, found.start()) + 1
        end_of_ids = text.find("]", start)
        if end_of_ids > found.start():
            end = text.find("\n", end_of_ids)
            yield f"([{task_id}{text[end_of_ids : None if end < 0 else end]}"


def add_to_submit_log(path: str, task_ids: list[int], entry: Rqmt) -> None:
    """A short log is replaced whole. For a long one, that would cost each id the size of its array."""
    line = repr((task_ids, as_literal(entry)))
    before = read_published(path) or b""
    if before and not before.endswith(b"\n"):
        line = f"\n{line}"
    if len(before) < _LONG_SUBMIT_LOG:
        write_atomically(path, before + f"{line}\n".encode())
    else:
        append_line(path, line)


def read_usage(path: str) -> dict[str, Any]:
    data = read_published(path)
    usage = parse_literal((data or b"").decode(errors="replace"))
    if isinstance(usage, dict):
        return usage
    if data is not None and age_s(path) > _USAGE_SETTLES_S:
        warn_of_damage(path)
    return {}


def write_usage(path: str, usage: dict[str, Any]) -> None:
    write_atomically(path, f"{as_literal(usage)!r}\n".encode())


def is_zipped(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(2) == _GZIP_MAGIC


def looks_pickled(path: str) -> bool:
    """By its first bytes, as `pickled` or pickle.dump() write them."""
    with contextlib.suppress(*GZIP_ERRORS), (gzip.open if is_zipped(path) else open)(path, "rb") as file:
        return file.read(2) in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
    return False


def pickled(value: Any) -> bytes:
    return gzip.compress(pickle.dumps(value, _PICKLE_PROTOCOL), compresslevel=3, mtime=0)


def unpickled(data: bytes, source: str = "A pickle") -> Any:
    try:
        return pickle.loads(gzip.decompress(data) if data.startswith(_GZIP_MAGIC) else data)
    except (pickle.UnpicklingError, *GZIP_ERRORS) as error:
        raise Damaged(f"{source} is damaged ({error}). {_REMEDY}") from None


def strings_in_pickle(data: bytes) -> set[str]:
    """Without loading it, so that no code runs and no recipe is needed. Of a damaged one, as many as can be read."""
    import pickletools

    found = set()
    with contextlib.suppress(ValueError, *GZIP_ERRORS):
        for _, value, _ in pickletools.genops(gzip.decompress(data) if data.startswith(_GZIP_MAGIC) else data):
            if isinstance(value, str):
                found.add(value)
    return found


def read_pickle(path: str) -> Any:
    with open(path, "rb") as file:
        return unpickled(file.read(), path)


def write_variable(path: str, value: Any, as_pickle: bool, delayed: type) -> None:
    from sisyphus.store import variable_text

    try:
        data = pickled(value) if as_pickle else f"{variable_text.text_of(value, delayed)}\n".encode()
    except variable_text.Unreadable as error:
        raise UserTypeError(
            f"The variable {path} cannot hold this value as text: {error}. Declare it with output_var(..., "
            "pickle=True), or convert the value to numbers, strings, lists and dicts, as .item() and .tolist() do."
        ) from None
    write_atomically(os.path.realpath(path), data, durable=True)


def read_variable(path: str, as_pickle: bool) -> Any:
    from sisyphus.store import variable_text

    if as_pickle:
        return read_pickle(path)
    with open(path, encoding="utf-8") as file:
        try:
            return variable_text.parse(file.read())
        except (variable_text.Unreadable, UnicodeDecodeError) as error:
            raise Damaged(
                f"{path} holds no value that can be read ({error}). {_REMEDY} "
                "A value that is no Python literal needs output_var(..., pickle=True)."
            ) from None
