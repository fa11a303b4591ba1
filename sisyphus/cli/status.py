"""`sis status`."""

import itertools
import time
from collections.abc import Iterator, Mapping

from sisyphus import global_constants as s
from sisyphus.base.notices import counted, duration, some
from sisyphus.cli.command import Parser, add_configs, add_reload
from sisyphus.cli.context import Context, columns, one_line, with_index
from sisyphus.views.snapshot import urgency
from sisyphus.views.status import JobRow, Summary, brief_summary, shortage, summary
from sisyphus.views.trainings import cut_short_text

_MOST_LISTED = 20  # of each state
_MOST_METRICS = 3
_MORE = "--all lists them"

_Row = tuple[str, str, str]


def add_arguments(parser: Parser) -> None:
    parser.describe("sis status config.py")
    parser.add_argument("--all", action="store_true", help="list every job and output")
    add_reload(parser)
    add_configs(parser)


@with_index
def run(context: Context) -> int:
    if context.options.all or context.options.json:
        found, left_out = summary(context.overview, context.names), dict[str, int]()
    else:
        found, left_out = brief_summary(context.overview, context.names, _MOST_LISTED)
    context.answer(found, _lines(context, found, left_out))
    return 0


def _lines(context: Context, found: Summary, left_out: Mapping[str, int]) -> Iterator[str]:
    limit = None if context.options.all else _MOST_LISTED
    name_of = context.names.short_by_id
    jobs = [
        (job.state, job.name, f"blocked by {name_of(job.blocked_by)}" if job.blocked_by else describe(job))
        for job in found.jobs
    ]
    jobs += [(s.STATE_INPUT_MISSING, "", path) for path in found.missing_inputs]
    outputs = [(one.state, one.name, one.waits_for or "") for one in found.outputs]
    outputs = [
        (state, name, f"waits for {name_of(subject)}" if subject and subject != _MORE else subject)
        for state, name, subject in _shortened(outputs, limit, {})
    ]
    for title, rows in (("Jobs", list(_shortened(jobs, limit, left_out))), ("Outputs", outputs)):
        if rows:
            yield from (title, *columns(rows, "  "), "")
    yield " ".join(f"{state}({count})" for state, count in found.counts.items()) or "The config needs no jobs."
    stuck = next((job.name for job in found.jobs if urgency(job.state) <= urgency(s.STATE_HOLD)), None)
    stuck = stuck or next((one.name for one in found.outputs if one.state == s.STATE_INPUT_MISSING and one.job), None)
    if stuck is not None:
        yield one_line(f"For the cause and what would help: {context.command('why', stuck)}")


def _shortened(rows: list[_Row], limit: int | None, left_out: Mapping[str, int]) -> Iterator[_Row]:
    for state, group in itertools.groupby(rows, key=lambda row: row[0]):
        alike = list(group)
        yield from alike[:limit]
        if rest := len(alike) - len(alike[:limit]) + left_out.get(state, 0):
            yield state, f"and {rest} more", _MORE


def describe(job: JobRow) -> str:
    facts = []
    ids = job.task_ids or {}
    if sum(ids.values()) > 1:
        facts.append(f"{counted(sum(ids.values()), 'id')}: {', '.join(f'{n} {state}' for state, n in ids.items())}")
    elif job.step is not None:
        facts.append(f"step {job.step:.10g}" + (f"/{job.total_steps:.10g}" if job.total_steps else ""))
    elif job.progress is not None:
        facts.append(f"{job.progress:.0%}")
    facts += [f"{name} {value:.4g}" for name, value in list((job.metrics or {}).items())[:_MOST_METRICS]]
    facts += [f"stale: {reason}" for reason in job.stale[:1]]
    if short := shortage(job.nodes, job.full_size):
        facts.append(short)
    if job.hosts:
        since = "" if job.started is None else f" for {duration((time.time() - job.started) / 3600)}"
        facts.append(f"on {some(job.hosts)}{since}")
    if job.gpus_idle_hours is not None:
        facts.append(f"GPUs IDLE for {duration(job.gpus_idle_hours)}")
    task = f"task {job.task}" if job.task not in (None, "run") else None
    blocks = None if job.blocks is None else str(job.blocks)
    return "; ".join(filter(None, [task, cut_short_text(job.cut_short_at), *facts, job.info, job.reason, blocks]))
