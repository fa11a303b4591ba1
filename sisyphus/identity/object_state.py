"""The state of an object: what is hashed, and what is searched for input paths.

docs/reference/hashing.md has the rules.
"""

import contextlib
import copyreg
import enum
import functools
import sys
import types
from collections import OrderedDict
from typing import Any

from sisyphus.base.errors import UserTypeError
from sisyphus.base.old_names import name_in_ids
from sisyphus.identity.hooks import ABSENT, definition, is_simple, overrides, slot_names

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
ATOMS = SCALARS - {str}  # these cannot name a file either
_PLAIN = (int, float, bool, str, complex, list, tuple, set, frozenset, dict)
_NAMED = (types.FunctionType, type)
_UNBOUND_BUILTINS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_BOUND_BUILTINS = (types.BuiltinFunctionType, types.MethodWrapperType)
_DEFAULT_GETSTATE = getattr(object, "__getstate__", None)  # exists since Python 3.11, and must not count
# They pickle in a way of their own, but save no more than their state.
_WHOLLY_SEEN = (
    *(enum.Enum, functools.partial, range, slice, int, float, complex, str, tuple),
    *(types.ModuleType, types.MethodType, types.SimpleNamespace, *_BOUND_BUILTINS, *_UNBOUND_BUILTINS),
)
_PASS_THE_SEED = "Pass the seed instead, and make the generator in the task."
_REMEDIES = {
    "numpy.Generator": _PASS_THE_SEED,
    "numpy.RandomState": _PASS_THE_SEED,
    "numpy.BitGenerator": _PASS_THE_SEED,
    "numpy.SeedSequence": _PASS_THE_SEED,
    "numpy.generic": "Pass its .item() instead.",
    "numpy.ndarray": "Pass its .tolist() instead, or save it and pass a tk.hashed_file.",
    "torch.Generator": _PASS_THE_SEED,
    "torch.Tensor": "Pass its .tolist() instead, or save it and pass a tk.hashed_file.",
    "pandas.NDFrame": "Pass its .to_dict() instead, or save it and pass a tk.hashed_file.",
    "omegaconf.Container": "Pass OmegaConf.to_container(config, resolve=True) instead.",
}


class Unhashable(UserTypeError):
    """The value has no stable identity to build a job id from."""


def state_of(obj: Any) -> Any:
    kind: type = type(obj)
    if is_simple(kind):  # then none of the special cases applies
        new_args, state = _new_args(obj), _own_state(obj)
        if state is not ABSENT:
            return state if new_args is None else (new_args, state)
    if obj is None or kind in _PLAIN:
        return obj
    if isinstance(obj, _NAMED):
        return public_name(obj)
    if isinstance(obj, _UNBOUND_BUILTINS):
        return obj.__qualname__
    if isinstance(obj, types.ModuleType):
        return obj.__name__
    pathlib = sys.modules.get("pathlib")
    if pathlib is not None and isinstance(obj, pathlib.PurePath):
        return str(obj)

    new_args = _new_args(obj)
    if new_args is None and isinstance(obj, _PLAIN):
        raise Unhashable(f"{type(obj).__qualname__} derives from a built-in container. Pass a plain one.")
    state = _own_state(obj)
    if state is ABSENT:
        if new_args is None:
            raise Unhashable(
                f"an object of type {type(obj).__qualname__} has no state that can be read. "
                "Convert it to plain numbers, strings, lists or dicts."
            )
        state = None
    if isinstance(obj, enum.Enum):
        state = {key: value for key, value in state.items() if key != "_sort_order_"}  # added by Python 3.11
    return state if new_args is None else (new_args, state)


def hides_state(obj: Any) -> bool:
    """Whether another object with the same encoding may give a job something else."""
    if isinstance(obj, types.FunctionType):
        return "<" in obj.__qualname__ or (obj.__closure__ is not None and not _is_importable(obj))
    if isinstance(obj, type):
        return "<locals>" in obj.__qualname__
    if type(obj) is OrderedDict:  # a torch module has a dozen empty ones
        return len(obj) > 1 or bool(vars(obj))
    kind: type = type(obj)
    return _may_hide_state(kind)


