"""One job: what it is, how it has run, and what it has logged."""

from collections.abc import Callable
from typing import Any

from sisyphus import global_constants as s
from sisyphus import global_settings as gs
from sisyphus.base.errors import UserError, describe_denial
from sisyphus.job_path import AbstractPath
from sisyphus.provenance.staleness import why_stale
from sisyphus.store import argument_records
from sisyphus.store.job_folder import folder_of
from sisyphus.store.job_records import JobRecords, LogFile
from sisyphus.store.metrics_file import Curve
from sisyphus.store.records import Cause
from sisyphus.ui.web import charts, compare
from sisyphus.ui.web import frame as f
from sisyphus.ui.web.activity import activity, blocks, content, cut_short, is_inside
from sisyphus.ui.web.html import Content, Html, tag
from sisyphus.views import job_logs
from sisyphus.views.attempts import AttemptRow, RestartRow, amount, attempts
from sisyphus.views.query import arguments
from sisyphus.views.snapshot import Entry, by_urgency, is_stuck
from sisyphus.views.trainings import warnings_of

_LOG_LINES, _MOST_LOG_LINES = 200, 20_000
_MOST_ROWS = 50
_MOST_ARGUMENTS = 1000
_MOST_LOGS = 300
_LONGEST_TEXT = 2000
_MOST_ATTEMPTS = 30
_MOST_RESTARTS = 5
_MOST_SIZES = 10
_TONES = {Cause.SUCCEEDED: "finished", Cause.INTERRUPTED: "held", Cause.LOST: "held", Cause.WITHDRAWN: "waiting"}
_CURVES = ("memory (GB)", "CPU (%)", "GPU (%)")


def render(page: f.Page, entry: Entry) -> Html:
    in_graph = tag("a", "Show in the graph", href=page.url(f.GRAPH, {"job": entry.id}))
    names = [*entry.names[1:], *(f"output {name}" for name in entry.outputs[:3])]
    origin = entry.job._sis_origin and f"from {entry.job._sis_origin}"
    facts = f.dim(tag("code", entry.job._sis_path()), (f" · {fact}" for fact in (*names, origin) if fact))
    return page.document(
        entry.name,
        tag(
            "div",
            tag("div.title", tag("h1", entry.name), f.badge(entry.state), compare.links(page, entry), in_graph),
            facts,
        ),
        _situation(page, entry),
        (tag("div.notice.tone-queued", text) for text in warnings_of(entry.job)),
        _from_its_folder(page, entry),
        tag(
            "div.columns",
            _arguments_card(page, entry),
            tag("div.stack", _outputs(page, entry), _inputs(page, entry), _users(page, entry)),
        ),
    )


def _from_its_folder(page: f.Page, entry: Entry) -> Content:
    try:
        records = JobRecords(folder_of(entry.job).path)
        runs = attempts(records)
        cards = attempts_card(page, records, runs), usage_card(page, records, runs)
        return _curves(page, entry), _log(page, records), *cards
    except PermissionError as error:
        return None if entry.state == s.STATE_INACCESSIBLE else tag("div.notice.tone-failed", describe_denial(error))


def _situation(page: f.Page, entry: Entry) -> Content:
    if entry.state == s.STATE_INACCESSIBLE:
        return tag("div.notice.tone-failed", entry.status.reason)
    if is_stuck(entry.state):
        again = () if entry.status.broken else ("\nTo run it again: ", page.command("retry", entry))
        advice = f.dim("To learn more: ", page.command("why", entry), *again)
        cause = entry.status.reason or "It has failed."
        return tag("div.notice.tone-failed", cause, "\n", blocks(page, entry), "\n", advice)
    if entry.state == s.STATE_FINISHED:
        return _cut_short(page, entry), _staleness(page, entry)
    doing = blocks(page, entry) or activity(page, entry)
    if entry.state == s.STATE_PAUSED:
        doing = doing, "\n", f.dim("To continue it, register one of its outputs.")
    return tag(f"div.notice.{f.tone(entry.state)}", doing) if doing else None


def _cut_short(page: f.Page, entry: Entry) -> Html | None:
    if (remark := cut_short(entry)) is None:
        return None
    advice = f.dim("To continue it: ", page.command("retry --reopen", entry))
    return tag("div.notice.tone-queued", f"It was {remark}.\n", advice)


