"""What a manager would submit, worked out as it would, but without writing anything."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from sisyphus import global_constants as s
from sisyphus.attempts.policy import TO_SUBMIT
from sisyphus.backend.requirements import Planned, plan_submission
from sisyphus.base import notices
from sisyphus.base.errors import describe_exception
from sisyphus.base.masking import masked, masked_command, masked_text
from sisyphus.engine import EngineBase
from sisyphus.job import Job
from sisyphus.model.job_progress import bound_tasks, is_held
from sisyphus.model.traits import PlannedGroup, traits_of
from sisyphus.store.job_folder import folder_of
from sisyphus.store.records import Rqmt
from sisyphus.store.task_files import History
from sisyphus.task import Task, files_of, job_of, policy_of
from sisyphus.views.attempts import amount
from sisyphus.views.pools import PlannedPool, planned_pools
from sisyphus.views.search import Names
from sisyphus.views.snapshot import Overview

_Places = dict[Hashable, str | None]


class PlannedSize(NamedTuple):
    nodes: int
    accumulation: Sequence[int]  # the value of each TrainingJob.accumulation


class PlannedSubmission(NamedTuple):
    """Ids of one task with equal requirements. The fields are keys of `sis plan --json`."""

    job: str
    name: str
    task: str
    task_ids: list[int]
    provisional: bool  # the job's inputs do not exist yet, and its tasks may depend on them
    engine: str
    partition: str | None
    nodes: int  # spares included
    rqmt: Rqmt
    gpu_hours: float
    env: Mapping[str, str] = MappingProxyType({})
    command: Sequence[str] = ()
    script: str | None = None
    program: list[str] | None = None
    groups: Sequence[PlannedGroup] = ()
    sizes: Sequence[PlannedSize] = ()  # on which an elastic task can run
    pause_at: int | None = None  # the step at which a training will pause


class Problem(NamedTuple):
    job: str
    name: str
    reason: str


class Plan(NamedTuple):
    submissions: list[PlannedSubmission]
    gpu_hours: float
    refused: list[Problem]
    unknown: list[Problem]  # these cannot list their tasks before their inputs exist
    pools: Sequence[PlannedPool] = ()


def plan(overview: Overview, names: Names, jobs: Sequence[Job], brief: bool = False) -> Plan:
    """Leaves out what is with an engine, failed, held or paused, but not what waits for that.

    With `brief`, of submissions that ask an engine for the same only the first has its variables and commands.
    """
    places: _Places = {}
    submissions: list[PlannedSubmission] = []
    refused: list[Problem] = []
    unknown: list[Problem] = []
    for job in jobs:
        status = overview.status(job)
        if status.broken:
            refused.append(Problem(job._sis_id(), names.short(job), status.broken))
        if status.broken or status.state in (s.STATE_FINISHED, s.STATE_PAUSED) or is_held(job):
            continue
        is_waiting, tasks = status.state == s.STATE_WAITING, None
        try:
            with notices.silenced() if is_waiting else contextlib.nullcontext():
                tasks = overview.tasks.get(job._sis_id()) or list(map(overview.as_needed, bound_tasks(job)))
            for task in tasks:
                task_ids = status.ids_in(*TO_SUBMIT) if task.name() == status.task else task.task_ids()
                submissions += _submissions(
                    overview.engine, task, task_ids, names.short(job), is_waiting, places if brief else {}
                )
        except Exception as error:
            problems = unknown if is_waiting and tasks is None else refused
            problems.append(Problem(job._sis_id(), names.short(job), describe_exception(error)))
    pools = planned_pools((one.engine, one.partition, one.rqmt, len(one.task_ids)) for one in submissions)
    return Plan(submissions, sum(one.gpu_hours for one in submissions), refused, unknown, pools)


def _submissions(
    engine: EngineBase, task: Task, task_ids: list[int], name: str, provisional: bool, places: _Places
) -> Iterator[PlannedSubmission]:
    job = job_of(task)
    for planned, ids in _by_requirements(engine, task, task_ids):
        backend, rqmt = planned.backend, planned.resources.as_dict()
        nodes, kind = planned.workers, (planned.key, repr(rqmt), len(ids))
        gpu_hours = len(ids) * nodes * amount(rqmt, "gpu") * amount(rqmt, "time")
        shown = masked({key: _without_secrets(value) for key, value in rqmt.items()})
        brief = PlannedSubmission(
            job._sis_id(), name, task.name(), ids, provisional, backend.kind, places.get(kind), nodes, shown, gpu_hours
        )._replace(pause_at=policy_of(task).pause_at)
        if kind in places:
            yield brief
            continue
        preview = backend.render(planned.submission(task, ids, task.get_worker_call()))
        places[kind] = preview.place or (str(rqmt["partition"]) if rqmt.get("partition") else None)
        yield brief._replace(
            partition=places[kind],
            env=chosen_variables(job, preview.env),
            command=masked_command(preview.command),
            script=masked_text(preview.script) or None,
            program=_without_secrets(traits_of(job).program()),
            groups=[
                group._replace(env=masked(group.env), command=masked_command(group.command))
                for group in traits_of(job).groups()
            ],
            sizes=_sizes(task, ids[0]),
        )


def _without_secrets(value: Any) -> Any:
    """A text or a list of words may be a command, as sbatch_args is."""
    if isinstance(value, list) and all(isinstance(word, str) for word in value):
        return masked_command(value)
    return masked_text(value) if isinstance(value, str) else value


def _sizes(task: Task, task_id: int) -> list[PlannedSize]:
    """Without those that its script has ruled out in an earlier run."""
    usable = files_of(task, task_id).usable_among(policy_of(task).sizes)
    return [PlannedSize(nodes, traits_of(job_of(task)).accumulation(nodes)) for nodes in usable]


def _by_requirements(engine: EngineBase, task: Task, task_ids: list[int]) -> list[tuple[Planned, list[int]]]:
    folder = folder_of(job_of(task))
    histories = folder.histories(task.name(), task_ids) if folder.exists() else dict.fromkeys(task_ids, History())
    groups: dict[str, tuple[Planned, list[int]]] = {}
    fresh: Planned | None = None  # ids without a past all get the same
    for task_id, history in histories.items():
        if not history.finished:
            is_fresh = history == History()
            planned = fresh if is_fresh and fresh is not None else plan_submission(engine, task, task_id, history)
            fresh = planned if is_fresh else fresh
            groups.setdefault(repr(planned.resources), (planned, []))[1].append(task_id)
    return list(groups.values())


class _Unexpanded(dict[str, str]):
    """A variable that refers to another is expanded only where the task runs."""

    def __missing__(self, name: str) -> str:
        return f"${{{name}}}"


def chosen_variables(job: Job, engine_env: Mapping[str, str]) -> dict[str, str]:
    """Those that the engine, the partition or the job sets. What is merely inherited may be secret."""
    environment = job._sis_environment
    values = environment.applied_to(_Unexpanded(), engine_env)
    chosen = {name: values[name] for name in sorted({*engine_env, *environment.names_set_by_job()})}
    return masked(chosen) | {name: values[name] for name in environment.passed} | masked(traits_of(job).variables())
