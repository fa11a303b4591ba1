"""`sis web`."""

from sisyphus.cli.context import Context
from sisyphus.cli.manager import load_configs
from sisyphus.graph import graph
from sisyphus.ui.web.serving import serve_graph


def run(context: Context) -> int:
    options = context.options
    load_configs(options)
    serve_graph(options.port, graph, context.configs)
    return 0
