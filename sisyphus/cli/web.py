"""`sis web`."""

from sisyphus.cli.command import Parser, add_configs, count, load_configs
from sisyphus.cli.context import Context, with_context
from sisyphus.graph import SISGraph, graph
from sisyphus.ui.web.serving import serve_configs


def add_arguments(parser: Parser) -> None:
    parser.describe(
        "sis web --port 8080 config.py",
        "The page is read-only, on loopback, and behind the token in the address that is printed.",
        prints_data=False,
    )
    parser.add_argument("--port", type=count, default=0, help="by default any free one")
    add_configs(parser)


@with_context
def run(context: Context) -> int:
    def load() -> SISGraph:
        load_configs(context.options)
        return graph

    serve_configs(context.options.port, load, context.configs)
    return 0
