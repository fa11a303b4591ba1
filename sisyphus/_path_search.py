"""Finds the paths inside any value, without recursion and without entering a path's creator."""

import enum
from types import FunctionType
from typing import Any

from sisyphus import global_settings as gs
from sisyphus._object_state import state_of
from sisyphus.block import Block
from sisyphus.job_path import AbstractPath

_NUMBERS_AND_NONE = frozenset({type(None), int, float, bool, complex})
_LEAVES = (int, float, complex, str, bytes, enum.Enum, Block, type)


class PathSearch:
    """One search over several values, which looks at each object once. It notes likely mistakes on its way."""

    def __init__(self) -> None:
        self.paths: set[Any] = set()
        self.jobs: list[Any] = []
        self.output_texts: list[str] = []  # strings that seem to name a job's output
        self.nameless_functions: list[FunctionType] = []
        self._seen: dict[int, Any] = {}  # holds the objects, since a temporary's id could be used again

    def add(self, *values: Any) -> "PathSearch":
        output_folder = f"/{gs.JOB_OUTPUT}/"
        seen = self._seen
        stack = list(values)
        while stack:
            value = stack.pop()
            kind = type(value)
            if kind is str:
                if output_folder in value:
                    self.output_texts.append(value)
            elif kind not in _NUMBERS_AND_NONE and id(value) not in seen:
                seen[id(value)] = value
                if kind is dict:
                    stack += _public_values(value)
                elif kind is list or kind is tuple:
                    stack += value
                else:
                    stack += self._parts(value)
        return self

    def _parts(self, value: Any) -> Any:
        if isinstance(value, _LEAVES):
            return ()
        if isinstance(value, AbstractPath) or getattr(type(value), "_sis_path", None) is True:
            self.paths.add(value)
            return ()
        if isinstance(value, list | tuple | set | frozenset):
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


def _public_values(mapping: dict[Any, Any]) -> list[Any]:
    return [value for key, value in mapping.items() if not (isinstance(key, str) and key.startswith("_sis_"))]


def find_paths(*values: Any) -> set[Any]:
    return PathSearch().add(*values).paths
