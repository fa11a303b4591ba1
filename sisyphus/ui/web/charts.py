"""Line charts. This says what they show, and static/charts.js has Plotly draw it. The address holds every choice."""

import functools
import importlib.util
import json
import math
import os
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sisyphus.base.versioned_json import NewerFormat
from sisyphus.store.metrics_file import Curve
from sisyphus.ui.web import frame as f
from sisyphus.ui.web.html import Content, Html, tag
from sisyphus.views.curves import between, curves_of, marks_of, thinned
from sisyphus.views.snapshot import Entry

LIBRARY, CURVES = "/static/plotly.js", "/curves/"

_MOST_CHARTS = 24
_COLOURS = (  # each stands out on a light and on a dark card
    *("#3b82f6", "#f97316", "#16a34a", "#e11d48", "#a855f7", "#06b6d4"),
    *("#d4a80b", "#ec6fc0", "#84b81b", "#a1673a", "#5f55d6", "#7c8ba1"),
)
_GOLDEN_ANGLE = 137.5


class Run(NamedTuple):
    entry: Entry  # a training
    name: str
    colour: str
    curves: dict[str, Curve]
    fault: str | None  # why it has none

    @property
    def key(self) -> str:
        """Short, for the address."""
        return f"{zlib.crc32(self.entry.id.encode()):08x}"


def run_of(entry: Entry, name: str, index: int = 0) -> Run:
    colour = _COLOURS[index] if index < len(_COLOURS) else f"hsl({index * _GOLDEN_ANGLE % 360:.0f}, 60%, 50%)"
    try:
        return Run(entry, name, colour, curves_of(entry.job), None)
    except (NewerFormat, PermissionError) as error:
        return Run(entry, name, colour, {}, str(error))


