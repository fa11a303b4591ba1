"""Parses the command line. Each command imports what it needs only when it is chosen."""

import argparse
import faulthandler
import logging
import signal
import sys

from sisyphus import _settings, logging_format
from sisyphus import global_settings as gs
from sisyphus._errors import describe_exception
from sisyphus._version import VERSION
from sisyphus.cli import (
    _caretaking,
    _console,
    _declare,
    _init,
    _inspecting,
    _launch,
    _manager,
    _no_effect,
    _shortcut,
    _streams,
)
from sisyphus.worker import _options as worker_options


def build_parser() -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = _declare.Parser(
        prog="sis",
        description="Uphill: runs experiments that are described as a graph of hashed, cached jobs.",
        epilog="To begin: sis init my-setup && cd my-setup && sis manager config.py",
    )
    parser.add_argument("--version", action="version", version=f"Uphill {VERSION}")
    parser.add_argument(
        "--log_level", type=int, default=logging.INFO, metavar="N", help="10 debug, 20 info, 30 warning"
    )
    parser.add_argument("--config", action="append", default=[], metavar="NAME", help="a config to load; repeatable")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    _manager.register(commands)
    _launch.register(commands)
    _inspecting.register(commands)
    _caretaking.register(commands)
    _console.register(commands)
    _shortcut.register(commands)
    _init.register(commands)
    worker = commands.add_parser("worker", help="run one task; engines call this")
    worker_options.add_arguments(worker)
    worker.set_defaults(command=_work)
    return parser


def run(arguments: list[str]) -> int:
    if arguments[:2] == [gs.CMD_WORKER, "--fork-server"]:
        from sisyphus.worker._fork_server import serve

        return serve(int(arguments[2]))
    _streams.fill_closed()
    _streams.guard()
    logging_format._log_to_stderr(logging.INFO)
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
        logging.error("%s", error if isinstance(error, _streams.AnswerLost) else describe_exception(error))
        return 1
    finally:
        _streams.abandon(sys.stdout)


def _run_command(arguments: list[str]) -> int:
    parser = build_parser()
    options = _declare.parse(parser, arguments)
    if "command" not in options:
        parser.print_help()
        return 0
    logging.getLogger().setLevel(options.log_level)
    _no_effect.check(options)
    if options.command in (_manager.run, _launch.run):  # their work matters more than what they print
        _streams.make_dispensable(sys.stdout)
    if options.command not in (_init.run, _launch.run):
        for name in _settings.missing_files:
            logging.warning("The settings file %s does not exist, so the defaults apply.", name)
    if gs.USE_SIGNAL_HANDLERS:
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            faulthandler.register(number)
    status: int = options.command(options)
    return status


def _work(options: argparse.Namespace) -> int:
    from sisyphus.worker._main import run

    _streams.unguard()
    status = run(options)
    _streams.abandon(sys.stdout)  # it only repeats the task's log
    return status
