"""What calling a job class does: compute the id, then build the one object that has it."""

from __future__ import annotations

import copy
import functools
import operator
import re
import sys
import traceback
from typing import TYPE_CHECKING, Any

from sisyphus import global_settings as gs
from sisyphus import hash as encoding
from sisyphus.base.errors import BadValue, user_line
from sisyphus.identity import hidden_state, job_arguments
from sisyphus.identity.argument_copy import ArgumentCopy
from sisyphus.identity.object_state import SCALARS, Unhashable
from sisyphus.identity.path_search import PathSearch, find_paths
from sisyphus.model import environment
from sisyphus.model.traits import traits_of

if TYPE_CHECKING:
    from sisyphus.job import Job

created_jobs: dict[str, Job] = {}

_NOTHING = PathSearch()
_TAGS = operator.attrgetter("tags")
_HASH = re.compile(r"[0-9A-Za-z._/-]*")


def get_or_create(cls: type[Job], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Job:
    tags = kwargs.pop("sis_tags", None)
    tags = None if tags is None else job_arguments.checked_tags(tags)
    arguments = job_arguments.bind(cls, args, kwargs)
    complete = arguments.copy()  # hash() may delete from the dict that it is given
    module = cls.__module__.removeprefix(f"{gs.RECIPE_PREFIX}.").replace(".", "/")
    job_id, partly_seen = _hash_for_id(cls, arguments, f"{module}/{cls.__name__}.")
    hidden = hidden_state.find(complete, partly_seen) if partly_seen else None
    job = created_jobs.get(job_id)
    if job is None:
        job = created_jobs[job_id] = _create(cls, job_id, args, kwargs, arguments, complete, tags)
        if hidden:
            job._sis_hidden_state = {**job._sis_hidden_state, **hidden}
    else:
        traits_of(job).constructed_again(complete)
        if hidden:
            job_arguments.check_hidden_state(job, hidden)
        if partly_seen:
            job_arguments.check_namesakes(job, arguments, partly_seen)
    if gs.JOB_ADD_STACKTRACE_WITH_DEPTH:
        _note_stack(job)
    return job


def _hash_for_id(cls: type[Job], arguments: dict[str, Any], prefix: str) -> tuple[str, list[Any]]:
    """The id, and the values that went into it only in part."""
    partly_seen: list[Any] = []
    outer, encoding.partly_seen = encoding.partly_seen, partly_seen
    try:
        return prefix + cls._sis_hash_static(arguments), partly_seen
    except (Unhashable, RecursionError) as error:
        named = job_arguments.as_arguments(arguments)
        raise job_arguments.blame(cls, named, "hashed", encoding.sis_hash_helper) or error from None
    finally:
        encoding.partly_seen = outer


def checked_hash(cls: type[Job], text: Any) -> str:
    if not (isinstance(text, str) and _HASH.fullmatch(text)):
        raise BadValue(f"{cls.__name__}.hash() returned {text!r}. It must return a str of letters, digits and - . _ /")
    return text


def _create(
    cls: type[Job],
    job_id: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    arguments: dict[str, Any],
    complete: dict[str, Any],
    tags: set[str] | None,
) -> Job:
    copier = ArgumentCopy()
    try:
        copies = copier.of(arguments)
        copied_args = [value if type(value) in SCALARS else copier.of(value) for value in args]
        copied_kwargs = copier.of(kwargs) if kwargs else kwargs
    except Exception as error:
        raise (
            job_arguments.blame(cls, job_arguments.as_arguments(complete), "copied", copy.deepcopy) or error
        ) from None

    job = object.__new__(cls)
    job._sis_id_cache = job_id
    job._sis_origin = user_line(callers=2)
    job._sis_kwargs = copies
    job._sis_inputs = set()
    job._sis_outputs = {}
    job._sis_alias_prefixes = set()
    job._sis_environment = environment.from_settings()
    job._sis_worker_wrapper = gs.worker_wrapper
    if complete.keys() != copies.keys():
        dropped = {name: copier.memo.get(id(v), v) for name, v in complete.items() if name not in copies}
        job._sis_dropped_kwargs = dropped

    # This search is only for tags and mistakes, and the copy has shown whether the arguments' attributes hold any.
    # A __sis_state__() may bring a path from elsewhere, so that is not enough where tags name the job's folder.
    given = _NOTHING
    if copier.met_others or (tags is None and (gs.JOB_USE_TAGS_IN_PATH or any(map(_TAGS, copier.paths)))):
        try:
            given = PathSearch(copier.inert).add(copies.values())
        except Unhashable as error:
            raise _unsearchable(cls, job_arguments.as_arguments(copies)) or error from None
        tags = {tag for path in given.paths for tag in path.tags} if tags is None else tags
    if tags:
        job._sis_tags = tags

    ours = vars(job).copy()
    if gs.AUTO_SET_JOB_INIT_ATTRIBUTES:
        job.set_attrs(copies)
    job.__init__(*copied_args, **copied_kwargs)  # type: ignore[misc]

    attributes = [value for name, value in vars(job).items() if name not in ours and name[:5] != "_sis_"]
    try:
        held = PathSearch(copier.inert).add([*attributes, *copied_args, *copied_kwargs.values()])
    except Unhashable as error:
        named = {f"attribute {name}": value for name, value in vars(job).items() if name[:5] != "_sis_"}
        raise _unsearchable(cls, named | {"an argument": (copied_args, copied_kwargs)}) or error from None
    for path in held.paths:
        if path.creator is not job:
            job.add_input(path)
    if given.jobs:
        job_arguments.warn_of_job_as_argument(job, given.jobs[0])
    if texts := given.output_texts or copier.output_texts.intersection(held.output_texts):
        job_arguments.check_paths_as_text(job, texts, created_jobs)
    if held.nameless_functions:
        job_arguments.check_picklable(job, held.nameless_functions)
    return job


def _unsearchable(cls: type[Job], values: dict[str, Any]) -> Exception | None:
    return job_arguments.blame(cls, values, "searched for paths", find_paths)


def _note_stack(job: Job) -> None:
    stacks = vars(job).setdefault("_sis_stacktrace", [])
    if gs.JOB_ADD_STACKTRACE_MAX_COUNT is None or len(stacks) < gs.JOB_ADD_STACKTRACE_MAX_COUNT:
        callers = list(traceback.walk_stack(sys._getframe()))[3:]
        callers = callers[: int(min(gs.JOB_ADD_STACKTRACE_WITH_DEPTH, len(callers)))]
        stacks.append([_summary(one.f_code.co_filename, line, one.f_code.co_name) for one, line in reversed(callers)])


@functools.cache
def _summary(file: str, line: int, function: str) -> traceback.FrameSummary:
    """Jobs share most of their frames, and traceback.extract_stack would stat each frame's file for each job."""
    return traceback.FrameSummary(file, line, function)
