"""State in a job's arguments that reaches the job but not its id, such as a tensor's contents.

Ids cannot change, so that state gets a fingerprint of its own. Those of two constructions can then be compared.
"""

import copyreg
import functools
import hashlib
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from sisyphus import global_settings as gs
from sisyphus import hash as encoding
from sisyphus.identity import job_arguments, object_state
from sisyphus.identity.hooks import slot_names
from sisyphus.identity.object_state import SCALARS

# By route, such as "model.weight": the fingerprint, what is hidden, and the remedy. Plain, since job.save holds it.
HiddenState = dict[str, tuple[str, str, str]]

_PYTHON = "Python {}.{}".format(*sys.version_info)


def find(arguments: dict[str, Any], met: list[Any]) -> HiddenState:
    """Only among `met`, values that the hash came across. So what a job leaves out of its hash does not count."""
    hiding = list(filter(object_state.hides_state, met))
    if not hiding:
        return {}
    hashed = _Hashed(hiding)
    found: HiddenState = {}
    for route, value in job_arguments.locate(arguments, hashed.holds):
        fingerprint = hashed.fingerprint(value)
        if route in found:  # the elements of a set share a route
            fingerprint = _merged(found[route][0], fingerprint)
        found[route] = (fingerprint, *_described(value))
    return found


def whole_hash(value: Any) -> Hashable:
    """The hash together with what it misses, for a key that no id depends on."""
    met: list[Any] = []
    outer, encoding.partly_seen = encoding.partly_seen, met
    try:
        digest = gs.SIS_HASH(value)
    finally:
        encoding.partly_seen = outer
    return digest, frozenset(find({"value": value}, met).items())


def fingerprint(value: Any) -> str:
    """Of all of a value, which need not be hashable."""
    return _Hashed([]).fingerprint([value])


def _merged(first: str, second: str) -> str:
    (libraries, _, one), (others, _, other) = first.rpartition(":"), second.rpartition(":")
    return f"{max(libraries, others)}:{int(one, 16) + int(other, 16):x}"


def _described(value: Any) -> tuple[str, str]:
    if isinstance(value, FunctionType):
        return f"what the inner function {value.__qualname__} captures", "Use functools.partial instead."
    kind = value if isinstance(value, type) else type(value)
    if "<locals>" in kind.__qualname__:
        return f"the body of the inner class {kind.__qualname__}", "Define it at the top level of a module."
    if isinstance(value, OrderedDict):
        return f"the order or the attributes of its {kind.__name__}", "Pass a list of its items instead."
    if isinstance(value, dict):
        return f"the attributes of its {kind.__name__}", "Pass a plain dict, and those as arguments of their own."
    remedy = object_state.remedy_for(value) or "Pass the plain values that it is made from, and make it in the task."
    return f"the state of its {kind.__name__}", remedy


class _Hashed:
    def __init__(self, met: list[Any]) -> None:
        self._met = {id(value): value for value in met}
        self._kinds = set(map(type, met))
        self._fingerprints: dict[int, tuple[str, Any]] = {}  # holds the values, so that no id is used again

    def holds(self, value: Any) -> bool:
        if id(value) in self._met:
            return True
        if type(value) not in self._kinds or not object_state.hides_state(value):
            return False
        # A hash() may have been given a copy of it.
        twins = (one for one in self._met.values() if type(one) is type(value))
        return self.fingerprint(value) in map(self.fingerprint, twins)

    def fingerprint(self, value: Any) -> str:
        """As "VERSIONS:DIGEST". Another version of a library may lay out the same state differently."""
        if id(value) not in self._fingerprints:
            digester = _Digester()
            digest = digester.beside_items(value) if isinstance(value, dict) else digester.of(value)
            self._fingerprints[id(value)] = f"{' '.join(sorted(digester.versions))}:{digest.hex()[:16]}", value
        return self._fingerprints[id(value)][0]