def number(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


@functools.cache
def library() -> str | None:
    """The script that comes with the package, which is slow to import and so is not."""
    found = importlib.util.find_spec("plotly")
    if found is None or found.origin is None:
        return None
    with open(f"{os.path.dirname(found.origin)}/package_data/plotly.min.js", encoding="utf-8") as file:
        return file.read()


def metric_names(page: f.Page, runs: Sequence[Run]) -> list[str]:
    """Those that hold any of the words that were typed."""
    words = page.query.get("metrics", "").lower().replace(",", " ").split() or [""]
    logged = dict.fromkeys(name for run in runs for name in run.curves)
    return [name for name in logged if any(word in name.lower() for word in words)]


def choices(page: f.Page, key: str, labels: Mapping[str, str]) -> Html:
    """The first is the default, and has the value ""."""
    chosen = page.query[key] if page.query.get(key) in labels else ""
    return tag("span.choices", (_button(label, key, value, value == chosen) for value, label in labels.items()))


def _button(label: str, key: str, value: str, is_pressed: bool, hint: str | None = None) -> Html:
    return tag("button", label, data_key=key, data_value=value, aria_pressed=str(is_pressed).lower(), title=hint)


def switch(page: f.Page, run: Run, label: Content = None) -> Html:
    is_on = run.key not in page.query.get("off", "").split(".")
    return tag(
        "button.run",
        label,
        role="switch",
        aria_checked=str(is_on).lower(),
        aria_label=run.name,
        data_run=run.key,
        style=f"--colour:{run.colour}",
    )


def metrics_card(page: f.Page, runs: Sequence[Run], names: Sequence[str], rungs: Sequence[int] = ()) -> Html | None:
    faults = [f.nothing(run.fault) for run in runs if run.fault]
    if not any(run.curves for run in runs):
        return f.card("Metrics", faults) if faults else None
    shown = names[:_MOST_CHARTS]
    described: list[dict[str, Any]] = [
        {
            "key": run.key,
            "name": run.name,
            "colour": run.colour,
            "marks": list(marks_of(run.entry.job)),
            "source": page.url(CURVES + run.entry.id, {"names": json.dumps(shown), "state": _state_of(run.curves)}),
        }
        for run in runs
        if run.curves
    ]
    figures = [_figure(page, name, _last(runs[0].curves[name]) if len(runs) == 1 else None) for name in shown]
    rest = f"These are the first {len(shown)} of {len(names):,} metrics. Type a part of a name to see others."
    return f.card(
        "Metrics",
        faults,
        _legend(page, runs) if len(runs) > 1 else None,
        _charts(page, figures, runs=described, rungs=rungs, zoom="zoom") if shown else f.nothing("No metric matches."),
        f.nothing(rest) if len(names) > len(shown) else None,
        _key(rungs, {mark.kind for run in described for mark in run["marks"]}) if library() else None,
        aside=_controls(page),
    )


def usage_charts(page: f.Page, curves: Mapping[str, Curve]) -> Html:
    """Their times are seconds since the start. They are short, so they come with the page."""
    drawn = {name: _columns(curve, range(len(curve)), 0) for name, curve in curves.items()}
    run = {"key": "usage", "name": "", "colour": _COLOURS[0], "marks": [], "curves": drawn}
    figures = [_figure(page, name, tag("b", number(curve[-1].value))) for name, curve in curves.items()]
    return _charts(page, figures, runs=[run], rungs=[], zoom="usage", isUsage=True)


def _state_of(curves: Mapping[str, Curve]) -> str:
    """It changes when they do, so that the browser asks only for the runs that have news."""
    return f"{sum(map(len, curves.values()))}-{max(curve.times[-1] for curve in curves.values())}"


def _last(curve: Curve) -> Content:
    step, value, _ = curve[-1]
    return f"step {step:,}", tag("b" if math.isfinite(value) else "b.tone-failed", number(value))


def _charts(page: f.Page, figures: Sequence[Html], **description: object) -> Html:
    lack = f.nothing('Charts need Plotly. Run pip install ".[web]" in a clone of Uphill, and start this page again.')
    grid = tag("div.plots", figures, data_charts=json.dumps(description), data_library=page.url(LIBRARY))
    return grid if library() else tag("div", lack, tag("div.plots", figures))


def _figure(page: f.Page, name: str, reading: Content) -> Html:
    def toggle(label: str, key: str, hint: str) -> Html:
        return _button(label, key, "" if key in page.query else "1", key in page.query, hint)

    tools = toggle("log", f"log:{name}", "Logarithmic scale"), toggle("wide", f"wide:{name}", "Enlarge")
    return tag(
        "figure.plot.wide" if f"wide:{name}" in page.query else "figure.plot",
        tag("figcaption", tag("span.name", name), tag("span.reading", reading), tools if library() else None),
        tag("line-chart", data_name=json.dumps(name)) if library() else None,
    )


def _controls(page: f.Page) -> Html:
    is_zoomed = any(key == "zoom" or key.startswith("y:") for key in page.query)
    smoothing = page.query.get("smooth", "0")
    return tag(
        "div.controls",
        tag("button", "Reset zoom", data_unzoom="", hidden=None if is_zoomed else ""),
        tag(
            "label",
            "Smoothing",
            tag("input", type="range", min=0, max=0.99, step=0.01, value=smoothing, data_key="smooth"),
            tag("output", smoothing),
        ),
        choices(page, "x", {"": "Steps", "time": "Time"}),
        tag(
            "input",
            type="search",
            value=page.query.get("metrics", ""),
            data_key="metrics",
            placeholder="Filter metrics",
            aria_label="Filter metrics",
        ),
    )


def _legend(page: f.Page, runs: Sequence[Run]) -> Html:
    keys = ".".join(run.key for run in runs)
    both = tag("button", "All", data_key="off", data_value=""), tag("button", "None", data_key="off", data_value=keys)
    return tag("div.legend", tag("span.choices", both), (switch(page, run, run.name) for run in runs))


def _key(rungs: Sequence[int], kinds: set[str]) -> Html:
    signs = {"paused": "○", "restarted": "▲", "resized": "◆"}
    marks = [*(["┆ rung"] if rungs else []), *(f"{sign} {kind}" for kind, sign in signs.items() if kind in kinds)]
    hints = tag("span.mouse", "Drag to zoom, double-click to go back"), tag("span.finger", "Widen a chart to zoom")
    return tag("div.signs", (tag("span", text) for text in (*marks, "✕ NaN or infinite")), hints)


def curves_json(page: f.Page) -> str:
    """The curves in `names`, with as much detail as `zoom` calls for."""
    entry = page.snapshot.entries.get(page.path.removeprefix(CURVES))
    curves = {} if entry is None else run_of(entry, entry.name).curves
    start = min((curve.times[0] for curve in curves.values()), default=0)
    try:
        names = set(json.loads(page.query["names"]))
    except (KeyError, TypeError, ValueError):
        names = set(curves)
    try:
        low, high = map(float, page.query.get("zoom", "").split("_"))
    except ValueError:
        low, high = -math.inf, math.inf

    def part(curve: Curve) -> range:
        is_by_time = page.query.get("x") == "time"
        return between(curve.times, start + low, start + high) if is_by_time else between(curve.steps, low, high)

    drawn = {name: _columns(curve, part(curve), start) for name, curve in curves.items() if name in names}
    return json.dumps(drawn, separators=(",", ":"))


def _columns(curve: Curve, part: range, start: float) -> dict[str, list[Any]]:
    means = thinned(curve.values, part)
    return {
        "steps": [int(curve.steps[index]) for index in means],
        "times": [_portable(round(curve.times[index] - start, 3), 15) for index in means],
        "values": [_portable(curve.values[index], 8) for index in means],
        "means": [_portable(mean, 8) for mean in means.values()],
    }


def _portable(value: float, digits: int) -> float | str:
    """JSON has no NaN. The texts are those that JavaScript's Number() reads."""
    return float(f"{value:.{digits}g}") if math.isfinite(value) else json.dumps(value)
