"""`sis manager`."""

from __future__ import annotations

import argparse
import contextlib
import gc
import logging
import signal
import sys
from typing import TYPE_CHECKING

from sisyphus import _role
from sisyphus import global_settings as gs
from sisyphus.graph import graph
from sisyphus.loader import config_manager

if TYPE_CHECKING:
    from sisyphus.manager import Manager


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "manager",
        aliases=["m"],
        help="compute what a config registers",
        description="Computes the outputs that the configs register. Exits with 0 when all are done, else with 1.",
        epilog="Example: sis manager -r config.py",
    )
    parser.add_argument("configs", nargs="*", metavar="CONFIG", help="a file, or module.function; default: config.py")
    parser.add_argument("-r", dest="start", action="store_true", help="start without asking")
    failed = parser.add_mutually_exclusive_group()
    failed.add_argument("-co", dest="clear_errors", action="store_true", help="clear failed jobs once, and rerun them")
    failed.add_argument("-io", dest="ignore", action="store_true", help="leave failed jobs alone without asking")
    parser.add_argument(
        "-cio", dest="clear_interrupted", action="store_true", help="clear interrupted jobs that cannot resume"
    )
    parser.add_argument("-i", "--interactive", action="store_true", help="ask before each submission")
    parser.add_argument("--ui", action="store_true", help="the live view, which a terminal gets anyway")
    parser.add_argument("--http", type=int, metavar="PORT", help="serve the live page on this port, on loopback")
    parser.add_argument("--fs", "--filesystem", dest="filesystem", metavar="DIR", help="accepted and ignored")
    parser.set_defaults(command=run)


def load_configs(options: argparse.Namespace) -> None:
    _role.become("manager")
    gc.disable()  # building a graph frees next to nothing, and collecting would take a third of the time
    try:
        config_manager.load_configs([*options.config, *options.configs])
    finally:
        gc.freeze()
        gc.enable()


def run(options: argparse.Namespace) -> int:
    from sisyphus.engine import _process_engine
    from sisyphus.manager import Manager

    if options.filesystem:
        logging.warning("--fs has no effect: there is no FUSE view. Browse alias/ and output/ instead.")
    if options.ui and (options.interactive or not sys.stderr.isatty()):
        logging.warning("--ui needs a terminal to itself, so you get plain lines. --http PORT gives a live page.")
    load_configs(options)
    manager = Manager(
        graph,
        _process_engine(),
        clear_errors_once=options.clear_errors,
        clear_interrupted_once=options.clear_interrupted,
        ignore_once=options.ignore,
        start_computations=options.start or gs.AUTO_START,
        interactive=options.interactive,
    )
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # to restore the terminal
    try:
        with _page(options, manager):
            manager.run()
    except KeyboardInterrupt:
        logging.info("Interrupted. Running tasks go on, and the next manager adopts them and says how to stop them.")
        raise
    return manager.exit_status or 0


def _page(options: argparse.Namespace, manager: Manager) -> contextlib.AbstractContextManager[None]:
    if options.http is None:
        return contextlib.nullcontext()
    from sisyphus.web._serving import serve_manager

    return serve_manager(options.http, manager, [*options.config, *options.configs])
