"""Places boxes and arrows with Graphviz. It is given numbers only, never a user's text."""

import functools
import importlib.util
import subprocess
import sys
from typing import NamedTuple

from sisyphus.base.errors import UserError

BOX_WIDTH, BOX_HEIGHT = 196, 58
_INCH = 72
_PATIENCE_S = 60
# In a process of its own: Graphviz holds the interpreter's lock, and its crash must not take a manager along.
_PROGRAM = (
    "import sys, pygraphviz; graph = pygraphviz.AGraph(string=sys.stdin.read()); "
    "sys.stdout.buffer.write(graph.draw(format='plain', prog='dot'))"
)

Point = tuple[float, float]
Edge = tuple[int, int]


class Layout(NamedTuple):
    width: float
    height: float
    corners: dict[int, Point]  # the upper left one of each box
    curves: dict[Edge, list[Point]]  # the control points of a Bézier spline


@functools.lru_cache(maxsize=32)
def lay_out(boxes: int, edges: tuple[Edge, ...], sideways: bool) -> Layout:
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


def _parse(plain: str) -> Layout:
    (_, _, width, height), *lines = (line.split() for line in plain.replace("\\\n", "").splitlines())

    def point(x: str, y: str) -> Point:
        return float(x) * _INCH, (float(height) - float(y)) * _INCH

    layout = Layout(float(width) * _INCH, float(height) * _INCH, {}, {})
    for kind, *fields in lines:
        if kind == "node":
            x, y = point(*fields[1:3])
            layout.corners[int(fields[0])] = x - BOX_WIDTH / 2, y - BOX_HEIGHT / 2
        elif kind == "edge":
            numbers = fields[3 : 3 + 2 * int(fields[2])]
            layout.curves[int(fields[0]), int(fields[1])] = list(map(point, numbers[::2], numbers[1::2]))
    return layout
