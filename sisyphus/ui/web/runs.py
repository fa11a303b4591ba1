"""A job's attempts, and what the last one used."""

from collections.abc import Callable
from typing import Any

from sisyphus.store.job_records import JobRecords
from sisyphus.store.records import Cause
from sisyphus.ui.web import frame as f
from sisyphus.ui.web.charts import charts
from sisyphus.ui.web.html import Content, Html, tag
from sisyphus.views.attempts import AttemptRow, RestartRow, amount

_MOST_ATTEMPTS = 30
_MOST_RESTARTS = 5
_TONES = {Cause.SUCCEEDED: "finished", Cause.INTERRUPTED: "held", Cause.LOST: "held", Cause.WITHDRAWN: "waiting"}
_CURVES = ("memory (GB)", "CPU (%)", "GPU (%)")


def outcome(run: AttemptRow) -> tuple[str, str]:
    """A word for it, and its colour."""
    if run.cause is not None:
        return run.cause.replace("_", " "), _TONES.get(Cause(run.cause), "failed")
    if run.number is None:
        return "by the original", "waiting"
    return ("running", "running") if run.started else ("queued", "queued")


def restart_text(restart: RestartRow) -> str:
    checkpoint = "" if restart.checkpoint is None else f" (newest checkpoint: step {restart.checkpoint:,})"
    return f"restarted: {restart.detail or restart.cause}{checkpoint}"


def attempts_card(page: f.Page, records: JobRecords, runs: list[AttemptRow]) -> Html | None:
    def restarts(run: AttemptRow) -> Content:
        earlier = len(run.restarts) - _MOST_RESTARTS
        lines = [f"{f.moment(one.time)} {restart_text(one)}" for one in run.restarts[-_MOST_RESTARTS:]]
        return (tag("div.dim", line) for line in [f.plural(earlier, "earlier restart")] * (earlier > 0) + lines)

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
    notes = [f"the last {_MOST_ATTEMPTS} of {len(runs):,}"] * (len(runs) > _MOST_ATTEMPTS)
    notes += [f"{gpu_hours:,.2f} GPU-hours"] * bool(gpu_hours)
    listed = f.table(heads, map(row, runs[-_MOST_ATTEMPTS:]), "attempts")
    return f.card("Attempts", listed, aside=f.dim("; ".join(notes))) if runs else None


def usage_card(records: JobRecords, runs: list[AttemptRow]) -> Html | None:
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
    whose = f.dim(f"{run.task}.{run.task_id}" + ", on its first node" * (run.nodes > 1))
    return f.card("Usage", tag("div.charts", gauges), _course(usage.get("samples") or []), aside=whose)


def _course(samples: list[list[Any]]) -> Html | None:
    if len(samples) < 2:
        return None
    unit_s, unit = next((one for one in ((3600, "h"), (60, "min")) if samples[-1][0] > 3 * one[0]), (1, "s"))
    curves = {
        name: points
        for column, name in enumerate(_CURVES, 1)
        if (points := [(row[0] / unit_s, row[column]) for row in samples if row[column] is not None])
    }
    return charts(curves, f"after {{}} {unit}", from_zero=True) if curves else None
