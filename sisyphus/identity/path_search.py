"""Finds the paths inside any value."""

import enum
import functools
import numbers
from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.block import Block
from sisyphus.identity.hooks import is_simple
from sisyphus.identity.object_state import ATOMS, state_of
from sisyphus.job_path import AbstractPath, Path

LEAVES = (int, float, complex, str, bytes, enum.Enum, Block, type, numbers.Number)


class PathSearch:
    """One search over several values, which looks at each object once. It notes likely mistakes on its way."""

    __slots__ = ("_inert", "_seen", "jobs", "nameless_functions", "output_texts", "paths")

    def __init__(self, inert: Mapping[int, Any] = {}) -> None:
        """`inert` is that of an ArgumentCopy. Those copies are skipped while they equal their originals."""
        self.paths: list[Any] = []  # equal ones may be among them
        self.jobs: list[Any] = []
        self.output_texts: list[str] = []  # strings that seem to name a job's output
        self.nameless_functions: list[FunctionType] = []
        self._inert = inert
        self._seen: dict[int, Any] = {}  # holds the objects, since a temporary's id could be used again

    def add(self, values: Iterable[Any]) -> "PathSearch":
        output_folder = f"/{gs.JOB_OUTPUT}/"
        seen, inert = self._seen, self._inert
        stack = list(values)
        while stack:
            value = stack.pop()
            kind: type = type(value)
            if kind is str:
                if output_folder in value:
                    self.output_texts.append(value)
                continue
            if kind in ATOMS or (identity := id(value)) in seen:
                continue
            seen[identity] = value
            if kind is Path:
                self.paths.append(value)
                continue
            if identity in inert and _equal(value, inert[identity]):
                continue
            if kind is list or kind is tuple or kind is set:
                stack += value
                continue
            if kind is not dict:
                value = state_of(value) if is_searched_by_state(kind) else self._contents(value)
                if type(value) is not dict:
                    stack.append(value)
                    continue
            for key, item in value.items():
                if output_folder not in item if type(item) is str else type(item) in ATOMS:
                    continue
                if not (isinstance(key, str) and key.startswith("_sis_")):
                    stack.append(item)
        return self

    def _contents(self, value: Any) -> Any:
        """What is searched in its place."""
        if isinstance(value, LEAVES):
            return None
        if isinstance(value, AbstractPath) or getattr(type(value), "_sis_path", None) is True:
            self.paths.append(value)
            return None
        if isinstance(value, (list, tuple, set, frozenset)):
            return list(value)
        if isinstance(value, dict):
            return [item for key, item in value.items() if not (isinstance(key, str) and key.startswith("_sis_"))]
        if isinstance(value, FunctionType):
            if "<" in value.__qualname__:
                self.nameless_functions.append(value)
            return None
        if hasattr(type(value), "_sis_id"):
            self.jobs.append(value)
            if not hasattr(value, "__sis_state__"):
                return vars(value)
        return state_of(value)


@functools.cache
def is_searched_by_state(kind: type) -> bool:
    """Whether no other rule can apply to its objects."""
    return is_simple(kind) and not (issubclass(kind, LEAVES) or hasattr(kind, "_sis_path") or hasattr(kind, "_sis_id"))


def _equal(value: Any, original: Any) -> bool:
    try:
        return bool(value == original)
    except Exception:  # a constructor has put in something that will not be compared, such as an array
        return False


def find_paths(*values: Any) -> set[Any]:
    return set(PathSearch().add(values).paths)
