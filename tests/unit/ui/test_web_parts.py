"""Folding, layout and charts, on shapes that a recipe would be slow to make."""

import itertools
import math
import random
import re

import pytest

from sisyphus import Job
from sisyphus.manager.scheduler import JobStatus
from sisyphus.ui.web.charts import charts, ticks
from sisyphus.ui.web.frame import duration
from sisyphus.ui.web.graph_view import BOX_HEIGHT, BOX_WIDTH, lay_out
from sisyphus.views.folding import edges_between, fold
from sisyphus.views.snapshot import Entry


def graph(size, classes, parents):
    jobs = [object.__new__(type(f"Kind{n}", (Job,), {})) for n in range(classes)]
    entries = []
    for n in range(size):
        inputs = [entries[index] for index in parents(n)] if n else []
        depth = max((source.depth + 1 for source in inputs), default=0)
        entries.append(Entry(jobs[n % classes], f"job{n}", [], lambda _: JobStatus("waiting"), inputs, depth=depth))
    return entries


SHAPES = {
    "chain": (1, lambda n: [n - 1]),
    "star": (3, lambda n: [0]),
    "tangle": (40, lambda n: random.Random(n).choices(range(n), k=3)),
    "many classes": (700, lambda n: [n // 2]),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_ten_thousand_jobs_of_any_shape_become_few_boxes_that_do_not_overlap(shape):
    entries = graph(10_000, *SHAPES[shape])
    boxes = fold(entries, 120, {entries[5000]})
    assert 1 < len(boxes) <= 121 and boxes[0].entries == [entries[5000]]
    assert sorted(entry.id for box in boxes for entry in box.entries) == sorted(entry.id for entry in entries)
    assert all(box.group.holds(entry) for box in boxes[1:] for entry in box.entries)
    edges, _ = edges_between(boxes, 300)
    layout = lay_out(len(boxes), tuple(edges), True)
    assert sorted(layout.curves) == edges and len(layout.corners) == len(boxes)
    for (x, y), (other_x, other_y) in itertools.combinations(layout.corners.values(), 2):
        assert abs(x - other_x) >= BOX_WIDTH or abs(y - other_y) >= BOX_HEIGHT


@pytest.mark.parametrize(
    "ends", [(0, 0), (5, 5), (-3, 7), (1e-9, 3e-9), (0.3, 0.1 + 0.2), (0, 5e-324), (-1e299, 1e299)]
)
def test_the_ticks_of_an_axis_enclose_its_values(ends):
    found = ticks(*ends)
    assert 2 <= len(set(found)) == len(found) <= 8 and found[0] <= ends[0] and found[-1] >= ends[1]


def test_a_long_curve_is_thinned_but_keeps_its_spike():
    drawn = charts({"loss": [(step, 77 if step == 54_321 else 1) for step in range(100_000)]})
    assert len(re.search('<polyline points="([^"]*)"', drawn)[1].split()) <= 402
    assert "&quot;step 54,321&quot;, &quot;77&quot;" in drawn


def test_a_curve_without_a_finite_value_says_so():
    drawn = charts({"loss": [(1, math.inf), (2, math.nan)]})
    assert ">nan<" in drawn and "<svg" not in drawn


def test_durations_have_at_most_two_units():
    shown = [duration(seconds) for seconds in (-1, 9.96, 59.6, 1800, 3725, 90_000)]
    assert shown == ["0.0 s", "10 s", "1 min", "30 min", "1 h 2 min", "1 d 1 h"]
