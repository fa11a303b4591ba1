"""Saves and loads the parts of a checkpoint: each role, such as a model or its optimizer, and the random generators.

torch's checkpoints fill a template of the same shape in place. A new optimizer or schedule lacks the shape of an
old one, so only tensors that may be sharded go through a template, and all else is stored as one value.
"""

import base64
import contextlib
import copyreg
import io
import os
import random
import sys
import warnings
from collections.abc import Generator, Iterator, Mapping
from traceback import FrameSummary
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem, SavePlan
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.checkpoint.state_dict_loader import load as load_into
from torch.distributed.checkpoint.state_dict_saver import save as save_from
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.fsdp import FullyShardedDataParallel

from sisyphus.base.errors import BadValue, UserError, UserTypeError
from sisyphus.checkpoints import wholeness
from sisyphus.training import agreement
from sisyphus.training.snapshot import Snapshot

_PLAIN = "uphill_plain"  # the key of the one value; in a tuple, which the library does not take apart
_INDEX = ".metadata"

if sys.version_info >= (3, 13):
    # The ranks exchange their failures, with frames that now hold code. Some releases of torch fail to pickle those.
    copyreg.pickle(FrameSummary, lambda frame: (FrameSummary, (frame.filename, frame.lineno, frame.name)))


class Saved(NamedTuple):
    """By file name."""

    sizes: dict[str, int]  # only on rank 0
    checksums: dict[str, list[str]]  # of what this rank has written


class _HashedFile(io.BufferedWriter):
    def __init__(self, path: str | os.PathLike[str], hasher: wholeness.Hasher) -> None:
        super().__init__(io.FileIO(path, "wb"))
        self._hasher = hasher

    def write(self, data: Any, /) -> int:
        self._hasher.update(data)
        return super().write(data)


class _HashingFileSystem(FileSystem):
    """Hashes what is meant to be written. Reading it back would take longer, and bless what went wrong on the way."""

    def __init__(self) -> None:
        self.hashers: dict[str, wholeness.Hasher] = {}

    @contextlib.contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Generator[io.IOBase, None, None]:
        hasher = self.hashers[os.path.basename(path)] = wholeness.Hasher()
        with _HashedFile(path, hasher) as stream:
            yield stream

    def rename(self, path: str | os.PathLike[str], new_path: str | os.PathLike[str]) -> None:
        super().rename(path, new_path)
        self.hashers[os.path.basename(new_path)] = self.hashers.pop(os.path.basename(path))


class _Writer(FileSystemWriter):
    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        """The folder is there and empty. Looking for an index in it would make this host remember "not found"."""
        return plan

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """On rank 0. Some releases of torch leave these out of the index that they return."""
        super().finish(metadata, results)
        self.pieces = [result.storage_data for of_one_rank in results for result in of_one_rank]


class _LoadPlanner(DefaultLoadPlanner):
    def create_local_plan(self) -> LoadPlan:
        """Old releases of torch would fill what overlaps."""
        assert self.metadata is not None
        for key, value in self.state_dict.items():
            saved = getattr(self.metadata.state_dict_metadata.get(key), "size", None)
            if saved is not None and torch.is_tensor(value) and saved != value.size():
                raise BadValue(f"Size mismatch for {key}: {list(saved)} was saved, but it is {list(value.size())}")
        return super().create_local_plan()

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        """The library would put tensors inside a value on the device of the rank that saved them."""
        *path, last = self.mappings[read_item.dest_index.fqn]
        container: Any = self.original_state_dict
        for key in path:
            container = container[key]
        container[last] = torch.load(value, map_location=_onto_own_device, weights_only=False)


def _onto_own_device(storage: Any, location: str) -> Any:
    """A `map_location`. What was on a GPU of the rank that saved it goes to this rank's, or else to the CPU."""
    if not location.startswith("cuda"):
        return None  # as torch would
    if not torch.cuda.is_available():
        return storage
    is_alone = not dist.is_initialized() or dist.get_world_size() == 1
    if not (is_alone and (torch.device(location).index or 0) < torch.cuda.device_count()):  # alone, it may use several
        location = f"cuda:{torch.cuda.current_device()}"
    return torch.serialization.default_restore_location(storage, location)  # type: ignore[no-untyped-call]


