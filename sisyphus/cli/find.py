"""`sis find`."""

import logging
from collections.abc import Iterator

from sisyphus.base.errors import UserError
from sisyphus.base.notices import some
from sisyphus.cli.command import Parser, add_configs, add_reload
from sisyphus.cli.context import Context, columns, with_index
from sisyphus.views.search import ConfigFunction, compiled, config_functions, jobs_at, jobs_named
from sisyphus.views.status import JobRow, OutputRow, job_row, output_rows
from sisyphus.views.trainings import cut_short_text


def add_arguments(parser: Parser) -> None:
    parser.describe("sis find 'train|eval' config.py")
    parser.add_argument(
        "regex", metavar="REGEX", help="a regular expression that matches anywhere in a name, or a path"
    )
    add_reload(parser)
    add_configs(parser)


@with_index
def run(context: Context) -> int:
    regex, configs = compiled(context.options.regex), context.configs
    functions = [function for function in config_functions(configs) if regex.search(function.name)]
    jobs: list[JobRow] = []
    outputs: list[OutputRow] = []
    try:
        overview, names = context.overview, context.names
    except UserError as error:
        if configs or not functions:
            raise
        logging.warning("Only config functions were searched. %s", error)  # many setups have no default config
    else:
        found = jobs_named(overview, names, regex.search) or jobs_at(overview, regex.pattern)
        jobs = [job_row(overview, names, job) for job in found]
        outputs = output_rows(overview, regex.search)
    context.answer({"jobs": jobs, "outputs": outputs, "functions": functions}, _lines(jobs, outputs, functions))
    return 0


def _lines(jobs: list[JobRow], outputs: list[OutputRow], functions: list[ConfigFunction]) -> Iterator[str]:
    sections: dict[str, list[tuple[str | None, ...]]] = {
        "Jobs": [(job.state, job.folder, some(job.aliases), cut_short_text(job.cut_short_at)) for job in jobs],
        "Outputs": [(output.state, output.name, output.job) for output in outputs],
        "Config functions": [(function.name, f"{function.file}:{function.line}") for function in functions],
    }
    for title, rows in sections.items():
        if rows:
            yield from (title, *columns(rows, "  "))
    if not any(sections.values()):
        yield "No job, output or config function matches."
