"""Folds and orders the rows of a table, and lays them out in columns."""

import contextlib
import itertools
import logging
import math
import numbers
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from sisyphus.base.errors import BadValue
from sisyphus.base.notices import printable, some
from sisyphus.views.comparison import words_of
from sisyphus.views.snapshot import class_of, urgency
from sisyphus.views.table import Row, Spread

_MOST_NAMED = 30
_OWN_COLUMNS = ("job", "count", "state", "paused_at", "cut_short_at", "gpu_hours", "training_gpu_hours")
_PIECE = re.compile(r"[^\W\d_]+|\d+|.", re.DOTALL)


class Table(NamedTuple):
    rows: list[Row]
    columns: list[str]
    cells: list[dict[str, Any]]  # of each row, without the empty ones


def arranged(
    rows: list[Row], mean_over: Sequence[str] = (), sort: str | None = None, descending: bool = False
) -> Table:
    rows = sorted(_means(rows, mean_over) if mean_over else rows, key=lambda row: naturally(row.name))
    columns = _columns(rows)
    values = columns["job" if sort is None else _sort_column(sort, columns, _argument_names(rows))]
    ranks = {index: _rank(value) for index, value in values.items() if value is not None and not _is_nan(value)}
    order = sorted(ranks, key=ranks.__getitem__, reverse=descending)
    order += sorted((index for index in range(len(rows)) if index not in ranks), key=lambda index: index not in values)
    cells = [{name: column[index] for name, column in columns.items() if index in column} for index in order]
    return Table([rows[index] for index in order], list(columns), cells)


def naturally(name: str) -> list[Any]:
    """run2 comes before run10, and lr0.003 before lr0.01."""
    return [Decimal(part) if index % 2 else part for index, part in enumerate(re.split(r"(0\.\d+|\d+)", name))]


def _is_nan(value: Any) -> bool:
    return isinstance(number := _as_number(value), float) and math.isnan(number)


def _as_number(value: Any) -> Any:
    """On a command line, 0.1 may be written as text. What is no number stays as it is."""
    for kind in (int, float) if isinstance(value, str) else ():
        with contextlib.suppress(ValueError):
            return kind(value)
    return float(value) if isinstance(value, numbers.Real) and not isinstance(value, int) else value


def _rank(value: Any) -> tuple[bool, Any]:
    number = _as_number(value)
    return (False, number) if isinstance(number, int | float) else (True, naturally(str(value)))


def _argument_names(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.arguments))


def _arguments_named(typed: str, arguments: Collection[str]) -> list[str]:
    """By the whole route, or its last words: seed is args[--seed], and config["seed"] of an input."""
    if typed in arguments:
        return [typed]
    words = words_of(typed)
    return [name for name in arguments if words and words_of(name)[-len(words) :] == words]


def _listed(names: Iterable[str]) -> str:
    return printable(some(list(names), _MOST_NAMED))


def _sort_column(typed: str, columns: Collection[str], arguments: Collection[str]) -> str:
    found = [typed] if typed in columns else _arguments_named(typed, arguments)
    if len(found) > 1:
        raise BadValue(f"{typed!r} fits {len(found)} columns. Sort by one of them: {_listed(found)}.")
    if not found:
        raise BadValue(
            f"There is no column {typed!r} to sort by. The table has: {_listed(columns)}. "
            "A metric has a column only if you ask for it."
        )
    return found[0]


# Columns


def _columns(rows: Sequence[Row]) -> dict[str, dict[int, Any]]:
    """Each has its cells by the row's index."""
    columns: dict[str, dict[int, Any]] = {}
    arguments = _argument_names(rows)

    def filled(cell: Callable[[Row], Any]) -> dict[int, Any]:
        return {index: value for index, row in enumerate(rows) if (value := cell(row)) is not None}

    def add_if_filled(name: str, cell: Callable[[Row], Any]) -> None:
        if cells := filled(cell):
            columns[name] = cells

    def add(kind: str, name: str, values: Iterable[Mapping[str, Any]]) -> str:
        title = f"{name} ({kind})" if name in columns or name in _OWN_COLUMNS else name
        columns[title] = {index: own[name] for index, own in enumerate(values) if name in own}
        return title

    def add_spread(title: str, spread: Callable[[Row], Spread | None]) -> None:
        if spreads := filled(spread):
            columns[f"{title} std"] = {index: one.std for index, one in spreads.items() if one.std is not None}
        if any(one.n != len(rows[index].jobs) for index, one in spreads.items()):
            columns[f"{title} count"] = {index: one.n for index, one in spreads.items()}

    def add_variable(name: str) -> None:
        title = add("variable", name, (row.variables for row in rows))
        add_spread(title, lambda row: row.variable_spreads.get(name))

    def add_metric(name: str) -> None:
        title = add("metric", name, ({} if row.metrics[name] is None else row.metrics for row in rows))
        add_spread(title, lambda row: row.metric_spreads.get(name))
        if name.endswith((":min", ":max")):
            add_if_filled(f"{title} step", lambda row: row.metric_steps.get(name))

    columns["job"] = filled(lambda row: row.name)
    for name in arguments:
        add("argument", name, (row.arguments for row in rows))
    add_if_filled("count", lambda row: len(row.jobs) or None)
    for name in dict.fromkeys(name for row in rows for name in row.variables):
        add_variable(name)
    for name in dict.fromkeys(name for row in rows for name in row.metrics):
        add_metric(name)
    columns["state"] = filled(lambda row: row.state)
    add_if_filled("paused_at", lambda row: row.paused_at)
    add_if_filled("cut_short_at", lambda row: row.cut_short_at)
    columns["gpu_hours"] = filled(lambda row: row.gpu_hours)
    add_if_filled("training_gpu_hours", lambda row: None if _is_its_own_training(row) else row.training_gpu_hours)
    return columns


