"""Copies a job's arguments, and notes on its way which parts no search for paths needs to enter."""

import copy
from collections import OrderedDict, defaultdict
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.job_path import Path

_ATOMS = frozenset({type(None), int, float, bool, complex, bytes})
_STANDARD_DICTS = frozenset({OrderedDict, defaultdict})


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
