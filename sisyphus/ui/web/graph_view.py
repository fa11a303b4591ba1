"""The graph, folded to a size that can be read. Graphviz places it, and is given numbers only, never a user's text."""

import functools
import importlib.util
import math
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from sisyphus.base.errors import UserError
from sisyphus.ui.web import frame as f
from sisyphus.ui.web.activity import cut_short, job_row, progress
from sisyphus.ui.web.html import Html, tag
from sisyphus.views.folding import Box, Group, edges_between, fold
from sisyphus.views.query import lineage, select
from sisyphus.views.snapshot import Entry, by_urgency, is_stuck, state_counts, urgency

BOX_WIDTH, BOX_HEIGHT = 196, 58
_INCH = 72
_PATIENCE_S = 60
# In a process of its own: Graphviz holds the interpreter's lock, and its crash must not take a manager along.
_PROGRAM = (
    "import sys, pygraphviz; graph = pygraphviz.AGraph(string=sys.stdin.read()); "
    "sys.stdout.buffer.write(graph.draw(format='plain', prog='dot'))"
)
_NEVER_FOLDED = 40
_MOST_BOXES = 120
_MOST_EDGES = 300
_MOST_APART = 12
_PADDING = 12
_STRIPE_WIDTH = BOX_WIDTH - 30
_BROADEST_ROW = 6
_SCREEN = 16 / 9

Point = tuple[float, float]
Edge = tuple[int, int]


class Drawing(NamedTuple):
    width: float
    height: float
    corners: dict[int, Point]  # the upper left one of each box
    curves: dict[Edge, list[Point]]  # the control points of a Bézier spline


@functools.lru_cache(maxsize=32)
def lay_out(boxes: int, edges: tuple[Edge, ...], sideways: bool) -> Drawing:
    if importlib.util.find_spec("pygraphviz") is None:
        raise UserError('Drawing the graph needs the extra "web". In a clone of Uphill, run: pip install ".[web]"')
    source = (
        f"digraph {{ rankdir={'LR' if sideways else 'TB'}; ranksep={0.8 if sideways else 0.45};"
        "nodesep=0.2; nslimit=5; edge [dir=none];"
        f'node [shape=box, fixedsize=true, label="", width={BOX_WIDTH / _INCH:.4f}, height={BOX_HEIGHT / _INCH:.4f}];'
        f"{''.join(f'{box};' for box in range(boxes))}{''.join(f'{tail}->{head};' for tail, head in edges)}}}"
    )
    try:
        # From the root, because a setup's own modules could hide those of the standard library.
        done = subprocess.run(
            [sys.executable, "-c", _PROGRAM], input=source, text=True, capture_output=True, timeout=_PATIENCE_S, cwd="/"
        )
    except subprocess.TimeoutExpired:
        raise UserError(f"Graphviz found no layout within {_PATIENCE_S} s. Search for a part of the graph.") from None
    if done.returncode:
        raise UserError(f"Graphviz failed: {done.stderr.strip()[-300:]}. Search for a part of the graph.")
    return _parse(done.stdout)


def _parse(plain: str) -> Drawing:
    (_, _, width, height), *lines = (line.split() for line in plain.replace("\\\n", "").splitlines())

    def point(x: str, y: str) -> Point:
        return float(x) * _INCH, (float(height) - float(y)) * _INCH

    layout = Drawing(float(width) * _INCH, float(height) * _INCH, {}, {})
    for kind, *fields in lines:
        if kind == "node":
            x, y = point(*fields[1:3])
            layout.corners[int(fields[0])] = x - BOX_WIDTH / 2, y - BOX_HEIGHT / 2
        elif kind == "edge":
            numbers = fields[3 : 3 + 2 * int(fields[2])]
            layout.curves[int(fields[0]), int(fields[1])] = list(map(point, numbers[::2], numbers[1::2]))
    return layout


