"""What a chart shows of a training: its metrics, thinned, and where it paused or restarted. Any thread may ask."""

import bisect
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sisyphus.job import Job
from sisyphus.store import metrics_file
from sisyphus.store.job_folder import folder_of
from sisyphus.store.metrics_file import Curve
from sisyphus.store.records import Step
from sisyphus.views.trainings import attempts_at_training

MOST_RUNS = 200

_MOST_STRETCHES = 400
_follower = functools.lru_cache(maxsize=2 * MOST_RUNS)(metrics_file.Follower)  # an open page asks every few seconds


class Mark(NamedTuple):
    kind: str  # "paused", "restarted" or "resized"
    step: int  # of the checkpoint from which it goes on
    detail: str


def curves_of(job: Job) -> dict[str, Curve]:
    return _follower(metrics_file.file_of(folder_of(job).path)).curves()


def marks_of(training: Job) -> Iterator[Mark]:
    ran = [attempt for attempt in attempts_at_training(training) if attempt.claim and attempt.claim.allocation]
    for attempt in ran:
        for outcome, step in ((one.outcome, one.checkpoint) for one in attempt.restarts):
            yield Mark("resized" if outcome.resizing else "restarted", step or 0, outcome.detail or outcome.cause.value)
        if (verdict := attempt.verdict) is None:
            continue
        if verdict.step is Step.PAUSE and verdict.outcome.planned:
            yield Mark("paused", verdict.checkpoint or 0, "")
        elif attempt is not ran[-1]:
            yield Mark("restarted", verdict.checkpoint or 0, verdict.outcome.detail or verdict.outcome.cause.value)


def between(places: Sequence[float], low: float, high: float) -> range:
    """With one more on each side, so that the line reaches the edges."""
    return range(max(bisect.bisect_left(places, low) - 1, 0), min(bisect.bisect_right(places, high) + 1, len(places)))


def thinned(values: Sequence[float], part: range) -> dict[int, float]:
    """The indices to draw, in order, each with the mean of its stretch, which is what smoothing must go by.

    A stretch keeps its extremes and the ends of what is not finite in it, so that no spike or gap is lost.
    """
    if len(part) <= 2 * _MOST_STRETCHES:
        return {index: values[index] for index in part}
    size = 1 << math.ceil(math.log2(len(part) / _MOST_STRETCHES))  # so the picture holds still as the curve grows
    kept: dict[int, float] = {}
    for start in part[::size]:
        finite = stretch = list(values[start : min(start + size, part.stop)])
        chosen = {index - start for index in (part[0], part[-1]) if start <= index < start + size}
        if not math.isfinite(total := sum(stretch)):
            odd = [index for index, value in enumerate(stretch) if not math.isfinite(value)]
            chosen.update(odd[:1], odd[-1:])
            total = sum(finite := list(filter(math.isfinite, stretch)))
        if finite:
            chosen.update(stretch.index(pick(finite)) for pick in (min, max))
        kept |= {start + index: total / len(finite) if finite else math.nan for index in sorted(chosen)}
    return kept
