"""Folding, layout and charts, on shapes that a recipe would be slow to make."""

import itertools
import math
import random

import pytest

from sisyphus import Job
from sisyphus.manager.scheduler import JobStatus
from sisyphus.ui.web.frame import duration
from sisyphus.ui.web.graph_view import BOX_HEIGHT, BOX_WIDTH, lay_out
from sisyphus.views.arranging import naturally
from sisyphus.views.curves import between, thinned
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


def test_a_long_curve_is_thinned_but_keeps_its_ends_spikes_and_gaps():
    values, odd = [1.0] * 100_000, {54_321: 77, 54_322: -5, 54_330: math.nan, 70_001: math.inf}
    for index, value in odd.items():
        values[index] = value
    means = thinned(values, range(len(values)))
    assert {0, *odd, 99_999} <= means.keys() and len(means) < 1000 and list(means) == sorted(means)
    assert means[0] == means[70_001] == 1 and 1 < means[54_321] < 2


def test_a_zoomed_curve_has_every_point_and_reaches_the_edges():
    steps = range(0, 1_000_000, 10)
    assert list(thinned(steps, between(steps, 95, 125))) == [9, 10, 11, 12, 13]


def test_names_are_ordered_by_the_numbers_in_them():
    names = ["lr0.001-w9", "lr0.001-w10", "lr0.003", "lr0.01", "lr1", "v1.9", "v1.10"]
    assert sorted(names) != sorted(set(names), key=naturally) == names


def test_durations_have_at_most_two_units():
    shown = [duration(seconds) for seconds in (-1, 9.96, 59.6, 1800, 3725, 90_000)]
    assert shown == ["0.0 s", "10 s", "1 min", "30 min", "1 h 2 min", "1 d 1 h"]