def render(page: f.Page) -> Html:
    entries, found, apart = _scope(page)
    if not entries:
        return page.document("Graph", page.active_filters(), f.nothing("No job matches."))
    unfolded = Group.parse(page.query["open"]) if "open" in page.query else None
    boxes = fold(entries, _MOST_BOXES, apart if len(entries) > _NEVER_FOLDED else set(entries), unfolded)
    if "more" in page.query and (rest := next((box for box in boxes if box.is_rest), None)):
        page.show_rest(_title(rest), rest.entries, lambda entry: job_row(page, entry), "jobs")
    edges, left_out = edges_between(boxes, _MOST_EDGES)
    try:
        layout = lay_out(len(boxes), tuple(edges), _fits_better_sideways(boxes))
    except UserError as error:
        return page.document("Graph", tag("p.notice.tone-queued", str(error)), _as_table(page, boxes, edges))
    note = f.plural(len(entries), "job")
    if len(boxes) < len(entries):
        note += f" in {len(boxes)} boxes; click a stack to unfold it"
    if left_out:
        note += f"; the {left_out:,} longest arrows are left out"
    legend = (tag(f"span.key.{f.tone(state)}", f"{count:,} {state}") for state, count in state_counts(entries).items())
    buttons = (("\N{MINUS SIGN}", "0.7", "Zoom out"), ("+", "1.43", "Zoom in"), ("Fit", "fit", "Show everything"))
    toolbar = tag(
        "div.toolbar",
        legend,
        f.dim(note),
        page.active_filters(),
        tag("a.filter", "unfolded ✕", href=page.here(open=None)) if "open" in page.query else None,
        tag("span.buttons", (tag("button", text, data_zoom=zoom, title=title) for text, zoom, title in buttons)),
    )
    return page.document("Graph", tag("section.card.canvas", toolbar, _drawing(page, boxes, layout, found)))


def _scope(page: f.Page) -> tuple[list[Entry], set[Entry], set[Entry]]:
    """The jobs to draw, those among them that were asked for, and those that must not be folded."""
    entries = select(page.snapshot, page.filters)
    if page.filters.keys() - {"job"}:
        related = lineage(entries)
        apart = by_urgency(entries)[:_MOST_APART]
        return [entry for entry in page.snapshot.entries.values() if entry in related], set(entries), set(apart)
    if centre := page.snapshot.entries.get(page.query.get("job", "")):
        sides = (by_urgency(side)[:_MOST_APART] for side in (centre.inputs, centre.users))
        return entries, {centre}, {centre}.union(*sides)
    failed = [entry for entry in entries if is_stuck(entry.state)]
    return entries, set(), set(failed if len(failed) <= _MOST_APART else ())


def _fits_better_sideways(boxes: list[Box]) -> bool:
    rows = Counter(min(entry.depth for entry in box.entries) for box in boxes)
    long, broad = len(rows), max(rows.values())
    sideways = max(long * (BOX_WIDTH + 36) / _SCREEN, broad * (BOX_HEIGHT + 18))
    return broad > _BROADEST_ROW or sideways <= max(broad * (BOX_WIDTH + 18) / _SCREEN, long * (BOX_HEIGHT + 36))


def _drawing(page: f.Page, boxes: list[Box], layout: Drawing, found: set[Entry]) -> Html:
    def interest(index: int) -> tuple[bool, bool, int]:
        entries = boxes[index].entries
        is_unfolded = Group.parse(page.query.get("open", "")).holds(entries[0])
        return not is_unfolded, found.isdisjoint(entries), min(urgency(entry.state) for entry in entries)

    x, y = layout.corners[min(range(len(boxes)), key=interest)]
    drawing = tag(
        "g",
        (_arrow(tail, head, curve) for (tail, head), curve in layout.curves.items()),
        (_box(page, index, box, layout.corners[index], found) for index, box in enumerate(boxes)),
        id="drawing",
        data_focus=f"{x + BOX_WIDTH / 2:.0f} {y + BOX_HEIGHT / 2:.0f}",
    )
    return tag("svg", drawing, id="graph")


