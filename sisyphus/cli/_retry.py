"""`sis retry`."""

import logging
import os
from collections.abc import Iterator
from typing import NamedTuple

from sisyphus import global_constants as s
from sisyphus._errors import UserError
from sisyphus.cli._context import Context
from sisyphus.cli._text import one_line, some
from sisyphus.job import Job
from sisyphus.manager._scheduler import FAILED, WITH_ENGINE
from sisyphus.manager._staging import describe_frozen
from sisyphus.store import _reopening, _snapshots, _work_directory
from sisyphus.views._liveness import is_live


class Retried(NamedTuple):
    """The fields are keys of the JSON."""

    job: str
    name: str
    moved_to: str | None = None


def run(context: Context) -> int:
    options, name = context.options, context.optional_name("job")
    if (name is None) != options.all:
        raise UserError("Name one job, or give --all for all that have failed or were stopped.")
    overview = context.overview
    job = None if name is None else context.names.job(name)
    if job is not None and options.fresh:
        retried = _clear(context, job)
    elif job is not None and options.reopen and overview.is_finished(job):
        retried = [_reopen(context, job)]
    elif job is not None and overview.is_finished(job):
        raise UserError(f"{name} is finished. Add --reopen to continue it in place, or --fresh to start it over.")
    else:
        jobs = filter(overview.is_needed, overview.jobs) if job is None else overview.reachable([job], overview.awaited)
        retried = [Retried(one._sis_id(), context.names.short(one)) for one in list(jobs) if _continue(context, one)]
    context.answer({"retried": retried}, _lines(context, job, retried))
    return 0


def _continue(context: Context, job: Job) -> bool:
    status = context.overview.status(job)
    folder = job._sis_folder()
    stopped = set() if status.state == s.STATE_FINISHED else _reopening.stopped_ids(folder)
    failed = {(status.task.name(), task_id) for task_id in status.ids_in(*FAILED)} if status.task else set()
    if failed - stopped and not status.ids_in(*WITH_ENGINE):  # the fix is in the present code
        _reopening.release_code(folder)
    for task_name, task_id in sorted(failed | stopped):
        folder.task(task_name, task_id).reopen()
    if (failed or stopped) and (frozen := _snapshots.frozen_for(folder.path)) is not None:
        logging.info("%s: %s", job._sis_path(), describe_frozen(frozen))
    return bool(failed or stopped)


def _clear(context: Context, job: Job) -> list[Retried]:
    jobs = [one for one in context.overview.reachable([job], context.overview.users) if one._sis_setup()]
    _check_none_is_live(context, jobs)
    _warn_of_lost_inputs(context, jobs)
    cleared = []
    for one in reversed(jobs):  # users first: interrupted, this must not leave results whose inputs are gone
        folder = one._sis_folder()
        # A link to a finished job leads into someone else's work directory.
        aside = _work_directory.set_aside(folder.path) if folder.is_finished() else folder.clear()
        cleared.append(Retried(one._sis_id(), context.names.short(one), os.path.relpath(aside)))
    return cleared[::-1]


def _warn_of_lost_inputs(context: Context, jobs: list[Job]) -> None:
    """Such as a checkpoint that was pruned after its evaluation."""
    overview, cleared = context.overview, {job._sis_id() for job in jobs}
    for job in filter(overview.is_finished, jobs):
        inputs = (path for path in job._sis_inputs if path.creator is None or path.creator._sis_id() not in cleared)
        if lost := sorted(
            path.rel_path() for path in inputs if not overview.is_available(path) and overview.is_missing(path)
        ):
            logging.warning(
                "%s cannot be computed again without %s. To keep its result, give its folder its name back: %s",
                context.names.short(job),
                some(lost),
                job._sis_path(),
            )


def _reopen(context: Context, job: Job) -> Retried:
    overview, folder, name = context.overview, job._sis_folder(), context.names.short(job)
    if os.path.islink(folder.path):
        raise UserError(
            f"{name} is a link to {os.readlink(folder.path)}, which others may rely on. "
            "Replace the link by a copy, or start the job over with --fresh."
        )
    if absent := [path.rel_path() for path in sorted(job._sis_inputs) if not overview.is_available(path)]:
        raise UserError(f"{name} cannot run again without {some(absent)}. Compute that first, as an output.")
    _check_none_is_live(context, overview.users(job))
    tasks = job._sis_tasks()
    _reopening.unpack(folder)
    _reopening.release_code(folder)
    for task in reversed(tasks):
        if done_file := task._policy().done_file:
            _reopening.set_done_file_aside(folder, done_file)
        for task_id in task.task_ids():
            task._files(task_id).reopen()
    _reopening.unmark(folder)
    return Retried(job._sis_id(), name)


def _check_none_is_live(context: Context, jobs: list[Job]) -> None:
    if live := [context.names.short(job) for job in jobs if is_live(job._sis_folder().path)]:
        raise UserError(
            f"Nothing was changed, because this concerns jobs that are queued or running: {some(live)}. "
            f"Wait for their end, or stop them: {context.command('stop', live[0])}"
        )


def _waiting_users(context: Context, retried: list[Retried]) -> list[str]:
    """By the states from before the change, which a running manager still believes."""
    overview, ids = context.overview, {one.job for one in retried}
    reopened = [job for job in overview.jobs if job._sis_id() in ids and overview.is_finished(job)]
    users = {user for job in reopened for user in overview.users(job) if user._sis_id() not in ids}
    return sorted(context.names.short(user) for user in users if not overview.is_finished(user))


def _lines(context: Context, job: Job | None, retried: list[Retried]) -> Iterator[str]:
    overview, manager = context.overview, context.command("manager", "-r")
    for one in retried:
        name = one_line(one.name)
        yield (
            f"Cleared {name}. Its old folder is now {one.moved_to}." if one.moved_to else f"{name} continues in place."
        )
    if not retried and job is not None:
        name = context.names.short(job)
        yield f"Nothing to retry: the state of {name} is {overview.state(job)}. See: {context.command('why', name)}"
    elif not retried:
        yield "Nothing to retry."
    elif job is not None and (context.options.fresh or overview.state(job) == s.STATE_FINISHED):
        users = [context.names.short(user) for user in overview.users(job) if overview.is_finished(user)]
        if users and not context.options.fresh:
            yield f"Its finished users keep their results: {some(users)}."
        if not context.options.fresh and not overview.is_needed(job):
            yield "No manager will run it until it is registered as an output, or an unfinished job needs it."
        yield f"Start a manager, or restart the one that is running: {manager}"
        if waiting := _waiting_users(context, retried):
            yield f"Until then it does not start {some(waiting)}."
    else:
        yield f"Unless a manager is running: {manager}"
