"""The table of figures, in Markdown, printed row by row."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from contenders import UPHILL

Figures = Mapping[str, float | str]  # by program. A text says why there is no number

_LABEL_WIDTH, _CELL_WIDTH, _TARGET_WIDTH = 54, 20, 33


class Verdict(NamedTuple):
    target: str
    met: bool | None  # None if a figure is lacking


class Row(NamedTuple):
    label: str
    unit: str
    figures: Figures
    verdict: Verdict | None = None

    def lead_over(self, name: str) -> float | None:
        """How many times better Uphill is."""
        ours, theirs = self.figures.get(UPHILL), self.figures.get(name)
        if not (isinstance(ours, int | float) and isinstance(theirs, int | float)):
            return None
        high, low = (ours, theirs) if self.unit.endswith("/s") else (theirs, ours)
        return high / low if low else math.inf

    def aiming(self, lead: float, name: str, target: str = "") -> "Row":
        actual = self.lead_over(name)
        met = None if actual is None else actual >= lead
        return self._replace(verdict=Verdict(target or f"{lead:g}x over {name}", met))


class Table:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._widths = [_LABEL_WIDTH, *[_CELL_WIDTH] * len(names), _TARGET_WIDTH]
        self.passed = True
        self._print(["Workload", *names, "Target"])
        self._print(["-" * width for width in self._widths])

    def add(self, row: Row) -> None:
        verdict = ""
        if row.verdict is not None:
            word = {True: "met", False: "MISSED", None: "not measured"}[row.verdict.met]
            verdict = f"{row.verdict.target}: {word}"
            self.passed &= row.verdict.met is not False
        self.passed &= "failed" not in row.figures.values() and not isinstance(row.figures.get(UPHILL), str)
        self._print([row.label, *(_cell(row, name) for name in self._names), verdict])

    def _print(self, cells: list[str]) -> None:
        padded = (cell.ljust(width) for cell, width in zip(cells, self._widths, strict=True))
        print("|", " | ".join(padded), "|", flush=True)


def _cell(row: Row, name: str) -> str:
    figure = row.figures.get(name, "")
    if isinstance(figure, str):
        return figure
    lead = None if name == UPHILL else row.lead_over(name)
    return f"{_rounded(figure)} {row.unit}".strip() + (
        "" if lead is None or math.isinf(lead) else f" ({_rounded(lead)}x)"
    )


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"