def _is_its_own_training(row: Row) -> bool:
    return row.training in (row.id, *row.jobs)


# Means


def _means(rows: Sequence[Row], over: Sequence[str]) -> list[Row]:
    arguments, folded = _argument_names(rows), set()
    for typed in over:
        if not (found := _arguments_named(typed, arguments)):
            others = f"They differ in: {_listed(arguments)}" if arguments else "They differ in none"
            raise BadValue(f"There is no mean over {typed!r}: these jobs differ in no such argument. {others}.")
        folded.update(found)
    groups = defaultdict(list)
    for row in sorted(rows, key=lambda row: naturally(row.name)):
        kept = {name: value for name, value in row.arguments.items() if name not in folded}
        key = frozenset((name, repr(_as_number(value))) for name, value in kept.items())
        groups[class_of(row.id or ""), key].append(row._replace(arguments=kept))
    if len(groups) == len(rows):
        rest = _listed(name for name in arguments if name not in folded) or "their class"
        logging.warning("No two rows were folded, as they also differ in: %s. Take the mean over that too.", rest)
    return list(map(_mean, groups.values()))


def _mean(rows: list[Row]) -> Row:
    """Hours are added up. Of states the most urgent counts, and of steps the earliest."""
    variables, variable_spreads = _averaged([row.variables for row in rows])
    metrics, metric_spreads = _averaged([row.metrics for row in rows])
    trainings = {row.training: row.training_gpu_hours or 0 for row in rows if row.training}
    return rows[0]._replace(
        id=None,
        name=_common_name([row.name for row in rows]),
        state=min((row.state for row in rows), key=urgency),
        variables=variables,
        gpu_hours=sum(row.gpu_hours for row in rows),
        metrics={name: metrics.get(name) for name in rows[0].metrics},
        metric_steps={},
        training=next(iter(trainings), None),
        training_gpu_hours=sum(trainings.values()) if trainings else None,
        paused_at=min((row.paused_at for row in rows if row.paused_at is not None), default=None),
        cut_short_at=min((row.cut_short_at for row in rows if row.cut_short_at is not None), default=None),
        jobs=[row.id for row in rows if row.id],
        variable_spreads=variable_spreads,
        metric_spreads=metric_spreads,
    )


def _averaged(rows: Sequence[Mapping[str, Any]]) -> tuple[dict[str, Any], dict[str, Spread]]:
    """One NaN makes the mean NaN, so that a seed that has diverged is seen."""
    means: dict[str, Any] = {}
    spreads = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row[name] for row in rows if row.get(name) is not None]
        if values and all(isinstance(value, numbers.Real) for value in values):
            floats = list(map(float, values))
            is_finite = all(map(math.isfinite, floats))
            means[name] = statistics.mean(floats) if is_finite else sum(floats)
            std = None if len(floats) < 2 else statistics.stdev(floats) if is_finite else math.nan
            spreads[name] = Spread(std, len(floats))
        elif values:
            means[name] = values[0] if len(set(map(repr, values))) == 1 else "<differs>"
    return means, spreads


def _common_name(names: list[str]) -> str:
    """With * for the part that differs."""
    if len(names) == 1:
        return names[0]
    pieces = list(map(_PIECE.findall, names))
    start = _common_start(pieces)
    end = _common_start([one[len(start) :][::-1] for one in pieces])
    return "".join([*start, "*", *reversed(end)])


def _common_start(lists: list[list[str]]) -> list[str]:
    return [alike[0] for alike in itertools.takewhile(lambda one: len(set(one)) == 1, zip(*lists, strict=False))]