class _Digester:
    """Goes by what pickle would save. A pickle itself would not do: those of equal values often differ."""

    def __init__(self) -> None:
        self.versions: set[str] = set()
        self._known: dict[int, tuple[bytes, Any]] = {}

    def of(self, value: Any) -> bytes:
        if type(value) in SCALARS:
            return b"%a" % (value,)
        if id(value) not in self._known:
            self._known[id(value)] = b"itself", value
            digest = hashlib.sha256()
            try:
                for part in self._parts(value):
                    digest.update(part)
                    digest.update(b",")
            except Exception:  # the id does not need this value, so it may be anything; it then counts as unchanged
                digest = hashlib.sha256()
            self._known[id(value)] = digest.digest(), value
        return self._known[id(value)][0]

    def beside_items(self, value: dict[Any, Any]) -> bytes:
        try:
            attributes = _attributes(value)
        except Exception:
            attributes = None
        order = b",".join(map(self.of, value)) if isinstance(value, OrderedDict) else b""
        return hashlib.sha256(order + b";" + self.of(attributes)).digest()

    def _parts(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        yield kind.__name__.encode()
        if kind is list or kind is tuple:
            yield from map(self.of, value)
        elif kind is set or kind is frozenset:
            yield from sorted(map(self.of, value))
        elif isinstance(value, dict):
            yield from sorted(map(self.of, value.items()))
            if kind is not dict:
                yield self.beside_items(value)
        elif isinstance(value, (FunctionType, CodeType, type, ModuleType)):
            yield self.of(self._code(value))
        elif hasattr(kind, "_sis_hash"):
            yield value._sis_hash()
        elif hasattr(kind, "__sis_state__"):
            yield self.of(value.__sis_state__())
        elif object_state.is_a(kind, "numpy.ndarray"):
            yield self.of((str(value.dtype), value.shape))
            # The bytes of these are addresses, or have padding.
            yield self.of(value.tolist()) if value.dtype.char in "OVTgG" else value.tobytes()
        elif object_state.is_a(kind, "torch.Tensor"):
            yield from self._tensor(value)
        elif object_state.is_a(kind, "pandas.DataFrame"):  # equal frames may group their columns differently
            columns = [(name, str(column.dtype), column.to_numpy()) for name, column in value.items()]
            yield self.of((value.index.names, value.index.to_numpy(), columns))
        else:
            yield self.of(self._reduced(value))

    def _code(self, value: FunctionType | CodeType | type | ModuleType) -> Any:
        """What can be imported goes by its name, as in an id."""
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, CodeType):
            self.versions.add(_PYTHON)
            return value.co_code, value.co_names, value.co_consts
        if not object_state.hides_state(value):
            return value.__qualname__
        if isinstance(value, type):
            body = {name: item for name, item in vars(value).items() if name[:2] != "__" or callable(item)}
            return value.__qualname__, value.__bases__, body
        cells = [cell.cell_contents for cell in value.__closure__ or () if object_state.is_filled(cell)]
        return value.__qualname__, value.__code__, cells, value.__defaults__, value.__kwdefaults__

    def _tensor(self, tensor: Any) -> Iterator[Any]:
        import ctypes

        yield self.of((str(tensor.dtype), tuple(tensor.shape), str(tensor.device), tensor.requires_grad))
        tensor = tensor.detach()
        if str(tensor.layout) != "torch.strided":
            tensor = tensor.to_sparse().coalesce()
            yield self.of((tensor.indices(), tensor.values()))
        elif tensor.numel() and not tensor.is_meta:
            tensor = tensor.dequantize() if tensor.is_quantized else tensor
            tensor = tensor.cpu().resolve_conj().resolve_neg().contiguous()
            # Not through .numpy(): NumPy may be missing, and lacks some dtypes.
            if address := tensor.data_ptr():  # a subclass that wraps other tensors has no memory of its own
                yield (ctypes.c_char * (tensor.numel() * tensor.element_size())).from_address(address)

    def _reduced(self, value: Any) -> Any:
        self.versions.add(_version_of(type(value).__module__.partition(".")[0]))
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = value.__reduce_ex__(4) if reduce is None else reduce(value)
        if isinstance(reduced, str):
            return reduced
        return reduced[:3], [list(items or ()) for items in reduced[3:5]]


def _attributes(mapping: dict[Any, Any]) -> Any:
    """The state of a dict's subclass. Only its class is asked, since many answer any name with an item."""
    kind: Any = type(mapping)
    if kind is defaultdict:  # the common ones, quickly
        return mapping.default_factory  # type: ignore[attr-defined]
    if kind is OrderedDict:
        return vars(mapping) or None
    for hook in ("_sis_hash", "__sis_state__", "__getstate__"):
        if getattr(kind, hook, None) is not getattr(object, hook, None):
            state = getattr(kind, hook)(mapping)
            break
    else:
        state = {name: getattr(mapping, name, None) for name in slot_names(kind)}
        state |= vars(mapping) if kind.__dictoffset__ else {}
    if not isinstance(state, dict):
        return state
    return {name: value for name, value in state.items() if name not in mapping or mapping[name] is not value}


@functools.cache
def _version_of(package: str) -> str:
    version = getattr(sys.modules.get(package), "__version__", None)
    return _PYTHON if version is None else f"{package} {version}"
