"""Binds, copies and checks the arguments of a job's constructor."""

import copy
import functools
import re
from collections.abc import Callable
from types import FunctionType
from typing import Any

from sisyphus._errors import BadValue, UserTypeError
from sisyphus._object_state import state_of

_ATOMS = frozenset({type(None), int, float, bool, complex, str, bytes})
_TAG = re.compile(r"[0-9A-Za-z._-]*")


def bind(cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments by parameter name, defaults filled in."""
    binder, positional, variadic = _parameters(cls.__init__)  # type: ignore[misc]
    try:
        bound = binder(None, *args, **kwargs)
    except TypeError as error:
        raise UserTypeError(str(error).replace("bind()", f"{cls.__name__}()", 1)) from None
    # The original's order, which reaches the id if a hash() iterates over the dict.
    return dict.fromkeys((*positional[: len(args)], *variadic, *filter(bound.__contains__, kwargs))) | bound


@functools.cache
def _parameters(init: Callable[..., Any]) -> tuple[Callable[..., dict[str, Any]], list[str], list[str]]:
    """A binder, the names that can be given by position, and those of *args and **kwargs."""
    import inspect

    parameters = list(inspect.signature(init, follow_wrapped=False).parameters.values())
    positional = [one.name for one in parameters[1:] if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    variadic = [one.name for one in parameters[1:] if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    return _make_binder(parameters), positional, variadic


def _make_binder(parameters: list[Any]) -> Callable[..., dict[str, Any]]:
    """A function with these parameters: Python then does the binding, exactly and many times faster."""
    import inspect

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
