"""The structured record of a job's arguments, and the differences between two such records.

A value is recorded as a tree of JSON: text for a leaf (its repr), or an object with a "type" and its parts.
"""

import enum
import types
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from sisyphus.base.old_names import name_in_ids
from sisyphus.identity.object_state import SCALARS, state_of

BY_CONTENT = "uphill/hashed_file"  # the origin of a path that is hashed by content

_DEEPEST = 60
_MOST_VALUES = 200_000  # shared parts are written out each time, which can grow exponentially
_LONGEST_SHOWN = 80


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


def differences(before: dict[str, Any], after: dict[str, Any], ignored: Container[str] = ()) -> list[Difference]:
    old, new = ({name: v for name, v in side["arguments"].items() if name not in ignored} for side in (before, after))
    return list(_compare_parts("{}", old, new, ""))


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
        yield from _compare(before.get(key, "(absent)"), after.get(key, "(absent)"), route + step.format(key))


def as_text(value: Any) -> str:
    if not isinstance(value, dict):
        return str(value)
    if value["type"] == "Job":
        return str(value["id"])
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
