"""`sis retry`."""

import logging
import os
from collections.abc import Iterator
from typing import NamedTuple

from sisyphus import global_constants as s
from sisyphus.attempts.policy import WITH_ENGINE
from sisyphus.base import copies
from sisyphus.base.errors import UserError, describe_denial, describe_exception
from sisyphus.base.notices import some
from sisyphus.cli.command import JOBS_HELP, Parser, add_configs, add_job
from sisyphus.cli.context import Choice, Context, choose, one_line, with_context
from sisyphus.job import Job
from sisyphus.manager import removal
from sisyphus.manager.liveness import is_live
from sisyphus.manager.removal import job_folders, live_roots
from sisyphus.manager.scheduler import FAILED
from sisyphus.provenance import lineage
from sisyphus.provenance.staging import describe_frozen
from sisyphus.provenance.staleness import why_stale
from sisyphus.store import archive, snapshots, training_notes, work_directory
from sisyphus.store.hints import CHECKED
from sisyphus.store.job_folder import folder_of
from sisyphus.store.reach import Reach
from sisyphus.task import files_of, policy_of
from sisyphus.ui.terminal.removing import refuse_if_kept
from sisyphus.views.search import job_on_disk
from sisyphus.views.states import why_inaccessible


class Retried(NamedTuple):
    """The fields are keys of the JSON."""

    job: str
    name: str
    moved_to: str | None = None


def add_arguments(parser: Parser) -> None:
    parser.describe(
        "sis retry train config.py",
        "It continues in place, with all checkpoints, when a manager submits it. Of a waiting job, the failed jobs "
        "that it waits for go on.",
    )
    add_job(parser, nargs="*", text=JOBS_HELP)
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--all", action="store_true", help="all failed and stopped jobs of the configs")
    how.add_argument("--fresh", action="store_true", help="start over: move its folder aside, and those of its users")
    how.add_argument("--reopen", action="store_true", help="continue a finished job")
    add_configs(parser)


@with_context
def run(context: Context) -> int:
    options, words = context.options, context.job_names()
    if bool(words) == options.all:
        raise UserError("Name one job or several, or give --all for all that have failed or were stopped.")
    if stopped := _stopped_outside_the_config(context, words):
        return _take_back_stops(context, stopped)
    overview, troubles = context.overview, list[str]()
    chosen = choose(context, words, context.names.job)
    named = [one.job for one in chosen]
    if options.fresh:
        _check_access(context, overview.reachable(named, overview.users), to_write=False)  # it only renames
        retried = _start_over(context, named)
    else:
        _check_none_is_finished(context, chosen)
        _check_access(context, [one.job for one in chosen if not one.by_pattern], to_write=True)
        concerned = _concerned(context, named)
        if finished := [job for job in concerned if overview.is_finished(job)]:
            live = live_roots(job_folders())
            for job in finished:
                _check_can_reopen(context, job, live)
        retried = _each(context, concerned, troubles)
    for trouble in troubles:
        logging.error("%s", trouble)
    context.answer({"retried": retried}, _lines(context, chosen, retried) if retried or not troubles else [])
    return 1 if troubles else 0


def _stopped_outside_the_config(context: Context, words: list[str]) -> list[Job]:
    """`sis stop` needs no config for a job's folder, so taking that back must need none either."""
    jobs = [job for word in words if (job := job_on_disk(word)) is not None and _was_stopped(job)]
    if not jobs or len(jobs) < len(words) or context.options.fresh or context.options.reopen:
        return []
    try:
        overview = context.overview
    except Exception as error:
        logging.warning("Only the stop is taken back, since no config is loaded: %s", describe_exception(error))
        return jobs
    is_built = (job in overview or context.names.is_known(word) for word, job in zip(words, jobs, strict=True))
    return [] if all(is_built) else jobs


def _was_stopped(job: Job) -> bool:
    folder = folder_of(job)
    return bool(archive.stopped_ids(folder)) and not work_directory.is_launched_run(folder.path)


