"""The text of a variable that is not pickled: the repr of a value. It is parsed, and never run."""

import ast
import builtins
import datetime
import functools
import operator
import struct
from collections.abc import Callable
from typing import Any

from sisyphus.base.units import from_numpy, is_numpy_scalar
from sisyphus.identity.object_state import SCALARS

_DEEPEST = 150  # Python's parser gives up soon after


class Unreadable(Exception):
    """The message names the part at fault."""


def text_of(value: Any, delayed: type) -> str:
    """A text that `parse` makes an equal value of. Instances of `delayed` stand for what their repr shows."""
    try:
        return repr(_plain(value, delayed, 0))
    except ValueError as error:  # an int of thousands of digits
        raise Unreadable(str(error)) from None


def _plain(value: Any, delayed: type, depth: int) -> Any:
    """Plain data is known to read back, and may be large. So only other parts are tried out."""
    kind = type(value)
    if kind in SCALARS:
        return value
    if depth >= _DEEPEST:
        raise Unreadable(f"it contains itself, or is nested more than {_DEEPEST} levels deep")
    if kind is dict:
        return {_plain(key, delayed, depth + 1): _plain(item, delayed, depth + 1) for key, item in value.items()}
    if kind in (list, tuple, set, frozenset):
        return kind([_plain(item, delayed, depth + 1) for item in value])
    if is_numpy_scalar(value) and value.dtype.kind not in "mM":
        if value.dtype.kind in "SUV":
            return _plain(value.item(), delayed, depth + 1)
        number = from_numpy(value)
        if number != value and value == value:
            raise Unreadable(f"a Python number would round its {kind.__name__}")
        return number
    text = repr(value)
    try:
        parsed = parse(text)
    except Unreadable:
        pass
    else:
        if isinstance(value, delayed) or is_numpy_scalar(value) or _reads_back(value, text, parsed):
            return parsed
    raise Unreadable(f"the repr of its {kind.__qualname__} does not read back as that value")


def _reads_back(value: Any, text: str, parsed: Any) -> bool:
    if isinstance(value, type(parsed)) and repr(parsed) == text:  # == would fail on a nan inside
        return True
    return from_numpy(value == parsed) is True


def parse(text: str) -> Any:
    try:
        return _value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, LookupError, ArithmeticError, RecursionError, MemoryError) as error:
        raise Unreadable(str(error)) from None


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant():
            return node.value
        case ast.List():
            return [_value(item) for item in node.elts]
        case ast.Tuple():
            return tuple([_value(item) for item in node.elts])
        case ast.Set():
            return {_value(item) for item in node.elts}
        case ast.Dict() if None not in node.keys:
            return {_value(key): _value(item) for key, item in zip(node.keys, node.values, strict=True)}
        case ast.UnaryOp() if type(node.op) in _OPERATORS:
            return _OPERATORS[type(node.op)](_value(node.operand))
        case ast.BinOp() if type(node.op) in _OPERATORS:
            return _OPERATORS[type(node.op)](_value(node.left), _value(node.right))
        case ast.Name() | ast.Attribute() if _name(node) in _CONSTANTS:
            return _CONSTANTS[_name(node)]
        case ast.Call() if _name(node.func) in ("np.void", "np.record", "void"):
            return _with_dtype(_value(node.args[0]), node.keywords)
        case ast.Call() if _name(node.func) in _CONSTRUCTORS:
            keywords: dict[Any, Any] = {keyword.arg: _value(keyword.value) for keyword in node.keywords}
            return _CONSTRUCTORS[_name(node.func)](*map(_value, node.args), **keywords)
    assert node is not None
    shown = node.func if isinstance(node, ast.Call) else node
    raise Unreadable(f"{ast.unparse(shown)[:60]} is not plain data")


def _name(node: ast.expr) -> str:
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(ast.Name(module), name):
            return f"{'np' if module == 'numpy' else module}.{name}"
    return ""


