"""Gives each rank its GPU, and refuses to put two on one where NCCL would fail with a riddle."""

import json
import os
from typing import Any

import torch
import torch.distributed as dist

from sisyphus.base import visible_gpus
from sisyphus.base.errors import UserError
from sisyphus.base.process import host_name
from sisyphus.training.launch import Place


def choose(local_rank: int) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if dist.is_initialized():  # the script has set itself up
        return torch.device("cuda", torch.cuda.current_device())
    device = torch.device("cuda", local_rank % torch.cuda.device_count())  # a launcher may show each rank only its own
    torch.cuda.set_device(device)
    return device


def refuse_sharing(store: Any, place: Place, device: torch.device) -> None:
    """All ranks call it. One that sees a single GPU cannot tell by itself whether that is its own."""
    store.set(f"gpu/{place.rank}", json.dumps([_identity(device), place.local_rank]))
    ranks_on: dict[tuple[Any, ...], dict[int, int]] = {}
    for rank, entry in enumerate(store.multi_get([f"gpu/{rank}" for rank in range(place.world_size)])):
        identity, local_rank = json.loads(entry)
        # By local rank, since torchrun's store may still have the same process under its rank from before a restart.
        ranks_on.setdefault(tuple(identity), {})[local_rank] = rank
    for (host, index, *_), ranks in ranks_on.items():
        if len(ranks) > 1:
            store.set(f"refused/{place.rank}", "")
            if place.rank == 0:  # the store ends with it
                store.wait([f"refused/{rank}" for rank in range(place.world_size)])
            raise UserError(
                f"The ranks {list(ranks.values())} would share cuda:{index} on {host}, which NCCL cannot do. Ask for a "
                'GPU for each rank, or start fewer ranks. To share on purpose, call training.init(backend="gloo").'
            )


def _identity(device: torch.device) -> list[Any]:
    # Under srun, each rank's own GPU may be number 0. Old releases of torch tell no UUID.
    uuid = getattr(torch.cuda.get_device_properties(device), "uuid", None) or os.environ.get("SLURM_LOCALID")
    return [host_name(), device.index, str(uuid), *map(os.environ.get, visible_gpus.VARIABLES)]


def restore(storage: Any, location: str) -> Any:
    """A `map_location`. What was on a GPU of the rank that saved it goes to this rank's, or else to the CPU."""
    if not location.startswith("cuda"):
        return None  # as torch would
    if not torch.cuda.is_available():
        return storage
    is_alone = not dist.is_initialized() or dist.get_world_size() == 1
    if not (is_alone and (torch.device(location).index or 0) < torch.cuda.device_count()):  # alone, it may use several
        location = f"cuda:{torch.cuda.current_device()}"
    return torch.serialization.default_restore_location(storage, location)  # type: ignore[no-untyped-call]