def _take_back_stops(context: Context, jobs: list[Job]) -> int:
    for job in jobs:
        for task_name, task_id in sorted(archive.stopped_ids(folder_of(job))):
            folder_of(job).task(task_name, task_id).reopen()
    retried = [Retried(job._sis_id(), job._sis_path()) for job in jobs]
    lines = [f"{one.name} continues in place, once a manager runs its config." for one in retried]
    context.answer({"retried": retried}, lines)
    return 0


def _check_none_is_finished(context: Context, chosen: list[Choice]) -> None:
    for one in chosen:
        if not (one.by_pattern or context.options.reopen) and context.overview.is_finished(one.job):
            raise UserError(
                f"{one.name} is finished. Add --reopen to continue it in place, or --fresh to start it over."
            )


def _check_access(context: Context, jobs: list[Job], to_write: bool) -> None:
    for job in jobs:
        if why := why_inaccessible(job, to_write):
            raise UserError(f"Nothing was changed, because this concerns {context.names.short(job)}. {why}")


def _concerned(context: Context, named: list[Job]) -> list[Job]:
    overview = context.overview
    if context.options.all:
        return [job for job in overview.jobs if overview.is_needed(job) and not overview.is_finished(job)]
    jobs = overview.reachable(named, overview.awaited)
    return [job for job in jobs if context.options.reopen or not overview.is_finished(job)]


def _each(context: Context, jobs: list[Job], troubles: list[str]) -> list[Retried]:
    """One that is refused does not hide what was done to the others."""
    retried = []
    for job in jobs:
        try:
            if context.overview.is_finished(job):
                retried.append(_reopen(context, job))
            elif _continue(context, job):
                retried.append(Retried(job._sis_id(), context.names.short(job)))
        except UserError as error:
            troubles.append(str(error))
        except PermissionError as error:
            troubles.append(f"{context.names.short(job)} is not retried: {describe_denial(error)}")
    return retried


def _continue(context: Context, job: Job) -> bool:
    status = context.overview.status(job)
    folder = folder_of(job)
    stopped = set() if status.state == s.STATE_FINISHED else archive.stopped_ids(folder)
    failed = {(status.task, task_id) for task_id in status.ids_in(*FAILED)} if status.task else set()
    if failed - stopped and not status.ids_in(*WITH_ENGINE):  # the fix is in the present code
        archive.release_code(folder)
    for task_name, task_id in sorted(failed | stopped):
        folder.task(task_name, task_id).reopen()
    if (failed or stopped) and (frozen := snapshots.frozen_for(folder.path)) is not None:
        logging.info("%s: %s", job._sis_path(), describe_frozen(frozen))
    return bool(failed or stopped)


def _waiting_users(context: Context, retried: list[Retried]) -> list[str]:
    """By the states from before the change, which a running manager still believes."""
    overview, ids = context.overview, {one.job for one in retried}
    reopened = [job for job in overview.jobs if job._sis_id() in ids and overview.is_finished(job)]
    users = {user for job in reopened for user in overview.users(job) if user._sis_id() not in ids}
    return sorted(context.names.short(user) for user in users if not overview.is_finished(user))


def _lines(context: Context, chosen: list[Choice], retried: list[Retried]) -> Iterator[str]:
    overview, manager = context.overview, context.command("manager", "-r")
    for one in retried:
        name = one_line(one.name)
        yield (
            f"Cleared {name}. Its old folder is now {one.moved_to}." if one.moved_to else f"{name} continues in place."
        )
    ids = {one.job for one in retried}
    affected = overview.reachable([job for job in overview.jobs if job._sis_id() in ids], overview.users)
    untouched = [one.job for one in chosen if not one.by_pattern and one.job not in affected]
    for job in untouched:
        name = context.names.short(job)
        is_broken = overview.status(job).broken
        why = f"{name} cannot be submitted as it is" if is_broken else f"the state of {name} is {overview.state(job)}"
        yield f"Nothing to retry: {why}. See: {context.command('why', job)}"
    taken_back = [job for job in affected if job._sis_id() in ids and overview.is_finished(job)]
    if not retried:
        if not untouched:
            yield "Nothing to retry."
    elif context.options.fresh or taken_back:
        if not context.options.fresh:
            yield from _notes_on_reopened(context, taken_back)
        yield f"Start a manager, or restart the one that is running: {manager}"
        if waiting := _waiting_users(context, retried):
            yield f"Until then it does not start {some(waiting)}."
    else:
        yield f"Unless a manager is running: {manager}"


