"""What the launcher has told this process, and what the script tells the workflow. It needs no torch."""

import contextlib
import logging
import multiprocessing
import operator
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, SupportsIndex

from sisyphus import runtime
from sisyphus.base.errors import UserError, UserTypeError
from sisyphus.checkpoints import finding
from sisyphus.model import task_context
from sisyphus.store import gang_files, metrics_file, timing, training_notes
from sisyphus.store.gang_files import GenerationFiles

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
    context = task_context.current()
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
    return finding.job_folder_of(os.environ.get("UPHILL_CHECKPOINT_DIR", ""))


log = logging.getLogger("sisyphus.training")
before_done: list[Callable[[], None]] = []  # each waits for results that are still being written, or raises


def done() -> None:
    """Says that this rank's results are written, and on rank 0 that the training is complete. Call it last."""
    for finish in before_done:
        finish()
    if place().rank == 0:  # the others may get here while it is still writing
        runtime.raise_flag(gang_files.DONE)
    context = task_context.current()
    # A child has its rank's variables, but cannot speak for it.
    if context is not None and context.board and multiprocessing.parent_process() is None:
        with contextlib.suppress(OSError):  # it matters only if the exit goes wrong
            GenerationFiles(context.board).say_done(os.environ)


def saving() -> contextlib.AbstractContextManager[None]:
    """Around whatever makes the loop wait for a save, so that `sis why` counts that time. Calls may be nested."""
    context = runtime.reporting_context()
    if context is None or not context.board:
        return contextlib.nullcontext()
    return timing.stopwatch(context.board).saving()


def warn(text: str) -> None:
    """For rank 0. The manager and `sis why` show it too."""
    log.warning("%s", text)
    if (folder := job_folder()) is not None:
        with contextlib.suppress(OSError):
            training_notes.add_warning(folder, text)


def log_metrics(step: SupportsIndex, /, **values: Any) -> None:
    """Records rank 0's numbers for the learning curve and the manager's view. Outside a training job it logs them."""
    try:
        step = operator.index(step)
    except TypeError:
        raise UserTypeError(f"log_metrics got {step!r} as its step. Give a whole number.") from None
    if place().rank != 0:
        return
    numbers = {name: _number(name, value) for name, value in values.items()}
    folder = job_folder()
    if folder is None:
        log.info("step %d: %s", step, ", ".join(f"{name} {value:.5g}" for name, value in numbers.items()))
        return
    try:
        metrics_file.append(metrics_file.file_of(folder), step, numbers)
    except OSError as error:  # a full disk is no reason to lose a training here
        log.warning("The metrics of step %d were not recorded: %s", step, error)


def read_metrics(file: "str | os.PathLike[str]") -> dict[str, dict[int, float]]:
    """A training's `metrics` by name and step, without the values that a restart took back."""
    curves = metrics_file.curves(os.fspath(file))
    return {name: {point.step: point.value for point in points} for name, points in curves.items()}


def _number(name: str, value: Any) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise UserTypeError(f"log_metrics got {name}={value!r:.80}, which is not one number. Log its mean.") from None
