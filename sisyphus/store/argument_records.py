"""The record of a job's arguments, ours or made from the original's files, and where such records differ.

A value is recorded as a tree of JSON: text for a leaf (its repr), or an object with a "type" and its parts.
"""

import ast
import contextlib
import enum
import os
import re
import types
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

from sisyphus import global_constants as names
from sisyphus import global_settings as gs
from sisyphus.base import filesystem
from sisyphus.base.masking import MASK, looks_secret, masked_source, masked_text
from sisyphus.base.old_names import name_in_ids
from sisyphus.identity.object_state import SCALARS, state_of
from sisyphus.store.job_folder import JobFolder

BY_CONTENT = "uphill/hashed_file"  # the origin of a path that is hashed by content

_DEEPEST = 60
_MOST_VALUES = 200_000  # shared parts are written out each time, which can grow exponentially
_LONGEST_SHOWN = 80
Tree = Any
ABSENT = "(absent)"
_OPTION = re.compile(r"(--?[A-Za-z][\w.-]*|\+{0,2}[A-Za-z][\w.-]*(?==))(?:=(.*))?", re.DOTALL)
_INFO_ENTRY = re.compile(r"^(?=(?:TAG|INPUT|PARAMETER|ALIAS|STACKTRACE):)", re.MULTILINE)
_SHOWN_PATH = re.compile(r"<(?:Path|Variable) ([^\s>]+)[^>]*>")
_SHOWN_OBJECT = re.compile(r"<([\w. ]+) at 0x[0-9a-f]+>")


class Difference(NamedTuple):
    route: str
    before: str
    after: str

    def __str__(self) -> str:
        return f"{self.route}: {self.before} -> {self.after}"


def record(job_id: str, arguments: dict[str, Any]) -> dict[str, Any]:
    describer = _Describer()
    return {"id": job_id, "arguments": {name: describer.describe(value) for name, value in arguments.items()}}


class _Describer:
    def __init__(self) -> None:
        self._ancestors: set[int] = set()
        self._left = _MOST_VALUES

    def describe(self, value: Any) -> Any:
        if type(value) in SCALARS:
            return repr(value)
        self._left -= 1
        if id(value) in self._ancestors or len(self._ancestors) > _DEEPEST or self._left < 0:
            return "..."
        self._ancestors.add(id(value))
        try:
            return self._composite(value)
        except Exception:  # an argument that is not hashed may be anything at all
            return f"<{type(value).__qualname__}>"
        finally:
            self._ancestors.discard(id(value))

    def _composite(self, value: Any) -> Any:
        kind = type(value).__qualname__
        if isinstance(value, types.FunctionType | type):
            return ".".join(name_in_ids(value.__module__, value.__qualname__))
        if isinstance(value, enum.Enum):
            return f"{kind}.{value.name}"
        if isinstance(value, dict):
            return {"type": kind, "items": {self._key(key): self.describe(item) for key, item in value.items()}}
        if isinstance(value, set | frozenset):
            return {"type": kind, "elements": sorted(map(self.describe, value), key=str)}
        if isinstance(value, list | tuple):
            return {"type": kind, "elements": [self.describe(item) for item in value]}
        if hasattr(type(value), "_sis_record"):
            return value._sis_record()
        state = state_of(value)
        if isinstance(state, dict):
            return {"type": kind, "attributes": {str(name): self.describe(item) for name, item in state.items()}}
        return {"type": kind, "state": self.describe(state)}

    def _key(self, key: Any) -> str:
        return f'"{key}"' if type(key) is str else as_text(self.describe(key))


