"""`sis console`."""

import argparse
from typing import Any

from sisyphus import toolkit
from sisyphus.base import invocation
from sisyphus.base.errors import UserError
from sisyphus.cli.command import Parser, add_configs, load_configs, load_configs_only, warn_of_overrides

_BANNER = """The graph is tk.sis_graph. A job can be given by its name. Some of what tk offers:
  tk.get_job("train")    tk.find_jobs(state="error")    tk.find_jobs("train/*", lr=0.001)
  tk.inputs_of(job)      tk.users_of(job)               tk.print_graph()
  tk.read_log(job)       tk.variables(job)              tk.debug(job)"""


def add_arguments(parser: Parser) -> None:
    parser.description = "Loads the configs and opens IPython, with `tk` and `config_files` defined."
    parser.epilog = 'Example: sis console --script -c "tk.print_graph()" config.py'
    add_configs(parser)
    parser.add_argument(
        "--load", action="append", default=[], metavar="JOBDIR", help="put this job in `jobs`, and load no config"
    )
    parser.add_argument("--skip_config", action="store_true", help="load no config")
    parser.add_argument("-c", dest="code", action="append", default=[], help="run this code first; repeatable")
    parser.add_argument("-s", "--script", action="store_true", help="run the code and exit; with 1 if it raises")


def run(options: argparse.Namespace) -> int:
    warn_of_overrides(options, {"load": ["config", "configs"], "skip_config": ["config", "configs"]})
    invocation.become("manager")
    names: dict[str, Any] = {"tk": toolkit, "config_files": [*options.config, *options.configs]}
    if options.load:
        from sisyphus.views.search import place_to_load

        names["jobs"] = [toolkit.load_job(place_to_load(path)) for path in options.load]
    elif not options.skip_config:
        load = load_configs_only if options.script else load_configs  # a script would have to wait for the index
        load(options)
    if options.script:
        for code in [compile(text.lstrip(), "<console>", "exec", dont_inherit=True) for text in options.code]:
            exec(code, names)
    else:
        _interact(names, options.code)
    return 0


def _interact(names: dict[str, Any], code: list[str]) -> None:
    try:
        from IPython import start_ipython
        from traitlets.config import Config
    except ImportError:
        raise UserError("The interactive console needs IPython. Install it, or use --script with -c CODE.") from None
    config = Config()
    config.InteractiveShell.banner2 = _BANNER
    config.InteractiveShellApp.extensions = ["sisyphus.ui.console.showing"]
    config.InteractiveShellApp.exec_lines = code
    start_ipython(argv=[], user_ns=names, config=config)