# NumPy's scalars, as earlier releases and the original have stored them. Each becomes a Python value.


def _rounded(code: str, number: Any) -> float:
    """NumPy prints only as many digits as tell two numbers of that precision apart."""
    return float(struct.unpack(code, struct.pack(code, float(number)))[0])


def _complex64(number: complex) -> complex:
    return complex(_rounded("f", number.real), _rounded("f", number.imag))


def _with_dtype(value: Any, keywords: list[ast.keyword]) -> Any:
    """A structured scalar is the tuple of its fields."""
    return _as_dtype(value, _value(keywords[0].value)) if keywords else value


def _as_dtype(value: Any, dtype: Any) -> Any:
    if isinstance(value, list):
        return [_as_dtype(item, dtype) for item in value]
    if isinstance(value, tuple):
        formats = dtype["formats"] if isinstance(dtype, dict) else [field[1] for field in dtype]
        return tuple(map(_as_dtype, value, formats))
    convert = _SHORT_FORMATS.get(dtype.lstrip("<>")) if isinstance(dtype, str) else None
    return value if convert is None else convert(value)


def _datetime64(text: str, _unit: str = "") -> datetime.date | None:
    if text == "NaT":
        return None
    day, _, time = text.partition("T")
    date = datetime.date(*[*map(int, day.split("-")), 1, 1][:3])
    if not time:
        return date
    time, _, fraction = time.partition(".")
    if fraction[6:].strip("0"):
        raise ValueError(f"Python's datetime would round {text}")
    microsecond = int(fraction[:6].ljust(6, "0"))
    return datetime.datetime.combine(date, datetime.time.fromisoformat(time).replace(microsecond=microsecond))


def _timedelta64(count: int | str, unit: str = "") -> datetime.timedelta | int | None:
    if isinstance(count, str):  # NaT
        return None
    if not unit:
        return count
    base = unit.lstrip("0123456789")
    microseconds, rest = divmod(count * int(unit.removesuffix(base) or 1) * _NANOSECONDS.get(base, 0), 1000)
    if rest or base not in _NANOSECONDS:
        raise ValueError(f"Python's timedelta cannot hold {count} {unit}")
    return datetime.timedelta(microseconds=microseconds)


_NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6} | {
    unit: seconds * 10**9 for unit, seconds in {"s": 1, "m": 60, "h": 3600, "D": 86_400, "W": 604_800}.items()
}
_SHORT_FORMATS: dict[str, Callable[[Any], Any]] = {
    "f2": functools.partial(_rounded, "e"),
    "f4": functools.partial(_rounded, "f"),
    "c8": _complex64,
}
_CONSTANTS = {
    "nan": float("nan"),
    "inf": float("inf"),
    "nanj": complex("nanj"),
    "infj": complex("infj"),
    "Ellipsis": ...,
    "NotImplemented": NotImplemented,
    "np.True_": True,
    "np.False_": False,
}
# A complex number is a sum, and a shell command may have written a formula.
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: kind for kind in (bool, int, float, complex, str, bytes, bytearray, range, slice)},
    **{kind.__name__: kind for kind in (list, tuple, set, frozenset, dict)},
    **{name: kind for name, kind in vars(builtins).items() if isinstance(kind, type) and issubclass(kind, Exception)},
    **{f"datetime.{kind.__name__}": kind for kind in (datetime.date, datetime.datetime, datetime.timedelta)},
    **{f"np.{sign}int{bits}": int for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "np.float16": _SHORT_FORMATS["f2"],
    "np.float32": _SHORT_FORMATS["f4"],
    "np.float64": float,
    "np.longdouble": float,
    "np.complex64": _complex64,
    "np.complex128": complex,
    "np.clongdouble": complex,
    "np.str_": str,
    "np.bytes_": bytes,
    "np.datetime64": _datetime64,
    "np.timedelta64": _timedelta64,
}
