"""What the workloads of one run share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from contenders import ORIGINAL, UPHILL, Contender
from measuring import NoFigure, Usage
from table import Figures


@dataclass
class Bench:
    contenders: list[Contender]  # Uphill is the first
    scale: float
    by_cpu: bool
    repeats: int
    real: Path | None
    large_build: list[Figures] = field(default_factory=list)  # kept for the comparison with a million jobs

    @property
    def ours_and_original(self) -> list[Contender]:
        return [one for one in self.contenders if one.name in (UPHILL, ORIGINAL)]

    def size(self, jobs: int, least: int = 40) -> int:
        return max(least, round(jobs * self.scale))

    def seconds(self, usage: Usage) -> float:
        return usage.cpu_s if self.by_cpu else usage.wall_s


def columns(
    contenders: Iterable[Contender], count: int, figures_of: Callable[[Contender], Sequence[float]]
) -> list[Figures]:
    """Measures one contender after the other. Each yields `count` figures, one for each row."""
    rows: list[dict[str, float | str]] = [{} for _ in range(count)]
    for contender in contenders:
        try:
            figures: Sequence[float | str] = figures_of(contender)
        except NoFigure as reason:
            figures = [str(reason)] * count
        for row, figure in zip(rows, figures, strict=True):
            row[contender.name] = figure
    return [*rows]