def is_filled(cell: types.CellType) -> bool:
    return cell != types.CellType()


def _is_importable(function: types.FunctionType) -> bool:
    """Not so for a wrapper that has only taken another function's name."""
    found: Any = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return getattr(found, "__func__", found) is function


@functools.cache
def _may_hide_state(kind: type) -> bool:
    if issubclass(kind, dict | bytes):  # only the contents are hashed, whatever hooks there are
        return kind not in (dict, bytes)
    if hasattr(kind, "_sis_hash") or hasattr(kind, "__sis_state__"):  # its author has chosen what counts
        return False
    if "<locals>" in kind.__qualname__ or is_a(kind, "pandas.DataFrame"):
        return True
    if issubclass(kind, _WHOLLY_SEEN) or is_a(kind, "pathlib.PurePath"):
        return False
    # By default pickle saves just the state. An extension type needs one of these to save its C fields.
    return kind in copyreg.dispatch_table or overrides(kind, "__reduce__", "__reduce_ex__")


def is_a(kind: type, name: str) -> bool:
    """For a class given as "PACKAGE.NAME", which need not be imported."""
    return name in _lineage(kind)


@functools.cache
def _lineage(kind: type) -> frozenset[str]:
    return frozenset(f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in kind.__mro__)


def remedy_for(obj: Any) -> str | None:
    """For the values of well-known libraries that a hash cannot take, or not in full."""
    return next((remedy for name, remedy in _REMEDIES.items() if is_a(type(obj), name)), None)


def public_name(obj: Any) -> tuple[str, str]:
    module = obj.__module__
    if module == "pathlib" and sys.version_info >= (3, 14):
        module = "pathlib._local"  # Python 3.13 is the last that the original runs on, so its ids are kept
    return name_in_ids(module, obj.__qualname__)


def _new_args(obj: Any) -> Any:
    if hasattr(obj, "__getnewargs_ex__"):
        return obj.__getnewargs_ex__()
    return obj.__getnewargs__() if hasattr(obj, "__getnewargs__") else None


def _own_state(obj: Any) -> Any:
    if hasattr(obj, "__sis_state__"):
        return obj.__sis_state__()
    if hasattr(obj, "__getstate__") and getattr(type(obj), "__getstate__", ABSENT) is not _DEFAULT_GETSTATE:
        return obj.__getstate__()
    members = _members(obj)
    return members if members or hasattr(obj, "__dict__") or hasattr(obj, "__slots__") else ABSENT


def _members(obj: Any) -> dict[Any, Any]:
    if isinstance(obj, _BOUND_BUILTINS):
        return {"__self__": obj.__self__, "__name__": obj.__name__}
    members = dict(getattr(obj, "__dict__", ()))
    for name in getattr(obj, "__slots__", ()):
        with contextlib.suppress(AttributeError):
            members[name] = getattr(obj, name)
    kind: type = type(obj)
    for name in slot_names(kind) if _is_ordinary(kind) else dir(obj):
        if name not in members and _may_be_member(kind, name):
            value = getattr(obj, name, ABSENT)
            if value is not ABSENT and value is not definition(kind, name):
                members[name] = value
    return members


@functools.cache
def _may_be_member(kind: type, name: str) -> bool:
    if name.startswith("__") and name not in ("__self__", "__func__"):
        return False
    found = definition(kind, name)
    return isinstance(found, types.MemberDescriptorType) or not hasattr(type(found), "__get__")


@functools.cache
def _is_ordinary(kind: type) -> bool:
    """Then only slots can add to an instance's __dict__, and the slow dir() is needed once per class."""
    return not overrides(kind, "__dir__", "__getattribute__")
