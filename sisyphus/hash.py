"""The byte encoding behind job ids. Every rule here names folders of finished work: none may change."""

import enum
import hashlib
import marshal
from collections.abc import Callable
from types import FunctionType
from typing import Any

from sisyphus.identity.object_state import Unhashable, hides_state, public_name, remedy_for, state_of

__all__ = ["get_object_state", "int_hash", "md5", "short_hash", "sis_hash_helper"]

_BasicTypes = (int, float, bool, str, complex)
_BasicSeqTypes = (list, tuple)
_BasicDictTypes = (dict,)

_ALPHABET = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
_LONGEST_RECORD = 4096
_DEEPEST = 2000  # levels, however high a recipe sets the recursion limit
# Below these a scalar's record never folds, even if each character is escaped.
_SHORT_TEXT = 1000
_SHORT_INTEGER = 10**100
_SHALLOW = 40  # levels; a cycle is looked for only below them
_VARYING = 2  # levels that seldom come twice: the arguments as a whole, and each of them
_MOST_KEPT = 5000
_LONGEST_KEPT = 2000  # bytes from marshal
_SCALARS = frozenset(_BasicTypes)
_NOT_BY_STATE = (dict, bytes, FunctionType, type)
_CONSTANTS = {None: "(NoneType)", True: "(bool, True)", False: "(bool, False)"}
self_encoding: set[type] = set()  # classes that are known to come under the rule for _sis_hash()

# While a job's id is computed: the values met of which the encoding cannot see everything.
partly_seen: list[Any] | None = None
# An object is tagged with the name of its class, but not with the module.
_module_by_tag: dict[str, str] = {}
ambiguous_tags: set[str] = set()
_wholly_seen: dict[type, str] = {}  # the tags of the classes whose plain objects need no further look
_known_dicts: dict[bytes, str] = {}  # encodings, by what marshal makes of the dict
_others_met = 0  # counts the values met that are not plain data


class _Endless(Unhashable, RecursionError):
    pass


def sis_hash_helper(obj: Any) -> bytes:
    """The encoding of `obj`. A hash tracer that replaces this module's global name is called for every part."""
    if sis_hash_helper is not _untraced:
        return _by_definition(obj, sis_hash_helper)
    if type(obj) is tuple and len(obj) == 2 and type(obj[0]) is type(obj[1]) is str:  # a path's origin and name
        record = f"(tuple, (str, {obj[0]!r}), (str, {obj[1]!r}))".encode()
        if len(record) <= _LONGEST_RECORD:
            return record
    return _quickly(obj, []).encode("latin-1")


_untraced = sis_hash_helper


def _by_definition(obj: Any, encode: Callable[[Any], bytes]) -> bytes:
    """The rules of docs/reference/hashing.md, with `encode` for the parts of `obj`."""
    kind = type(obj)
    if kind in _SCALARS:
        fields = [repr(obj).encode()]
    elif obj is None:
        fields = []
    elif kind is list or kind is tuple:
        fields = [encode(item) for item in obj]
    elif kind is set or kind is frozenset:
        fields = sorted([encode(item) for item in obj])
    elif isinstance(obj, dict):
        _note(obj)
        fields = sorted([encode(item) for item in obj.items()])
    elif isinstance(obj, bytes):
        _note(obj)
        fields = [obj]
    elif isinstance(obj, (FunctionType, type)):
        _note(obj)
        fields = [encode(_importable_name(obj))]
    elif hasattr(obj, "_sis_hash"):
        return _own_encoding(obj)
    else:
        if kind not in _wholly_seen:
            _note(obj)
        fields = [encode(get_object_state(obj))]
    return _fold(b"(%b)" % b", ".join([_obj_type_qualname(obj), *fields]))


def _note(obj: Any) -> None:
    if partly_seen is not None:
        kind = type(obj)
        tag = kind.__qualname__
        if _module_by_tag.setdefault(tag, kind.__module__) != kind.__module__ and tag not in ambiguous_tags:
            ambiguous_tags.add(tag)
            _wholly_seen.clear()
        if tag in ambiguous_tags or hides_state(obj):
            partly_seen.append(obj)
        else:
            _wholly_seen[kind] = _obj_type_qualname(obj).decode("latin-1")


