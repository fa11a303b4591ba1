"""A job's steps, and whether its files say that all are done."""

from __future__ import annotations

import contextlib
import difflib
import functools
import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING

from sisyphus.base import filesystem, notices
from sisyphus.base.errors import BadValue, UserError, source_line
from sisyphus.base.units import MOST_IN_A_COUNT
from sisyphus.job_path import AbstractPath, availability_hook, creators_of
from sisyphus.store.job_folder import folder_of
from sisyphus.task import Task, bind, origin_of, typed_rqmt

if TYPE_CHECKING:
    from sisyphus.job import Job

_OTHER_NAMES = {  # as in Slurm, submitit, Snakemake and Metaflow
    "cpu": ("cpus_per_task", "threads", "cores"),
    "gpu": ("gpus_per_node",),
    "mem": ("memory", "mem_gb", "mem_mb"),
    "time": ("timeout_min", "runtime"),
    "nodes": (),
    "python": ("conda", "venv"),
}


def tasks_of(job: Job) -> list[Task]:
    """For callers that know the inputs exist."""
    if job._sis_task_cache is None:
        job._sis_task_cache = bound_tasks(job)
    return job._sis_task_cache


def bound_tasks(job: Job) -> list[Task]:
    code = getattr(job.tasks, "__code__", None)
    where = job._sis_origin if code is None else source_line(code.co_filename, code.co_firstlineno)
    subject = f"{type(job).__name__}.tasks()"
    listed = job.tasks() or ()
    if not isinstance(listed, Iterable):
        raise BadValue(f'{where}: {subject} returns {listed!r}. It must yield tasks, as in: yield Task("run")')
    tasks = list(itertools.islice(listed, MOST_IN_A_COUNT + 1))
    if len(tasks) > MOST_IN_A_COUNT:
        raise BadValue(f"{where}: {subject} yields more than {MOST_IN_A_COUNT} tasks. Use one task with args.")
    if not tasks:
        raise BadValue(f'{where}: {subject} yields no task. Add at least one, as in: yield Task("run")')
    for task in tasks:
        if not isinstance(task, Task):
            raise BadValue(f'{where}: {subject} yields {task!r}. It must yield tasks, as in: yield Task("run")')
        bind(task, job)
        _warn_about_near_misses(task)
    names = [task.name() for task in tasks]
    if len(set(names)) < len(names):
        message = (
            f"{subject} yields two tasks of one name. They share their markers, so only the first runs. Rename one."
        )
        notices.warn("repeated task", message, where)
    return tasks


def _warn_about_near_misses(task: Task) -> None:
    """Any other key may be a site's own, which its hooks read."""
    rqmt = typed_rqmt(task)
    for typed in rqmt:
        if typed not in _OTHER_NAMES and (meant := _meant_by(str(typed))) and meant not in rqmt:
            message = f"no engine of ours reads rqmt[{typed!r}]. Did you mean {meant!r}?"
            notices.warn(f"requirement {typed}", message, origin_of(task))


@functools.cache
def _meant_by(key: str) -> str | None:
    close = difflib.get_close_matches(key.lower(), _OTHER_NAMES, n=1, cutoff=0.8)
    return next((meant for meant, names in _OTHER_NAMES.items() if key in names or meant in close), None)


def is_finished(job: Job) -> bool:
    """By its marker; or, if no manager was there to write one, by the markers of all its tasks."""
    # Listing a job's tasks needs its inputs, so unmarked ancestors are settled first. A stack spares recursion.
    stack = [(job, False)]
    seen = set()
    while stack:
        current, inputs_settled = stack.pop()
        if inputs_settled:
            ready = all(_is_available(path) for path in current._sis_inputs) and current._sis_runnable()
            current._sis_is_finished = ready and all(task.finished() for task in tasks_of(current))
        elif not current._sis_is_finished and current not in seen:
            seen.add(current)
            folder = folder_of(current)
            listed = folder.names()
            if folder.is_finished(listed):
                current._sis_is_finished = True
            elif folder.has_finished_tasks(listed):
                stack.append((current, True))
                stack += [(creator, False) for creator in creators_of(current)]
    return job._sis_is_finished


def check_inputs_still_finished(job: Job) -> None:
    """A manager remembers what it has seen finished, but the user may since have taken that back."""
    for creator in {path.creator for path in job._sis_inputs if path.creator is not None and follows_creator(path)}:
        folder = folder_of(creator)
        if creator._sis_is_finished and not folder.is_finished():
            filesystem.refresh(folder.path)
            if not folder.is_finished() and not all(task.finished() for task in tasks_of(creator)):
                raise UserError(
                    f"Its input {creator} was cleared or reopened after this manager saw it finished. "
                    "Restart the manager."
                )


def _is_available(path: AbstractPath) -> bool:
    return path.creator._sis_is_finished if path.creator is not None and follows_creator(path) else path.available()


def follows_creator(path: AbstractPath) -> bool:
    """Whether the path is available exactly when its creator is finished, so that nobody needs to ask."""
    if (
        path.creator is None
        or availability_hook(path) is not None
        or type(path).available is not AbstractPath.available
    ):
        return False
    return getattr(path.creator.path_available, "__module__", None) == "sisyphus.job"


def is_held(job: Job) -> bool:
    return job._sis_hold_job or folder_of(job).is_held()


def job_info(job: Job) -> str | None:
    try:
        with notices.silenced():
            info = job.info()
            return None if info is None else str(info)
    except Exception as error:
        return f"info() failed: {error}"


def completed_fraction_of(job: Job) -> float | None:
    with contextlib.suppress(Exception):
        fraction = job.completed_fraction()
        return None if fraction is None else float(fraction)
    return None
