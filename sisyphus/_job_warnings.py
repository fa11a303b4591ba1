"""Likely mistakes in a job's arguments. The original accepts them all, so none is refused."""

from __future__ import annotations

import pickle
import re
from collections.abc import Container
from types import FunctionType
from typing import TYPE_CHECKING, Any

from sisyphus import _job_arguments, _notices
from sisyphus import global_settings as gs
from sisyphus import hash as encoding

if TYPE_CHECKING:
    from sisyphus._hidden_state import HiddenState
    from sisyphus.job import Job


def check_hidden_state(job: Job, hidden: HiddenState) -> None:
    """For a further construction of an existing job."""
    first = {route: entry[0] for route, entry in job._sis_hidden_state.items()}
    for route, (fingerprint, what, remedy) in hidden.items():
        # A new route to a known value is an argument that is not hashed, and only happens to hold the same.
        is_same = first[route] == fingerprint if route in first else fingerprint in first.values()
        if not is_same:
            _warn_of_shared_job(job, route, what, remedy)
            return


def check_namesakes(job: Job, arguments: dict[str, Any], met: list[Any]) -> None:
    """Likewise. Moving a class keeps its ids on purpose, so this compares only within one run."""
    namesakes = {id(value) for value in met if type(value).__qualname__ in encoding._ambiguous_tags}
    if not namesakes:
        return
    first = dict(_job_arguments.locate(job._sis_kwargs, lambda one: type(one).__qualname__ in encoding._ambiguous_tags))
    for route, value in _job_arguments.locate(arguments, lambda one: id(one) in namesakes):
        kind, earlier = type(value), type(first.get(route, value))
        if kind.__qualname__ == earlier.__qualname__ and kind.__module__ != earlier.__module__:
            what = f"whether its {kind.__qualname__} is that of {earlier.__module__} or of {kind.__module__}"
            _warn_of_shared_job(job, route, what, "Rename one of the two classes.")
            return


def _warn_of_shared_job(job: Job, route: str, what: str, remedy: str) -> None:
    _notices.warn(
        "hidden state",
        f"different arguments map to the same job {job._sis_id()}: argument {route} differs from that at "
        f"{job._sis_origin}, but the id does not cover {what}. The first job is reused. {remedy}",
    )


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
