"""Expressions over values that jobs have yet to compute. Class and attribute names enter job ids."""

from collections.abc import Callable, Iterator
from typing import Any

from sisyphus import hash as _hash
from sisyphus.base.errors import BadValue, UserTypeError
from sisyphus.base.units import from_numpy

__all__ = [
    "Delayed",
    "DelayedAdd",
    "DelayedBase",
    "DelayedFallback",
    "DelayedFloorDiv",
    "DelayedFormat",
    "DelayedFunction",
    "DelayedFunctionBase",
    "DelayedFunctionV2",
    "DelayedGetItem",
    "DelayedJoin",
    "DelayedMod",
    "DelayedMul",
    "DelayedPow",
    "DelayedReplace",
    "DelayedRound",
    "DelayedSlice",
    "DelayedSub",
    "DelayedTrueDiv",
]

_ENDLESS = 100_000
_previous_index = 0


def _get(value: Any) -> Any:
    return value.get() if isinstance(value, DelayedBase) else value


def _is_set(value: Any) -> bool:
    return value.is_set() if isinstance(value, DelayedBase) else True


def _hashable(operand: Any) -> Any:
    """Most of NumPy's numbers cannot be hashed. The two that derive from Python's are in ids as they are."""
    if type(operand) is slice:
        return slice(*map(_hashable, (operand.start, operand.stop, operand.step)))
    return operand if isinstance(operand, (float, complex)) else from_numpy(operand)


def _operands(attributes: dict[str, Any]) -> Iterator[Any]:
    for name, value in attributes.items():
        if name in ("a", "b") or not isinstance(value, list | tuple | dict):
            yield value
        else:
            yield from value.values() if isinstance(value, dict) else value


def _refuse_endless_iteration(value: Any, index: int) -> None:
    """Python iterates by counting through __getitem__. An __iter__ would break zip() and tests for Iterable."""
    global _previous_index
    previous, _previous_index = _previous_index, index
    if index == previous + 1 == _ENDLESS:
        raise UserTypeError(
            f"A {type(value).__qualname__} has no end to iterate to. Put it in a list, or call get() in a task."
        )


