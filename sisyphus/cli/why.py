"""`sis why`."""

import itertools
import time
from collections.abc import Iterator, Sequence

from sisyphus import global_constants as s
from sisyphus.base.notices import counted, duration
from sisyphus.cli.command import Parser, add_configs, add_job, add_reload
from sisyphus.cli.context import Context, columns, one_line, with_index
from sisyphus.cli.goodput import goodput_lines
from sisyphus.cli.status import describe
from sisyphus.job import Job
from sisyphus.views.attempts import AttemptRow
from sisyphus.views.goodput import Goodput
from sisyphus.views.trainings import cut_short_at, cut_short_text, warnings_of
from sisyphus.views.why import RootCause, Why, training_of

_MOST_IN_FULL = 3
_MOST_NAMED = 20
_MOST_ATTEMPTS = 6
_MOST_SIZES = 10


def add_arguments(parser: Parser) -> None:
    parser.describe(
        "sis why model config.py", "Shows the failed, held or running jobs and the missing inputs that it waits for."
    )
    add_job(parser)
    add_reload(parser)
    add_configs(parser)


@with_index
def run(context: Context) -> int:
    overview, job = context.overview, context.names.job(context.options.job)
    why = Why(overview, context.names, context.command)
    state = overview.state(job)
    causes = [] if state == s.STATE_FINISHED else why.causes(job)
    notes = list(_notes(context, why, job))
    rows, goodput = training_of(job)
    cut_at = cut_short_at(job) if state == s.STATE_FINISHED else None
    data = {"job": job._sis_id(), "state": state, "causes": causes, "notes": notes}
    past = list(_history(rows, goodput)) if state == s.STATE_FINISHED else []  # else it is among the causes
    lines = _lines(one_line(context.names.short(job)), state, past, causes, notes)
    of_a_training = {"attempts": rows, "goodput": goodput, "warnings": warnings_of(job), "cut_short_at": cut_at}
    context.answer(data | of_a_training, lines)
    return 0


def _notes(context: Context, why: Why, job: Job) -> Iterator[str]:
    overview, name = context.overview, context.names.short(job)
    if not (overview.is_shown(job) or overview.is_closed(job)):
        yield "Only finished jobs use it, so no manager will run it."
    if why.is_new_version(job):
        yield f"Its id is new. To see what changed: {context.command('diff', name)}"
    upstream = overview.reachable([job], overview.creators)
    yield from _of_trainings(context, upstream[::-1])
    stale = ((context.names.short(one), reasons) for one in upstream if (reasons := overview.why_stale(one)))
    for other, reasons in itertools.islice(stale, _MOST_IN_FULL):
        rerun = context.command("retry", "--fresh", other)
        yield f"{other} is stale: {'; '.join(reasons)}. To run it and its users again: {rerun}"
    if job._sis_id() in overview.gaps and not overview.status(job).broken:
        yield f"It could not add its further jobs:\n{overview.gaps[job._sis_id()]}"


def _of_trainings(context: Context, nearest_first: list[Job]) -> Iterator[str]:
    finished = filter(context.overview.is_finished, nearest_first)
    cut = ((one, text) for one in finished if (text := cut_short_text(cut_short_at(one))))
    for one, text in itertools.islice(cut, _MOST_IN_FULL):
        reopen = context.command("retry", "--reopen", one)
        yield f"{one_line(context.names.short(one))} was {text}. To continue it: {reopen}"
    warned = ((one, texts) for one in nearest_first if (texts := warnings_of(one)))
    for one, texts in itertools.islice(warned, _MOST_IN_FULL):
        yield from (f"{one_line(context.names.short(one))} warns: {text}" for text in texts)


def _lines(name: str, state: str, past: list[str], causes: list[RootCause], notes: list[str]) -> Iterator[str]:
    if state in (s.STATE_WAITING, s.STATE_FINISHED):
        yield f"{name} waits for:" if causes else f"{name} is {state}."
    yield from past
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
    if job is not None and (facts := describe(job._replace(reason=None, blocks=None))):
        yield f"  {one_line(facts)}"
    yield from (f"  {line}" for line in (cause.reason or "").splitlines())
    if job is not None and job.blocks is not None:
        yield f"  It {one_line(job.blocks)}."
    if cause.log is not None:
        yield f"  The end of {cause.log}" + ("" if cause.rank is None else f" (rank {cause.rank} failed first)") + ":"
        yield from (f"    | {line}" for line in cause.log_tail)
    whose = f" of id {cause.task_id}" if job and sum((job.task_ids or {}).values()) > 1 else ""
    yield from _history(cause.attempts, cause.goodput, whose)
    if cause.advice:
        yield f"  {cause.advice}"
    yield from (f"    {command}" for command in cause.commands)


def _history(rows: Sequence[AttemptRow], goodput: Goodput | None, whose: str = "") -> Iterator[str]:
    if any(row.cause or row.restarts for row in rows):
        yield f"  Attempts{whose}:"
        yield from columns(map(_attempt, rows[-_MOST_ATTEMPTS:]), "    ")
    sizes = [(row, size) for row in rows for size in row.sizes]
    if any(size.nodes != row.full_size for row, size in sizes):
        yield f"  The last {_MOST_SIZES} of {len(sizes)} sizes:" if len(sizes) > _MOST_SIZES else "  Sizes:"
        lines = (
            (_moment(size.time), f"{size.nodes} of {counted(row.full_size or 0, 'node')}", duration(size.hours))
            for row, size in sizes[-_MOST_SIZES:]
        )
        yield from columns(lines, "    ")
    if goodput is not None:
        yield from (f"  {line}" for line in goodput_lines(goodput, "Time"))


def _moment(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(at))


def _attempt(row: AttemptRow) -> tuple[object, ...]:
    began = row.started or row.submitted
    when = None if began is None else _moment(began)
    faults = [restart for restart in row.restarts if not restart.resizing]
    restarts = f"restarts: {len(faults)}, last as {faults[-1].detail}" if faults else None
    said = "paused" if row.paused else ": ".join(filter(None, (row.cause, row.detail)))
    ending = said or ("under way" if row.number else "run by the original")
    return row.number, when, row.host, duration(row.hours) if row.started else None, ending, restarts
