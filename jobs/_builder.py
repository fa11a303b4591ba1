"""The function that a user gives to on_checkpoint. It is called hours later, and has to mean what it meant then."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType, MethodType
from typing import Any

from sisyphus import global_settings as gs
from sisyphus._errors import UserTypeError, user_line
from sisyphus._object_state import Unhashable
from sisyphus.hash import short_hash


class Builder:
    def __init__(self, function: Callable[..., Any], name: str | None) -> None:
        _check(function, name)
        self.origin = user_line()
        self.name = name or getattr(_innermost(function), "__name__", type(function).__name__)
        self.fault = ""  # why it has no digest to build a job's id from
        self._function = _frozen(function)
        self._subfolder = gs.ALIAS_AND_OUTPUT_SUBDIR
        try:
            self._bound: str | None = short_hash(_identity(function))
        except (Unhashable, RecursionError) as error:
            self._bound = None
            self.fault = "" if name else f"a value that {self.name} uses cannot be hashed: {error}"
        self.digest = short_hash(name) if name else self._bound or self.name

    def __call__(self, *arguments: Any) -> Any:
        before, gs.ALIAS_AND_OUTPUT_SUBDIR = gs.ALIAS_AND_OUTPUT_SUBDIR, self._subfolder
        try:
            return self._function(*arguments)
        finally:
            gs.ALIAS_AND_OUTPUT_SUBDIR = before

    def builds_as(self, other: "Builder") -> bool:
        ours, theirs = (getattr(_innermost(one._function), "__code__", None) for one in (self, other))
        return ours is theirs and self._bound is not None and self._bound == other._bound


def _check(function: Any, name: Any) -> None:
    form = "on_checkpoint takes a function of a step and a checkpoint, as in: def evaluate(step, checkpoint)."
    if not callable(function) or isinstance(function, type):
        raise UserTypeError(f"{form} It got {function!r}.")
    try:
        with contextlib.suppress(ValueError):  # a built-in has no signature
            inspect.signature(function).bind(0, None)
    except TypeError as error:
        raise UserTypeError(f"{form} This one cannot be called so: {error}.") from None
    if not isinstance(name, str | None):
        raise UserTypeError(f"on_checkpoint got name={name!r}. Give a string.")


def _innermost(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def _identity(function: Any) -> Any:
    """Its name, and the values that it was given or has captured. These enter job ids."""
    if isinstance(function, functools.partial):
        return _identity(function.func), function.args, function.keywords
    if isinstance(function, MethodType):
        return _identity(function.__func__), function.__self__
    if not isinstance(function, FunctionType):
        return function
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    captured = {name: cell.cell_contents for name, cell in cells if _is_filled(cell)}
    return function.__module__, function.__qualname__, captured, function.__defaults__, function.__kwdefaults__


def _frozen(function: Any) -> Any:
    """Or each function that a loop defines would see the loop's last values."""
    if isinstance(function, functools.partial):
        return functools.partial(_frozen(function.func), *function.args, **function.keywords)
    if not isinstance(function, FunctionType) or not function.__closure__:
        return function
    cells = tuple(CellType(cell.cell_contents) if _is_filled(cell) else cell for cell in function.__closure__)
    twin = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _is_filled(cell: CellType) -> bool:
    return cell != CellType()
