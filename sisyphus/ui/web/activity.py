"""What a job is doing, or why it is not, and a glimpse of what it has made."""

import os
import stat
import time
from typing import NamedTuple

from sisyphus import global_constants as s
from sisyphus.base.notices import readable_size
from sisyphus.job_path import AbstractPath
from sisyphus.store.job_folder import folder_of
from sisyphus.ui.web import frame as f
from sisyphus.ui.web.charts import number
from sisyphus.ui.web.html import Content, Html, tag
from sisyphus.views.snapshot import Entry, is_stuck
from sisyphus.views.status import JobRow, shortage, with_task
from sisyphus.views.trainings import cut_short_at, cut_short_text, paused_at

_MOST_IDS_READ = 20
_MOST_NAMED = 3


class TrainingProgress(NamedTuple):
    fraction: float | None
    facts: str
    where: str


def job_row(page: f.Page, entry: Entry) -> tuple[Content, ...]:
    kind = f.dim(f" {entry.kind}") if entry.names else None
    held_up = tag("div.dim", text) if (text := blocks(page, entry)) else None
    return f.badge(entry.state), (page.link(entry), kind), (activity(page, entry), held_up)


def activity(page: f.Page, entry: Entry) -> Content:
    if (run := progress(entry)) is not None:
        bar = None if run.fraction is None else f.meter(run.fraction)
        separator = " · " if run.facts and run.where else ""
        return tag("div.progress", bar, tag("span", run.facts, f.dim(separator, run.where)))
    if entry.state == s.STATE_WAITING:
        return _waits_for(page, entry)
    if entry.state == s.STATE_PAUSED:
        return f"paused at step {paused_at(entry.job)}"
    if remark := cut_short(entry):
        return remark
    if entry.status.reason:
        return entry.status.reason.rpartition("\n")[2]
    return f.dim("output " + _some(entry.outputs)) if entry.outputs else None


def cut_short(entry: Entry) -> str | None:
    return cut_short_text(cut_short_at(entry.job)) if entry.state == s.STATE_FINISHED else None


def _some(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + _and_more(len(names) - _MOST_NAMED)


def _and_more(count: int) -> str:
    return f" and {count:,} more" if count > 0 else ""


def _waits_for(page: f.Page, entry: Entry) -> Content:
    """The culprit, however far upstream that is."""
    culprit = page.blocking.culprit(entry.job)
    source = page.snapshot.entries.get(culprit.subject)
    if source is entry:
        return f.dim("needs an input that is not available")
    if source is None:
        return f.dim("blocked by the missing ", tag("code", culprit.subject))
    if culprit.needs_user:
        return f.dim("blocked by ", page.link(source), f" ({culprit.state})")
    awaited = page.blocking.awaited(entry.job)
    return f.dim("waits for ", page.link(source), _and_more(len(awaited) - 1) if source.job in awaited else None)


def blocks(page: f.Page, entry: Entry) -> str | None:
    is_in_the_way = is_stuck(entry.state) or entry.state == s.STATE_HOLD
    return f"It {page.blocking.blocked_by(entry.job)}." if is_in_the_way else None


def progress(entry: Entry) -> TrainingProgress | None:
    """None unless a task of it is running."""
    status = entry.status
    if not (running := len(status.ids_in(s.STATE_RUNNING))):
        return None
    row = with_task(JobRow(entry.id, entry.name, entry.state, [], [], ""), entry.job, status, _MOST_IDS_READ)
    facts = [shortage(row.nodes, row.full_size), row.reason, row.info]
    if row.gpus_idle_hours:
        facts.insert(0, f"GPUs idle for {f.duration(row.gpus_idle_hours * 3600)}")
    if len(status.ids) > 1:
        facts.append(f"{len(status.ids_in(s.STATE_FINISHED)):,}/{len(status.ids):,} done, {running:,} running")
    elif row.step is not None:
        facts.append(f"step {row.step:,.10g}" + (f"/{row.total_steps:,.10g}" if row.total_steps else ""))
    facts += [f"{name} {number(value)}" for name, value in list((row.metrics or {}).items())[:2]]
    where = [f.duration(time.time() - row.started) if row.started else None, _some(list(row.hosts))]
    return TrainingProgress(row.progress, " · ".join(filter(None, facts)), " on ".join(filter(None, where)))


def content(path: AbstractPath, longest: int) -> Html:
    """The text of a job's short file, and else what it is."""
    file = path.get_path()
    try:
        status = os.lstat(file)
        if not stat.S_ISREG(status.st_mode):
            return f.dim("folder" if stat.S_ISDIR(status.st_mode) else "link")
        is_own = path.creator is not None and is_inside(file, folder_of(path.creator).path)
        if is_own and 0 < status.st_size <= longest:
            with open(file, encoding="utf-8") as text:
                return tag("code.value", text.read(longest).strip())
    except PermissionError:
        return f.dim("not readable")
    except OSError:
        return f.dim("not written")
    except UnicodeDecodeError:
        pass
    return f.dim(f"{status.st_size} bytes" if status.st_size < 1000 else readable_size(status.st_size))


def is_inside(file: str, folder: str) -> bool:
    return os.path.realpath(file).startswith(os.path.realpath(folder) + os.sep)
