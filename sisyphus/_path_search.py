"""Finds the paths inside any value, without recursion and without entering a path's creator."""

import enum
import numbers
from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any

from sisyphus import global_settings as gs
from sisyphus._object_state import state_of
from sisyphus.block import Block
from sisyphus.job_path import AbstractPath, Path

_NUMBERS_AND_NONE = frozenset({type(None), int, float, bool, complex})
_LEAVES = (int, float, complex, str, bytes, enum.Enum, Block, type)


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
            kind = type(value)
            if kind is str:
                if output_folder in value:
                    self.output_texts.append(value)
            elif kind not in _NUMBERS_AND_NONE and (identity := id(value)) not in seen:
                seen[identity] = value
                if kind is Path:
                    self.paths.append(value)
                elif identity in inert and _equal(value, inert[identity]):
                    pass
                elif kind is dict:
                    stack += _public_values(value)
                elif kind is list or kind is tuple:
                    stack += value
                else:
                    stack += self._parts(value)
        return self

    def _parts(self, value: Any) -> Any:
        if isinstance(value, (_LEAVES, numbers.Number)):
            return ()
        if isinstance(value, AbstractPath) or getattr(type(value), "_sis_path", None) is True:
            self.paths.append(value)
            return ()
        if isinstance(value, (list, tuple, set, frozenset)):
            return value
        if isinstance(value, dict):
            return _public_values(value)
        if isinstance(value, FunctionType):
            if "<" in value.__qualname__:
                self.nameless_functions.append(value)
            return ()
        if hasattr(type(value), "_sis_id"):
            self.jobs.append(value)
            if not hasattr(value, "__sis_state__"):
                return _public_values(vars(value))
        return [state_of(value)]


def _equal(value: Any, original: Any) -> bool:
    try:
        return bool(value == original)
    except Exception:  # a constructor has put in something that will not be compared, such as an array
        return False


def _public_values(mapping: dict[Any, Any]) -> list[Any]:
    return [value for key, value in mapping.items() if not (isinstance(key, str) and key.startswith("_sis_"))]


def find_paths(*values: Any) -> set[Any]:
    return set(PathSearch().add(values).paths)
