"""Line charts."""

import json
import math
from collections.abc import Callable, Mapping, Sequence

from sisyphus.ui.web.html import Html, tag

_ROW_WIDTH, _MOST_IN_A_ROW = 1200, 3
_HEIGHT, _LEFT, _RIGHT_MARGIN, _TOP, _BOTTOM = 190, 50, 14, 10, 166
_MOST_BUCKETS = 200
_FEW_POINTS = 30

Points = Sequence[tuple[float, float]]


def number(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


def charts(curves: Mapping[str, Points], x_form: str = "step {}", from_zero: bool = False) -> Html:
    """No curve is empty. `x_form` says what a number on the x axis means."""
    columns = min(len(curves), _MOST_IN_A_ROW)
    figures = (_chart(name, points, _ROW_WIDTH // columns, x_form, from_zero) for name, points in curves.items())
    return tag("div.charts", figures, style=f"--columns:{columns}")


def _chart(title: str, points: Points, width: int, x_form: str, from_zero: bool) -> Html:
    """The heading shows the last value, even if that is one that cannot be drawn."""
    x, y = points[-1]
    value = tag("b" if math.isfinite(y) else "b.tone-failed", number(y))
    caption = tag("figcaption", tag("span", title), tag("span.reading", x_form.format(number(x)), value))
    finite = _thinned([point for point in points if math.isfinite(point[0]) and abs(point[1]) < 1e300])
    return tag("figure.chart", caption, _drawing(finite, width, x_form, from_zero) if finite else None)


def _drawing(points: Points, width: int, x_form: str, from_zero: bool) -> Html:
    xs, ys = zip(*points, strict=True)
    right, y_ticks = width - _RIGHT_MARGIN, ticks(min(0, *ys) if from_zero else min(ys), max(ys))
    x_of, y_of = _scale(min(xs), max(xs), _LEFT, right), _scale(y_ticks[0], y_ticks[-1], _BOTTOM, _TOP)
    placed = [(round(x_of(x), 1), round(y_of(y), 1)) for x, y in points]
    readings = [(*at, x_form.format(number(x)), number(y)) for at, (x, y) in zip(placed, points, strict=True)]
    x_ticks = [x for x in ticks(min(xs), max(xs)) if min(xs) <= x <= max(xs)]
    return tag(
        "svg",
        (tag("line.grid", x1=_LEFT, x2=right, y1=y_of(y), y2=y_of(y)) for y in y_ticks),
        (tag("text", number(y), x=_LEFT - 7, y=y_of(y) + 4, text_anchor="end") for y in y_ticks),
        (tag("text", number(x), x=x_of(x), y=_BOTTOM + 17, text_anchor="middle") for x in x_ticks),
        tag("polyline", points=" ".join(f"{x},{y}" for x, y in placed)),
        (tag("circle", cx=x, cy=y, r=2.2) for x, y in (placed if len(placed) <= _FEW_POINTS else ())),
        tag("circle.cursor", cx=placed[-1][0], cy=placed[-1][1], r=3.5),
        viewBox=f"0 0 {width} {_HEIGHT}",
        data_readings=json.dumps(readings),
    )


def ticks(low: float, high: float) -> list[float]:
    """A few round numbers, from at most `low` to at least `high`."""
    if high - low <= max(abs(high) * 1e-9, 1e-300):
        margin = abs(high) / 10 if abs(high) > 1e-290 else 1
        low, high = low - margin, high + margin
    unit = 10.0 ** math.floor(math.log10((high - low) / 4))
    step = next(factor * unit for factor in (1, 2, 5, 10) if (high - low) / (factor * unit) <= 5)
    return [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: start + (end - start) * ((value - low) / (high - low) if high > low else 0.5)


def _thinned(points: Points) -> Points:
    """Keeps the extremes of each stretch, so that no spike is lost."""
    size = math.ceil(len(points) / _MOST_BUCKETS)
    if size <= 2:
        return points
    kept = {0, len(points) - 1}
    for start in range(0, len(points), size):
        stretch = range(start, min(start + size, len(points)))
        kept |= {pick(stretch, key=lambda index: points[index][1]) for pick in (min, max)}
    return [points[index] for index in sorted(kept)]
