"""`sis table`."""

import csv
import io
import re
from typing import Any

from sisyphus.base.errors import UserError
from sisyphus.base.notices import printable
from sisyphus.cli.command import Parser, add_configs
from sisyphus.cli.context import Context, columns, one_line, with_context
from sisyphus.views.comparison import Row, table
from sisyphus.views.search import jobs_matching

_WIDEST_CELL = 40
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_FORMULA = re.compile(r"\s*[-+=@]")
_AFTER_OTHER_SEPARATOR = re.compile(r'(?<=[;\t\n])(?=[ "]*[-+=@])')


def add_arguments(parser: Parser) -> None:
    parser.describe(
        "sis table 'sweep/*' --csv config.py",
        "One row per job, with the arguments that differ, its output variables, its state and its GPU-hours.",
    )
    parser.add_argument(
        "pattern", metavar="PATTERN", help="a shell pattern or regular expression for a class, id, alias or output"
    )
    parser.add_argument("--csv", action="store_true", help="print CSV")
    add_configs(parser)


@with_context
def run(context: Context) -> int:
    options = context.options
    if options.csv and options.json:
        raise UserError("--csv and --json are two formats. Give one of them.")
    jobs = jobs_matching(context.overview, context.names, options.pattern)
    if not jobs:
        raise UserError(
            f"No job's class, id, alias or output matches {options.pattern!r}. "
            f"`{context.command('find', '.')}` lists them all."
        )
    rows = sorted(table(context.overview, context.names, jobs), key=lambda row: _naturally(row.name))
    if options.csv:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(map(_for_a_spreadsheet, line) for line in _cells(rows))
        context.write(text.getvalue())
    else:
        header, *body = _cells(rows)
        shortened = ([name, *map(_for_a_terminal, cells)] for name, *cells in body)
        context.answer({"rows": rows}, columns([header, *shortened]))
    return 0


def _naturally(name: str) -> list[Any]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def _cells(rows: list[Row]) -> list[list[Any]]:
    arguments = list(dict.fromkeys(name for row in rows for name in row.arguments))
    variables = list(dict.fromkeys(name for row in rows for name in row.variables))
    lines: list[list[Any]] = [["job", *arguments, *variables, "state", "gpu_hours"]]
    for row in rows:
        values = [*(row.arguments.get(name, "") for name in arguments), *(row.variables.get(n, "") for n in variables)]
        lines.append([row.name, *values, row.state, round(row.gpu_hours, 4)])
    return lines


def _for_a_terminal(value: Any) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else one_line(str(value))
    return text if len(text) <= _WIDEST_CELL else f"{text[: _WIDEST_CELL // 2 - 3]}...{text[-_WIDEST_CELL // 2 :]}"


def _for_a_spreadsheet(value: Any) -> str:
    """An apostrophe keeps text from being run as a formula, also where cells are split at semicolons or tabs."""
    text = _AFTER_OTHER_SEPARATOR.sub("'", printable(str(value)))
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
