"""Asks classes and objects for the methods that steer hashing and copying."""

import functools
from types import FunctionType, MemberDescriptorType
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


@functools.cache
def refuses(kind: type, *names: str) -> bool:
    """Whether the class has a __getattr__ that never supplies these. Asking it anew for each object is slow."""
    fallback = definition(kind, "__getattr__")
    return isinstance(fallback, FunctionType) and is_simple(kind) and all(_always_refuses(fallback, n) for n in names)


def has(obj: Any, name: str) -> bool:
    """As hasattr."""
    kind: type = type(obj)
    if refuses(kind, name) and name not in obj.__dict__ and not hasattr(kind, name):
        return False
    return hasattr(obj, name)


def _always_refuses(fallback: FunctionType, name: str) -> bool:
    """Whether this __getattr__ raises before it first mentions `self`, as is the custom for private names."""
    import dis

    code = fallback.__code__
    steps = list(dis.get_instructions(code))
    # With a loop or a handler, code that comes after the refusal may have had a part in it.
    has_loop = any(step.opcode in dis.hasjrel + dis.hasjabs and step.argval < step.offset for step in steps)
    has_handler = any(step.opname in ("RERAISE", "SETUP_FINALLY") for step in steps)
    if has_loop or has_handler or code.co_freevars or not code.co_argcount:  # super() counts as a free variable
        return False
    try:
        fallback(None, name)
    except Exception as error:
        inside = error.__traceback__ and error.__traceback__.tb_next
        if inside and isinstance(error, AttributeError):
            operands = [step.argval for step in steps if step.offset <= inside.tb_lasti]
            return repr(code.co_varnames[0]) not in repr(operands)  # an operand may be a pair of names
    return False
