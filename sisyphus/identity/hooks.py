"""Asks classes for the methods that steer hashing and copying."""

import functools
from types import MemberDescriptorType
from typing import Any

ABSENT = object()


class _Bare:
    pass


def definition(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), ABSENT)


def overrides(kind: type, *names: str) -> bool:
    return any(definition(kind, name) is not definition(object, name) for name in names)


@functools.cache
def slot_names(kind: type) -> tuple[str, ...]:
    names = {name for base in kind.__mro__ for name in vars(base)}
    return tuple(sorted(name for name in names if isinstance(definition(kind, name), MemberDescriptorType)))


@functools.cache
def is_simple(kind: type) -> bool:
    """Whether its objects hold nothing but a __dict__, and pass for no other class, as a proxy would."""
    is_bare = (kind.__basicsize__, kind.__dictoffset__) == (_Bare.__basicsize__, _Bare.__dictoffset__)
    return is_bare and not slot_names(kind) and not overrides(kind, "__new__", "__class__", "__getattribute__")
