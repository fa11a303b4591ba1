"""Gathers from files and engines the facts that decide a job's state, without changing anything."""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from sisyphus import global_constants as s
from sisyphus import global_settings as gs
from sisyphus.attempts.policy import TO_SUBMIT, Status, decide
from sisyphus.base import notices
from sisyphus.base.errors import describe_denial, describe_exception, is_denial
from sisyphus.base.settings_files import DEFAULT_LIMITS_HOOK
from sisyphus.engine import EngineBase, process_engine
from sisyphus.graph import SISGraph
from sisyphus.graph import graph as loaded_graph
from sisyphus.job import Job, created_jobs
from sisyphus.job_path import AbstractPath
from sisyphus.manager.needs import must_be_on_disk, was_never_written, why_missing
from sisyphus.manager.scheduler import JobFacts, JobStatus, Steps, combined_state, further, job_status
from sisyphus.model.job_progress import bound_tasks, completed_fraction_of, follows_creator, is_held, job_info, tasks_of
from sisyphus.model.traits import EarlyPath, horizon_of
from sisyphus.store.job_folder import folder_of
from sisyphus.store.job_records import JobRecords
from sisyphus.store.records import Rqmt, Step
from sisyphus.store.task_files import History
from sisyphus.task import Task, files_of, job_of, needs_of, policy_of, recorded_task, set_pause, twin_of
from sisyphus.views.outline import Restored

if TYPE_CHECKING:
    from sisyphus.manager.driver import Driver

_FINISHED = job_status(JobFacts(finished=True), ())


