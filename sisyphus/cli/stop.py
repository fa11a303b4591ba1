"""`sis stop`."""

import logging
from collections.abc import Iterator

from sisyphus.base.errors import UserError
from sisyphus.base.notices import counted, some
from sisyphus.checkpoints import finding
from sisyphus.cli.command import JOBS_HELP, Parser, add_configs, add_job
from sisyphus.cli.context import Choice, Context, choose, one_line, with_context
from sisyphus.job import Job
from sisyphus.manager.accepter import Acceptance, Accepter
from sisyphus.manager.liveness import is_live
from sisyphus.manager.stopper import Stopped, Stopper
from sisyphus.model.traits import EarlyPath
from sisyphus.store import work_directory
from sisyphus.store.job_folder import folder_of
from sisyphus.views.states import why_inaccessible


def add_arguments(parser: Parser) -> None:
    parser.describe(
        "sis stop train --signal USR1 config.py",
        "Nothing resubmits, requeues or continues a stopped job until `sis retry`.",
    )
    add_job(parser, nargs="*", text=JOBS_HELP)
    parser.add_argument("--all", action="store_true", help="all queued and running jobs of the configs")
    parser.add_argument(
        "--signal",
        type=lambda name: name.upper().removeprefix("SIG"),
        choices=["TERM", "USR1", "KILL"],
        help="TERM, the default, allows the grace period and KILL does not; USR1 lets a training save and exit",
    )
    parser.add_argument(
        "--accept", action="store_true", help="have these trainings save, and take them as finished at that checkpoint"
    )
    add_configs(parser)


@with_context
def run(context: Context) -> int:
    options, words = context.options, context.job_names()
    if words and options.all:
        raise UserError(f"Name jobs or give --all, not both. {some(words)} is no config, so it was taken for a job.")
    chosen = choose(context, words, context.job_with_folder) if words else _unfinished(context)
    if not words and not options.all:
        live = some([one.name for one in chosen if not why_inaccessible(one.job) and _is_live(one.job)], 10)
        raise UserError(f"Name the job to stop, or give --all. Queued or running: {live or 'none'}.")
    context.note_unloaded_configs()
    jobs, refused = {}, {}
    for job, name, _ in chosen:
        if (why := why_inaccessible(job, to_write=True)) is None:
            jobs[name] = job
        elif why_inaccessible(job) or _is_live(job):  # or there is nothing to stop
            refused[name] = why
    troubles = [f"{name} is not stopped: {why}" for name, why in refused.items()]
    if options.accept:
        return _accept(context, [one for one in chosen if one.name in jobs], troubles)
    stopper = Stopper(options.signal or "TERM")
    stopped = stopper.stop(jobs)
    troubles += dict.fromkeys([*stopper.troubles, *stopper.passed_over.values()])
    for trouble in troubles:
        logging.error("%s", trouble)
    judged = [one for one in chosen if one.name not in refused and one.job._sis_id() not in stopper.passed_over]
    context.answer({"stopped": stopped}, _lines(context, judged, stopped, has_troubles=bool(troubles)))
    return 1 if troubles else 0


def _accept(context: Context, chosen: list[Choice], troubles: list[str]) -> int:
    accepter = Accepter(context.options.signal)
    try:
        results = accepter.accept({one.name: one.job for one in chosen if not context.options.all or _is_live(one.job)})
    except KeyboardInterrupt:
        logging.warning("Trainings that were asked to save are still accepted once they have. Repeat this to wait.")
        raise
    named = {one.name for one in chosen if not one.by_pattern}
    troubles += [*accepter.troubles, *(why for name, why in accepter.no_trainings.items() if name in named)]
    if not (results or troubles):
        which = "of this config is queued or running" if context.options.all else "is among the jobs that match"
        troubles.append(f"Nothing is accepted, since no training {which}. Omit --accept to stop other jobs.")
    for trouble in troubles:
        logging.error("%s", trouble)
    stopped = [
        Stopped(one.job._sis_id(), one.name, one.task_ids, one.ended)._asdict() | {"step": one.step}
        for one in results
        if one.task_ids
    ]
    context.answer({"stopped": stopped}, _acceptance_lines(context, results))
    return 1 if troubles else 0


def _acceptance_lines(context: Context, results: list[Acceptance]) -> Iterator[str]:
    for one in results:
        name = one_line(one.name)
        if not one.ended:
            yield f"Told {name} to save and stop. It is accepted once it has."
        elif not one.task_ids:
            yield f"{name} is finished already."
        elif one.step is None:
            yield f"{name} has meanwhile run to its end."
        else:
            why = (
                " That is its newest checkpoint, since it did not save and stop on request."
                if one.has_not_saved
                else ""
            )
            yield f"Accepted {name} as finished at step {one.step}.{why}"
            yield from _notes_on_outputs(context, one.job, name)
    if cut_short := [one.job for one in results if one.task_ids and one.step is not None]:
        yield f"To continue: {context.command('retry', *cut_short, '--reopen')}"


def _notes_on_outputs(context: Context, job: Job, name: str) -> Iterator[str]:
    lack = "has only what the script had written by then"
    if not context.is_loaded or job not in context.overview:
        yield f"The out_dir of {name} {lack}."
        return
    overview = context.overview
    waiting = [user for user in overview.users(job) if not overview.is_finished(user)]
    for user in sorted(waiting, key=context.names.short):
        paths = sorted(path for path in user._sis_inputs if path.creator == job)
        if any(path.path.partition("/")[0] == finding.OUT for path in paths):
            yield f"{context.names.short(user)} needs the out_dir of {name}, which {lack}."
        for path in paths:
            if isinstance(path, EarlyPath) and (why := path.why_missing()):
                yield f"{context.names.short(user)} cannot run: {why}"


def _unfinished(context: Context) -> list[Choice]:
    jobs = (job for job in context.overview.jobs if not context.overview.is_finished(job))
    return [Choice(job, context.names.short(job), by_pattern=True) for job in jobs]


def _is_live(job: Job) -> bool:
    return is_live(folder_of(job).path)


def _lines(context: Context, chosen: list[Choice], stopped: list[Stopped], has_troubles: bool) -> Iterator[str]:
    for one in stopped:
        count = sum(map(len, one.task_ids.values()))
        subject = one_line(one.name) + (f" ({counted(count, 'id')})" if count > 1 else "")
        yield f"Stopped {subject}." if one.ended else f"Told {subject} to stop."
    names = {one.name for one in stopped}
    idle = [one.name for one in chosen if not one.by_pattern and one.name not in names]
    for name in idle:
        yield f"{name} is neither queued nor running. To keep it from starting, call its hold() in the config."
    if not (stopped or idle or has_troubles):
        yield f"No job {'of this config' if context.options.all else 'that matches'} is queued or running."
    jobs = [one.job for one in chosen if one.name in names]
    in_configs = [job for job in jobs if not work_directory.is_launched_run(folder_of(job).path)]
    if in_configs:
        yield f"To continue: {context.command('retry', *(['--all'] if context.options.all else in_configs))}"
    if len(in_configs) < len(jobs):
        yield "To continue a launched run, launch it again."
