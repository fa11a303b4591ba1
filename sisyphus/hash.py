"""The byte encoding behind job ids. Every rule here names folders of finished work: none may change."""

import enum
import hashlib
from types import FunctionType
from typing import Any

from sisyphus._object_state import Unhashable, public_name, state_of

__all__ = ["get_object_state", "int_hash", "md5", "short_hash", "sis_hash_helper"]

_BasicTypes = (int, float, bool, str, complex)
_BasicSeqTypes = (list, tuple)
_BasicDictTypes = (dict,)

_ALPHABET = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
_LONGEST_RECORD = 4096
_SCALAR_FORMATS = {kind: f"({kind.__name__}, %r)" for kind in _BasicTypes}

# While a job's id is computed: the functions met whose captured values the encoding cannot see.
_closures_met: list[FunctionType] | None = None


def sis_hash_helper(obj: Any) -> bytes:
    """The encoding of `obj`. It recurses through this module's global name, which hash tracers replace."""
    kind = type(obj)
    scalar = _SCALAR_FORMATS.get(kind)
    if scalar is not None:
        record = (scalar % obj).encode()
        return record if len(record) <= _LONGEST_RECORD else _fold(record)
    if kind is list or kind is tuple:
        fields = [sis_hash_helper(item) for item in obj]
    elif isinstance(obj, dict):
        if kind is dict:
            fields = [_fold(b"(tuple, %b, %b)" % (sis_hash_helper(k), sis_hash_helper(v))) for k, v in obj.items()]
        else:
            fields = [sis_hash_helper(item) for item in obj.items()]
        fields.sort()
    elif obj is None:
        return b"(NoneType)"
    elif isinstance(obj, bytes):
        fields = [obj]
    elif kind is set or kind is frozenset:
        fields = sorted([sis_hash_helper(item) for item in obj])
    elif isinstance(obj, FunctionType | type):
        fields = [sis_hash_helper(_importable_name(obj))]
    elif hasattr(obj, "_sis_hash"):
        return _own_encoding(obj)
    else:
        fields = [sis_hash_helper(get_object_state(obj))]
    return _fold(b"(%b)" % b", ".join([_obj_type_qualname(obj), *fields]))


def _fold(record: bytes) -> bytes:
    return record if len(record) <= _LONGEST_RECORD else hashlib.sha256(record).digest()


def _obj_type_qualname(obj: Any) -> bytes:
    kind = type(obj)
    return b"EnumMeta" if kind is enum.EnumMeta else kind.__qualname__.encode()  # renamed by Python 3.11


def _importable_name(obj: FunctionType | type) -> tuple[str, str]:
    if obj.__name__ == "<lambda>":
        raise Unhashable("a lambda has no name to hash. Define a function in a recipe module instead.")
    if obj.__module__ == "__main__":
        raise Unhashable(f"{obj.__qualname__} is defined in __main__, which has no stable name. Move it to a module.")
    if _closures_met is not None and isinstance(obj, FunctionType) and "<locals>" in obj.__qualname__:
        _closures_met.append(obj)
    return public_name(obj)


def _own_encoding(obj: Any) -> bytes:
    encoding = obj._sis_hash()
    if not isinstance(encoding, bytes):
        raise Unhashable(f"{type(obj).__qualname__}._sis_hash() must return bytes, not {type(encoding).__name__}.")
    return encoding


def get_object_state(obj: Any) -> Any:
    """What stands for `obj` in a hash."""
    return state_of(obj)


def int_hash(obj: Any) -> int:
    return int.from_bytes(hashlib.sha256(sis_hash_helper(obj)).digest(), "big")


def short_hash(obj: Any, length: int = 12, chars: str = _ALPHABET) -> str:
    """The lowest digits of `int_hash(obj)`, least significant first."""
    base = len(chars)
    number = int_hash(obj) % base**length
    digits = []
    for _ in range(length):
        number, digit = divmod(number, base)
        digits.append(chars[digit])
    return "".join(digits)


def md5(obj: Any) -> str:
    return hashlib.md5(str(obj).encode(), usedforsecurity=False).hexdigest()