class StateReader:
    """It looks at each job on demand, and once. A mistake in one job's code is that job's `error`."""

    def __init__(self, engine: EngineBase | None, graph: SISGraph = loaded_graph) -> None:
        """None stands for that of settings.py."""
        self.statuses: dict[str, JobStatus] = {}
        self.tasks: dict[str, list[Task]] = {}  # of the jobs whose inputs exist
        self.surveyed: Callable[[str], bool | None] = lambda job_id: None  # whether it was seen to be finished
        self._engine = engine
        self._needy_graph = graph
        self._finished: dict[str, bool] = {}
        self._accepted: set[tuple[object, ...]] = set()
        self._open_inputs: dict[str, list[AbstractPath]] = {}

    @property
    def engine(self) -> EngineBase:
        return self._engine or process_engine()

    def update(self, job: Job) -> str:
        """Lets a dynamic job add its inputs. Returns what it raised instead, if anything."""
        try:
            if job._sis_update_possible():
                job._sis_runnable()
        except Exception as error:
            self.statuses[job._sis_id()] = _FINISHED if _has_marker(job) else broken_by(error)
            return describe_exception(error)
        return ""

    def is_finished(self, job: Job) -> bool:
        job_id = job._sis_id()
        if job_id not in self._finished:
            if (seen := self.surveyed(job_id)) is not None:
                self._finished[job_id] = job._sis_is_finished = seen
                return seen
            try:
                self._finished[job_id] = job._sis_finished()
            except Exception as error:
                self._finished[job_id], self.statuses[job_id] = False, broken_by(error)
        return self._finished[job_id]

    def is_closed(self, job: Job) -> bool:
        """Whether we may not even see if it is finished. Unlike `state`, this asks no engine."""
        known = None if self.is_finished(job) else self.statuses.get(job._sis_id())
        return known is not None and known.state == s.STATE_INACCESSIBLE

    def is_available(self, path: AbstractPath) -> bool:
        if path.creator is not None and follows_creator(path):
            return self.is_finished(real(path.creator))
        try:
            return path.available()
        except Exception as error:
            notices.warn("availability", f"testing whether it is available failed: {error!r}", path.rel_path())
            return False

    def open_inputs(self, job: Job) -> list[AbstractPath]:
        """What it waits for."""
        return self._open_inputs[job._sis_id()] if self.state(job) == s.STATE_WAITING else []

    def awaited(self, job: Job) -> list[Job]:
        """The unfinished jobs that it waits for directly."""
        return [creator for creator in creators_of(self.open_inputs(job)) if not self.is_finished(creator)]

    def is_missing(self, open_path: AbstractPath) -> bool:
        """Whether no job is going to make a path that is waited for."""
        if isinstance(open_path, EarlyPath) and open_path.creator is not None:
            self.is_finished(real(open_path.creator))  # which the path asks of the job
            return why_missing(open_path) is not None
        return open_path.creator is None or self.is_finished(real(open_path.creator))

    def state(self, job: Job) -> str:
        return self.status(job).state

    def status(self, job: Job) -> JobStatus:
        if self.is_finished(job):
            return _FINISHED
        if (job_id := job._sis_id()) not in self.statuses:
            facts = JobFacts()
            try:
                self._gather(job, facts)
            except Exception as error:
                facts.broken, facts.denied = describe_exception(error), is_denial(error)
            status = job_status(facts, [task.name() for task in self.tasks.get(job_id, ())])
            is_waiting = status.state == s.STATE_WAITING
            self.statuses[job_id] = status._replace(open_inputs=self._open_inputs[job_id]) if is_waiting else status
        return self.statuses[job_id]

    def _gather(self, job: Job, facts: JobFacts) -> None:
        """In the order in which a manager finds them out. What was found before an exception stays."""
        waited_for = self._open_inputs[job._sis_id()] = []
        if not all(map(self.is_available, job._sis_inputs)):
            waited_for += sorted(path for path in inputs_of(job) if not self.is_available(path))
            return
        folder = folder_of(job)
        listed = folder.names()
        if gs.TASK_INPUTS_MUST_BE_AVAILABLE and not folder.was_submitted(listed):
            waited_for += sorted(path for path in job._sis_inputs if must_be_on_disk(path) and was_never_written(path))
        facts.ready, facts.held = not waited_for, is_held(job)
        if waited_for or (facts.held and not listed):
            return
        # A job keeps its tasks only once it is set up.
        own = tasks_of(job) if listed or isinstance(job, Restored) else bound_tasks(job)
        tasks = self.tasks[job._sis_id()] = list(map(self.as_needed, own))
        rqmts = [task.rqmt() for task in tasks]
        if not listed:
            kind = type(job), tasks[0].name(), repr((rqmts[0], self._by_hook(tasks[0]), needs_of(tasks[0])))
            if kind not in self._accepted:  # of a sweep's new jobs, one asks for all
                self._check_submission(tasks[0])
                self._accepted.add(kind)
            return
        id_counts = [len(task.task_ids()) for task in tasks]
        for index, task in enumerate(tasks):
            steps = Steps(id_counts, index)
            for task_id, status in _observe(task, self.engine, task.task_ids()).items():
                steps.set(task_id, status)
            if combined_state(steps.counts) != s.STATE_FINISHED:
                facts.steps = steps
                if any(steps.counts[state] for state in TO_SUBMIT) and not facts.held:
                    self._check_submission(task)
                return
        facts.finished = True

    def as_needed(self, task: Task) -> Task:
        """With the pause that a manager would give it. If nothing needs it, with the one that it last had."""
        if policy_of(task).checkpoints is None:
            return task
        if (job_id := job_of(task)._sis_id()) in self._horizons:
            return set_pause(twin_of(task), self._horizons[job_id])
        intent = files_of(task, 1).history().last_intent
        return set_pause(twin_of(task), None if intent is None else intent.policy.pause_at)

    @functools.cached_property
    def _horizons(self) -> dict[str, int | None]:
        """By id, of the jobs that a manager would look at."""
        found: dict[str, int | None] = {}
        paths = [path for target in list(self._needy_graph.targets) for path in target.required_full_list]
        while paths:
            if (creator := (path := paths.pop()).creator) is None:
                continue
            if (job_id := creator._sis_id()) not in found and not self.is_finished(job := real(creator)):
                self.update(job)
                paths += job._sis_inputs
            found[job_id] = further(found.get(job_id, 0), horizon_of(path))
        return found

    def _by_hook(self, task: Task) -> Rqmt | None:
        """What the user's check_engine_limits, if any, makes of it. That may go by anything in the job."""
        if gs.check_engine_limits is DEFAULT_LIMITS_HOOK or not task.task_ids():
            return None
        from sisyphus.backend.requirements import requirements

        return requirements(self.engine, task, task.task_ids()[0], History(), update=False).final

    def _check_submission(self, task: Task) -> None:
        """Raises what would keep a manager from submitting it.

        As for a first attempt: a later one would run `update_rqmt`, and ask the scheduler how the last has ended.
        """
        from sisyphus.backend.requirements import CannotPlace, plan_submission

        for task_id in task.task_ids()[:1]:
            with contextlib.suppress(CannotPlace):  # no answer is not "no"
                plan_submission(self.engine, task, task_id, History())