def _staleness(page: f.Page, entry: Entry) -> Html | None:
    try:
        reasons = why_stale(entry.job)
    except (OSError, UserError):  # its record, or an input, cannot be read
        return None
    advice = f.dim("To rerun it and all that used it: ", page.command("retry --fresh", entry))
    return tag("div.notice.tone-queued", f"It is finished, but {'; '.join(reasons)}.\n", advice) if reasons else None


def _curves(page: f.Page, entry: Entry) -> Html | None:
    runs = [charts.run_of(entry, entry.name)]
    return charts.metrics_card(page, runs, charts.metric_names(page, runs), compare.rungs_of(page, {entry.id}))


def _log(page: f.Page, records: JobRecords) -> Html | None:
    logs = [log for log in records.logs() if log.size]
    try:
        chosen = next((log for log in logs if log.name == page.query.get("log")), None) or job_logs.choose(records)
    except job_logs.NoSuchLog:
        return None
    count = min(page.number("lines", _LOG_LINES), _MOST_LOG_LINES)
    file = f"{records.folder}/{chosen.name}"
    if is_inside(file, records.folder) or is_inside(file, gs.BASE_DIR):
        lines = [_cut(line) for line in job_logs.tail(records, chosen, count)]
    else:
        lines = [f"{chosen.name} is a link that leads out of the setup, so it is not shown."]
    is_cut = len(lines) == count < _MOST_LOG_LINES
    earlier = tag("a", "Earlier lines", href=page.here(lines=count * 10, log=chosen.name)) if is_cut else None
    listed = dict.fromkeys([*logs[:_MOST_LOGS], chosen])
    several_ids = len({(log.task, log.task_id) for log in logs if log.task}) > 1
    tabs = page.tabs("log", ((log.name, _label(log, several_ids)) for log in listed), chosen.name)
    return f.card("Log", tag("pre.log", "\n".join(lines)), aside=(earlier, tabs))


def _label(log: LogFile, several_ids: bool) -> str:
    if log.task is None:
        return log.name
    part = f"rank {log.rank}" if log.rank is not None else f"node {log.node}" if log.node is not None else log.part
    return " ".join(filter(None, [f"{log.task}.{log.task_id}" if several_ids or not part else None, part]))


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}… ({len(text):,} characters)"


def _arguments_card(page: f.Page, entry: Entry) -> Html:
    def shown(value: object) -> Content:
        record = value if isinstance(value, dict) else {}
        source = page.snapshot.entries.get(record.get("job") or record.get("id") or "")
        if source is None:
            return tag("code", _cut(_in_setup(record.get("file") or argument_records.as_text(value))))
        return tag("code", record.get("file")), f.dim(" of ") if "file" in record else None, page.link(source)

    given = list(arguments(entry.job))
    listed = page.listing("Arguments", given, _MOST_ARGUMENTS, lambda one: (one[0], shown(one[1])), "pairs")
    return listed or f.card("Arguments", f.nothing("It takes none."))


def _in_setup(file: str) -> str:
    return file.removeprefix(f"{gs.BASE_DIR}/")


def _outputs(page: f.Page, entry: Entry) -> Html | None:
    paths = list(entry.job._sis_outputs.values())
    return page.listing("Outputs", paths, _MOST_ROWS, lambda path: (path.path, content(path, _LONGEST_TEXT)), "pairs")


def _inputs(page: f.Page, entry: Entry) -> Html | None:
    def row(path: AbstractPath) -> tuple[Content, Content]:
        source = None if path.creator is None else page.snapshot.entries.get(path.creator._sis_id())
        if source is not None:
            return f.badge(source.state), (page.link(source), " ", f.dim(path.path))
        is_missing = path.get_path() in page.snapshot.missing_inputs
        return f.badge(s.STATE_INPUT_MISSING) if is_missing else f.dim("file"), tag("code", _in_setup(path.path))

    return page.listing("Inputs", sorted(entry.paths), _MOST_ROWS, row, "jobs")


def _users(page: f.Page, entry: Entry) -> Html | None:
    users = by_urgency(entry.users)
    return page.listing("Used by", users, _MOST_ROWS, lambda user: (f.badge(user.state), page.link(user)), "jobs")


def outcome(run: AttemptRow) -> tuple[str, str]:
    """A word for it, and its colour."""
    if run.paused:
        return "paused", "paused"
    if run.cause is not None:
        return run.cause.replace("_", " "), _TONES.get(Cause(run.cause), "failed")
    if run.number is None:
        return "by the original", "waiting"
    return ("running", "running") if run.started else ("queued", "queued")