def _arrow(tail: int, head: int, curve: list[Point]) -> Html:
    start, *rest = (f"{x:.1f},{y:.1f}" for x, y in curve)
    x, y = curve[-1]
    before = next((point for point in reversed(curve) if point != curve[-1]), (x - 1, y))
    turn = f"translate({x:.1f} {y:.1f}) rotate({math.degrees(math.atan2(y - before[1], x - before[0])):.0f})"
    line, tip = tag("path", d=f"M{start}C{' '.join(rest)}"), tag("polygon", points="0,0 -8,-3.5 -8,3.5", transform=turn)
    return tag("g.edge", line, tip, data_ends=f"{tail} {head}")


def _box(page: f.Page, index: int, box: Box, corner: Point, found: set[Entry]) -> Html:
    counts = state_counts(box.entries)
    if len(box.entries) == 1:
        (entry,) = box.entries
        title, subtitle, hint = entry.name, f"{entry.state} · {entry.kind}" if entry.names else entry.state, entry.id
        subtitle = cut_short(entry) or subtitle
        shifts, stripe = [0], _progress_stripe(entry)
    else:
        title, subtitle, hint = _title(box), f.counts_text(counts), _title(box)
        shifts, stripe = [6, 3, 0], list(_states_stripe(counts))
    size = {"width": BOX_WIDTH - shifts[0], "height": BOX_HEIGHT - shifts[0], "rx": 8}
    most = 17 if title == hint.rpartition("/")[2] and len(box.entries) == 1 else 21  # a hash has wide letters
    top = 25 if not stripe else 22 + shifts[0] / 2
    link = tag(
        f"a.box.{f.tone(next(iter(counts)))}{'' if found.isdisjoint(box.entries) else '.found'}",
        tag("title", f"{hint}\n{f.counts_text(counts)}"),
        (tag("rect.sheet", x=shift, y=shifts[0] - shift, **size) for shift in shifts),
        tag("text.name", _shortened(title, most), x=_PADDING, y=top),
        tag("text.detail", subtitle if len(subtitle) <= 28 else subtitle[:27] + "…", x=_PADDING, y=top + 16),
        stripe,
        href=_target(page, box),
        data_box=index,
    )
    return tag("g", link, transform=f"translate({corner[0]:.1f} {corner[1]:.1f})")


def _stripe(kind: str, start: float, width: float) -> Html:
    return tag(f"rect.stripe.{kind}", x=_PADDING + start, y=BOX_HEIGHT - 11, width=width, height=4)


def _progress_stripe(entry: Entry) -> list[Html]:
    run = progress(entry)
    if run is None or run.fraction is None:
        return []
    return [_stripe("empty", 0, _STRIPE_WIDTH), _stripe("", 0, run.fraction * _STRIPE_WIDTH)]


def _states_stripe(counts: dict[str, int]) -> Iterator[Html]:
    """Each state keeps a visible share, however rare it is."""
    least, start = 4, 0.0
    unit = (_STRIPE_WIDTH - least * len(counts)) / sum(counts.values())
    for state, count in f.in_order_of_progress(counts):
        yield _stripe(f.tone(state), start, least + count * unit)
        start += least + count * unit


def _title(box: Box) -> str:
    kinds = box.kinds
    what = kinds.pop() if len(kinds) == 1 else f"jobs of {len(kinds)} classes"
    return f"{len(box.entries):,} {'more' if box.is_rest else chr(0xD7)} {what}"


def _target(page: f.Page, box: Box) -> str:
    if len(box.entries) == 1:
        return page.url(f.JOB + box.entries[0].id)
    if box.is_rest:
        return page.here(more="jobs")
    return page.here(open=box.group)


def _shortened(name: str, most: int) -> str:
    """Aliases differ at their ends, and ids at both."""
    return name if len(name) <= most else f"{name[: most // 2]}…{name[-(most // 2) :]}"


def _as_table(page: f.Page, boxes: list[Box], edges: list[tuple[int, int]]) -> Html:
    links = [
        page.link(box.entries[0]) if len(box.entries) == 1 else tag("a", _title(box), href=_target(page, box))
        for box in boxes
    ]
    rows = (
        (link, f.counts_text(state_counts(box.entries)), [tag("div", links[tail]) for tail, to in edges if to == head])
        for head, (link, box) in enumerate(zip(links, boxes, strict=True))
    )
    return f.card("Dependencies", f.table(("Job", "State", "Inputs"), rows))
