"""The report as a web page, with the learning curve as a picture."""

import html
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sisyphus import Job, Task, tk
from sisyphus.training import read_metrics

WIDTH, HEIGHT, MARGIN = 640, 360, 50
MOST_TICKS = 8


class WritePage(Job):
    def __init__(self, report: tk.Path, metrics: tk.Path, scores: Any, best_step: tk.Variable) -> None:
        self.report = report
        self.metrics = metrics
        self.scores = scores  # what on_checkpoint returned
        self.best_step = best_step
        self.out_picture = self.output_path("learning_curve.svg")
        self.out = self.output_path("report.html")

    def tasks(self) -> Iterator[Task]:
        yield Task("run", mini_task=True)

    def run(self) -> None:
        held_out = {step: score.get() for step, score in self.scores.get().items()}
        picture = draw(read_metrics(self.metrics)["bits_per_byte"], held_out)
        Path(self.out_picture).write_text(picture, encoding="utf-8")
        Path(self.out).write_text(
            f'<!doctype html>\n<meta charset="utf-8">\n<title>Language model</title>\n{picture}\n'
            f"<p>The best checkpoint is that of step {self.best_step.get()}.</p>\n"
            f"<pre style='white-space: pre-wrap'>{html.escape(Path(self.report).read_text(encoding='utf-8'))}</pre>\n",
            encoding="utf-8",
        )


def draw(training: dict[int, float], held_out: dict[int, float]) -> str:
    """Bits per byte by step, as SVG: a line for the training batches, and a dot for each checkpoint."""
    line, dots = ([point for point in curve.items() if math.isfinite(point[1])] for curve in (training, held_out))
    across, up = (ticks(max((point[axis] for point in line + dots), default=1)) for axis in (0, 1))

    def x(step: float) -> float:
        return round(MARGIN + step / across[-1] * (WIDTH - 2 * MARGIN), 1)

    def y(bits: float) -> float:
        return round(HEIGHT - MARGIN - bits / up[-1] * (HEIGHT - 2 * MARGIN), 1)

    def label(text: object, left: float, top: float, anchor: str = "middle", colour: str = "black") -> str:
        return f'<text x="{left}" y="{top}" text-anchor="{anchor}" fill="{colour}">{text}</text>'

    corners = " ".join(f"{x(step)},{y(bits)}" for step, bits in line)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" font-family="sans-serif" '
        'font-size="13"><title>Learning curve</title><rect width="100%" height="100%" fill="white"/>',
        *(f'<path d="M{x(0)} {y(bits)}H{x(across[-1])}" stroke="#ddd"/>' for bits in up),
        *(label(bits, MARGIN - 8, y(bits) + 4, "end") for bits in up),
        *(label(step, x(step), y(0) + 18) for step in across),
        label("step", WIDTH / 2, HEIGHT - 10),
        label("bits per byte", MARGIN, MARGIN - 16, "start"),
        label("training batches", WIDTH - MARGIN - 120, MARGIN - 16, "end", "steelblue"),
        label("held-out text", WIDTH - MARGIN, MARGIN - 16, "end", "chocolate"),
        f'<polyline points="{corners}" fill="none" stroke="steelblue" stroke-width="1.5"/>',
        *(f'<circle cx="{x(step)}" cy="{y(bits)}" r="4" fill="chocolate"/>' for step, bits in dots),
        "</svg>",
    ]
    return "\n".join(parts)


def ticks(highest: float) -> range:
    """Round numbers from 0 up to `highest` or just beyond."""
    gap = next(m * 10**power for power in range(40) for m in (1, 2, 5) if m * 10**power * MOST_TICKS >= highest)
    return range(0, max(1, math.ceil(highest / gap)) * gap + 1, gap)