def check(name: Any, role: Any) -> None:
    if not (isinstance(name, str) and name.isidentifier()):
        raise BadValue(f"{name!r} cannot name a role of a checkpoint. Use letters, digits and underscores.")
    is_stateful = hasattr(role, "state_dict") and hasattr(role, "load_state_dict")
    if not (is_stateful or isinstance(role, dict | torch.Generator)):
        raise UserTypeError(
            f"The role {name} is a {type(role).__name__}, which cannot be restored in place. "
            "Give something with state_dict() and load_state_dict(), a torch.Generator, or a dict that holds it."
        )
    if isinstance(role, nn.Module) and any(isinstance(part, FullyShardedDataParallel) for part in role.modules()):
        raise UserTypeError(
            f"The role {name} uses FullyShardedDataParallel, whose optimizer state cannot be resharded here. "
            "Use torch.distributed.fsdp.fully_shard."
        )


def is_whole_on_one_rank(role: Any) -> bool:
    """Of a role of the script's own kind nobody knows: its state_dict() may need all ranks."""
    if isinstance(role, nn.Module):
        return not _is_sharded(list(role.parameters()))
    if isinstance(role, dict):
        return not _is_sharded(role)
    if not type(role).__module__.startswith(("torch.optim.", "torch.amp.", "torch.cuda.amp.")):
        return False
    return not _is_sharded([group["params"] for group in getattr(role, "param_groups", ())])


def snapshot_of(role: Any) -> Snapshot:
    """A rank without this role gives None."""
    return Snapshot({key: one.state_dict() if isinstance(one, Stateful) else one for key, one in _state(role).items()})


def save(folder: str, snapshot: Snapshot) -> Saved:
    """All ranks call it."""
    writer, files = _Writer(folder), _HashingFileSystem()
    writer.fs = files
    if snapshot.is_copied:
        writer.per_thread_copy_ahead = 0  # that would use CUDA, in a new thread on GPU 0 whichever is the rank's
    with _explained(f"{folder} could not be saved", "Earlier checkpoints are untouched; check the disk and quota."):
        if not dist.is_initialized():  # as when the last step is saved at the exit
            warnings.filterwarnings("ignore", "torch.distributed is .*single process")
        save_from({}, storage_writer=writer, planner=snapshot, process_group=agreement.group())
    checksums = {name: hasher.checksums() for name, hasher in files.hashers.items()}
    if agreement.rank() != 0:
        return Saved({}, checksums)
    sizes = {_INDEX: os.path.getsize(f"{folder}/{_INDEX}")}
    for piece in writer.pieces:
        sizes[piece.relative_path] = max(sizes.get(piece.relative_path, 0), piece.offset + piece.length)
    return Saved(sizes, checksums)


def load(folder: str, role: Any) -> None:
    """All ranks call it, those without this role with None."""
    with _explained(f"{folder} could not be loaded", "Build what was saved, or move the checkpoint away."):
        reader = FileSystemReader(folder)
        state = _template(role, reader.read_metadata().state_dict_metadata)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is .*single process")
            load_into(state, storage_reader=reader, planner=_LoadPlanner(), process_group=agreement.group())
    if isinstance(role, nn.Module):
        set_model_state_dict(role, state)
    elif isinstance(role, torch.optim.Optimizer):
        role.load_state_dict(_joined(state))
    elif role is not None:
        restored = state[_PLAIN][0] if _PLAIN in state else state
        if isinstance(role, dict):
            role.update(restored)
        else:
            role.load_state_dict(restored)


