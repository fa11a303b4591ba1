"""`sis manager`."""

from __future__ import annotations

import argparse
import contextlib
import gc
import logging
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from sisyphus import global_settings as gs
from sisyphus.base import invocation
from sisyphus.base.errors import UserError
from sisyphus.base.notices import watched
from sisyphus.graph import added_targets

if TYPE_CHECKING:
    from sisyphus.manager import Manager

_TIME_TO_LEAVE_S = 1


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
    parser.add_argument("--profile", action="store_true", help="say where the start-up time went")
    parser.add_argument("--ui", action="store_true", help="the live view, which a terminal gets anyway")
    parser.add_argument("--http", type=int, metavar="PORT", help="serve the live page on this port, on loopback")
    parser.add_argument("--fs", "--filesystem", dest="filesystem", metavar="DIR", help="accepted and ignored")
    parser.set_defaults(command=run)


def load_configs(options: argparse.Namespace) -> None:
    from sisyphus.graph import graph
    from sisyphus.job import created_jobs
    from sisyphus.loader import config_manager, loading

    invocation.become("manager")
    gc.disable()  # building a graph frees next to nothing, and collecting would take a third of the time
    try:
        with watched(lambda: _loaded_so_far(len(created_jobs), len(added_targets(graph)))):
            config_manager.load_configs([*options.config, *options.configs])
    except SystemExit as end:
        message = f"The config {loading.incomplete[-1]} called sys.exit(), so its jobs are unknown."
        if not end.code:
            raise UserError(f"{message} To leave its function early, use return.") from None
        if isinstance(end.code, int):  # a text says more by itself
            logging.error("%s", message)
        raise
    finally:
        gc.freeze()
        gc.enable()


def _loaded_so_far(jobs: int, outputs: int) -> str:
    return f"Loading the config: {jobs:,} job{'s' * (jobs != 1)} and {outputs:,} output{'s' * (outputs != 1)}"


def run(options: argparse.Namespace) -> int:
    if not options.profile:
        return _run(options, on_ready=lambda: None)
    from sisyphus.manager.profile import StartProfile

    with contextlib.closing(StartProfile()) as profile:
        return _run(options, profile.report)


def _run(options: argparse.Namespace, on_ready: Callable[[], None]) -> int:
    from sisyphus.engine import process_engine
    from sisyphus.graph import graph
    from sisyphus.manager import Manager

    if options.filesystem:
        logging.warning("--fs has no effect: there is no FUSE view. Browse alias/ and output/ instead.")
    if options.ui and (options.interactive or not sys.stderr.isatty()):
        logging.warning("--ui needs a terminal to itself, so you get plain lines. --http PORT gives a live page.")
    load_configs(options)
    manager = Manager(
        graph,
        process_engine(),
        clear_errors_once=options.clear_errors,
        clear_interrupted_once=options.clear_interrupted,
        ignore_once=options.ignore,
        start_computations=options.start or gs.AUTO_START,
        interactive=options.interactive,
    )
    manager._on_ready = on_ready
    try:
        with _ended_by_signals(manager), _page(options, manager):
            manager.run()
    except KeyboardInterrupt:
        logging.info("Interrupted. Running tasks go on, and the next manager adopts them and says how to stop them.")
        raise
    return manager.exit_status or 0


@contextlib.contextmanager
def _ended_by_signals(manager: Manager) -> Iterator[None]:
    """By an exception, so that the terminal is restored. The manager ends even if a recipe's code swallows it."""
    interruption: BaseException | None = None
    received_at = 0.0

    def interrupt(number: int, _: object) -> None:
        nonlocal interruption, received_at
        if interruption is None:
            received_at = time.monotonic()
            interruption = KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
            manager.stop()
            raise interruption
        if time.monotonic() > received_at + _TIME_TO_LEAVE_S:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    signal.signal(signal.SIGTERM, interrupt)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # not in the background of a script
        signal.signal(signal.SIGINT, interrupt)
    yield
    if interruption is not None:
        raise interruption


def _page(options: argparse.Namespace, manager: Manager) -> contextlib.AbstractContextManager[None]:
    if options.http is None:
        return contextlib.nullcontext()
    from sisyphus.ui.web.serving import serve_manager

    return serve_manager(options.http, manager, [*options.config, *options.configs])
