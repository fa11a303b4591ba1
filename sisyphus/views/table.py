"""A sweep as a table: one row per job, with what differs and what came of it."""

import functools
import os
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sisyphus.job import Job
from sisyphus.job_path import Variable
from sisyphus.model.job_parts import folder_of
from sisyphus.provenance.argument_trees import ABSENT, Tree, is_path, job_of, value_of, varying
from sisyphus.store import literals
from sisyphus.store.job_records import JobRecords
from sisyphus.views.access import passing_over_denial
from sisyphus.views.attempts import attempts
from sisyphus.views.job_arguments import JobArguments, class_of
from sisyphus.views.naming import Names
from sisyphus.views.overview import Overview

_FURTHEST_UPSTREAM = 20
_LARGEST_VARIABLE = 1 << 16


class Row(NamedTuple):
    """The fields are keys of `sis table --json`."""

    id: str
    name: str
    state: str
    arguments: dict[str, Any]
    variables: dict[str, Any]  # those that are set
    gpu_hours: float


def table(overview: Overview, names: Names, jobs: Sequence[Job]) -> list[Row]:
    by_class = defaultdict(list)
    for job in jobs:
        by_class[type(job)].append(job._sis_id())
    arguments: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for job_ids in by_class.values():
        for route, values in _columns(tuple(job_ids)):
            for job_id, value in zip(job_ids, values, strict=True):
                arguments[job_id] |= {} if value == ABSENT else {route: value_of(value)}
    return [
        Row(
            job._sis_id(),
            names.short(job),
            overview.state(job),
            arguments[job._sis_id()],
            dict(_variables(job)),
            _gpu_hours(job),
        )
        for job in jobs
    ]


def _gpu_hours(job: Job) -> float:
    with passing_over_denial(job._sis_id()):
        return sum(attempt.gpu_hours for attempt in attempts(JobRecords(folder_of(job).path)))
    return 0


def _columns(rows: tuple[str, ...]) -> Iterator[tuple[str, list[Tree]]]:
    """Where the inputs come from different jobs of one class, the columns are what differs between those."""
    load = functools.cache(JobArguments)
    queue: deque[tuple[tuple[str, ...], tuple[str, ...]]] = deque([(rows, ())])
    seen = {rows}
    while queue:
        job_ids, through = queue.popleft()
        for _, route, values in varying([load(job_id).trees or {} for job_id in job_ids]):
            sources = tuple(filter(None, map(job_of, values)))
            are_alike = len(sources) == len(values) and len(set(map(class_of, sources))) == 1
            same_output = len({value["name"] for value in values if is_path(value)}) <= 1
            if not (are_alike and same_output and len(through) < _FURTHEST_UPSTREAM and set(rows).isdisjoint(sources)):
                yield " > ".join((*through, route)), values
            elif sources not in seen:
                seen.add(sources)
                queue.append((sources, (*through, route)))


def _variables(job: Job) -> Iterator[tuple[str, Any]]:
    for variable in job._sis_outputs.values():
        with passing_over_denial(job._sis_id()):
            if isinstance(variable, Variable) and variable.is_set():
                yield variable.path, _value(variable)


def _value(variable: Variable) -> Any:
    try:
        size = os.path.getsize(variable.get_path())
        if size > _LARGEST_VARIABLE:
            return f"<{size} bytes>"
        return literals.read_variable(variable.get_path(), variable.pickle)
    except Exception as error:
        return f"<unreadable: {type(error).__name__}>"
