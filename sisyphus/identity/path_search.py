"""Finds the paths inside any value, and copies a job's arguments, noting the parts that need no search."""

import copy
import enum
import numbers
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.block import Block
from sisyphus.identity.object_state import state_of
from sisyphus.job_path import AbstractPath, Path

_NUMBERS_AND_NONE = frozenset({type(None), int, float, bool, complex})
_LEAVES = (int, float, complex, str, bytes, enum.Enum, Block, type)
_ATOMS = frozenset({type(None), int, float, bool, complex, bytes})
_STANDARD_DICTS = frozenset({OrderedDict, defaultdict})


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


def _has_only_items(value: Any) -> bool:
    """Nothing else in it needs a copy."""
    return isinstance(value.default_factory, type) if type(value) is defaultdict else not vars(value)


class ArgumentCopy:
    """copy.deepcopy with one memo, and a short cut for the plain containers that make up most arguments."""

    __slots__ = ("_findings", "_output_folder", "inert", "memo")

    def __init__(self) -> None:
        self.memo: dict[int, Any] = {}
        # By the id of a copy: its original, if that holds only plain values, and no text that names an output.
        self.inert: dict[int, Any] = {}
        self._findings = 0
        self._output_folder = f"/{gs.JOB_OUTPUT}/"

    def of(self, value: Any) -> Any:
        kind = type(value)
        memo, identity = self.memo, id(value)
        if identity in memo:
            self._findings += id(memo[identity]) not in self.inert
            return memo[identity]
        findings, output_folder = self._findings, self._output_folder
        twin: Any
        if kind is dict or (kind in _STANDARD_DICTS and _has_only_items(value)):
            twin = memo[identity] = value.copy()
            for key, item in value.items():
                if type(key) is not str and type(key) not in _ATOMS:
                    return self._with_copied_keys(value, twin)
                kind = type(item)
                if output_folder in item if kind is str else kind not in _ATOMS:
                    twin[key] = self.of(item)
        elif kind is list or kind is tuple:
            twin = list(value)
            if kind is list:
                memo[identity] = twin
            for index, item in enumerate(value):
                if output_folder in item if type(item) is str else type(item) not in _ATOMS:
                    twin[index] = self.of(item)
            if kind is tuple:
                twin = memo.setdefault(identity, tuple(twin))  # a cycle may have copied it meanwhile
        else:
            self._findings += 1
            return value.__deepcopy__(memo) if kind is Path else copy.deepcopy(value, memo)
        if findings == self._findings:
            self.inert[id(twin)] = value
        return twin

    def _with_copied_keys(self, value: dict[Any, Any], twin: dict[Any, Any]) -> dict[Any, Any]:
        self._findings += 1
        twin.clear()
        for key, item in value.items():
            twin[self.of(key)] = self.of(item)
        return twin
