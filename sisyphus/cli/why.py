"""`sis why`."""

import itertools
import time
from collections.abc import Iterator

from sisyphus import global_constants as s
from sisyphus.base.notices import duration
from sisyphus.cli.command import Parser, add_configs, add_job
from sisyphus.cli.context import Context, columns, one_line, with_context
from sisyphus.cli.status import describe
from sisyphus.job import Job
from sisyphus.views.attempts import AttemptRow
from sisyphus.views.why import RootCause, Why

_MOST_IN_FULL = 3
_MOST_NAMED = 20
_MOST_ATTEMPTS = 6


def add_arguments(parser: Parser) -> None:
    parser.describe(
        "sis why model config.py", "Shows the failed, held or running jobs and the missing inputs that it waits for."
    )
    add_job(parser)
    add_configs(parser)


@with_context
def run(context: Context) -> int:
    overview, job = context.overview, context.names.job(context.options.job)
    why = Why(overview, context.names, context.command)
    state = overview.state(job)
    causes = [] if state == s.STATE_FINISHED else why.causes(job)
    notes = list(_notes(context, why, job))
    data = {"job": job._sis_id(), "state": state, "causes": causes, "notes": notes}
    context.answer(data, _lines(one_line(context.names.short(job)), state, causes, notes))
    return 0


def _notes(context: Context, why: Why, job: Job) -> Iterator[str]:
    overview, name = context.overview, context.names.short(job)
    if not (overview.is_finished(job) or overview.is_needed(job) or overview.is_closed(job)):
        yield "Only finished jobs use it, so no manager will run it."
    if why.is_new_version(job):
        yield f"Its id is new. To see what changed: {context.command('diff', name)}"
    upstream = overview.reachable([job], overview.creators)
    stale = ((context.names.short(one), reasons) for one in upstream if (reasons := overview.why_stale(one)))
    for other, reasons in itertools.islice(stale, _MOST_IN_FULL):
        rerun = context.command("retry", "--fresh", other)
        yield f"{other} is stale: {'; '.join(reasons)}. To run it and its users again: {rerun}"
    if job._sis_id() in overview.gaps and not overview.status(job).broken:
        yield f"It could not add its further jobs:\n{overview.gaps[job._sis_id()]}"


def _lines(name: str, state: str, causes: list[RootCause], notes: list[str]) -> Iterator[str]:
    if state in (s.STATE_WAITING, s.STATE_FINISHED):
        yield f"{name} waits for:" if causes else f"{name} is {state}."
    for index, cause in enumerate(causes[:_MOST_IN_FULL]):
        if index > 0 or state == s.STATE_WAITING:
            yield ""
        yield from _in_full(cause)
    if rest := causes[_MOST_IN_FULL:]:
        yield ""
        yield from columns(map(_in_brief, rest[:_MOST_NAMED]))
        if len(rest) > _MOST_NAMED:
            yield f"and {len(rest) - _MOST_NAMED} more"
    if notes:
        yield from ("", *notes)


def _in_brief(cause: RootCause) -> tuple[object, ...]:
    name, reason = (cause.path, None) if cause.job is None else (cause.job.name, cause.job.reason)
    return cause.state, name, reason or (cause.reason or "").partition("\n")[0]


def _in_full(cause: RootCause) -> Iterator[str]:
    job = cause.job
    yield f"{cause.state}  {one_line(cause.path) if job is None else f'{one_line(job.name)}  {job.folder}'}"
    if job is not None and (facts := describe(job._replace(reason=None))):
        yield f"  {one_line(facts)}"
    yield from (f"  {line}" for line in (cause.reason or "").splitlines())
    if cause.log is not None:
        yield f"  The end of {cause.log}" + ("" if cause.rank is None else f" (rank {cause.rank} failed first)") + ":"
        yield from (f"    | {line}" for line in cause.log_tail)
    if any(attempt.cause or attempt.restarts for attempt in cause.attempts):
        yield "  Attempts" + (f" of id {cause.task_id}:" if job and sum((job.task_ids or {}).values()) > 1 else ":")
        yield from columns(map(_attempt, cause.attempts[-_MOST_ATTEMPTS:]), "    ")
    if cause.advice:
        yield f"  {cause.advice}"
    yield from (f"    {command}" for command in cause.commands)


def _attempt(row: AttemptRow) -> tuple[object, ...]:
    began = row.started or row.submitted
    when = None if began is None else time.strftime("%Y-%m-%d %H:%M", time.localtime(began))
    restarts = f"restarts: {len(row.restarts)}, last as {row.restarts[-1].detail}" if row.restarts else None
    ending = ": ".join(filter(None, (row.cause, row.detail))) or ("under way" if row.number else "run by the original")
    return row.number, when, row.host, duration(row.hours) if row.started else None, ending, restarts
