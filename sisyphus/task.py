"""One step of a job, and the ids into which its arguments are split."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from sisyphus import global_settings as gs
from sisyphus.base import notices, units
from sisyphus.base.errors import BadValue, UserAttributeError, user_line
from sisyphus.base.units import MOST_TASK_IDS, from_numpy
from sisyphus.store.job_folder import folder_of
from sisyphus.store.records import Policy, RecoveryRules, Rqmt
from sisyphus.store.task_files import TaskFiles

if TYPE_CHECKING:
    from sisyphus.job import Job

__all__ = ["Task"]


class Task:
    """Calls the job's method `start`, once for each element of `args`."""

    _job: Job
    _origin = ""
    # Set by library jobs:
    _needs: Collection[str] = ()  # of an engine's capabilities
    _own_policy: Policy | None = None

    def __init__(
        self,
        start: str,
        resume: str | None = None,
        rqmt: Rqmt | None = None,
        args: Iterable[Any] | None = None,
        mini_task: bool = False,
        update_rqmt: Callable[..., Rqmt] | None = None,
        parallel: int = 0,
        tries: int = 1,
        continuable: bool = False,
    ) -> None:
        self._start = start
        self._resume = resume
        self._rqmt = dict(rqmt or {})
        if mini_task:
            self._rqmt["engine"] = "short"
        self._update_rqmt = update_rqmt
        self._args: list[Any] = [[]] if args is None else list(itertools.islice(args, MOST_TASK_IDS + 1))
        if len(self._args) > MOST_TASK_IDS:
            raise BadValue(f"Task {start!r} has more than {MOST_TASK_IDS} args. Let each call do more of the work.")
        parallel = from_numpy(parallel)
        if isinstance(parallel, int) and not 0 <= parallel <= MOST_TASK_IDS:
            raise BadValue(f"Task {start!r} has parallel={parallel}. Give a number of ids up to {MOST_TASK_IDS}.")
        self._parallel = parallel or len(self._args)
        self.mini_task = mini_task
        self.tries = tries
        self.continuable = continuable
        self._origin = user_line()

    def __repr__(self) -> str:
        return f"<Task {self.task_name() if '_job' in vars(self) else self._start}>"

    def __sis_state__(self) -> dict[str, Any]:
        """The original's attributes and no others: a line number must not reach a job id."""
        state = {name: value for name, value in vars(self).items() if name != "_origin"}
        if self._own_policy is not None:
            state["_own_policy"] = _as_first_released(self._own_policy)
        caches: dict[str, Any] = {"_state_cache": {}, "_state_cache_time": {}, "last_state": None}
        return state | caches | {"_update_rqmt": self._update_rqmt or gs.update_engine_rqmt}

    def __getstate__(self) -> dict[str, Any]:
        # The hook may be a lambda, and no worker needs it.
        return self.__sis_state__() | vars(self) | {"_origin": self._origin, "_update_rqmt": None}

    def name(self) -> str:
        return self._start

    def task_ids(self) -> list[int]:
        return list(range(1, self._parallel + 1))

    def resumeable(self) -> bool:
        return self._resume is not None

    def rqmt(self) -> Rqmt:
        """The task's own requirements, with `mem` in gigabytes and `time` in hours."""
        try:
            return units.normalised(self._rqmt)
        except BadValue as error:
            raise BadValue(f"{self._origin}: task {self._start!r}: {error}") from None

    # The rest needs a task that is bound to its job.

    def task_name(self) -> str:
        return f"{self._job._sis_id()}.{self._start}"

    def path(self, path_type: str | None = None, task_id: int | None = None) -> str:
        if path_type in (None, gs.JOB_WORK_DIR, gs.JOB_SAVE, gs.JOB_LOG_ENGINE):
            return self._job._sis_path(path_type, task_id)
        return self._job._sis_path(f"{path_type}.{self._start}", task_id)

    def get_process_logging_path(self, task_id: int) -> str:
        return files_of(self, task_id).path(gs.PLOGGING_FILE)

    def _has_file(self, kind: str, task_id: int | Iterable[int] | None) -> list[bool]:
        task_id = from_numpy(task_id)
        task_ids = self.task_ids() if task_id is None else [task_id] if isinstance(task_id, int) else task_id
        listed = folder_of(self._job).names()
        return [files_of(self, one).name(kind) in listed for one in task_ids]

    def finished(self, task_id: int | Iterable[int] | None = None) -> bool:
        """Whether the id, or every id, is finished."""
        return all(self._has_file(gs.STATE_FINISHED, task_id))

    def error(self, task_id: int | Iterable[int] | None = None) -> bool:
        """Whether the id, or any id, has failed."""
        return any(self._has_file(gs.STATE_ERROR, task_id))

    def started(self, task_id: int | Iterable[int] | None = None) -> bool:
        return any(self._has_file(gs.JOB_LOG, task_id))

    def state(self, engine: Any, task_id: int | None = None) -> str:
        from sisyphus.views.states import task_state

        return task_state(self, engine, task_id)

    def get_worker_call(self, task_id: int | None = None) -> list[str]:
        return worker_call_of(self, task_id)


