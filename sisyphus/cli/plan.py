"""`sis plan`."""

import itertools
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping

from sisyphus.base.notices import counted, some
from sisyphus.cli.command import Parser, add_configs
from sisyphus.cli.context import Context, columns, one_line, with_context
from sisyphus.views.continuing import Continuation, continuations
from sisyphus.views.plan import Plan, PlannedSize, PlannedSubmission, plan
from sisyphus.views.pools import PlannedPool, described, is_pooled

_MOST_SHOWN = 20
_MOST_CONTINUATIONS = 3
_SIZES = ("cpu", "gpu", "gpu_mem", "mem", "time")


def add_arguments(parser: Parser) -> None:
    parser.describe("sis plan config.py", "It writes and submits nothing. Exits with 1 if a task would be refused.")
    parser.add_argument("--all", action="store_true", help="show every submission, with its script")
    add_configs(parser)


@with_context
def run(context: Context) -> int:
    overview, options = context.overview, context.options
    jobs = list(filter(overview.is_needed, overview.jobs))
    brief = len(jobs) > _MOST_SHOWN and not (options.all or options.json)
    found = plan(overview, context.names, jobs, brief)
    detailed = found.submissions
    if brief:
        shown = {one.job for one in _costliest(detailed, _MOST_SHOWN)}
        detailed = plan(overview, context.names, [job for job in jobs if job._sis_id() in shown]).submissions
    paused = list(filter(overview.is_paused, overview.jobs))
    most = None if options.all or options.json else _MOST_CONTINUATIONS
    similar = list(itertools.islice(continuations(overview, context.names, jobs, context.command), most))
    data = found._asdict() | {"paused": [job._sis_id() for job in paused], "continuations": similar}
    remarks = _remarks(list(map(context.names.short, paused)), similar)
    context.answer(data, itertools.chain(_lines(found, detailed, options.all), remarks))
    return 1 if found.refused else 0


def _costliest(submissions: list[PlannedSubmission], limit: int | None) -> list[PlannedSubmission]:
    """In their own order."""
    chosen = set(map(id, sorted(submissions, key=lambda one: -one.gpu_hours)[:limit]))
    return [one for one in submissions if id(one) in chosen]


def _lines(found: Plan, detailed: list[PlannedSubmission], everything: bool) -> Iterator[str]:
    limit = None if everything else _MOST_SHOWN
    shown = _costliest(detailed, limit)
    for submission in shown:
        yield from (*_described(submission, everything), "")
    if rest := len(found.submissions) - len(shown):
        yield from (f"And {rest} more, which --all shows.", "")
    for problem in found.refused[:limit]:
        yield from (
            f"{one_line(problem.name)} would be refused:",
            *(f"  {line}" for line in problem.reason.splitlines()),
            "",
        )
    by_place = defaultdict(list)
    for submission in found.submissions:
        by_place[_place(submission)].append(submission)
    yield from columns(
        (place, counted(sum(len(one.task_ids) for one in group), "task"), _cost(sum(one.gpu_hours for one in group)))
        for place, group in by_place.items()
    )
    for pool in found.pools:
        yield from _pool_lines(pool)
    jobs = len({submission.job for submission in found.submissions})
    yield (
        f"{counted(jobs, 'job')} would run, and ask for {_cost(found.gpu_hours)}."
        if jobs
        else "Nothing would be submitted."
    )
    if found.refused:
        yield f"{counted(len(found.refused), 'job')} would be refused."
    if found.unknown:
        names = some([problem.name for problem in found.unknown], 10)
        yield f"Not counted, as their tasks cannot be listed before their inputs exist: {names}"


def _pool_lines(pool: PlannedPool) -> Iterator[str]:
    place = pool.engine + (f" {pool.partition}" if pool.partition else "")
    at_once = "" if pool.max_allocations is None else f", at most {pool.max_allocations} at once"
    gpus = f" and {_cost(pool.gpu_hours)}" if pool.gpu_hours else ""
    yield f"{counted(pool.tasks, 'task')} on {place} would share allocations of {described(pool.size)}{at_once}."
    yield (
        f"  If all are ready together and use their whole time, they take {counted(pool.allocations, 'allocation')}, "
        f"{round(pool.cpu_hours, 2):.10g} CPU-hours{gpus}, {pool.fill:.0%} full."
    )


def _remarks(paused: list[str], similar: list[Continuation]) -> Iterator[str]:
    if paused:
        yield one_line(f"Paused, at no further cost: {some(paused, 10)}")
    for one in similar:
        yield ""
        yield one_line(
            f"{one.name} would start from the beginning. It differs from {one.other_name}, which has a checkpoint "
            f"of step {one.step}, only in {one.argument}: {one.before} -> {one.after}"
        )
        yield f"  {one.advice}"


def _place(submission: PlannedSubmission) -> str:
    shared = " (pooled)" if is_pooled(submission.rqmt) else ""
    return submission.engine + (f" {submission.partition}" if submission.partition else "") + shared


def _cost(gpu_hours: float) -> str:
    return f"{round(gpu_hours, 2):.10g} GPU-hours"


def _described(one: PlannedSubmission, with_script: bool) -> Iterator[str]:
    ids = f", {len(one.task_ids)} ids" if one.task_ids[1:] else ""
    when = ", once its inputs exist" if one.provisional else ""
    yield f"{one_line(one.name)}: task {one.task}{ids}, on {_place(one)}{when}"
    sizes = [
        f"{key}={one.rqmt[key]:g}" for key in _SIZES if isinstance(one.rqmt.get(key), int | float) and one.rqmt[key]
    ]
    nodes = [f"nodes={one.nodes}"] if one.nodes > 1 else []
    yield f"  rqmt     {' '.join(nodes + sizes)}" + (f": {_cost(one.gpu_hours)}" if one.gpu_hours else "")
    if one.pause_at is not None:
        yield f"  pauses   at step {one.pause_at}, and goes on only if something needs that"
    if one.sizes:
        yield f"  sizes    {', '.join(map(_size, one.sizes))}"
    if one.rqmt.get("python"):
        yield f"  python   {one.rqmt['python']}"
    if one.env:
        yield f"  env      {' '.join(_assignments(one.env))}"
    if one.program is not None:
        yield f"  program  {shlex.join(one.program)}"
    for group in one.groups:
        each = f"cpu={group.cpu:g} gpu={group.gpu} mem={group.mem:g}" + (f" image={group.image}" if group.image else "")
        yield f"  group    {group.name}: {group.workers} x {each}"
        yield f"           {' '.join([*_assignments(group.env), shlex.join(group.command)])}"
    yield f"  command  {shlex.join(one.command)}"
    if with_script and one.script:
        yield from (f"  | {line}" for line in one.script.splitlines())


def _size(size: PlannedSize) -> str:
    accumulation = f" (accumulation {' and '.join(map(str, size.accumulation))})" if size.accumulation else ""
    return counted(size.nodes, "node") + accumulation


def _assignments(env: Mapping[str, str]) -> list[str]:
    return [f"{name}={shlex.quote(value)}" for name, value in env.items()]
