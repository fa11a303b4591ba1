"""`sis table`."""

import csv
import io
import re
from typing import Any

from sisyphus.base.errors import UserError
from sisyphus.base.notices import printable
from sisyphus.cli.command import Parser, add_configs, add_reload
from sisyphus.cli.context import Context, columns, with_index
from sisyphus.ui.text import cell_text
from sisyphus.views.arranging import Table, arranged
from sisyphus.views.search import jobs_matching
from sisyphus.views.table import table

_WIDEST_CELL = 40
_HOURS = ("gpu_hours", "training_gpu_hours")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_FORMULA = re.compile(r"\s*[-+=@]")
_AFTER_OTHER_SEPARATOR = re.compile(r'(?<=[;\t\n])(?=[ "]*[-+=@])')


def add_arguments(parser: Parser) -> None:
    parser.describe(
        "sis table 'sweep/*' --metric loss:min --sort loss:min config.py",
        "One row per job, with the arguments that differ, its output variables, its state and its GPU-hours.",
    )
    parser.add_argument(
        "pattern", metavar="PATTERN", help="a shell pattern or regular expression for a class, id, alias or output"
    )
    parser.add_argument(
        "--metric",
        action="append",
        default=[],
        metavar="NAME",
        help="add a training's latest value; NAME:min and NAME:max add the best, with its step. May be repeated",
    )
    parser.add_argument("--sort", action="append", metavar="COLUMN", help="order the rows by it, with NaN last")
    parser.add_argument("--descending", action="store_true", help="put the largest first")
    parser.add_argument(
        "--mean-over",
        action="append",
        default=[],
        metavar="ARGUMENT",
        help="fold rows that differ only in it, such as seed, into mean, deviation and count. May be repeated",
    )
    parser.add_argument("--csv", action="store_true", help="print CSV")
    add_reload(parser)
    add_configs(parser)


@with_index
def run(context: Context) -> int:
    options = context.options
    if options.csv and options.json:
        raise UserError("--csv and --json are two formats. Give one of them.")
    context.compares_arguments = True
    sort, *further = options.sort or [None]
    if further:
        raise UserError("--sort takes one column, but was given more than once. Keep one.")
    jobs = jobs_matching(context.overview, context.names, options.pattern)
    if not jobs:
        raise UserError(
            f"No job's class, id, alias or output matches {options.pattern!r}. "
            f"`{context.command('find', '.')}` lists them all."
        )
    rows = table(context.overview, context.names.short, jobs, options.metric)
    found = arranged(rows, options.mean_over, sort, options.descending)
    if options.csv:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(map(_for_a_spreadsheet, line) for line in _cells(found))
        context.write(text.getvalue())
    else:
        header, *body = _cells(found)
        shortened = ([name, *map(_for_a_terminal, cells)] for name, *cells in body)
        context.answer({"rows": found.rows}, columns([header, *shortened]))
    return 0


def _cells(found: Table) -> list[list[Any]]:
    rounded = ({**row, **{name: round(row[name], 4) for name in _HOURS if name in row}} for row in found.cells)
    return [found.columns, *([row.get(name, "") for name in found.columns] for row in rounded)]


def _for_a_terminal(value: Any) -> str:
    text = cell_text(value)
    return text if len(text) <= _WIDEST_CELL else f"{text[: _WIDEST_CELL // 2 - 3]}...{text[-_WIDEST_CELL // 2 :]}"


def _for_a_spreadsheet(value: Any) -> str:
    """An apostrophe keeps text from being run as a formula, also where cells are split at semicolons or tabs."""
    if isinstance(value, float):
        return str(value)  # also -inf
    text = _AFTER_OTHER_SEPARATOR.sub("'", printable(str(value)))
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
