"""How the ranks of a training divide into data-, model- and pipeline-parallel groups. It needs no torch."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

from sisyphus.base.errors import BadValue
from sisyphus.base.units import from_numpy

PARALLEL_VARIABLE = "UPHILL_PARALLEL"
GROUPS = ("pipe", "data", "model")  # outermost first, so that a model group is neighbouring ranks

_MODES = ("pipe_data", "pipe_model", "heuristic")
_BYTES_PER_PARAMETER = 16  # weights, gradients and Adam's two moments, in full or mixed precision
_USABLE_SHARE = 0.75  # of a GPU's memory; activations take the rest


@dataclasses.dataclass(frozen=True, kw_only=True)
class Parallel:
    """Group sizes by hand, where `data` defaults to all that is left, or by a `mode`.

    `model_size` counts parameters, for the mode "heuristic". `backends` maps a group's name to a torch backend.
    """

    __module__ = "sisyphus.jobs"

    data: int | None = None
    model: int = 1
    pipe: int = 1
    mode: str | None = None
    model_size: float | None = None
    backends: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in (*GROUPS, "model_size"):
            object.__setattr__(self, name, from_numpy(getattr(self, name)))
        for name in GROUPS:
            size = getattr(self, name)
            if (type(size) is not int or size < 1) and (name, size) != ("data", None):
                raise BadValue(f"Parallel got {name}={size!r}. Give a whole number from 1 up.")
        if self.mode is not None and self.mode not in _MODES:
            raise BadValue(f"Parallel has no mode {self.mode!r}. Choose from: {', '.join(_MODES)}.")
        if self.mode is not None and (self.data, self.model, self.pipe) != (None, 1, 1):
            raise BadValue(f"Parallel got sizes and mode={self.mode!r}, which chooses them. Give one or the other.")
        if self.mode != "heuristic" and self.model_size is not None:
            raise BadValue('Parallel got model_size, which only mode="heuristic" uses. Add that, or remove it.')
        if self.mode == "heuristic" and not (isinstance(self.model_size, int | float) and 1 <= self.model_size < 1e30):
            raise BadValue(
                f'Parallel(mode="heuristic") got model_size={self.model_size!r}. '
                "Give the number of parameters, as in model_size=7e9."
            )
        is_mapping = isinstance(self.backends, Mapping)
        if not is_mapping or not all(key in GROUPS and isinstance(one, str) for key, one in self.backends.items()):
            raise BadValue(
                f"Parallel got backends={self.backends!r}. Map any of {', '.join(GROUPS)} to the name of a backend, "
                'as in {"pipe": "gloo"}.'
            )


def resolved(parallel: Parallel, world_size: int, procs_per_node: int, gpu_mem: float | None) -> Parallel:
    """The same with all three sizes set. `gpu_mem` is in gigabytes."""
    model, pipe = parallel.model, parallel.pipe
    if parallel.mode == "heuristic":
        model, pipe = _smallest_that_fits(parallel, world_size, procs_per_node, gpu_mem)
    elif parallel.mode is not None:
        model, pipe = procs_per_node if parallel.mode == "pipe_model" else 1, max(1, world_size // procs_per_node)
    data = parallel.data or world_size // (model * pipe)
    if data * model * pipe != world_size:
        sizes = f"model={model} and pipe={pipe}"
        cause = f"{sizes} do not divide" if parallel.data is None else f"data={data}, {sizes} do not multiply to"
        raise BadValue(f"Parallel: {cause} the {world_size} ranks. Change the sizes or the number of ranks.")
    return Parallel(data=data, model=model, pipe=pipe, backends=parallel.backends)


def _smallest_that_fits(
    parallel: Parallel, world_size: int, procs_per_node: int, gpu_mem: float | None
) -> tuple[int, int]:
    """Splits the model as little as possible, and rather inside a node than into stages."""
    if not gpu_mem:
        raise BadValue('Parallel(mode="heuristic") needs to know the memory of a GPU. Set rqmt["gpu_mem"].')
    gigabytes = (parallel.model_size or 0) * _BYTES_PER_PARAMETER / 1024**3
    least = math.ceil(gigabytes / (gpu_mem * _USABLE_SHARE))
    parts = next((count for count in range(least, world_size + 1) if world_size % count == 0), None)
    if parts is None:
        raise BadValue(
            f"Parallel: training {parallel.model_size:.3g} parameters takes about {gigabytes:.0f} GB, which is "
            f"{least} GPUs of {gpu_mem:g} GB, but there are {world_size} ranks. Ask for more or larger GPUs."
        )
    model = math.gcd(parts, procs_per_node)
    return model, parts // model


def hashed_fields(parallel: Parallel) -> dict[str, Any]:
    """Empty for plain data parallelism. `data` follows from the number of ranks, which is hashed anyway."""
    size = None if parallel.model_size is None else int(parallel.model_size)
    chosen = {"model": parallel.model, "pipe": parallel.pipe, "mode": parallel.mode, "model_size": size}
    return {name: value for name, value in chosen.items() if value not in (None, 1)}


def to_variable(parallel: Parallel) -> str:
    return json.dumps({**vars(parallel), "backends": dict(parallel.backends)}, sort_keys=True)


def from_variable(text: str) -> Parallel:
    given = json.loads(text)  # a script's own Python may have another release than its worker
    return Parallel(**{field.name: given[field.name] for field in dataclasses.fields(Parallel) if field.name in given})
