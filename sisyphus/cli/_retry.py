"""`sis retry`."""

import logging
from collections.abc import Iterator

from sisyphus import global_constants as s
from sisyphus._errors import UserError
from sisyphus.cli._context import Context
from sisyphus.cli._starting_over import Retried, clear, reopen
from sisyphus.cli._text import one_line, some
from sisyphus.job import Job
from sisyphus.manager._scheduler import FAILED, WITH_ENGINE
from sisyphus.manager._staging import describe_frozen
from sisyphus.store import _reopening, _snapshots


def run(context: Context) -> int:
    options, name = context.options, context.optional_name("job")
    if (name is None) != options.all:
        raise UserError("Name one job, or give --all for all that have failed or were stopped.")
    overview = context.overview
    job = None if name is None else context.names.job(name)
    if job is not None and options.fresh:
        retried = clear(context, [job])
    elif job is not None and options.reopen and overview.is_finished(job):
        retried = [reopen(context, job)]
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
