"""`sis diff`."""

import itertools
from collections.abc import Iterator

from sisyphus import global_constants as s
from sisyphus.cli.command import Parser, add_configs, add_job
from sisyphus.cli.context import Context, with_context
from sisyphus.job import Job, created_jobs
from sisyphus.views.comparison import Change, Comparer, siblings

_LONGEST_VALUE = 100
_LONGEST_ROUTE = 6
_SETTLED = (s.STATE_FINISHED, s.STATE_INACCESSIBLE)


def add_arguments(parser: Parser) -> None:
    parser.describe(
        "sis diff model config.py",
        "Compares it with the nearest job of its class in the work directory, and follows changed inputs upstream.",
    )
    add_job(parser)
    add_job(parser, "other", nargs="?", text="compare with this job instead")
    add_configs(parser)


@with_context
def run(context: Context) -> int:
    other_name = context.optional_name("other")
    job, comparer = context.names.job(context.options.job, also_on_disk=True), Comparer()
    if other_name is None:
        other = comparer.nearest(job, context.names)
    else:
        other = context.names.job(other_name, also_on_disk=True)._sis_id()
    changes = [] if other is None else comparer.changes(job._sis_id(), other)
    lines = _first_of_its_class(context, job) if other is None else _lines(context, job, other, changes)
    context.answer({"job": job._sis_id(), "other": other, "changes": changes}, lines)
    return 0


def _first_of_its_class(context: Context, job: Job) -> Iterator[str]:
    yield f"The work directory has no other job of the class of {_title(context, job._sis_id())}."
    upstream = context.overview.reachable(context.overview.creators(job), context.overview.creators)
    last_by_class = {type(one): one for one in upstream if context.overview.state(one) not in _SETTLED}
    comparable = next((one for one in reversed(last_by_class.values()) if siblings(one)), None)
    if comparable is not None:
        yield f"One of its inputs has: {context.command('diff', context.names.short(comparable))}"


def _lines(context: Context, job: Job, other: str, changes: list[Change]) -> Iterator[str]:
    if not changes:
        yield "These are the same job."
        return
    yield f"From {_title(context, other)} to {_title(context, job._sis_id())}"
    for (job_id, _, through), group in itertools.groupby(changes, lambda one: (one.job, one.other, one.through)):
        if len(through) > _LONGEST_ROUTE:
            yield f"In {_title(context, job_id)}, {len(through)} jobs upstream:"
        elif through:
            yield f"In {_title(context, job_id)}, through {' > '.join(through)}:"
        yield from (f"  {_described(change)}" for change in group)


def _title(context: Context, job_id: str) -> str:
    job = created_jobs.get(job_id)
    name, last_part = None if job is None else context.names.short(job), job_id.rpartition("/")[2]
    return last_part if name in (None, last_part, job_id) else f"{name} ({last_part})"


def _described(change: Change) -> str:
    if change.before is None or change.after is None:
        return change.note or ""
    pairs = enumerate(itertools.zip_longest(change.before, change.after))
    start = next((index for index, (was, now) in pairs if was != now), 0)
    before, after = (_around(text, start) for text in (change.before, change.after))
    return f"{change.argument}: {before} -> {after}" + ("" if change.hashed else "  (not hashed)")


def _around(text: str, first_difference: int) -> str:
    start = max(0, first_difference - _LONGEST_VALUE // 3) if len(text) > _LONGEST_VALUE else 0
    end = start + _LONGEST_VALUE
    return ("..." if start else "") + text[start:end] + ("..." if end < len(text) else "")
