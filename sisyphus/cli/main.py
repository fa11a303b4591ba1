"""Parses the command line. Each command imports what it needs only when it is chosen."""

import argparse
import faulthandler
import gc
import logging
import os
import signal
import sys
from collections.abc import Collection

from sisyphus import __version__, logging_format
from sisyphus import global_settings as gs
from sisyphus.base import settings_files
from sisyphus.base.errors import describe_exception
from sisyphus.cli import streams
from sisyphus.cli.command import Parser, typed_arguments, wait_for_index

# Each is the module of that name in this package.
_COMMANDS = {
    "manager": "compute what a config registers",
    "launch": "run one training without a config",
    "status": "show what is running, waiting and failed",
    "why": "say why a job is not done, and what would help",
    "logs": "print a job's log, also after clean-up",
    "diff": "say why a job's id is new",
    "find": "search jobs, outputs and config functions",
    "graph": "draw the jobs and their inputs",
    "table": "compare the jobs of a sweep",
    "plan": "show what would run, where, and at what cost",
    "report": "compare requested with used resources, by job class",
    "stop": "end the tasks of jobs, and keep them from starting again",
    "retry": "let failed or stopped jobs go on",
    "web": "show the graph, logs and curves in a browser",
    "provenance": "say what made a file: the job, its code, packages and hosts, and its inputs",
    "export": "pack a finished job and its provenance into a file",
    "import": "take finished jobs from such a file, or from another work directory",
    "gc": "list the jobs that no config uses, and offer to delete them",
    "doctor": "check the settings, the filesystem and the cluster",
    "console": "look at the graph in IPython",
    "shortcut": "clean up, import or remove jobs",
    "init": "write a minimal working setup",
    "worker": "run one task; engines call this",
}
_ALIASES = {"manager": ["m"], "console": ["c"], "shortcut": ["s"]}


def build_parser(loaded: Collection[str] = _COMMANDS) -> argparse.ArgumentParser:
    """The commands that `loaded` does not name get their arguments only when they are chosen."""
    parser = Parser(
        prog="sis",
        description="Uphill: runs experiments that are described as a graph of hashed, cached jobs.",
        epilog="To begin: sis init my-setup && cd my-setup && sis manager config.py",
    )
    parser.add_argument("--version", action="version", version=f"Uphill {__version__}")
    parser.add_argument(
        "--log_level", type=int, default=logging.INFO, metavar="N", help="10 debug, 20 info, 30 warning"
    )
    parser.add_argument("--config", action="append", default=[], metavar="NAME", help="a config to load; repeatable")
    parser.set_defaults(needs_settings=True)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        aliases = _ALIASES.get(name, [])
        command = commands.add_parser(
            name, aliases=aliases, help=summary, module=f"sisyphus.cli.{name}", summary=summary
        )
        if any(word in loaded for word in (name, *aliases)):
            command.load()
    return parser


def run(arguments: list[str]) -> int:
    if arguments[:2] == [gs.CMD_WORKER, "--fork-server"]:
        from sisyphus.worker.fork_server import serve

        return serve(int(arguments[2]))
    if arguments[:2] == [gs.CMD_WORKER, "--pool"]:
        from sisyphus.engines.pool import dispatcher

        return dispatcher.serve(arguments[2])
    streams.fill_closed()
    streams.guard()
    logging_format.log_to_stderr(logging.INFO)
    try:
        try:
            return _run_command(arguments)
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except Exception as error:
        logging.error("%s", error if isinstance(error, streams.AnswerLost) else describe_exception(error))
        return 1
    finally:
        streams.abandon(sys.stdout)


def _run_command(arguments: list[str]) -> int:
    gc.disable()  # parsing imports the command, and nothing of that is garbage
    try:
        options = _parse(arguments)
    finally:
        gc.freeze()
        gc.enable()
    if "run" not in options:
        options.parser.print_help()
        return 0
    logging.getLogger().setLevel(options.log_level)
    if options.config and "configs" not in options:
        logging.warning(
            "%s has no effect: %s loads no config.", typed_arguments(options)["config"], options.parser.prog
        )
    if options.needs_settings:
        for name in settings_files.missing_files:
            logging.warning("The settings file %s does not exist, so the defaults apply.", name)
    if gs.USE_SIGNAL_HANDLERS:
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            faulthandler.register(number)
    try:
        status: int = options.run(options)
    except Exception:
        wait_for_index()
        raise
    wait_for_index()
    return status


def _parse(arguments: list[str]) -> argparse.Namespace:
    """argparse alone refuses a config after a flag, as in `sis why model --json config.py`."""
    if "_ARGCOMPLETE" in os.environ:
        import argcomplete

        argcomplete.autocomplete(build_parser(os.environ.get("COMP_LINE", "").split()))
    parser = build_parser(loaded=())
    options, rest = parser.parse_known_args(arguments)
    if rest and ("configs" not in options or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        options.configs = [*options.configs, *rest]
    return options
