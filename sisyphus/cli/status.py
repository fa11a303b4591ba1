"""`sis status`."""

import itertools
import time
from collections.abc import Iterator

from sisyphus import global_constants as s
from sisyphus import global_settings as gs
from sisyphus.base.notices import counted, duration, some
from sisyphus.cli.command import Parser, add_configs
from sisyphus.cli.context import Context, columns, one_line, with_context
from sisyphus.views.snapshot import urgency
from sisyphus.views.status import JobRow, Summary, shortage, summary
from sisyphus.views.trainings import cut_short_text

_MOST_LISTED = 20  # of each state
_MOST_METRICS = 3


def add_arguments(parser: Parser) -> None:
    parser.describe("sis status config.py")
    parser.add_argument("--all", action="store_true", help="list every job and output")
    add_configs(parser)


@with_context
def run(context: Context) -> int:
    found = summary(context.overview, context.names)
    context.answer(found, _lines(context, found))
    return 0


def _lines(context: Context, found: Summary) -> Iterator[str]:
    limit = None if context.options.all else _MOST_LISTED
    quiet = () if context.options.all else (s.STATE_WAITING, s.STATE_FINISHED)
    names = {job.id: job.name for job in found.jobs}
    jobs = [
        (job.state, job.name, f"blocked by {names.get(by, by)}" if (by := job.blocked_by) else describe(job))
        for job in found.jobs
        if job.state not in quiet or _stands_out(job)
    ]
    jobs += [(s.STATE_INPUT_MISSING, "", path) for path in found.missing_inputs]
    outputs = [
        (one.state, one.name, f"waits for {names.get(one.waits_for, one.waits_for)}" if one.waits_for else "")
        for one in found.outputs
    ]
    for title, rows in (("Jobs", jobs), ("Outputs", outputs)):
        if rows:
            yield from (title, *columns(_shortened(rows, limit), "  "), "")
    yield " ".join(f"{state}({count})" for state, count in found.counts.items()) or "The config needs no jobs."
    stuck = next((job.name for job in found.jobs if urgency(job.state) <= urgency(s.STATE_HOLD)), None)
    stuck = stuck or next((one.name for one in found.outputs if one.state == s.STATE_INPUT_MISSING and one.job), None)
    if stuck is not None:
        yield one_line(f"For the cause and what would help: {context.command('why', stuck)}")


def _stands_out(job: JobRow) -> bool:
    return bool(job.stale and gs.WARNING_STALE_JOBS) or job.cut_short_at is not None or bool(job.blocked_by)


def _shortened(rows: list[tuple[str, str, str]], limit: int | None) -> Iterator[tuple[str, str, str]]:
    for state, group in itertools.groupby(rows, key=lambda row: row[0]):
        alike = list(group)
        yield from alike[:limit]
        if rest := len(alike) - len(alike[:limit]):
            yield state, f"and {rest} more", "--all lists them"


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