def without_secrets(value: Tree, name: str = "") -> Tree:
    """For showing. `name` is that of the argument, key or option whose value it is."""
    if not isinstance(value, dict):
        if not (isinstance(value, str) and value.startswith(("'", '"'))):
            return value
        return repr(MASK) if looks_secret(name) else f"{value[0]}{masked_source(masked_text(value[1:-1]))}{value[-1]}"
    shown = dict(value)
    for part in value.keys() & {"items", "attributes"}:
        shown[part] = {
            key: without_secrets(one, name if looks_secret(name) else key.strip('"'))
            for key, one in value[part].items()
        }
    if "state" in value:
        shown["state"] = without_secrets(value["state"], name)
    if "elements" in value:
        options = [name, *(one[1:-1] if str(one).startswith("'-") else "" for one in value["elements"])]
        shown["elements"] = list(map(without_secrets, value["elements"], options))
    return shown


def differences(before: dict[str, Any], after: dict[str, Any], ignored: Container[str] = ()) -> list[Difference]:
    old, new = ({name: v for name, v in side["arguments"].items() if name not in ignored} for side in (before, after))
    found = list(_compare_parts("{}", old, new, ""))
    old, new = ({name: without_secrets(tree, name) for name, tree in side.items()} for side in (old, new))
    shown = {one.route: one for one in _compare_parts("{}", old, new, "")}
    return [shown.get(one.route) or Difference(one.route, repr(MASK), repr(MASK)) for one in found]


def _compare(before: Any, after: Any, route: str) -> Iterator[Difference]:
    if before == after:
        return
    if isinstance(before, dict) and isinstance(after, dict) and before["type"] == after["type"]:
        for part, step in (("items", "[{}]"), ("attributes", ".{}")):
            if part in before and part in after:
                yield from _compare_parts(step, before[part], after[part], route)
                return
        if before["type"] == "Path" and (before["origin"], before["name"]) == (after["origin"], after["name"]):
            return  # the same to a hash, wherever it lies
        if before["type"] == "Path" and before["origin"] == after["origin"] == BY_CONTENT:
            yield Difference(route, f"an earlier content of {before['file']}", f"the present one of {after['file']}")
            return
        if "state" in before and "state" in after:
            yield from _compare(before["state"], after["state"], route)
            return
        if "elements" in before and len(before["elements"]) == len(after.get("elements", ())):
            old, new = (dict(enumerate(side["elements"])) for side in (before, after))
            yield from _compare_parts("[{}]", old, new, route)
            return
    yield Difference(route, _shortened(as_text(before)), _shortened(as_text(after)))


def _compare_parts(step: str, before: dict[Any, Any], after: dict[Any, Any], route: str) -> Iterator[Difference]:
    for key in before | after:
        yield from _compare(before.get(key, ABSENT), after.get(key, ABSENT), route + step.format(key))


def as_text(value: Any) -> str:
    if not isinstance(value, dict):
        return str(value)
    if value["type"] == "Job":
        return str(value["id"])
    if value.get("origin") == BY_CONTENT:
        return f"{value.get('file', 'a file')} with content {value['name'][:12]}"
    if "name" in value:
        return f"{value['origin']}/{value['name']}" if value.get("origin") else str(value["name"])
    if "elements" in value:
        return f"[{', '.join(map(as_text, value['elements']))}]"
    if "state" in value:
        return f"{value['type']}({as_text(value['state'])})"
    parts = value.get("items") or value.get("attributes") or {}
    return f"{value['type']}({', '.join(f'{key}: {as_text(item)}' for key, item in parts.items())})"


def _shortened(text: str) -> str:
    half = _LONGEST_SHOWN // 2
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:half]}...{text[-half:]}"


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
    text = as_text(value)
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
    return _with_paths(record("", {"": value})["arguments"][""])


def _with_paths(value: Tree) -> Tree:
    if isinstance(value, list):
        return [_with_paths(item) for item in value]
    if isinstance(value, dict):
        return {key: _with_paths(item) for key, item in value.items()}
    return (_as_output(value[1:-1]) if value.startswith("'") else None) or value


def set_up_age_s(folder: JobFolder) -> float:
    return filesystem.age_s(f"{folder.path}/{names.JOB_INFO}")
