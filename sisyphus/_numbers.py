"""NumPy's numbers as Python's own, without importing NumPy."""

import numbers
from typing import Any


def is_numpy_scalar(value: Any) -> bool:
    return any(base.__name__ == "generic" and base.__module__ == "numpy" for base in type(value).__mro__)


def from_numpy(value: Any) -> Any:
    """The Python number for one of NumPy's, so that it can be recorded. Any other value as it is."""
    if type(value).__module__ != "numpy" or not is_numpy_scalar(value):
        return value
    if value.dtype.kind == "b":
        return bool(value)
    if value.dtype.kind == "m":  # a timedelta64 counts as Integral, but has a unit
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    return complex(value) if isinstance(value, numbers.Complex) else value