def restart_text(restart: RestartRow) -> str:
    checkpoint = "" if restart.checkpoint is None else f" (newest checkpoint: step {restart.checkpoint:,})"
    return f"{'resized' if restart.resizing else 'restarted'}: {restart.detail or restart.cause}{checkpoint}"


def attempts_card(page: f.Page, records: JobRecords, runs: list[AttemptRow]) -> Html | None:
    def restarts(run: AttemptRow) -> Content:
        earlier = len(run.restarts) - _MOST_RESTARTS
        lines = [f"{f.moment(one.time)} {restart_text(one)}" for one in run.restarts[-_MOST_RESTARTS:]]
        if earlier > 0:
            lines.insert(0, f.plural(earlier, "earlier restart"))
        if any(size.nodes != run.full_size for size in run.sizes):
            counts = [str(size.nodes) for size in run.sizes[-_MOST_SIZES:]]
            earlier_sizes = ["…"] if len(run.sizes) > _MOST_SIZES else []
            lines.append(f"nodes: {' → '.join(earlier_sizes + counts)} of {run.full_size}")
        return (tag("div.dim", line) for line in lines)

    def row(run: AttemptRow) -> tuple[Content, ...]:
        word, tone = outcome(run)
        waited = run.started - run.submitted if run.started and run.submitted else None
        log = run.log and tag("a", "log", href=page.here(log=run.log))
        return (
            (f"{run.task}.{run.task_id} ", f.dim(f"#{run.number}") if run.number else None),
            tag(f"span.badge.tone-{tone}", word),
            f.moment(run.started) if run.started else None,
            None if waited is None else f.duration(waited),
            f.duration(run.hours * 3600) if run.hours else None,
            (run.host, f.dim(f" and {run.nodes - 1} more") if run.host and run.nodes > 1 else None),
            (restarts(run), run.detail, " ", log if run.detail else None),
        )

    heads = ("Task", "Outcome", "Started", "Waited", "Ran", "Host", "")
    gpu_hours = sum(run.gpu_hours for run in runs)
    notes = [f"the last {_MOST_ATTEMPTS} of {len(runs):,}"] if len(runs) > _MOST_ATTEMPTS else []
    if gpu_hours:
        notes.append(f"{gpu_hours:,.2f} GPU-hours")
    listed = f.table(heads, map(row, runs[-_MOST_ATTEMPTS:]), "attempts")
    return f.card("Attempts", listed, aside=f.dim("; ".join(notes))) if runs else None


def usage_card(page: f.Page, records: JobRecords, runs: list[AttemptRow]) -> Html | None:
    run = next((run for run in reversed(runs) if run.hours), None)
    usage = {} if run is None else records.usage(run.task, run.task_id)
    if run is None or not usage:
        return None
    peak = usage.get("max") or {}
    figures: list[tuple[str, float, float, Callable[[float], str]]] = [
        ("Time", run.hours, amount(run.rqmt, "time"), lambda hours: f.duration(hours * 3600)),
        ("Peak memory", amount(peak, "rss"), amount(run.rqmt, "mem"), "{:.3g} GB".format),
        ("Peak CPUs", amount(peak, "cpu") / 100, amount(run.rqmt, "cpu"), "{:.3g}".format),
    ]
    gauges = (
        tag(
            "div.gauge",
            tag("div", name, f.dim(tag("b", text(used)), f" of {text(asked)}" if asked else None)),
            f.meter(used / asked, "queued" if used > 0.9 * asked else "running") if asked else None,
        )
        for name, used, asked, text in figures
    )
    whose = f.dim(f"{run.task}.{run.task_id}", ", on its first node" if run.nodes > 1 else None)
    return f.card("Usage", tag("div.charts", gauges), _usage_curves(page, usage.get("samples") or []), aside=whose)


def _usage_curves(page: f.Page, samples: list[list[Any]]) -> Html | None:
    curves = {
        name: Curve(range(len(rows)), [row[column] for row in rows], [row[0] for row in rows])
        for column, name in enumerate(_CURVES, 1)
        if len(rows := [row for row in samples if row[column] is not None]) > 1
    }
    return charts.usage_charts(page, curves) if curves else None
