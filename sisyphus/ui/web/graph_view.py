"""The graph, folded to a size that can be read."""

import math
from collections import Counter
from collections.abc import Iterator

from sisyphus.base.errors import UserError
from sisyphus.ui.web import frame as f
from sisyphus.ui.web.activity import progress
from sisyphus.ui.web.folding import Box, Group, edges_between, fold
from sisyphus.ui.web.html import Html, tag
from sisyphus.ui.web.layout import BOX_HEIGHT, BOX_WIDTH, Layout, Point, lay_out
from sisyphus.ui.web.search import lineage, select
from sisyphus.ui.web.snapshot import TONES, Node, by_urgency, urgency

_MOST_APART = 12
_PADDING = 12
_STRIPE_WIDTH = BOX_WIDTH - 30
_BROADEST_ROW = 6
_SCREEN = 16 / 9


def render(page: f.Page) -> Html:
    nodes, found, apart = _scope(page)
    if not nodes:
        return page.document("Graph", page.active_filters(), f.nothing("No job matches."))
    boxes = fold(nodes, apart, Group.parse(page.query["open"]) if "open" in page.query else None)
    edges, left_out = edges_between(boxes)
    try:
        layout = lay_out(len(boxes), tuple(edges), _fits_better_sideways(boxes))
    except UserError as error:
        return page.document("Graph", tag("p.notice.tone-queued", str(error)), _as_table(page, boxes, edges))
    notes = [
        f.plural(len(nodes), "job")
        + (f" in {len(boxes)} boxes; click a stack to unfold it" * (len(boxes) < len(nodes))),
        *[f"the {left_out:,} longest arrows are left out"] * bool(left_out),
    ]
    legend = (tag(f"span.key.{f.tone(state)}", f"{count:,} {state}") for state, count in f.state_counts(nodes).items())
    buttons = (("\N{MINUS SIGN}", "0.7", "Zoom out"), ("+", "1.43", "Zoom in"), ("Fit", "fit", "Show everything"))
    toolbar = tag(
        "div.toolbar",
        legend,
        f.dim("; ".join(notes)),
        page.active_filters(),
        tag("a.filter", "unfolded ✕", href=page.here(open=None)) if "open" in page.query else None,
        tag("span.buttons", (tag("button", text, data_zoom=zoom, title=title) for text, zoom, title in buttons)),
    )
    return page.document("Graph", tag("section.card.canvas", toolbar, _drawing(page, boxes, layout, found)))


def _scope(page: f.Page) -> tuple[list[Node], set[Node], set[Node]]:
    """The jobs to draw, those among them that were asked for, and those that must not be folded."""
    nodes = select(page.snapshot, page.filters)
    if page.filters.keys() - {"job"}:
        related = lineage(nodes)
        apart = by_urgency(nodes)[:_MOST_APART]
        return [node for node in page.snapshot.nodes.values() if node in related], set(nodes), set(apart)
    if centre := page.snapshot.nodes.get(page.query.get("job", "")):
        sides = (by_urgency(side)[:_MOST_APART] for side in (centre.inputs, centre.users))
        return nodes, {centre}, {centre}.union(*sides)
    failed = [node for node in nodes if TONES.get(node.state) == "failed"]
    return nodes, set(), set(failed if len(failed) <= _MOST_APART else ())


def _fits_better_sideways(boxes: list[Box]) -> bool:
    rows = Counter(min(node.depth for node in box.nodes) for box in boxes)
    long, broad = len(rows), max(rows.values())
    sideways = max(long * (BOX_WIDTH + 36) / _SCREEN, broad * (BOX_HEIGHT + 18))
    return broad > _BROADEST_ROW or sideways <= max(broad * (BOX_WIDTH + 18) / _SCREEN, long * (BOX_HEIGHT + 36))


def _drawing(page: f.Page, boxes: list[Box], layout: Layout, found: set[Node]) -> Html:
    def interest(index: int) -> tuple[bool, bool, int]:
        nodes = boxes[index].nodes
        is_unfolded = Group.parse(page.query.get("open", "")).holds(nodes[0])
        return not is_unfolded, found.isdisjoint(nodes), min(urgency(node.state) for node in nodes)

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


def _box(page: f.Page, index: int, box: Box, corner: Point, found: set[Node]) -> Html:
    counts = f.state_counts(box.nodes)
    if len(box.nodes) == 1:
        (node,) = box.nodes
        title, subtitle, hint = node.name, f"{node.state} · {node.kind}" if node.names else node.state, node.id
        shifts, stripe = [0], _progress_stripe(node)
    else:
        title, subtitle, hint = _title(box), f.counts_text(counts), _title(box)
        shifts, stripe = [6, 3, 0], list(_states_stripe(counts))
    size = {"width": BOX_WIDTH - shifts[0], "height": BOX_HEIGHT - shifts[0], "rx": 8}
    top = 25 if not stripe else 22 + shifts[0] / 2
    link = tag(
        f"a.box.{f.tone(next(iter(counts)))}{'' if found.isdisjoint(box.nodes) else '.found'}",
        tag("title", f"{hint}\n{f.counts_text(counts)}"),
        (tag("rect.sheet", x=shift, y=shifts[0] - shift, **size) for shift in shifts),
        tag("text.name", _shortened(title, 21), x=_PADDING, y=top),
        tag("text.detail", subtitle if len(subtitle) <= 28 else subtitle[:27] + "…", x=_PADDING, y=top + 16),
        stripe,
        href=_target(page, box),
        data_box=index,
    )
    return tag("g", link, transform=f"translate({corner[0]:.1f} {corner[1]:.1f})")


def _stripe(kind: str, start: float, width: float) -> Html:
    return tag(f"rect.stripe.{kind}", x=_PADDING + start, y=BOX_HEIGHT - 11, width=width, height=4)


def _progress_stripe(node: Node) -> list[Html]:
    run = progress(node)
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
    kinds = {node.kind for node in box.nodes}
    what = kinds.pop() if len(kinds) == 1 else f"jobs of {len(kinds)} classes"
    return f"{len(box.nodes):,} {'more' if box.is_rest else chr(0xD7)} {what}"


def _target(page: f.Page, box: Box) -> str:
    if len(box.nodes) == 1:
        return page.url(f.JOB + box.nodes[0].id)
    if box.is_rest:
        return page.url(f.JOBS, {"group": box.group, "job": page.query.get("job")})
    return page.here(open=box.group)


def _shortened(name: str, most: int) -> str:
    """Aliases differ at their ends, and ids at both."""
    return name if len(name) <= most else f"{name[: most // 2]}…{name[-(most // 2) :]}"


def _as_table(page: f.Page, boxes: list[Box], edges: list[tuple[int, int]]) -> Html:
    links = [
        page.link(box.nodes[0]) if len(box.nodes) == 1 else tag("a", _title(box), href=_target(page, box))
        for box in boxes
    ]
    rows = (
        (link, f.counts_text(f.state_counts(box.nodes)), [tag("div", links[tail]) for tail, to in edges if to == head])
        for head, (link, box) in enumerate(zip(links, boxes, strict=True))
    )
    return f.card("Dependencies", f.table(("Job", "State", "Inputs"), rows))