def _notes_on_reopened(context: Context, jobs: list[Job]) -> Iterator[str]:
    overview, short = context.overview, context.names.short
    for job in jobs:
        users = [user for user in overview.users(job) if overview.is_finished(user) and user not in jobs]
        if users:
            yield f"The finished users of {short(job)} keep their results: {some(list(map(short, users)))}."
        if stale := list(filter(why_stale, users)):
            CHECKED.update({user._sis_id(): None for user in stale})  # it cannot tell of inputs that update() adds
            again = context.command("retry", *stale, "--fresh")
            yield f"Stale now: {some(list(map(short, stale)))}. To compute them again: {again}"
        if not overview.is_needed(job):
            yield f"No manager will run {short(job)} until it is registered as an output, or a waiting job needs it."


# --fresh and --reopen take results away from whoever reads them.


def _start_over(context: Context, named: list[Job]) -> list[Retried]:
    jobs = [one for one in context.overview.reachable(named, context.overview.users) if one._sis_setup()]
    _check_none_is_live(context, jobs)
    _warn_of_lost_inputs(context, jobs)
    result = removal.clear(jobs[::-1], together=True)  # users first: no result must outlast its inputs
    cleared = [
        Retried(job._sis_id(), context.names.short(job), os.path.relpath(aside))
        for job in jobs
        if (aside := result.gone.get(folder_of(job).path))
    ]
    if result.kept or result.failed:
        for one in cleared:
            logging.info("Cleared %s. Its old folder is now %s.", one.name, one.moved_to)
    refuse_if_kept(result)
    return cleared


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


def _check_can_reopen(context: Context, job: Job, live: Reach) -> None:
    overview, folder, name = context.overview, folder_of(job), context.names.short(job)
    if os.path.islink(folder.path):
        raise UserError(
            f"{name} is a link to {os.readlink(folder.path)}, which others may rely on. "
            "Replace the link by a copy, or start the job over with --fresh."
        )
    if absent := [path.rel_path() for path in sorted(job._sis_inputs) if not overview.is_available(path)]:
        raise UserError(f"{name} cannot run again without {some(absent)}. Compute that first, as an output.")
    _check_none_is_live(context, overview.users(job))
    if reason := live.why(folder.path):
        refuse_if_kept(removal.Result({}, {folder.path: reason}, {}))


def _reopen(context: Context, job: Job) -> Retried:
    folder, tasks = folder_of(job), job._sis_tasks()
    if (imported := lineage.imported(folder.path)) is not None:
        copies.separate(folder.path, imported.source)  # its files may be hard links to a colleague's
    archive.unpack(folder)
    archive.release_code(folder)
    for task in reversed(tasks):
        if done_file := policy_of(task).done_file:
            archive.set_done_file_aside(folder, done_file)
        for task_id in task.task_ids():
            files_of(task, task_id).reopen()
    archive.unmark(folder)
    training_notes.set_cut_short(folder.path, None)
    return Retried(job._sis_id(), context.names.short(job))


def _check_none_is_live(context: Context, jobs: list[Job]) -> None:
    if live := [context.names.short(job) for job in jobs if is_live(folder_of(job).path)]:
        raise UserError(
            f"Nothing was changed, because this concerns jobs that are queued or running: {some(live)}. "
            f"Wait for their end, or stop them: {context.command('stop', live[0])}"
        )
