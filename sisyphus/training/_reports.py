"""What a script tells the workflow. It needs no torch."""

import contextlib
import logging
import multiprocessing
import operator
import os
from typing import Any, SupportsIndex

from sisyphus import _task_context, runtime
from sisyphus._errors import UserTypeError
from sisyphus.store import _board, _metrics
from sisyphus.store._teardown import TeardownFiles
from sisyphus.training import _launch

log = logging.getLogger("sisyphus.training")


def done() -> None:
    """Says that this rank's results are written, and on rank 0 that the training is complete. Call it last."""
    if _launch.place().rank == 0:  # the others may get here while it is still writing
        runtime._raise_flag(_board.DONE)
    context = _task_context.current()
    # A child has its rank's variables, but cannot speak for it.
    if context is not None and context.board and multiprocessing.parent_process() is None:
        with contextlib.suppress(OSError):  # it matters only if the exit goes wrong
            TeardownFiles(context.board).say_done(os.environ)


def log_metrics(step: SupportsIndex, /, **values: Any) -> None:
    """Records rank 0's numbers for the learning curve and the manager's view. Outside a training job it logs them."""
    try:
        step = operator.index(step)
    except TypeError:
        raise UserTypeError(f"log_metrics got {step!r} as its step. Give a whole number.") from None
    if _launch.place().rank != 0:
        return
    numbers = {name: _number(name, value) for name, value in values.items()}
    job_folder = _launch.job_folder()
    if job_folder is None:
        log.info("step %d: %s", step, ", ".join(f"{name} {value:.5g}" for name, value in numbers.items()))
        return
    try:
        _metrics.append(_metrics.file_of(job_folder), step, numbers)
    except OSError as error:  # a full disk is no reason to lose a training here
        log.warning("The metrics of step %d were not recorded: %s", step, error)


def read_metrics(file: "str | os.PathLike[str]") -> dict[str, dict[int, float]]:
    """A training's `metrics` by name and step, without the values that a restart took back."""
    curves = _metrics.curves(os.fspath(file))
    return {name: {point.step: point.value for point in points} for name, points in curves.items()}


def _number(name: str, value: Any) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise UserTypeError(f"log_metrics got {name}={value!r:.80}, which is not one number. Log its mean.") from None
