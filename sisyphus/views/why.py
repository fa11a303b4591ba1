"""Why a job is not done: the root causes, each with what would help."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from sisyphus import global_constants as s
from sisyphus import global_settings as gs
from sisyphus.attempts.policy import TO_SUBMIT
from sisyphus.base.errors import describe_denial
from sisyphus.job import Job
from sisyphus.job_path import AbstractPath, availability_hook
from sisyphus.manager.needs import describe_absence, why_missing
from sisyphus.manager.scheduler import FAILED
from sisyphus.model.traits import EarlyPath
from sisyphus.store.job_folder import HOLD, folder_of
from sisyphus.store.job_records import JobRecords, LogFile
from sisyphus.store.records import Cause
from sisyphus.store.task_files import TaskFiles
from sisyphus.views import job_logs
from sisyphus.views.attempts import AttemptRow, attempts
from sisyphus.views.blocking import blocking_of
from sisyphus.views.comparison import siblings
from sisyphus.views.goodput import Goodput, losses
from sisyphus.views.plan import plan
from sisyphus.views.search import Names
from sisyphus.views.snapshot import Overview, urgency
from sisyphus.views.states import real, why_inaccessible
from sisyphus.views.status import JobRow, job_row, with_blocking

_MOST_EXAMINED = 50  # further causes are only named


class RootCause(NamedTuple):
    """The fields are keys of `sis why --json`."""

    state: str
    job: JobRow | None = None
    path: str | None = None  # of a missing input
    reason: str | None = None
    task_id: int | None = None
    rank: int | None = None  # the first that failed
    log: str | None = None
    log_tail: Sequence[str] = ()
    attempts: Sequence[AttemptRow] = ()
    advice: str | None = None
    commands: Sequence[str] = ()
    goodput: Goodput | None = None  # of a training that has run


def training_of(job: Job) -> tuple[list[AttemptRow], Goodput | None]:
    """The attempts of its training, and where their time went. Nothing unless it has one that has run."""
    with contextlib.suppress(PermissionError):  # its state says so
        records = JobRecords(folder_of(job).path)
        for key in (key for key in records.task_ids() if key[1] == 1):  # a training is no array
            if any(one.intent and one.intent.policy.checkpoints is not None for one in records.attempts(*key)):
                rows = [row for row in attempts(records) if (row.task, row.task_id) == key]
                return rows, losses(records, rows).goodput
    return [], None


class Why:
    def __init__(self, overview: Overview, names: Names, command: Callable[..., str]) -> None:
        """`command` makes a command line of the words after `sis`."""
        self._overview = overview
        self._blocking = blocking_of(overview)
        self._names = names
        self._command = command
        self._manager = command("manager", "-r")

    def causes(self, job: Job) -> list[RootCause]:
        """The most urgent first. A job that waits for nothing is its own cause."""
        overview = self._overview
        upstream = overview.reachable([job], self._blocking.awaited)
        missing = {
            path.get_path(): (path, user)
            for user in upstream
            for path in overview.open_inputs(user)
            if overview.is_missing(path)
        }
        roots = [one for one in upstream if overview.state(one) != s.STATE_WAITING]
        roots.sort(key=lambda root: urgency(overview.state(root)))
        causes = [self._of_job(root, examine=index < _MOST_EXAMINED) for index, root in enumerate(roots)]
        causes += [self._of_path(*entry) for entry in missing.values()]
        return sorted(causes, key=lambda cause: urgency(cause.state))

    def is_new_version(self, job: Job) -> bool:
        """Whether `sis diff` has something to compare it with."""
        with contextlib.suppress(PermissionError):
            return not why_inaccessible(job) and not job._sis_setup() and bool(siblings(job))
        return False

    def _of_path(self, path: AbstractPath, user: Job) -> RootCause:
        cause = RootCause(s.STATE_INPUT_MISSING, path=path.get_path())
        needed_by = f"{self._names.short(user)}, constructed at {user._sis_origin}, needs it."
        if isinstance(path, EarlyPath):
            return cause._replace(reason=f"{why_missing(path)} {needed_by}")
        if availability_hook(path) is not None:
            return cause._replace(reason=f"Its `available` function says no. {needed_by}")
        if path.creator is None:
            advice = "Create it, or correct the path. Then:"
            return cause._replace(reason=f"It does not exist. {needed_by}", advice=advice, commands=[self._manager])
        name, is_there = self._names.short(real(path.creator)), os.path.exists(path.get_path())
        fault = "does not report it as available" if is_there else describe_absence(path.creator, path.path)
        return cause._replace(
            reason=f"{name} is finished, but {fault}. {needed_by}",
            advice="Correct that job if need be, and run it again:",
            commands=[self._command("retry", "--fresh", name), self._manager],
        )

    def _of_job(self, job: Job, examine: bool) -> RootCause:
        status, row = self._overview.status(job), job_row(self._overview, self._names, job)
        row = with_blocking(row, job, self._blocking)
        cause = RootCause(status.state, row, reason=status.broken or row.reason)
        if not examine or status.state == s.STATE_INACCESSIBLE:
            return cause
        try:
            return self._examined(cause, job, row)
        except PermissionError as error:
            return cause._replace(reason="\n".join(filter(None, [cause.reason, describe_denial(error)])))

    def _examined(self, cause: RootCause, job: Job, row: JobRow) -> RootCause:
        status = self._overview.status(job)
        if status.state in (*TO_SUBMIT, *FAILED) and (denial := why_inaccessible(job, to_write=True)):
            cause = cause._replace(reason="\n".join(filter(None, [cause.reason, denial])))
        # Unlike a state, a plan covers the later tasks, and what `update_rqmt` makes of an interrupted one.
        refused = plan(self._overview, self._names, [job]).refused if status.state in TO_SUBMIT else []
        if refused:
            cause = cause._replace(reason=refused[0].reason)
        if status.broken or refused:
            return cause._replace(advice="It cannot be submitted. Fix that, then:", commands=[self._manager])
        if status.state == s.STATE_HOLD and job._sis_hold_job:
            return cause._replace(advice="Remove job.hold() from the config, then:", commands=[self._manager])
        if status.state == s.STATE_HOLD:
            return cause._replace(advice=f"Delete {job._sis_path()}/{HOLD}, then:", commands=[self._manager])
        if status.task is not None:
            cause = self._with_history(cause, job, status.task, status.ids_in(status.state)[0])
        if status.state in TO_SUBMIT:
            return cause._replace(advice="It is ready. Unless a manager is running:", commands=[self._manager])
        if status.state == s.STATE_PAUSED:
            advice = (
                f"It has paused at step {row.paused_at}, and holds no nodes. A sweep continues it if it is among the "
                'best. To continue it anyway, add tk.register_output("model", job.out_dir) to the config, then:'
            )
            return cause._replace(advice=advice, commands=[self._manager])
        if status.state == s.STATE_RUNNING:
            return cause._replace(advice="To watch it:", commands=[self._command("logs", "-f", row.name)])
        if status.state == s.STATE_QUEUE_ERROR:
            commands = [self._command("stop", row.name), self._command("retry", row.name), self._manager]
            return cause._replace(advice="The scheduler will not start it. To submit it anew:", commands=commands)
        return cause

    def _with_history(self, cause: RootCause, job: Job, task: str, task_id: int) -> RootCause:
        records = JobRecords(folder_of(job).path)
        rows = [row for row in attempts(records) if (row.task, row.task_id) == (task, task_id)]
        cause = cause._replace(task_id=task_id, attempts=rows, goodput=losses(records, rows).goodput)
        if cause.state not in FAILED:
            return cause
        files = folder_of(job).task(task, task_id)
        history, name = files.history(), self._names.short(job)
        outcome = history.last_outcome
        cause = cause._replace(commands=[self._command("retry", name), self._manager])
        if history.stopped:
            return cause._replace(advice="To continue it:")
        remedy = "Raise its rqmt mem" if outcome is not None and outcome.out_of_memory else "Fix the cause"
        cause = cause._replace(advice=f"{remedy}, then continue in place (or add --fresh to start over):")
        never_started = outcome is not None and outcome.cause is Cause.NEVER_STARTED
        log = next(_telling_logs(records, files, never_started), None)
        if log is None:
            return cause
        tail = job_logs.tail(records, log, gs.PRINT_ERROR_LINES or 40)
        return cause._replace(rank=log.rank, log=f"{job._sis_path()}/{log.name}", log_tail=tail)


def _telling_logs(records: JobRecords, files: TaskFiles, never_started: bool) -> Iterator[LogFile]:
    own = [log for log in records.logs() if (log.task, log.task_id) == (files.task_name, files.task_id)]
    if own and not never_started:
        yield job_logs.choose(records, files.task_name, files.task_id)
    engine_output = files.engine_output()
    yield from (log for log in records.logs() if engine_output == f"{records.folder}/{log.name}")
