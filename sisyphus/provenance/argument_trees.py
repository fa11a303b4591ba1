"""Finds where recorded arguments differ, and makes such records of what the original leaves in a job's folder."""

import ast
import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from sisyphus import global_constants as names
from sisyphus import global_settings as gs
from sisyphus.store import argument_records, filesystem
from sisyphus.store.job_folder import JobFolder

Tree = Any
ABSENT = "(absent)"

_OPTION = re.compile(r"(--?[A-Za-z][\w.-]*|\+{0,2}[A-Za-z][\w.-]*(?==))(?:=(.*))?", re.DOTALL)
_INFO_ENTRY = re.compile(r"^(?=(?:TAG|INPUT|PARAMETER|ALIAS|STACKTRACE):)", re.MULTILINE)
_SHOWN_PATH = re.compile(r"<(?:Path|Variable) ([^\s>]+)[^>]*>")
_SHOWN_OBJECT = re.compile(r"<([\w. ]+) at 0x[0-9a-f]+>")


def varying(arguments: Sequence[dict[str, Tree]]) -> Iterator[tuple[str, str, list[Tree]]]:
    """Each deepest place where these jobs' arguments differ: the argument, the whole route, and the values."""
    for name in dict.fromkeys(name for one in arguments for name in one):
        for route, values in _varying([one.get(name, ABSENT) for one in arguments], name):
            yield name, route, values


def _varying(values: list[Tree], route: str) -> Iterator[tuple[str, list[Tree]]]:
    if all(_identity(value) == _identity(values[0]) for value in values):
        return
    parts = [found for found in map(_parts, values) if found is not None]
    if len(parts) < len(values) or len({value["type"] for value in values}) > 1:
        yield route, values
        return
    if "elements" in values[0] and all(one == parts[0] for one in parts):
        if any(_hashed_elements(value) != _hashed_elements(values[0]) for value in values):
            yield route, values  # the same options, but written otherwise
        return
    for step in dict.fromkeys(step for one in parts for step in one):
        yield from _varying([one.get(step, ABSENT) for one in parts], route + step)


def _identity(value: Tree) -> Any:
    """Of a path, what a hash sees."""
    return (value["origin"], value["name"]) if is_path(value) else value


def is_path(value: Tree) -> bool:
    return isinstance(value, dict) and value["type"] == "Path" and "origin" in value


def _parts(value: Tree) -> dict[str, Tree] | None:
    if not isinstance(value, dict):
        return None
    if "items" in value:
        return {f"[{key}]": item for key, item in value["items"].items()}
    if "attributes" in value:
        return {f".{name}": item for name, item in value["attributes"].items()}
    if "state" in value:
        return {"": value["state"]}
    if "elements" not in value or (
        value["type"].endswith("set") and all(isinstance(e, str) for e in value["elements"])
    ):
        return None
    return _by_option(_hashed_elements(value))


def _hashed_elements(value: Tree) -> list[Tree]:
    return [one for one in value["elements"] if not isinstance(one, dict) or one["type"] != "Unhashed"]


def _by_option(elements: list[Tree]) -> dict[str, Tree]:
    """A command line goes by its options, so that a new one does not shift all that follow."""
    parts: dict[str, Tree] = {}
    waiting, position = None, 0  # the option that may take the next element as its value
    for element in elements:
        word = value_of(element) if isinstance(element, str) and element.startswith(("'", '"')) else None
        option = _OPTION.fullmatch(word) if isinstance(word, str) else None
        if option is not None and f"[{option[1]}]" not in parts and (waiting is None or option[1].startswith("-")):
            step = f"[{option[1]}]"
            parts[step], waiting = ("(given)", step) if option[2] is None else (repr(option[2]), None)
        elif waiting is not None:
            parts[waiting], waiting = element, None
        else:
            parts[f"[{position}]"] = element
            position += 1
    return parts


def job_of(value: Tree) -> str | None:
    """The id of the job that a path comes from, or that was itself passed."""
    if is_path(value):
        origin = (value["origin"] or "").removesuffix(f"/{names.JOB_OUTPUT}")
        return origin if origin != (value["origin"] or "") else None
    return value.get("id") if isinstance(value, dict) and value["type"] == "Job" else None


def text_of(value: Tree) -> str:
    if is_path(value) and value["origin"] == argument_records.BY_CONTENT:
        return f"{value['file']} with content {value['name'][:12]}"
    text = argument_records.as_text(value)
    return f"({text[1:-1]})" if isinstance(value, dict) and value["type"] == "tuple" else text


def value_of(value: Tree) -> Any:
    """A number, text, truth value or None as itself; anything else as text."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, SyntaxError):
            parsed = ast.literal_eval(value)
            if parsed is None or isinstance(parsed, str | int | float):
                return parsed
    return text_of(value)


def with_creators(value: Tree) -> Tree:
    """A saved job knows its inputs only as files. This names their jobs again."""
    if isinstance(value, list):
        return [with_creators(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("type") == "Path" and value.get("origin", "") is None:
        return _as_output(value["name"]) or value
    return {key: with_creators(item) for key, item in value.items()}


def _as_output(file: str) -> Tree | None:
    work = re.escape(os.path.basename(os.path.normpath(gs.WORK_DIR)))
    found = re.fullmatch(rf"(?:.*/)?{work}/(.+?\.[0-9A-Za-z]{{12}})(?:\.[^/]*)?/{names.JOB_OUTPUT}/(.*)", file)
    if found is None:
        return None
    return {"type": "Path", "origin": f"{found[1]}/{names.JOB_OUTPUT}", "name": found[2], "file": found[2]}


def info_of(folder: JobFolder) -> str | None:
    data = folder.read(names.JOB_INFO)
    return None if data is None else data.decode(errors="replace")


def share_an_alias(info_lines: set[str], others: set[str]) -> bool:
    return any(line.startswith("ALIAS: ") for line in info_lines & others)


def from_info(info: str) -> dict[str, Tree]:
    """As far as text tells: literals and paths, but not what is inside an object."""
    entries = (entry.removesuffix("\n").split(": ", 2) for entry in _INFO_ENTRY.split(info))
    return {entry[1]: _from_text(entry[2]) for entry in entries if entry[0] == "PARAMETER" and len(entry) == 3}


def _from_text(text: str) -> Tree:
    literal = _SHOWN_OBJECT.sub(
        lambda found: repr(f"<{found[1]}>"), _SHOWN_PATH.sub(lambda found: repr(found[1]), text)
    )
    try:
        value = ast.literal_eval(literal)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        value = _SHOWN_OBJECT.sub(r"<\1>", text)
    return _with_paths(argument_records.record("", {"": value})["arguments"][""])


def _with_paths(value: Tree) -> Tree:
    if isinstance(value, list):
        return [_with_paths(item) for item in value]
    if isinstance(value, dict):
        return {key: _with_paths(item) for key, item in value.items()}
    return (_as_output(value[1:-1]) if value.startswith("'") else None) or value


def set_up_age_s(folder: JobFolder) -> float:
    return filesystem.age_s(f"{folder.path}/{names.JOB_INFO}")
