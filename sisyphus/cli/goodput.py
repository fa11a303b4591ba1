"""Where a training's time went, as `sis why` and `sis report` print it."""

from collections.abc import Iterator

from sisyphus.base.notices import duration
from sisyphus.cli.context import columns
from sisyphus.views.goodput import Goodput


def goodput_lines(goodput: Goodput, title: str) -> Iterator[str]:
    def cells(hours: float | None) -> tuple[str, str]:
        return ("?", "") if hours is None else (duration(hours), f"{hours / (goodput.hours or 1):.0%}")

    has_own_saves = goodput.saving is None and goodput.training is not None
    about_saves = "only training.Checkpoints times its saves; others count as training" if has_own_saves else ""
    rows = [
        ("training", *cells(goodput.training), ""),
        ("saving", *cells(goodput.saving), about_saves),
        ("restarting", *cells(goodput.restarting), ""),
        ("repeated steps", *cells(goodput.repeated), ""),
        ("waiting", *cells(goodput.waiting), ""),
    ]
    if goodput.start_and_end:
        rows.append(("start and end", *cells(goodput.start_and_end), ""))
    if goodput.unknown:
        rows.append(("unknown", *cells(goodput.unknown), "no steps from runtime.report_progress() are on record"))
    yield f"{title}: {duration(goodput.hours)}"
    yield from columns(rows, "  ")
