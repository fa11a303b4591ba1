"""`sis manager`."""

import argparse
import contextlib
import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator

from sisyphus import global_settings as gs
from sisyphus.base.errors import UserError
from sisyphus.base.settings_files import work_dir_path
from sisyphus.cli import streams
from sisyphus.cli.command import Parser, add_configs, load_configs
from sisyphus.engine import process_engine
from sisyphus.graph import graph
from sisyphus.index.recorder import Recorder
from sisyphus.manager.driver import Driver
from sisyphus.manager.manager import Manager, session_of

_TIME_TO_LEAVE_S = 1
_TRACE_START = b'{"event":'


def add_arguments(parser: Parser) -> None:
    parser.description = "Computes the outputs that the configs register. Exits with 0 when all are done, else with 1."
    parser.epilog = "Example: sis manager -r config.py"
    add_configs(parser)
    parser.add_argument("-r", dest="start", action="store_true", help="start without asking")
    failed = parser.add_mutually_exclusive_group()
    failed.add_argument("-co", dest="clear_errors", action="store_true", help="clear failed jobs once, and rerun them")
    failed.add_argument("-io", dest="ignore", action="store_true", help="leave failed jobs alone without asking")
    parser.add_argument(
        "-cio", dest="clear_interrupted", action="store_true", help="clear interrupted jobs that cannot resume"
    )
    parser.add_argument("-i", "--interactive", action="store_true", help="ask before each submission")
    parser.add_argument("--profile", action="store_true", help="say where the start-up time went")
    parser.add_argument("--trace", metavar="FILE", help="log the scheduler's events and actions as JSON lines")
    parser.add_argument("--ui", action="store_true", help="the live view, which a terminal gets anyway")
    parser.add_argument("--http", type=int, metavar="PORT", help="serve the live page on this port, on loopback")
    parser.add_argument("--fs", "--filesystem", dest="filesystem", metavar="DIR", help="accepted and ignored")


def run(options: argparse.Namespace) -> int:
    streams.make_dispensable(sys.stdout)  # the work matters more than what is printed
    if not options.profile:
        return _run(options, on_ready=lambda: None)
    from sisyphus.cli.profile import StartProfile

    with contextlib.closing(StartProfile()) as profile:
        return _run(options, profile.report)


def _run(options: argparse.Namespace, on_ready: Callable[[], None]) -> int:
    if options.filesystem:
        logging.warning("--fs has no effect: there is no FUSE view. Browse alias/ and output/ instead.")
    if options.ui and (options.interactive or not sys.stderr.isatty()):
        logging.warning("--ui needs a terminal to itself, so you get plain lines. --http PORT gives a live page.")
    if options.start:  # the index is to lie in it. What keeps it from being made is told later
        with contextlib.suppress(OSError):
            os.mkdir(work_dir_path())
    recorder = load_configs(options)
    manager = Manager(
        graph,
        process_engine(),
        clear_errors_once=options.clear_errors,
        clear_interrupted_once=options.clear_interrupted,
        ignore_once=options.ignore,
        start_computations=options.start or gs.AUTO_START,
        interactive=options.interactive,
    )
    session = session_of(manager)
    session.on_ready = on_ready
    try:
        page = _page(options, session.driver, recorder)
        with _ended_by_signals(manager), page, _tracing(options.trace, session.driver):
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
    if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:  # not under nohup. It may still have notifications to send
        signal.signal(signal.SIGHUP, interrupt)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # not in the background of a script
        signal.signal(signal.SIGINT, interrupt)
    yield
    if interruption is not None:
        raise interruption


@contextlib.contextmanager
def _tracing(path: str | None, driver: Driver) -> Iterator[None]:
    if path is None:
        yield
        return
    try:
        _check_holds_nothing_but_a_trace(path)
        file = open(path, "wb", buffering=0)  # unbuffered, so that a kill loses nothing
    except OSError as error:
        raise UserError(f"--trace {path} cannot be written: {error.strerror}. Name another file.") from None

    def write(line: str) -> None:
        try:
            file.write(f"{line}\n".encode())
        except OSError as error:  # the jobs matter more
            driver.agenda.trace = None
            logging.warning("The trace ends here, because %s cannot be written: %s.", path, error.strerror)

    driver.agenda.trace = write
    with file:
        yield


def _check_holds_nothing_but_a_trace(path: str) -> None:
    """Whoever takes --trace for a switch names their config."""
    if os.path.isfile(path):
        with open(path, "rb") as file:
            if file.read(len(_TRACE_START)) not in (b"", _TRACE_START):
                raise UserError(f"--trace would overwrite {path}, which is no trace. Name a new file: --trace FILE")


def _page(options: argparse.Namespace, driver: Driver, recorder: Recorder) -> contextlib.AbstractContextManager[None]:
    if options.http is None:
        return contextlib.nullcontext()
    from sisyphus.ui.web.serving import serve_manager

    return serve_manager(options.http, driver, [*options.config, *options.configs], recorder.users_files())