def known_status(driver: "Driver", job_id: str) -> JobStatus:
    """As a manager knows it. Any thread may ask."""
    if job_id not in driver.scheduler.jobs:
        return JobStatus(s.STATE_WAITING)
    status = driver.agenda.status(job_id)
    if status.state != s.STATE_WAITING:
        return status
    return status._replace(open_inputs=list(filter(driver.needs.is_open, inputs_of(driver.agenda.job(job_id)))))


def broken_by(error: Exception) -> JobStatus:
    return job_status(JobFacts(broken=describe_exception(error), denied=is_denial(error)), ())


def has_paused(job: Job) -> bool:
    """Whether a training has last ended with a pause. It asks no engine, and not whether anything needs more."""
    with contextlib.suppress(PermissionError):
        task = recorded_task(job, "run", 1)
        if policy_of(task).pause_at is not None and not (history := files_of(task, 1).history()).open_attempt:
            return decide(policy_of(task), history).step is Step.PAUSE
    return False


def with_hooks(job: Job, status: JobStatus) -> JobStatus:
    """Adds what a running job says about itself."""
    if not status.ids_in(s.STATE_RUNNING):
        return status
    return status._replace(info=job_info(job), fraction=completed_fraction_of(job))


def inputs_of(job: Job) -> list[AbstractPath]:
    """With those that an early path stands for."""
    paths = list(job._sis_inputs)
    gathered = [one for path in paths if isinstance(path, EarlyPath) for one in path.gathered()]
    return list({*paths, *gathered}) if gathered else paths


def real(job: Job) -> Job:
    """Recipes make stand-ins with a real job's id."""
    return job if isinstance(job, Restored) else created_jobs.get(job._sis_id(), job)


def creators_of(paths: Iterable[AbstractPath]) -> list[Job]:
    by_id = {path.creator._sis_id(): path.creator for path in paths if path.creator is not None}
    return [real(by_id[job_id]) for job_id in sorted(by_id)]


def _has_marker(job: Job) -> bool:
    with contextlib.suppress(PermissionError):  # its state will say so
        return folder_of(job).is_finished()
    return False


@contextlib.contextmanager
def passing_over_denial(job_id: str) -> Iterator[None]:
    """For a view of many jobs, which one closed folder must not spoil."""
    try:
        yield
    except PermissionError as error:
        notices.warn("inaccessible", f"its records are left out. {describe_denial(error)}", job_id)


def why_inaccessible(job: Job, to_write: bool = False) -> str | None:
    """None if all is well, and so for a job that has no folder yet."""
    try:
        JobRecords(folder_of(job).path).check_access(to_write)
    except PermissionError as error:
        return describe_denial(error)
    return None


# Behind Task.state() and SISGraph.get_jobs_by_status()


def task_state(task: Task, engine: EngineBase | None, task_id: int | None = None) -> str:
    task = StateReader(engine).as_needed(task)
    statuses = _observe(task, engine or process_engine(), task.task_ids() if task_id is None else [task_id])
    return combined_state(Counter(status.state for status in statuses.values()))


def _observe(task: Task, engine: EngineBase, task_ids: Iterable[int]) -> dict[int, Status]:
    from sisyphus.attempts.observer import Observer  # slow to import, and needed only for jobs under way

    return Observer(engine, read_only=True).statuses(task, task_ids)


def path_state(path: AbstractPath) -> str:
    """Of an input that no job makes."""
    return s.STATE_INPUT_PATH if path.available() else s.STATE_INPUT_MISSING


def jobs_by_state(
    graph: SISGraph, roots: Iterable[Job] | None, engine: EngineBase | None, skip_finished: bool
) -> dict[str, set[Any]]:
    """Jobs behind a finished one are not visited."""
    found: defaultdict[str, set[Any]] = defaultdict(set)
    reader = StateReader(engine, graph)

    def visit(job: Job) -> bool:
        state = reader.state(job)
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
