"""`sis retry --fresh` and `--reopen`, which take results away from whoever reads them."""

import logging
import os
from typing import NamedTuple

from sisyphus.base.errors import UserError
from sisyphus.cli.context import Context
from sisyphus.cli.text import some
from sisyphus.job import Job
from sisyphus.manager import removal
from sisyphus.manager.liveness import is_live
from sisyphus.manager.roots import job_folders, live_roots
from sisyphus.model.job_parts import folder_of
from sisyphus.store import reopening
from sisyphus.task import files_of, policy_of
from sisyphus.ui.console.removing import refuse_if_kept


class Retried(NamedTuple):
    """The fields are keys of the JSON."""

    job: str
    name: str
    moved_to: str | None = None


def clear(context: Context, named: list[Job]) -> list[Retried]:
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


def reopen(context: Context, job: Job) -> Retried:
    overview, folder, name = context.overview, folder_of(job), context.names.short(job)
    if os.path.islink(folder.path):
        raise UserError(
            f"{name} is a link to {os.readlink(folder.path)}, which others may rely on. "
            "Replace the link by a copy, or start the job over with --fresh."
        )
    if absent := [path.rel_path() for path in sorted(job._sis_inputs) if not overview.is_available(path)]:
        raise UserError(f"{name} cannot run again without {some(absent)}. Compute that first, as an output.")
    _check_none_is_live(context, overview.users(job))
    if reason := live_roots(job_folders()).why(folder.path):
        refuse_if_kept(removal.Result({}, {folder.path: reason}, {}))
    tasks = job._sis_tasks()
    reopening.unpack(folder)
    reopening.release_code(folder)
    for task in reversed(tasks):
        if done_file := policy_of(task).done_file:
            reopening.set_done_file_aside(folder, done_file)
        for task_id in task.task_ids():
            files_of(task, task_id).reopen()
    reopening.unmark(folder)
    return Retried(job._sis_id(), name)


def _check_none_is_live(context: Context, jobs: list[Job]) -> None:
    if live := [context.names.short(job) for job in jobs if is_live(folder_of(job).path)]:
        raise UserError(
            f"Nothing was changed, because this concerns jobs that are queued or running: {some(live)}. "
            f"Wait for their end, or stop them: {context.command('stop', live[0])}"
        )
