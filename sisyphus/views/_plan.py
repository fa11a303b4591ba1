"""What a manager would submit, worked out as it would, but without writing anything."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sisyphus import _containers, _notices
from sisyphus import global_constants as s
from sisyphus._errors import describe_exception
from sisyphus._job_progress import bound_tasks
from sisyphus._path_search import find_paths
from sisyphus.engine import EngineBase, _with_engine_key
from sisyphus.job import Job
from sisyphus.job_path import Variable
from sisyphus.jobs import TrainingJob, _arguments
from sisyphus.manager._driver import is_held
from sisyphus.manager._outbox import Batch
from sisyphus.manager._scheduler import TO_SUBMIT
from sisyphus.manager._submitter import _plan
from sisyphus.store._records import Rqmt
from sisyphus.store._task_files import History
from sisyphus.task import Task
from sisyphus.views._attempts import amount
from sisyphus.views._naming import Names
from sisyphus.views._overview import Overview


class Submission(NamedTuple):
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
    env: dict[str, str]
    command: Sequence[str]
    script: str | None
    program: list[str] | None


class Problem(NamedTuple):
    job: str
    name: str
    reason: str


class Plan(NamedTuple):
    submissions: list[Submission]
    gpu_hours: float
    refused: list[Problem]
    unknown: list[Problem]  # these cannot list their tasks before their inputs exist


def plan(overview: Overview, names: Names, jobs: Sequence[Job]) -> Plan:
    """Leaves out what is with an engine, failed or held, but not what waits for that."""
    submissions: list[Submission] = []
    refused: list[Problem] = []
    unknown: list[Problem] = []
    for job in jobs:
        status = overview.status(job)
        if status.broken:
            refused.append(Problem(job._sis_id(), names.short(job), status.broken))
        if status.broken or status.state == s.STATE_FINISHED or is_held(job):
            continue
        is_waiting, tasks = status.state == s.STATE_WAITING, None
        try:
            with _notices.silenced() if is_waiting else contextlib.nullcontext():
                tasks = bound_tasks(job) if is_waiting else job._sis_list_tasks()
            for task in tasks:
                task_ids = status.ids_in(*TO_SUBMIT) if task is status.task else task.task_ids()
                submissions += _submissions(overview.engine, task, task_ids, names.short(job), is_waiting)
        except Exception as error:
            problems = unknown if is_waiting and tasks is None else refused
            problems.append(Problem(job._sis_id(), names.short(job), describe_exception(error)))
    return Plan(submissions, sum(one.gpu_hours for one in submissions), refused, unknown)


def _submissions(
    engine: EngineBase, task: Task, task_ids: list[int], name: str, provisional: bool
) -> Iterator[Submission]:
    key, member = engine._sis_route(task._rqmt)
    for rqmt, ids in _by_requirements(member, task, task_ids):
        argv = _containers.worker_call(_with_engine_key(task.get_worker_call(), key), task, rqmt)
        preview = member._sis_preview(Batch(task, member, argv, rqmt, None, {}).call, ids, rqmt)
        nodes = member._sis_worker_count(rqmt)
        yield Submission(
            task._job._sis_id(),
            name,
            task.name(),
            ids,
            provisional,
            member._sis_kind,
            preview.place or (str(rqmt["partition"]) if rqmt.get("partition") else None),
            nodes,
            rqmt,
            len(ids) * nodes * amount(rqmt, "gpu") * amount(rqmt, "time"),
            _chosen_variables(task._job, preview.env),
            list(preview.command),
            preview.script or None,
            _program(task._job),
        )


def _by_requirements(engine: EngineBase, task: Task, task_ids: list[int]) -> list[tuple[Rqmt, list[int]]]:
    folder = task._job._sis_folder()
    histories = folder.histories(task.name(), task_ids) if folder.exists() else dict.fromkeys(task_ids, History())
    groups: dict[str, tuple[Rqmt, list[int]]] = {}
    fresh = None  # ids without a past all get the same
    for task_id, history in histories.items():
        if not history.finished:
            is_fresh = history == History()
            rqmt: Rqmt = fresh if is_fresh and fresh is not None else _plan(engine, task, task_id, history).final
            fresh = rqmt if is_fresh else fresh
            groups.setdefault(repr(rqmt), (rqmt, []))[1].append(task_id)
    return list(groups.values())


class _Unexpanded(dict[str, str]):
    """A variable that refers to another is expanded only where the task runs."""

    def __missing__(self, name: str) -> str:
        return f"${{{name}}}"


def _chosen_variables(job: Job, engine_env: Mapping[str, str]) -> dict[str, str]:
    """Those that the engine, the partition or the job sets. What is merely inherited may be secret."""
    environment = job._sis_environment
    values = environment.applied_to(_Unexpanded(), engine_env)
    chosen = {name: values[name] for name in sorted({*engine_env, *environment.names_set_by_job()})}
    own = job.env if isinstance(job, TrainingJob) else {}
    return chosen | {name: _foreseen(job, value) for name, value in own.items()}


def _program(job: Job) -> list[str] | None:
    """What the ranks of a training run, after the interpreter."""
    if not isinstance(job, TrainingJob):
        return None
    start = [job.script] if job.module is None else ["-m", job.module]
    return [_foreseen(job, word) for word in (*start, *_arguments.flattened(job.args))]


def _foreseen(job: Any, value: Any) -> str:
    known = {"OUT_DIR": job.out_dir.get_path(), "NODES": job.nodes, "PROCS_PER_NODE": job.procs_per_node}
    with contextlib.suppress(Exception), _arguments.placeholders(**known):
        if all(path.is_set() for path in find_paths(value) if isinstance(path, Variable)):
            return str(value)
    return "<known when it runs>"