class DelayedBase:
    """A value that is known once `get()` can be called. Subclasses override `get`."""

    def __init__(self, a: Any, b: Any = None) -> None:
        self.a = _hashable(a)
        self.b = _hashable(b)

    def get(self) -> Any:
        raise NotImplementedError(f"{type(self).__qualname__} must define get().")

    def is_set(self) -> bool:
        """Whether all delayed operands are set."""
        return all(map(_is_set, _operands(vars(self))))

    def __str__(self) -> str:
        return str(self.get())

    def __repr__(self) -> str:
        return str(self.get())

    def __add__(self, other: Any) -> "DelayedAdd":
        return DelayedAdd(self, other)

    def __radd__(self, other: Any) -> "DelayedAdd":
        return DelayedAdd(other, self)

    def __sub__(self, other: Any) -> "DelayedSub":
        return DelayedSub(self, other)

    def __rsub__(self, other: Any) -> "DelayedSub":
        return DelayedSub(other, self)

    def __mul__(self, other: Any) -> "DelayedMul":
        return DelayedMul(self, other)

    def __rmul__(self, other: Any) -> "DelayedMul":
        return DelayedMul(other, self)

    def __truediv__(self, other: Any) -> "DelayedTrueDiv":
        return DelayedTrueDiv(self, other)

    def __rtruediv__(self, other: Any) -> "DelayedTrueDiv":
        return DelayedTrueDiv(other, self)

    def __floordiv__(self, other: Any) -> "DelayedFloorDiv":
        return DelayedFloorDiv(self, other)

    def __rfloordiv__(self, other: Any) -> "DelayedFloorDiv":
        return DelayedFloorDiv(other, self)

    def __mod__(self, other: Any) -> "DelayedMod":
        return DelayedMod(self, other)

    def __pow__(self, other: Any, modulo: Any = None) -> "DelayedBase":
        power = DelayedPow(self, other)
        return power if modulo is None else power % modulo

    def __rpow__(self, other: Any) -> "DelayedPow":
        return DelayedPow(other, self)

    def __round__(self, n: Any = None) -> "DelayedRound":
        return DelayedRound(self, n)

    def __getitem__(self, key: Any) -> "DelayedGetItem":
        if type(key) is int:
            _refuse_endless_iteration(self, key)
        return DelayedGetItem(self, key)

    def __call__(self, *args: Any, **kwargs: Any) -> "DelayedFunctionV2":
        keywords = {key: _hashable(value) for key, value in kwargs.items()}
        return DelayedFunctionV2(self, tuple(map(_hashable, args)), keywords)

    def fallback(self, fallback: Any) -> "DelayedFallback":
        return DelayedFallback(self, fallback)

    def format(self, *args: Any, **kwargs: Any) -> "DelayedFormat":
        return DelayedFormat(self, *args, **kwargs)

    def rformat(self, fstring: Any, *args: Any, **kwargs: Any) -> "DelayedFormat":
        return DelayedFormat(fstring, self, *args, **kwargs)

    def replace(self, *args: Any, **kwargs: Any) -> "DelayedReplace":
        return DelayedReplace(self, *args, **kwargs)

    def function(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> "DelayedFunction":
        return DelayedFunction(self, func, *args, **kwargs)


class Delayed(DelayedBase):
    """Gives any value the delayed operators, and hashes as that value."""

    def __init__(self, a: Any) -> None:
        super().__init__(a)

    def get(self) -> Any:
        return _get(self.a)

    def _sis_hash(self) -> bytes:
        return _hash.sis_hash_helper(self.a)


class DelayedAdd(DelayedBase):
    def get(self) -> Any:
        return _get(self.a) + _get(self.b)


class DelayedSub(DelayedBase):
    def get(self) -> Any:
        return _get(self.a) - _get(self.b)


class DelayedMul(DelayedBase):
    def get(self) -> Any:
        return _get(self.a) * _get(self.b)


class DelayedTrueDiv(DelayedBase):
    def get(self) -> Any:
        return _get(self.a) / _get(self.b)


class DelayedFloorDiv(DelayedBase):
    def get(self) -> Any:
        return _get(self.a) // _get(self.b)


class DelayedMod(DelayedBase):
    def get(self) -> Any:
        return _get(self.a) % _get(self.b)


class DelayedPow(DelayedBase):
    def get(self) -> Any:
        return _get(self.a) ** _get(self.b)


class DelayedRound(DelayedBase):
    def get(self) -> Any:
        return round(_get(self.a), _get(self.b))


class DelayedGetItem(DelayedBase):
    def get(self) -> Any:
        return _get(self.a)[_get(self.b)]


class DelayedFallback(DelayedBase):
    def get(self) -> Any:
        return _get(self.a if _is_set(self.a) else self.b)


class DelayedFunctionBase(DelayedBase):
    def __init__(self, string: Any, *args: Any, **kwargs: Any) -> None:
        self.string = string
        self.args = tuple(map(_hashable, args))
        self.kwargs = {key: _hashable(value) for key, value in kwargs.items()}


class _Field:
    """A delayed keyword of a format string: shown through str(), but resolved for a format spec."""

    def __init__(self, value: DelayedBase) -> None:
        self._value = value

    def __format__(self, spec: str) -> str:
        return format(self._value.get(), spec) if spec else format(self._value)

    def __str__(self) -> str:
        return str(self._value)

    def __repr__(self) -> str:
        return repr(self._value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._value, name)

    def __getitem__(self, key: Any) -> "_Field":
        return _Field(self._value[key])


class DelayedFormat(DelayedFunctionBase):
    def get(self) -> Any:
        fields = {key: _Field(value) if isinstance(value, DelayedBase) else value for key, value in self.kwargs.items()}
        return _get(self.string).format(*map(_get, self.args), **fields)


class DelayedReplace(DelayedFunctionBase):
    def get(self) -> Any:
        return _get(self.string).replace(*self.args, **self.kwargs)


class DelayedFunction(DelayedFunctionBase):
    def __init__(self, string: Any, func: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        if getattr(func, "__name__", "<lambda>") == "<lambda>":
            raise BadValue(f"{func!r} has no name to hash. Define a function in a recipe module and pass that.")
        super().__init__(string, *args, **kwargs)
        self.func = func

    def get(self) -> Any:
        return self.func(_get(self.string), *self.args, **self.kwargs)


class DelayedFunctionV2(DelayedBase):
    def __init__(self, func: Any, args: Any, kwargs: Any) -> None:
        self.func = func
        self.args = args
        self.kwargs = kwargs

    def get(self) -> Any:
        kwargs = {key: _get(value) for key, value in _get(self.kwargs).items()}
        return _get(self.func)(*map(_get, _get(self.args)), **kwargs)


class DelayedSlice(DelayedBase):
    def __init__(self, iterable: Any, index_start: Any = 0, index_end: Any = -1, step: Any = 1) -> None:
        self.iterable = iterable
        self.index_start = _hashable(index_start)
        self.index_end = _hashable(index_end)
        self.step = _hashable(step)

    def get(self) -> Any:
        return _get(self.iterable)[_get(self.index_start) : _get(self.index_end) : _get(self.step)]


class DelayedJoin(DelayedBase):
    def __init__(self, iterable: Any, separator: Any) -> None:
        self.iterable = iterable
        self.separator = separator

    def get(self) -> Any:
        return _get(self.separator).join(map(_get, _get(self.iterable)))