def _quickly(obj: Any, around: list[Any]) -> str:
    """The same encoding with a character for each byte, since Python formats text faster than bytes.

    Loading a graph spends most of its time here, so plain containers write out their scalars without a call.
    `around` has the values that enclose `obj`.
    """
    global _others_met
    kind = type(obj)
    if kind in self_encoding:
        return obj._sis_hash().decode("latin-1")  # type: ignore[no-any-return]
    content = _content(obj) if kind is dict and len(around) >= _VARYING else b""
    if content and (text := _known_dicts.get(content)):  # jobs have most of their nested settings in common
        return text
    if len(around) > _SHALLOW:
        _refuse_endless(around)
    around.append(obj)
    if kind is dict:
        others_met = _others_met
        fields = []
        for key, value in obj.items():
            start = _entry_starts[key] if type(key) is str or type(key) is int else f"(tuple, {_quickly(key, around)}, "
            kind = type(value)
            if kind is str and value.isascii() and len(value) < _SHORT_TEXT:
                fields.append(f"{start}(str, {value!r}))")
            elif kind is int and abs(value) < _SHORT_INTEGER:
                fields.append(f"{start}(int, {value}))")
            elif kind is float:
                fields.append(f"{start}(float, {value!r}))")
            elif kind is bool or value is None:
                fields.append(f"{start}{_CONSTANTS[value]})")
            else:
                fields.append(f"{start}{_quickly(value, around)})")
        fields.sort()
        text = f"(dict, {', '.join(fields)})" if fields else "(dict)"
        if len(text) > _LONGEST_RECORD:
            text = _fold_text(f"(dict, {', '.join(sorted(map(_fold_text, fields)))})")
        # marshal writes any buffer, such as a NumPy number, as bytes. So no dict that holds either is kept.
        if 0 < len(content) <= _LONGEST_KEPT and others_met == _others_met:
            if len(_known_dicts) >= _MOST_KEPT:
                _known_dicts.clear()
            _known_dicts[content] = text
    elif kind is list or kind is tuple:
        fields = ["list" if kind is list else "tuple"]
        for value in obj:
            kind = type(value)
            if kind is str and value.isascii() and len(value) < _SHORT_TEXT:
                fields.append(f"(str, {value!r})")
            elif kind is int and abs(value) < _SHORT_INTEGER:
                fields.append(f"(int, {value})")
            elif kind is float:
                fields.append(f"(float, {value!r})")
            elif kind is bool or value is None:
                fields.append(_CONSTANTS[value])
            else:
                fields.append(_quickly(value, around))
        text = f"({', '.join(fields)})"
        if len(text) > _LONGEST_RECORD:
            text = _fold_text(text)
    elif (tag := _wholly_seen.get(kind)) and not (isinstance(obj, _NOT_BY_STATE) or hasattr(obj, "_sis_hash")):
        _others_met += 1
        text = _fold_text(f"({tag}, {_quickly(get_object_state(obj), around)})")
    else:
        _others_met += 1
        text = _by_definition(obj, lambda part: _quickly(part, around).encode("latin-1")).decode("latin-1")
    around.pop()
    return text


def _content(mapping: dict[Any, Any]) -> bytes:
    """Tells dicts of plain data apart exactly, at a tenth of the cost of encoding them. It is empty for others."""
    try:
        return marshal.dumps(mapping)
    except ValueError:
        return b""


class _EntryStarts(dict[str | int, str]):
    """How a dict's entry begins, by its key. The same few keys come again and again."""

    def __missing__(self, key: str | int) -> str:
        if len(self) >= _MOST_KEPT:
            self.clear()
        start = self[key] = f"(tuple, {_by_definition(key, _untraced).decode('latin-1')}, "
        return start


_entry_starts = _EntryStarts()


def _refuse_endless(around: list[Any]) -> None:
    seen = set()
    for obj in around:
        if id(obj) in seen:
            if remedy := remedy_for(obj):
                raise Unhashable(f"the parts of a {type(obj).__qualname__} refer back to it. {remedy}")
            raise _Endless("it contains itself. Leave the reference back out of it, or out of its __sis_state__().")
        seen.add(id(obj))
    if len(around) > _DEEPEST:
        raise _Endless(f"it is nested more than {_DEEPEST} levels deep. Flatten it.")


def _fold_text(record: str) -> str:
    return record if len(record) <= _LONGEST_RECORD else _fold(record.encode("latin-1")).decode("latin-1")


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
    text = ""
    for _ in range(length):
        text += chars[number % base]
        number //= base
    return text


def md5(obj: Any) -> str:
    return hashlib.md5(str(obj).encode(), usedforsecurity=False).hexdigest()