def _state(role: Any) -> dict[str, Any]:
    if role is None:
        return {}
    if isinstance(role, nn.Module):
        return get_model_state_dict(role)  # without the prefixes that wrappers add
    state = dict(role) if isinstance(role, dict) else role.state_dict()
    if isinstance(role, torch.optim.Optimizer):
        return _split(state)
    return state if _is_sharded(state) else {_PLAIN: (state,)}


def _template(role: Any, saved: Mapping[str, Any]) -> dict[str, Any]:
    if role is None or isinstance(role, nn.Module) or _PLAIN not in saved:
        return _state(role)
    template: dict[str, Any] = {_PLAIN: ()}
    if isinstance(role, torch.optim.Optimizer):
        parameters = {str(at): one for at, one in enumerate(p for group in role.param_groups for p in group["params"])}
        for key in saved.keys() - {_PLAIN}:
            size, dtype, like = saved[key].size, saved[key].properties.dtype, parameters.get(key.partition(".")[0])
            if like is not None and like.size() == size and len(size) > 0:
                template[key] = torch.empty_like(like, dtype=dtype)  # sharded as its parameter is
            else:
                template[key] = torch.empty(size, dtype=dtype)
    return template


def _split(state: dict[str, Any]) -> dict[str, Any]:
    """An optimizer's tensors as "INDEX.NAME", and the rest."""
    tensors: dict[str, Any] = {}
    rest = {}
    for index, entries in state["state"].items():
        tensors |= {f"{index}.{name}": value for name, value in entries.items() if torch.is_tensor(value)}
        rest[index] = {name: value for name, value in entries.items() if not torch.is_tensor(value)}
    return {**tensors, _PLAIN: (state | {"state": rest},)}


def _joined(split: dict[str, Any]) -> dict[str, Any]:
    state: dict[str, Any] = split.pop(_PLAIN)[0]
    for key, tensor in split.items():
        index, _, name = key.partition(".")
        state["state"][int(index)][name] = tensor
    return state


def _is_sharded(value: Any) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    return any(map(_is_sharded, value)) if isinstance(value, list) else hasattr(value, "device_mesh")


@contextlib.contextmanager
def _explained(subject: str, remedy: str) -> Iterator[None]:
    """The library's own exception is no Exception, so it would pass through a script's handlers."""
    try:
        yield
    except CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise UserError(f"{subject}, on rank {rank}: {str(cause).rstrip('.')}. {remedy}") from cause


def random_state(device: torch.device, generators: Mapping[str, torch.Generator]) -> dict[str, Any]:
    version, words, gauss = random.getstate()
    kind, key, *rest = np.random.get_state()
    state = {
        "python": [version, _text(np.array(words, "<u4")), gauss],
        "numpy": [kind, _text(np.asarray(key, "<u4")), *rest],
        "torch": _text(torch.get_rng_state().numpy()),
        "generators": {name: _text(generator.get_state().numpy()) for name, generator in generators.items()},
    }
    return state | ({"cuda": _text(torch.cuda.get_rng_state(device).numpy())} if device.type == "cuda" else {})


def restore_random_state(
    state: Mapping[str, Any], device: torch.device, generators: Mapping[str, torch.Generator]
) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(_array(words, "<u4").tolist()), gauss))
    kind, key, *rest = state["numpy"]
    np.random.set_state((kind, _array(key, "<u4"), *rest))
    torch.set_rng_state(_bytes(state["torch"]))
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(_bytes(state["cuda"]), device)
    restore_generators(state, generators)


def restore_generators(state: Mapping[str, Any], generators: Mapping[str, torch.Generator]) -> None:
    for name in generators.keys() & state["generators"].keys():
        generators[name].set_state(_bytes(state["generators"][name]))


def _text(array: Any) -> str:
    return base64.b64encode(array.tobytes()).decode()


def _array(text: str, dtype: str) -> Any:
    return np.frombuffer(base64.b64decode(text), dtype).copy()


def _bytes(text: str) -> torch.Tensor:
    return torch.from_numpy(_array(text, "u1"))
