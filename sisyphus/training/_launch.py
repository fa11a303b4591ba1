"""What the launcher has told this process, whichever launcher it was. It needs no torch."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from sisyphus import _task_context
from sisyphus._errors import UserError
from sisyphus.store import _checkpoints

# The variables for rank, world size and local rank. An inner launcher inherits those of an outer one, so it is first.
_TORCH = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
_OPEN_MPI = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK")
_MPICH = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID")
_SRUN = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")  # a batch script has no step, and is one process


class Place(NamedTuple):
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0


def place(env: Mapping[str, str] = os.environ) -> Place:
    context = _task_context.current()
    for rank, size, local in (_TORCH, _OPEN_MPI, _MPICH, _SRUN):
        if rank == _SRUN[0] and context is not None and len(context.hosts) > 1:
            return Place(context.node_rank, len(context.hosts))  # that step started our workers, spares included
        if env.get(rank) and env.get(size):
            texts = (env[rank], env[size], env.get(local) or env.get(_SRUN[2]) or "0")
            if not all(map(str.isdecimal, texts)) or int(texts[0]) >= int(texts[1]):
                raise UserError(
                    f"{rank}={texts[0]}, {size}={texts[1]} and {local}={texts[2]} name no rank. "
                    "Correct them, or unset them to run as a single process."
                )
            return Place(*map(int, texts))
    return Place()


def flag(variable: str) -> bool:
    """True when unset, since a script that runs by hand should save and resume."""
    return os.environ.get(variable, "1") != "0"


def job_folder() -> str | None:
    """Of the training that this process belongs to."""
    return _checkpoints.job_folder_of(os.environ.get("UPHILL_CHECKPOINT_DIR", ""))
