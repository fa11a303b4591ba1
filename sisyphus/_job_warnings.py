"""Likely mistakes in a job's arguments. The original accepts them all, so none is refused."""

from __future__ import annotations

import pickle
import re
from collections.abc import Container
from types import FunctionType
from typing import TYPE_CHECKING

from sisyphus import _notices
from sisyphus import global_settings as gs
from sisyphus import hash as encoding

if TYPE_CHECKING:
    from sisyphus.job import Job

_captured_values: dict[str, list[tuple[str, bytes]]] = {}  # by job id, from its first construction


def check_closures(job_id: str, closures: list[FunctionType]) -> None:
    """An inner function is hashed by name alone, so different ones can silently share a job."""
    captured = sorted((function.__qualname__, _captured(function)) for function in closures)
    for (name, values), first in zip(captured, _captured_values.setdefault(job_id, captured), strict=False):
        if (name, values) != first:
            _notices.warn(
                "closure",
                f"different arguments map to the same job {job_id}: the inner function {name} is hashed by its "
                "name, not by the values it captures, so the first job is reused. Use functools.partial instead.",
            )


def _captured(function: FunctionType) -> bytes:
    cells = function.__closure__ or ()
    return b", ".join(map(_encoded, (*cells, function.__defaults__, function.__kwdefaults__)))


def _encoded(value: object) -> bytes:
    try:
        return encoding.sis_hash_helper(getattr(value, "cell_contents", value))
    except Exception:  # the id does not need this value, so it may be anything; it then counts as unchanged
        return b""


def warn_of_job_as_argument(job: Job, argument: Job) -> None:
    _notices.warn(
        "job as argument",
        f"{type(job).__name__} takes the job {argument._sis_id()} as an argument, and so waits for all of "
        "its paths. Pass only the outputs that it needs.",
    )


def check_paths_as_text(job: Job, texts: list[str], known_ids: Container[str]) -> None:
    """A text is harmless beside a real path of the same job: i6_core's MultiPath is built that way."""
    # A lookahead, because the setup itself may lie below a folder that is called work.
    pattern = re.compile(rf"(?={re.escape(gs.WORK_DIR)}/(\S+?)/{re.escape(gs.JOB_OUTPUT)}/)")
    named = {job_id for text in texts for job_id in pattern.findall(text) if job_id in known_ids}
    if lost := named - {creator._sis_id() for creator in job._sis_creators()}:
        _notices.warn(
            "path as text",
            f"{type(job).__name__} takes an output of {min(lost)} as a string. That loses the dependency, and ties "
            "the id to an absolute path. Pass the path itself, not str() or get_path() of it.",
        )


def check_picklable(job: Job, functions: list[FunctionType]) -> None:
    """Only a warning here: the job may be finished already, and then is never saved."""
    for function in functions:
        try:
            pickle.dumps(function)
        except (pickle.PicklingError, AttributeError):
            _notices.warn(
                "unpicklable",
                f"{type(job).__name__} holds {function.__qualname__}, which cannot be pickled for a worker. "
                "Define the function at the top level of a recipe module.",
            )
            return
