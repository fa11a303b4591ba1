"""Changes a graph without leaving the console: compares graphs, replaces parts, and picks up edited code."""

import copy
import enum
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.base.errors import BadValue
from sisyphus.hash import sis_hash_helper
from sisyphus.identity.object_state import Unhashable, state_of
from sisyphus.job import Job, created_jobs
from sisyphus.job_path import AbstractPath

_Pair = tuple[Any, Any]
_Rebuilding = Generator[Any, Any, Any]  # yields parts, is sent their replacements, and returns the whole

_ATOMS = (type(None), int, float, complex, str, bytes, enum.Enum, type, FunctionType, ModuleType)


def _fingerprint(value: Any) -> bytes:
    try:
        return sis_hash_helper(value)
    except (Unhashable, RecursionError):
        return b"%d" % id(value)


def compare_graph(obj1: Any, obj2: Any) -> Iterator[list[_Pair]]:
    """Yields one list for each difference: the pairs of objects that lead to it, from the given ones down."""
    seen: dict[tuple[int, int], _Pair] = {}  # holds the objects, since a temporary's id could be used again
    trail: list[_Pair] = []
    stack = [((obj1, obj2), 0, False)]
    while stack:
        pair, depth, is_end = stack.pop()
        trail[depth:] = [pair]
        first, second = pair
        if is_end:
            yield list(trail)
        elif (id(first), id(second)) not in seen and _fingerprint(first) != _fingerprint(second):
            ends, parts = _compare_parts(first, second)
            if ends or parts:
                seen[id(first), id(second)] = pair
                stack += [(part, depth + 1, False) for part in reversed(parts)]
                stack += [(end, depth + 1, True) for end in reversed(ends)]
            else:
                yield list(trail)


def _compare_parts(first: Any, second: Any) -> tuple[list[_Pair], list[_Pair]]:
    """The pairs that are differences in themselves, and those to look into."""
    if type(first) is not type(second):
        return [(type(first), type(second))], []
    if isinstance(first, _ATOMS):
        return [], []
    if isinstance(first, Job):
        same = _fingerprint(first._sis_kwargs) == _fingerprint(second._sis_kwargs)
        return [], [] if same else [(first._sis_kwargs, second._sis_kwargs)]
    if isinstance(first, AbstractPath):
        return [], [(getattr(first, name), getattr(second, name)) for name in ("creator", "path", "hash_overwrite")]
    if isinstance(first, dict):
        ends = [(key, None) for key in first if key not in second] + [(None, key) for key in second if key not in first]
        return ends, [(first[key], second[key]) for key in first if key in second]
    if isinstance(first, set | frozenset):
        first, second = sorted(first - second, key=_fingerprint), sorted(second - first, key=_fingerprint)
    if isinstance(first, list | tuple):
        ends = [(item, None) for item in first[len(second) :]] + [(None, item) for item in second[len(first) :]]
        return ends, list(zip(first, second, strict=False))
    try:
        return [], [(state_of(first), state_of(second))]
    except Unhashable:
        return [], []


def replace_graph_objects(
    current: Any, mapping: Iterable[_Pair] | None = None, replace_function: Callable[[Any], Any] | None = None
) -> Any:
    """Returns `current` with parts replaced, and with new jobs wherever that changes an argument.

    Give `mapping`, a list of (old, new), or `replace_function`, which returns a replacement or its argument.
    """
    if (mapping is None) == (replace_function is None):
        raise BadValue("replace_graph_objects needs to know what to replace. Give either mapping or replace_function.")
    replacements = {_fingerprint(old): new for old, new in mapping or ()}
    replace = replace_function or (lambda value: replacements.get(_fingerprint(value), value))

    done: dict[int, _Pair] = {}  # holds the objects, since a temporary's id could be used again
    stack = [(current, _rebuild(current, replace))]  # generators in the place of recursion
    result = None
    while stack:
        value, rebuilding = stack[-1]
        try:
            part = rebuilding.send(result)
        except StopIteration as end:
            stack.pop()
            result = end.value
            done[id(value)] = (value, result)
            continue
        if id(part) in done:
            result = done[id(part)][1]
        else:
            done[id(part)] = (part, part)  # what a cycle finds
            stack.append((part, _rebuild(part, replace)))
            result = None
    return result


def _rebuild(value: Any, replace: Callable[[Any], Any]) -> _Rebuilding:
    """Returns the very same object if nothing in it changes."""
    replaced = replace(value)
    if replaced is not value or isinstance(value, _ATOMS):
        return replaced
    parts = _parts(value)
    new = {}
    for key, part in parts.items():
        new[key] = yield part
    return value if all(new[key] is part for key, part in parts.items()) else _with_parts(value, new)


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, Job):
        return {**value._sis_kwargs, **value._sis_dropped_kwargs}
    if isinstance(value, AbstractPath):
        return {} if value.creator is None else {"creator": value.creator}
    if isinstance(value, list | tuple | set | frozenset):
        return dict(enumerate(value))
    return dict(value if isinstance(value, dict) else getattr(value, "__dict__", {}))


def _with_parts(value: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(value, Job):
        return _constructed(type(value), parts)
    if isinstance(value, AbstractPath):
        return _with_creator(value, parts["creator"])
    if isinstance(value, list | tuple | set | frozenset):
        return getattr(value, "_make", type(value))(parts.values())
    twin = copy.copy(value)
    (twin if isinstance(value, dict) else vars(twin)).update(parts)
    return twin


def _constructed(cls: type[Job], arguments: dict[str, Any]) -> Job:
    signature = inspect.signature(cls.__init__, follow_wrapped=False)
    bound = signature.replace(parameters=list(signature.parameters.values())[1:]).bind_partial()
    bound.arguments.update(arguments)
    job: Job = cls(*bound.args, **bound.kwargs)
    return job


def _with_creator(path: AbstractPath, creator: Job) -> AbstractPath:
    twin = copy.deepcopy(path)
    twin.creator = creator
    if path.hash_overwrite is not None and path.hash_overwrite[0] is path.creator:
        twin.hash_overwrite = (creator, path.hash_overwrite[1])
    return twin


def reload_recipes() -> None:
    """Reloads the modules that were imported from the recipe folder."""
    folder = os.path.join(gs.BASE_DIR, gs.RECIPE_PREFIX, "")
    _reload(
        name
        for name, module in sys.modules.items()
        if _is_within(name, gs.RECIPE_PREFIX) or str(getattr(module, "__dict__", {}).get("__file__")).startswith(folder)
    )


def reload_module(module: ModuleType) -> None:
    """Reloads a module, or a package with all its imported modules."""
    _reload(name for name in sys.modules if _is_within(name, module.__name__))


def _is_within(name: str, package: str) -> bool:
    return f"{name}.".startswith(f"{package}.")


def _reload(module_names: Iterable[str]) -> None:
    names = list(module_names)  # a module enters sys.modules for good after those that it imports
    importlib.invalidate_caches()
    for name in names:
        importlib.reload(sys.modules[name])
    _adopt_new_classes(set(names))


def _adopt_new_classes(module_names: set[str]) -> None:
    """Existing jobs are reused by id, and pickle refuses an object whose class has been replaced."""
    for job in created_jobs.values():
        old = type(job)
        if old.__module__ in module_names:
            new: Any = sys.modules[old.__module__]
            for name in old.__qualname__.split("."):
                new = getattr(new, name, None)
            if isinstance(new, type(old)):
                job.__class__, job._sis_task_cache, job._sis_is_set_up = new, None, False
