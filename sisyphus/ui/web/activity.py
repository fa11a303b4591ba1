"""One line on what a job is doing, or why it is not."""

import math
import time
from typing import NamedTuple

from sisyphus import global_constants as s
from sisyphus.base.errors import describe_denial
from sisyphus.model.job_parts import folder_of
from sisyphus.store import metrics_file
from sisyphus.task import files_of
from sisyphus.ui.web import frame as f
from sisyphus.ui.web.charts import number
from sisyphus.ui.web.html import Content, tag
from sisyphus.ui.web.snapshot import Node, by_urgency, outside_files
from sisyphus.views.status import JobRow, with_running_id

_MOST_IDS_READ = 20
_MOST_NAMED = 3


class Progress(NamedTuple):
    fraction: float | None
    facts: str
    where: str


def job_rows(page: f.Page, nodes: list[Node]) -> list[tuple[Content, ...]]:
    def name(node: Node) -> Content:
        return page.link(node), f.dim(f" {node.kind}") if node.names else None

    return [(f.badge(node.state), name(node), activity(page, node)) for node in nodes]


def activity(page: f.Page, node: Node) -> Content:
    if (run := progress(node)) is not None:
        bar = None if run.fraction is None else f.meter(run.fraction)
        return tag("div.progress", bar, tag("span", run.facts, f.dim(" · " * bool(run.facts and run.where), run.where)))
    if node.state == s.STATE_WAITING:
        return _waits_for(page, node)
    if node.seen.reason:
        return node.seen.reason.rpartition("\n")[2]
    return f.dim("output " + _some(node.outputs)) if node.outputs else None


def _some(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + f" and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)


def _waits_for(page: f.Page, node: Node) -> Content:
    missing = [file for file in outside_files(node.paths) if file in page.snapshot.missing_inputs]
    unfinished = by_urgency(source for source in node.inputs if source.state != s.STATE_FINISHED)
    if missing or not unfinished:
        return f.dim(f"needs {_some(missing) or 'an input that is not available'}")
    more = f" and {len(unfinished) - 1:,} more" * (len(unfinished) > 1)
    return f.dim(
        "blocked, waits for " if node in page.snapshot.blocked else "waits for ", page.link(unfinished[0]), more
    )


def progress(node: Node) -> Progress | None:
    """None unless a task of it is running."""
    running = [task_id for task_id, status in node.seen.ids.items() if status.state == s.STATE_RUNNING]
    try:
        return _progress(node, running) if running else None
    except PermissionError as error:
        return Progress(None, describe_denial(error), "")


def _progress(node: Node, running: list[int]) -> Progress:
    seen = node.seen
    row = JobRow(node.id, node.name, node.state, [], [], "", task_ids={node.state: len(seen.ids)})
    for task_id in running[:_MOST_IDS_READ]:
        row = row if seen.task is None else with_running_id(row, files_of(seen.task, task_id))
    fraction, facts = seen.fraction, [seen.reason or row.reason, seen.info]
    if len(seen.ids) > 1:
        done = sum(status.state == s.STATE_FINISHED for status in seen.ids.values())
        fraction = done / len(seen.ids)
        facts.append(f"{done:,}/{len(seen.ids):,} done, {len(running):,} running")
    elif row.step is not None:
        fraction = row.step / row.total_steps if row.total_steps else fraction
        facts.append(f"step {row.step:,.10g}" + (f"/{row.total_steps:,.10g}" if row.total_steps else ""))
    if row.gpus_idle_hours:
        facts.insert(0, f"GPUs idle for {f.duration(row.gpus_idle_hours * 3600)}")
    latest = metrics_file.latest(metrics_file.file_of(folder_of(node.job).path))
    facts += [f"{name} {number(point.value)}" for name, point in list(latest.items())[:2]]
    where = [f.duration(time.time() - row.started) if row.started else None, _some(list(row.hosts))]
    fraction = None if fraction is None or math.isnan(fraction) else min(max(fraction, 0), 1)
    return Progress(fraction, " · ".join(filter(None, facts)), " on ".join(filter(None, where)))
