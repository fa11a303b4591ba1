"""`sis report`."""

import itertools
from collections.abc import Iterable, Iterator

from sisyphus.base.notices import counted, duration
from sisyphus.cli.command import Parser, add_configs, add_reload
from sisyphus.cli.context import Context, columns, with_index
from sisyphus.cli.goodput import goodput_lines
from sisyphus.views.pools import PoolReport, described, pool_reports
from sisyphus.views.report import TaskReport, report


def add_arguments(parser: Parser) -> None:
    parser.describe("sis report config.py", "It suggests requirements, and shows where the trainings' time went.")
    add_reload(parser)
    add_configs(parser)


@with_index
def run(context: Context) -> int:
    tasks = report(context.overview.jobs)
    lines, pools = _lines(tasks) if tasks else ["No job of this config has run yet."], pool_reports()
    context.answer({"tasks": tasks, "pools": pools}, itertools.chain(lines, _pool_lines(pools) if pools else ()))
    return 0


def _lines(tasks: list[TaskReport]) -> Iterator[str]:
    yield "The most that one task used / requested, on its first node:"
    yield from _table([{"task": _name(one), **_cells(one)} for one in tasks])
    yield ""
    yield f"In all: {duration(sum(one.hours for one in tasks))}, {sum(one.gpu_hours for one in tasks):.2f} GPU-hours."
    if restarts := sum(one.restarts for one in tasks):
        yield (
            f"Lost to {counted(restarts, 'restart')}: {duration(sum(one.lost_hours for one in tasks))} of work "
            f"({sum(one.lost_gpu_hours for one in tasks):.2f} GPU-hours), "
            f"and {duration(sum(one.waited_hours for one in tasks))} of waiting."
        )
    for task in tasks:
        if task.goodput is not None:
            yield from ("", *goodput_lines(task.goodput, f"Time of {_name(task)}"))


def _pool_lines(pools: list[PoolReport]) -> Iterator[str]:
    rows = [
        {
            "user": one.user if len({pool.user for pool in pools}) > 1 else "",
            "partition": one.partition or "",
            "each": described(one.size) + (", in turn" if one.in_turn else ""),
            "allocations": str(one.allocations),
            "tasks": str(one.tasks),
            "time": duration(one.hours),
            "CPU-hours": f"{one.cpu_hours:.2f}",
            "CPUs taken": f"{one.cpu_fill:.0%}",
            "mem taken": "" if one.mem_fill is None else f"{one.mem_fill:.0%}",
            "GPU-hours": f"{one.gpu_hours:.2f}" if one.gpu_hours else "",
            "GPUs taken": "" if one.gpu_fill is None else f"{one.gpu_fill:.0%}",
        }
        for one in pools
    ]
    yield from (
        "",
        "The pools and bundles of this work directory, and how much of them their tasks took:",
        *_table(rows),
    )


def _table(rows: list[dict[str, str]]) -> Iterable[str]:
    """Without its empty columns."""
    titles = [title for title in rows[0] if any(row[title] for row in rows)]
    return columns([titles, *([row[title] for title in titles] for row in rows)])


def _name(task: TaskReport) -> str:
    return f"{task.job_class.rpartition('/')[2]}.{task.task}"


def _cells(task: TaskReport) -> dict[str, str]:
    used, asked = task.used, task.requested

    def pair(key: str, unit: str = "") -> str:
        return f"{used[key]:.1f}" + (f" / {asked[key]:g}" if key in asked else "") + unit if key in used else ""

    return {
        "jobs": str(task.jobs),
        "time": duration(used["time"]) + (f" / {asked['time']:.3g} h" if "time" in asked else ""),
        "mem": pair("mem", " GB"),
        "cpu": pair("cpu"),
        "GPU load": f"{used['gpu_load']:.0f}%" if "gpu_load" in used else "",
        "GPU mem": pair("gpu_mem", " GB"),
        "GPU-hours": f"{task.gpu_hours:.2f}" if task.gpu_hours else "",
        "lost": f"{duration(task.lost_hours)} in {counted(task.restarts, 'restart')}" if task.restarts else "",
        "suggested rqmt": " ".join(f"{key}={value:g}" for key, value in task.suggested.items()),
    }
