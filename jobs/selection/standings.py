"""How the runs of a sweep stand after each rung. Pure: the same scores give the same choice."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple


class Result(NamedTuple):
    """Of one run at one rung."""

    score: float | None
    remark: str = ""  # why it has no score, or that it was cut short


class Leg(NamedTuple):
    step: int | None  # None is the end
    results: dict[str, Result]  # of the runs that took part


class Standings(NamedTuple):
    order: list[str]  # the runs that have not dropped out: the further they came and the better, the earlier
    going_on: int  # how many of them. The others are reserves
    legs: Sequence[Leg] = ()

    def after(self, leg: Leg, mode: str, keep: Fraction) -> "Standings":
        """A tie goes to the first name, so the order of the config's dict does not matter."""
        sign = 1 if mode == "min" else -1
        scored = sorted((sign * score, name) for name, (score, _) in leg.results.items() if score is not None)
        order = [*(name for _, name in scored), *(name for name in self.order if name not in leg.results)]
        return Standings(order, min(math.ceil(keep * self.going_on), len(scored)), [*self.legs, leg])

    def table(self) -> str:
        last = self.legs[-1]
        dropped = sorted({name for leg in self.legs for name in leg.results}.difference(self.order))
        lines = [["run", *("end" if leg.step is None else f"step {leg.step}" for leg in self.legs), ""]]
        for rank, name in enumerate([*self.order, *dropped]):
            results = [leg.results.get(name) for leg in self.legs]
            remark = next(result.remark for result in reversed(results) if result is not None)
            if rank < self.going_on:
                fate = "goes on" if last.step is not None else "" if rank else "best"
                remark = ", ".join(filter(None, [fate, remark]))
            cells = ("" if one is None else "-" if one.score is None else f"{one.score:.6g}" for one in results)
            lines.append([name, *cells, remark])
        return aligned(lines)

    def record(self) -> dict[str, Any]:
        legs = [{"step": step, "results": {n: tuple(one) for n, one in results.items()}} for step, results in self.legs]
        return {"order": self.order, "going_on": self.going_on, "legs": legs}

    @classmethod
    def parse(cls, record: Mapping[str, Any]) -> "Standings":
        legs = [Leg(leg["step"], {n: Result(*one) for n, one in leg["results"].items()}) for leg in record["legs"]]
        return cls(record["order"], record["going_on"], legs)


def result_of(values: Sequence[tuple[int, float]], step: int | None) -> Result:
    """`values` are a metric's, in the order of their steps."""
    value = next((value for at, value in reversed(values) if step is None or at <= step), None)
    if value is None:
        return Result(None, "logged no value")
    return Result(value) if math.isfinite(value) else Result(None, f"reported {value}")


def aligned(lines: Sequence[Sequence[str]], names: int = 1) -> str:
    """Each line has so many names, then numbers, and a remark."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    pads = [str.rjust if names <= index < len(widths) - 1 else str.ljust for index in range(len(widths))]
    rows = ([pad(cell, width) for pad, cell, width in zip(pads, line, widths, strict=True)] for line in lines)
    return "".join("  ".join(row).rstrip() + "\n" for row in rows)
