"""Binds, copies and checks the arguments of a job's constructor."""

import copy
import pickle
import re
from collections.abc import Callable, Container
from types import FunctionType
from typing import Any

from sisyphus import _notices
from sisyphus import global_settings as gs
from sisyphus import hash as encoding
from sisyphus._errors import BadValue, UserTypeError
from sisyphus._object_state import state_of
from sisyphus._path_search import PathSearch

_ATOMS = frozenset({type(None), int, float, bool, complex, str, bytes})
_TAG = re.compile(r"[0-9A-Za-z._-]*")

_binders: dict[Any, Callable[..., dict[str, Any]]] = {}
_captured_values: dict[str, list[tuple[str, bytes]]] = {}


def bind(cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments by parameter name, defaults filled in."""
    init = cls.__init__  # type: ignore[misc]
    if init not in _binders:
        _binders[init] = _make_binder(init)
    try:
        return _binders[init](None, *args, **kwargs)
    except TypeError as error:
        raise UserTypeError(str(error).replace("bind()", f"{cls.__name__}()", 1)) from None


def _make_binder(init: Callable[..., Any]) -> Callable[..., dict[str, Any]]:
    """A function with the same parameters: Python then does the binding, exactly and many times faster."""
    import inspect

    parameters = list(inspect.signature(init, follow_wrapped=False).parameters.values())
    bare = inspect.Signature([one.replace(default=one.empty, annotation=one.empty) for one in parameters])
    entries = ", ".join(f"{one.name!r}: {one.name}" for one in parameters[1:])
    scope: dict[str, Any] = {}
    exec(compile(f"def bind{bare}: return {{{entries}}}", "<uphill binder>", "exec"), scope)
    binder: FunctionType = scope["bind"]
    optional = [one for one in parameters if one.default is not one.empty]
    binder.__defaults__ = tuple(one.default for one in optional if one.kind is not one.KEYWORD_ONLY)
    binder.__kwdefaults__ = {one.name: one.default for one in optional if one.kind is one.KEYWORD_ONLY}
    return binder


def deep_copy(value: Any, memo: dict[int, Any]) -> Any:
    """copy.deepcopy, with a short cut for the plain containers that make up most arguments."""
    kind = type(value)
    if kind in _ATOMS:
        return value
    if id(value) in memo:
        return memo[id(value)]
    if kind is dict:
        twin = memo[id(value)] = {}
        for key, item in value.items():
            twin[key if type(key) is str else deep_copy(key, memo)] = (
                item if type(item) in _ATOMS else deep_copy(item, memo)
            )
        return twin
    if kind is list:
        items = memo[id(value)] = []
        items += [item if type(item) in _ATOMS else deep_copy(item, memo) for item in value]
        return items
    if kind is tuple:
        return memo.setdefault(id(value), tuple([deep_copy(item, memo) for item in value]))
    return copy.deepcopy(value, memo)


def checked_tags(tags: Any) -> set[str]:
    checked = set(tags)
    for tag in checked:
        if not (isinstance(tag, str) and _TAG.fullmatch(tag)):
            raise BadValue(f"The tag {tag!r} is not allowed. Use only letters, digits and the signs - . _")
    return checked


def blame(cls: type, values: dict[str, Any], action: str, attempt: Callable[[Any], Any]) -> UserTypeError | None:
    """An error that names the innermost part of `values` on which `attempt` fails, if there is one."""
    route, error = "", None
    parts = list(values.items())
    visited = set()
    while failure := next(((step, part, e) for step, part in parts if (e := _failure(attempt, part))), None):
        step, value, error = failure
        route += step
        if id(value) in visited or isinstance(error, RecursionError):
            break
        visited.add(id(value))
        parts = _named_parts(value)
    if error is None:
        return None
    cause = "it contains itself, or is nested too deeply." if isinstance(error, RecursionError) else str(error)
    return UserTypeError(f"{cls.__name__}: {route} cannot be {action}: {cause}")


def _failure(attempt: Callable[[Any], Any], value: Any) -> Exception | None:
    try:
        attempt(value)
    except Exception as error:
        return error
    return None


def _named_parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    state = None if _failure(state_of, value) else state_of(value)
    return [(f".{name}", item) for name, item in state.items()] if isinstance(state, dict) else []


def as_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    return {f"argument {name}": value for name, value in arguments.items()}


def check_closures(job_id: str, closures: list[FunctionType]) -> None:
    """An inner function is hashed by name alone, so different ones can silently share a job."""
    captured = sorted((function.__qualname__, _captured(function)) for function in closures)
    for (name, values), first in zip(captured, _captured_values.setdefault(job_id, captured), strict=False):
        if (name, values) != first:
            _notices.warn(
                "closure",
                f"different arguments map to the same job {job_id}: the inner function {name} is hashed by its "
                "name, not by the values it captures, so the first job is reused. Use functools.partial instead.",
            )


def _captured(function: FunctionType) -> bytes:
    try:
        values = [cell.cell_contents for cell in function.__closure__ or ()]
        return encoding.sis_hash_helper((values, function.__defaults__, function.__kwdefaults__))
    except (TypeError, ValueError, RecursionError):
        return b"%d" % id(function)


def warn_about_arguments(cls: type, search: PathSearch, known_ids: Container[str]) -> None:
    name = cls.__name__
    if search.jobs:
        _notices.warn(
            "job as argument",
            f"{name} takes the job {search.jobs[0]._sis_id()} as an argument, and so waits for all of its paths. "
            "Pass only the outputs that it needs.",
        )
    for text in search.output_texts:
        _, work, rest = text.partition(f"{gs.WORK_DIR}/")
        job_id = rest.partition(f"/{gs.JOB_OUTPUT}/")[0]
        if work and job_id in known_ids:
            _notices.warn(
                "path as text",
                f"{name} takes an output of {job_id} as a string. That loses the dependency, and ties the id to "
                "an absolute path. Pass the path itself, not str() or get_path() of it.",
            )
            break


def warn_about_unpicklable(cls: type, search: PathSearch) -> None:
    """Only a warning here: the job may be finished already, and then is never saved."""
    for function in search.nameless_functions:
        if _failure(pickle.dumps, function):
            _notices.warn(
                "unpicklable",
                f"{cls.__name__} holds {function.__qualname__}, which cannot be pickled for a worker. "
                "Define the function at the top level of a recipe module.",
            )
            return
