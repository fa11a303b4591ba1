"""`sis web`."""

from sisyphus.cli.command import Parser, add_configs, add_reload, count, load_configs, load_configs_only
from sisyphus.cli.context import Context, with_context
from sisyphus.index import index_file
from sisyphus.index.recorder import Recorder
from sisyphus.ui.web import reloading
from sisyphus.ui.web.serving import serve_configs


def add_arguments(parser: Parser) -> None:
    parser.describe(
        "sis web --port 8080 config.py",
        "The page is read-only, on loopback, and behind the token in the address that is printed.",
        prints_data=False,
    )
    parser.add_argument("--port", type=count, default=0, help="by default any free one")
    add_reload(parser)
    add_configs(parser)


@with_context
def run(context: Context) -> int:
    may_use_index = not (context.options.reload or reloading.is_restart())
    index = index_file.read_if_current(index_file.path_for(context.configs)) if may_use_index else None

    def load() -> Recorder:
        if index is None:
            return load_configs(context.options)
        recorder = Recorder()
        with recorder.recording():  # the index is current, and the server may be running: no fork
            load_configs_only(context.options)
        return recorder

    serve_configs(context.options.port, load, context.configs, index)
    return 0
