"""Parses the command line. Each command imports what it needs only when it is chosen."""

import argparse
import faulthandler
import logging
import signal
import sys

from sisyphus import __version__, logging_format
from sisyphus import global_settings as gs
from sisyphus.base import settings_files
from sisyphus.base.errors import describe_exception
from sisyphus.cli import caretaking, console, declare, init, inspecting, manager, no_effect, shortcut, streams
from sisyphus.cli.launch import options as launch
from sisyphus.worker import command_line as worker_options


def build_parser() -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = declare.Parser(
        prog="sis",
        description="Uphill: runs experiments that are described as a graph of hashed, cached jobs.",
        epilog="To begin: sis init my-setup && cd my-setup && sis manager config.py",
    )
    parser.add_argument("--version", action="version", version=f"Uphill {__version__}")
    parser.add_argument(
        "--log_level", type=int, default=logging.INFO, metavar="N", help="10 debug, 20 info, 30 warning"
    )
    parser.add_argument("--config", action="append", default=[], metavar="NAME", help="a config to load; repeatable")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    manager.register(commands)
    launch.register(commands)
    inspecting.register(commands)
    caretaking.register(commands)
    console.register(commands)
    shortcut.register(commands)
    init.register(commands)
    worker = commands.add_parser("worker", help="run one task; engines call this")
    worker_options.add_arguments(worker)
    worker.set_defaults(command=_work)
    return parser


def run(arguments: list[str]) -> int:
    if arguments[:2] == [gs.CMD_WORKER, "--fork-server"]:
        from sisyphus.worker.fork_server import serve

        return serve(int(arguments[2]))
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
    parser = build_parser()
    options = declare.parse(parser, arguments)
    if "command" not in options:
        parser.print_help()
        return 0
    logging.getLogger().setLevel(options.log_level)
    no_effect.check(options)
    if options.command in (manager.run, launch.run):  # their work matters more than what they print
        streams.make_dispensable(sys.stdout)
    if options.command not in (init.run, launch.run):
        for name in settings_files.missing_files:
            logging.warning("The settings file %s does not exist, so the defaults apply.", name)
    if gs.USE_SIGNAL_HANDLERS:
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            faulthandler.register(number)
    status: int = options.command(options)
    return status


def _work(options: argparse.Namespace) -> int:
    from sisyphus.worker.main import run

    streams.unguard()
    status = run(options)
    streams.abandon(sys.stdout)  # it only repeats the task's log
    return status
