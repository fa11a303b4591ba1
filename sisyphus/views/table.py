"""Compares the jobs of a sweep: the arguments that differ, their results, their metrics and their cost."""

import functools
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sisyphus import global_constants as s
from sisyphus.job import Job
from sisyphus.job_path import Variable
from sisyphus.model.traits import is_training, traits_of
from sisyphus.store import literals
from sisyphus.store.argument_records import ABSENT, Tree, is_path, job_of, value_of, varying, without_secrets
from sisyphus.store.job_folder import folder_of
from sisyphus.store.job_records import JobRecords
from sisyphus.views.attempts import attempts
from sisyphus.views.comparison import JobArguments
from sisyphus.views.metrics import metrics_of
from sisyphus.views.outline import NeedsConfig
from sisyphus.views.snapshot import RestoredOverview, Snapshot, class_of
from sisyphus.views.states import passing_over_denial, real
from sisyphus.views.trainings import cut_short_at, paused_at

_FURTHEST_UPSTREAM = 20
_LARGEST_VARIABLE = 1 << 16


class Spread(NamedTuple):
    std: float | None  # of a sample, so it takes two values
    n: int


class Row(NamedTuple):
    """The fields are keys of `sis table --json`."""

    id: str | None  # None for a mean
    name: str
    state: str
    arguments: dict[str, Any]
    variables: dict[str, Any]  # those that are set
    gpu_hours: float
    # Of the job if it is a training, and else of the one behind it:
    metrics: dict[str, float | None]
    metric_steps: dict[str, int | None]
    training: str | None
    training_gpu_hours: float | None
    paused_at: int | None
    cut_short_at: int | None
    # Of a mean:
    jobs: Sequence[str] = ()
    variable_spreads: Mapping[str, Spread] = {}
    metric_spreads: Mapping[str, Spread] = {}


def table(
    snapshot: Snapshot, name_of: Callable[[Job], str], jobs: Sequence[Job], metrics: Sequence[str] = ()
) -> list[Row]:
    arguments, trainings = _arguments(snapshot, jobs), _trainings(snapshot, jobs)
    points = metrics_of({job: snapshot.status(job).state == s.STATE_FINISHED for job in trainings.values()}, metrics)
    gpu_hours = functools.cache(_gpu_hours)

    def row(job: Job) -> Row:
        training = trainings.get(job)
        state = None if training is None else snapshot.status(training).state
        found = {} if training is None else points[training]
        return Row(
            job._sis_id(),
            name_of(job),
            snapshot.status(job).state,
            arguments[job._sis_id()],
            dict(_variables(job)),
            gpu_hours(job),
            metrics={typed: found[typed].value if typed in found else None for typed in metrics},
            metric_steps={typed: found[typed].step if typed in found else None for typed in metrics},
            training=None if training is None else training._sis_id(),
            training_gpu_hours=None if training is None else gpu_hours(training),
            paused_at=paused_at(training) if training and state == s.STATE_PAUSED else None,
            cut_short_at=cut_short_at(training) if training and state == s.STATE_FINISHED else None,
        )

    return list(map(row, jobs))


def _trainings(snapshot: Snapshot, jobs: Sequence[Job]) -> dict[Job, Job]:
    """A training's is itself. Another job's is the only one that it uses, directly or through other such jobs."""

    @functools.cache
    def sources(job: Job) -> list[Job]:
        chosen = [] if is_training(job) else traits_of(job).chosen()
        return snapshot.creators(job) if chosen is None else list(map(real, chosen))

    nearest: dict[Job, set[Job]] = {}
    for job in snapshot.reachable(jobs, sources):
        behind = (training for source in sources(job) for training in nearest.get(source, ()))
        nearest[job] = {job} if is_training(job) else set(behind)
    found = {job: nearest[job] for job in jobs if nearest.get(job)}
    shared = set.intersection(*found.values()) if found else set()  # such as a reference model
    chosen = {job: own if len(own) == 1 else own - shared for job, own in found.items()}
    return {job: next(iter(own)) for job, own in chosen.items() if len(own) == 1}


def _gpu_hours(job: Job) -> float:
    with passing_over_denial(job._sis_id()):
        return sum(attempt.gpu_hours for attempt in attempts(JobRecords(folder_of(job).path)))
    return 0


def _arguments(snapshot: Snapshot, jobs: Sequence[Job]) -> defaultdict[str, dict[str, Any]]:
    by_class = defaultdict(list)
    for job in jobs:
        by_class[type(job)].append(job._sis_id())
    arguments: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for job_ids in by_class.values():
        for route, values in _differences(snapshot, tuple(job_ids)):
            for job_id, value in zip(job_ids, values, strict=True):
                arguments[job_id] |= {} if value == ABSENT else {route: value_of(value)}
    return arguments


def _differences(snapshot: Snapshot, rows: tuple[str, ...]) -> Iterator[tuple[str, list[Tree]]]:
    """Where the inputs come from different jobs of one class, the columns are what differs between those."""
    load = functools.cache(functools.partial(_trees, snapshot))
    queue: deque[tuple[tuple[str, ...], tuple[str, ...]]] = deque([(rows, ())])
    seen = {rows}
    while queue:
        job_ids, through = queue.popleft()
        for _, route, values in varying(list(map(load, job_ids))):
            column, sources = " > ".join((*through, route)), tuple(filter(None, map(job_of, values)))
            are_alike = len(sources) == len(values) and len(set(map(class_of, sources))) == 1
            if not (are_alike and len(through) < _FURTHEST_UPSTREAM and set(rows).isdisjoint(sources)):
                yield column, values
                continue
            if len({value["name"] for value in values if is_path(value)}) > 1:  # as the checkpoints of several steps
                yield column, [repr(value["name"]) if is_path(value) else ABSENT for value in values]
            if sources not in seen:
                seen.add(sources)
                queue.append((sources, (*through, route)))


def _trees(snapshot: Snapshot, job_id: str) -> dict[str, Tree]:
    if job_id in snapshot.entries:
        trees = traits_of(snapshot.entries[job_id].job).arguments()
    elif isinstance(snapshot, RestoredOverview):
        raise NeedsConfig(f"the arguments of {job_id}")
    else:
        trees = JobArguments(job_id).trees or {}
    return {name: without_secrets(tree, name) for name, tree in trees.items()}


def _variables(job: Job) -> Iterator[tuple[str, Any]]:
    for variable in traits_of(job).result_variables():
        with passing_over_denial(job._sis_id()):
            if variable.is_set():
                yield variable.path, _value(variable)


def _value(variable: Variable) -> Any:
    try:
        size = os.path.getsize(variable.get_path())
        if size > _LARGEST_VARIABLE:
            return f"<{size} bytes>"
        return literals.read_variable(variable.get_path(), variable.pickle)
    except Exception as error:
        return f"<unreadable: {type(error).__name__}>"
