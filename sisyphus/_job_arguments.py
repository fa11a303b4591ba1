"""Binds and checks the arguments of a job's constructor."""

import functools
import re
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from sisyphus._errors import BadValue, UserTypeError
from sisyphus._object_state import state_of

_TAG = re.compile(r"[0-9A-Za-z._-]*")


def bind(cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments by parameter name, defaults filled in."""
    binder, positional, variadic = _parameters(cls.__init__)  # type: ignore[misc]
    try:
        bound = binder(None, *args, **kwargs)
    except TypeError as error:
        raise UserTypeError(str(error).replace("bind()", f"{cls.__name__}()", 1)) from None
    if not (kwargs or variadic):
        return bound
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
    cause = str(error)
    if type(error) is RecursionError:
        cause = (
            f"it contains itself, or is nested too deeply for Python's recursion limit of {sys.getrecursionlimit()}. "
            "Flatten it, or raise the limit in settings.py."
        )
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
