"""Writes a job into its folder, from where a worker picks it up."""

from __future__ import annotations

import pickle
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from sisyphus import global_settings as gs
from sisyphus.base import notices
from sisyphus.base.errors import UserTypeError
from sisyphus.identity import job_arguments
from sisyphus.model import frozen_code
from sisyphus.store import argument_records, literals
from sisyphus.store.job_folder import LAUNCHED, folder_of

if TYPE_CHECKING:
    from sisyphus.job import Job

LAUNCH_ORIGIN = "sis launch"


def set_up(job: Job) -> None:
    if frozen_code.has_outgrown_its_snapshot(job) and gs.JOB_SAVE in folder_of(job).names():
        return
    creators = {path.creator for path in job._sis_inputs if path.creator is not None}
    with notices.silenced():
        info = "".join(line + "\n" for line in info_lines(job))
    folder_of(job).set_up(
        _saved(job),
        info,
        argument_record(job),
        folders=[path.get_path() for path in job._sis_output_dirs],
        inputs={creator._sis_id(): folder_of(creator).path for creator in creators},
    )


def argument_record(job: Job) -> dict[str, Any]:
    return argument_records.record(job._sis_id(), {**job._sis_kwargs, **job._sis_dropped_kwargs})


def _saved(job: Job) -> bytes:
    try:
        return literals.pickled(job)
    except Exception as error:
        tasks = vars(job).pop("_sis_task_cache", None)
        if tasks is None:
            raise _explained(job, error) from None
    try:  # only a task's args may be at fault, and a worker can list the tasks itself
        return _saved(job)
    finally:
        job._sis_task_cache = tasks


def _explained(job: Job, error: Exception) -> UserTypeError:
    attributes = {f"attribute {name}": value for name, value in vars(job).items() if not name.startswith("_sis_")}
    suspects = job_arguments.as_arguments(job._sis_kwargs) | attributes
    cause = job_arguments.blame(type(job), suspects, "pickled for the worker", pickle.dumps)
    return UserTypeError(
        f"{job._sis_origin}: {cause or f'{type(job).__name__} cannot be pickled for the worker: {error}'}\n"
        "A job may hold only what pickle can save: define functions and classes at the top level of a module."
    )


def info_lines(job: Job) -> Iterator[str]:
    yield from (f"TAG: {tag}" for tag in sorted(job.tags))
    yield from sorted(f"INPUT: {path.get_path()}" for path in job._sis_inputs)
    yield from (f"PARAMETER: {name}: {argument_text(value)}" for name, value in sorted(job._sis_kwargs.items()))
    yield from (f"ALIAS: {alias}" for alias in sorted(job._sis_aliases or ()))
    if gs.JOB_ADD_STACKTRACE_WITH_DEPTH:
        for frames in job._sis_stacktrace:
            yield "STACKTRACE:\n" + "".join(traceback.format_list(frames)).rstrip("\n")
    if job._sis_origin == LAUNCH_ORIGIN:
        yield LAUNCHED


def argument_text(value: Any, convert: Callable[[Any], str] = str) -> str:
    try:
        return convert(value)
    except Exception:  # a delayed value that only the running job can resolve
        if isinstance(value, list):
            return f"[{', '.join(argument_text(item, repr) for item in value)}]"
        return f"<{type(value).__qualname__}>"


def expected_by_the_original() -> dict[str, Any]:
    """The attributes that the original wants in a saved job, so that a lab can go back."""
    return {
        "_sis_aliases": None,
        "_sis_tags": set(),
        "_sis_vis_name": None,
        "_sis_output_dirs": set(),
        "_sis_keep_value": None,
        "_sis_hold_job": False,
        "_sis_quiet": False,
        "_sis_task_rqmt_overwrite": {},
        "_sis_is_finished": False,
        "_sis_finished_recent_check_time": None,
        "_sis_setup_since_restart": False,
        "_sis_needed_for_which_targets": set(),
        "_sis_stacktrace": [],
    }
