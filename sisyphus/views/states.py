"""The states of tasks and jobs, found without changing anything."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from sisyphus import global_constants as s
from sisyphus.engine import EngineBase, process_engine
from sisyphus.graph import SISGraph
from sisyphus.job import Job
from sisyphus.job_path import AbstractPath
from sisyphus.manager.observer import Observer
from sisyphus.manager.scheduler import combined_state
from sisyphus.model.job_progress import is_held
from sisyphus.task import Task


def task_state(task: Task, engine: EngineBase | None, task_id: int | None = None) -> str:
    observer = Observer(engine or process_engine(), read_only=True)
    statuses = observer.statuses(task, task.task_ids() if task_id is None else [task_id])
    return combined_state(Counter(status.state for status in statuses.values()))


def job_state(job: Job, engine: EngineBase | None) -> str:
    if job._sis_finished():
        return s.STATE_FINISHED
    if not job._sis_runnable():
        return s.STATE_WAITING
    if is_held(job):
        return s.STATE_HOLD
    if not job._sis_setup():
        return s.STATE_RUNNABLE
    states = (task_state(task, engine) for task in job._sis_tasks())
    return next((state for state in states if state != s.STATE_FINISHED), s.STATE_FINISHED)


def path_state(path: AbstractPath) -> str:
    """Of an input that no job makes."""
    return s.STATE_INPUT_PATH if path.available() else s.STATE_INPUT_MISSING


def jobs_by_state(
    graph: SISGraph, roots: Iterable[Job] | None, engine: EngineBase | None, skip_finished: bool
) -> dict[str, set[Any]]:
    """Jobs behind a finished one are not visited."""
    found: defaultdict[str, set[Any]] = defaultdict(set)

    def visit(job: Job) -> bool:
        state = job_state(job, engine)
        if state != s.STATE_FINISHED or not skip_finished:
            found[state].add(job)
        if state == s.STATE_FINISHED:
            return False
        for path in job._sis_inputs:
            if path.creator is None:
                found[path_state(path)].add(path.get_path())
        return True

    graph.for_all_nodes(visit, roots)
    return found
