"""Copies a job's arguments, noting what a search for paths would find, and which parts need none."""

import copy
import copyreg
import functools
from collections import OrderedDict, defaultdict
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.identity.hooks import overrides
from sisyphus.identity.object_state import ATOMS
from sisyphus.identity.path_search import LEAVES, is_searched_by_state
from sisyphus.job_path import Path

_STANDARD_DICTS = frozenset({OrderedDict, defaultdict})


class ArgumentCopy:
    """copy.deepcopy with one memo, and short cuts for the containers and objects that make up most arguments."""

    __slots__ = ("_findings", "_output_folder", "inert", "memo", "met_others", "output_texts", "paths")

    def __init__(self) -> None:
        self.memo: dict[int, Any] = {}
        # By the id of a copy: its original, if that holds only plain values, and no text that names an output.
        self.inert: dict[int, Any] = {}
        self.paths: list[Path] = []
        self.output_texts: set[str] = set()  # strings that seem to name a job's output
        self.met_others = False  # whether it has left something to deepcopy that may hold more of either, or a job
        self._findings = 0
        self._output_folder = f"/{gs.JOB_OUTPUT}/"

    def of(self, value: Any) -> Any:
        memo, identity = self.memo, id(value)
        if identity in memo:
            twin = memo[identity]
            self._findings += id(twin) not in self.inert
            return twin
        kind, findings, output_folder = type(value), self._findings, self._output_folder
        if kind is dict or (kind in _STANDARD_DICTS and _has_only_items(value)):
            twin = memo[identity] = value.copy()
            for key, item in value.items():
                if type(key) is not str and type(key) not in ATOMS:
                    return self._with_copied_keys(value, twin)
                if output_folder in item if type(item) is str else type(item) not in ATOMS:
                    twin[key] = self.of(item)
        elif kind is list or kind is tuple or kind is set:
            twin = list(value)
            if kind is list:
                memo[identity] = twin
            for index, item in enumerate(twin):
                if output_folder in item if type(item) is str else type(item) not in ATOMS:
                    twin[index] = self.of(item)
            if kind is not list:
                twin = memo.setdefault(identity, kind(twin))  # a cycle may have copied it meanwhile
        elif kind is Path:
            self._findings += 1
            self.paths.append(value)
            return value.__deepcopy__(memo)
        else:
            self._findings += 1
            return self._of_object(value)
        if findings == self._findings:
            self.inert[id(twin)] = value
        return twin

    def _of_object(self, value: Any) -> Any:
        kind: type = type(value)
        if not hasattr(value, "__deepcopy__") and _is_copied_by_attributes(kind):
            twin: Any = object.__new__(kind)
            self.memo[id(value)] = twin
            twin.__dict__.update(self.of(value.__dict__))
            return twin
        if kind is str and self._output_folder in value:
            self.output_texts.add(value)
        elif not issubclass(kind, LEAVES):
            self.met_others = True
        return copy.deepcopy(value, self.memo)

    def _with_copied_keys(self, value: dict[Any, Any], twin: dict[Any, Any]) -> dict[Any, Any]:
        self._findings += 1
        twin.clear()
        for key, item in value.items():
            twin[self.of(key)] = self.of(item)
        return twin


def _has_only_items(value: Any) -> bool:
    """Nothing else in it needs a copy."""
    return isinstance(value.default_factory, type) if type(value) is defaultdict else not vars(value)


@functools.cache
def _is_copied_by_attributes(kind: type) -> bool:
    hooks = ("__reduce__", "__reduce_ex__", "__getstate__", "__getnewargs__", "__getnewargs_ex__")
    if not is_searched_by_state(kind) or kind in copyreg.dispatch_table or overrides(kind, "__del__", *hooks):
        return False
    return not hasattr(object.__new__(kind), "__setstate__")  # deepcopy asks the empty twin, and so its __getattr__