def _as_first_released(policy: Policy) -> Policy:
    """Only to be hashed. It lacks the later fields, which would change the id of a job that takes such a task."""
    if (rules := policy.recovery) is not None:
        rules = rules._replace(after=rules.after + 0)  # a plain number: the default is of a subclass
        rules = tuple.__new__(RecoveryRules, rules[: RecoveryRules._fields.index("standby")])
    return tuple.__new__(Policy, policy._replace(recovery=rules)[: Policy._fields.index("sizes")])


# What the core needs of a task. Its attributes keep the original's names, which saved jobs and ids hold.


def worker_call_of(task: Task, task_id: int | None = None, options: Sequence[str] = ()) -> list[str]:
    command = gs.SIS_COMMAND.split() if isinstance(gs.SIS_COMMAND, str) else list(gs.SIS_COMMAND)
    call = [*command, gs.CMD_WORKER, *options, os.path.relpath(folder_of(task._job).path, gs.BASE_DIR), task._start]
    if task_id is not None:
        call.append(str(task_id))
    wrapper = task._job._sis_worker_wrapper or gs.worker_wrapper
    wrapped = wrapper(task._job, task._start, call)
    if not isinstance(wrapped, list | tuple):
        raise BadValue(f"worker_wrapper returned {wrapped!r}. It must return the command as a list of strings.")
    return [str(word) for word in wrapped]


def bind(task: Task, job: Job) -> None:
    if getattr(job.tasks, "__module__", "").startswith("sisyphus."):
        task._origin = job._sis_origin  # the user's line is the one that constructed the job
    for method in (task._start, task._resume):
        if method is not None and not (isinstance(method, str) and hasattr(job, method)):
            raise UserAttributeError(
                f"{task._origin}: a task names the method {method!r}, which {type(job).__name__} does not have. "
                "Define it, or give the name of an existing method as a string."
            )
    if task._resume not in (None, task._start):
        notices.warn(
            "resume method",
            f"resume={task._resume!r} is never called: an interrupted task runs {task._start!r} again. "
            f"Make {task._start!r} continue where it stopped, and write resume={task._start!r}.",
            task._origin,
        )
    task._job = job
    overwrite = job._sis_task_rqmt_overwrite.get(task._start)
    if overwrite is not None:
        rqmt, replace = overwrite
        task._rqmt = dict(rqmt) if replace else task._rqmt | rqmt


def calls_of(task: Task, task_id: int) -> list[list[Any]]:
    """The argument lists of one id: a consecutive slice, the first ids taking one more."""
    size, surplus = divmod(len(task._args), task._parallel)
    first, end = (ids * size + min(ids, surplus) for ids in (task_id - 1, task_id))
    return [list(args) if isinstance(args, list | tuple) else [args] for args in task._args[first:end]]


def id_count(task: Task) -> int:
    return task._parallel


def policy_of(task: Task) -> Policy:
    resubmissions = from_numpy(gs.MAX_SUBMIT_RETRIES)
    if task._own_policy is not None:
        return task._own_policy._replace(max_resubmissions=resubmissions)
    return Policy(task.resumeable(), from_numpy(task.tries), resubmissions, from_numpy(task.continuable))


def files_of(task: Task, task_id: int) -> TaskFiles:
    return folder_of(task._job).task(task._start, task_id)


def job_of(task: Task) -> Job:
    return task._job


def origin_of(task: Task) -> str:
    """The file and line that made it."""
    return task._origin


def typed_rqmt(task: Task) -> Rqmt:
    """Its own requirements, in the units that the user wrote."""
    return task._rqmt


def rqmt_hook_of(task: Task) -> Callable[..., Rqmt]:
    return task._update_rqmt or gs.update_engine_rqmt


def needs_of(task: Task) -> Collection[str]:
    """The capabilities that its engine must have."""
    return task._needs


def with_policy(task: Task, policy: Policy | None, needs: Collection[str]) -> Task:
    """For library jobs, which decide more about their tasks than the constructor takes."""
    task._needs, task._own_policy = needs, policy
    return task


def set_pause(task: Task, step: int | None) -> Task:
    """A training pauses at the step beyond which nothing needs it. Other tasks have no steps."""
    if task._own_policy is not None and task._own_policy.pause_at != step:
        task._own_policy = task._own_policy._replace(pause_at=step)
    return task


def twin_of(task: Task) -> Task:
    """Unlike copy.copy, it keeps the hook."""
    twin = object.__new__(type(task))
    vars(twin).update(vars(task))
    return twin


def recorded_task(job: Job, name: str, task_id: int) -> Task:
    """One that is known only from its job's folder. Unless an intent tells, it may well be submitted again."""
    task = Task(name, resume=name)
    task._job = job
    intent = files_of(task, task_id).history().last_intent
    task._own_policy = None if intent is None else intent.policy
    return task
