"""Starts local workers in a few milliseconds, by forking a process that has our code loaded and nothing else.

The server has no threads and has run neither settings.py nor a recipe. Each worker reads both afresh, in a session of
its own, and outlives server and manager.
"""

import argparse
import contextlib
import gc
import importlib
import logging
import os
import sys
import time
from typing import NoReturn

from sisyphus import logging_format
from sisyphus.attempts.logs import redirect_output
from sisyphus.base import errors, settings_files, versioned_json
from sisyphus.base.ipc import Channel, Message, Signals
from sisyphus.base.process import ProcessId
from sisyphus.provenance import staleness, task_sources
from sisyphus.store import literals
from sisyphus.worker import add_arguments, main, usage
from sisyphus.worker.exit import exit_promptly

_USED_BY_SETUPS = (
    "sisyphus.toolkit",
    "sisyphus.localengine",
    "sisyphus.simple_linux_utility_for_resource_management_engine",
)


def serve(descriptor: int) -> int:
    """Answers each request with the worker's process id, and later with its exit status. Ends with the manager."""
    manager = Channel.inherited(descriptor)
    parser = argparse.ArgumentParser(prog="sis worker")
    add_arguments(parser)
    signals = Signals()
    keys: dict[int, int] = {}
    _warm_up(parser)
    with contextlib.suppress(ConnectionError):
        while manager.is_open:
            signals.wait(None, [manager.fileno()])
            for message in manager.receive():
                started, inherited = {}, manager.take_descriptors(message.get("descriptors", 0))
                for request in message["workers"]:  # all before any answer, which fails if the manager is gone
                    pid = os.fork()
                    if pid == 0:
                        manager.close()
                        signals.restore()
                        _become_worker(request, parser)
                    started[pid] = request["key"]
                for number in inherited:
                    os.close(number)
                keys |= started
                for pid, key in started.items():
                    manager.send({"key": key, "started": ProcessId.of(pid)})
            while keys and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                manager.send({"key": keys.pop(ended[0]), "status": os.waitstatus_to_exitcode(ended[1])})
    return 0


def _become_worker(request: Message, parser: argparse.ArgumentParser) -> NoReturn:
    status = 1
    try:
        os.setsid()
        os.chdir(request["cwd"])
        redirect_output(request["output"])
        _change_environment(request["env"])
        if request["arguments"] is None:
            _execute(request["argv"])
        sys.argv[1:] = ["worker", *request["arguments"]]
        sys.orig_argv = request["argv"]  # which starts the task's process of a later generation
        status = main.run(parser.parse_args(request["arguments"]))
    except BaseException as error:
        print(errors.describe_exception(error), file=sys.stderr)
    finally:
        exit_promptly(status)


def _change_environment(changes: dict[str, str | None]) -> None:
    for key, value in changes.items():
        if value is None:
            os.environ.pop(key, None)
        else:
            os.environ[key] = value


def _execute(argv: list[str]) -> NoReturn:
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        print(
            f"Could not start {argv[0]}: {error.strerror}. Check SIS_COMMAND and worker_wrapper in settings.py.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(127)


def _warm_up(parser: argparse.ArgumentParser) -> None:
    """Fills the caches once: a short task's time goes into copying each page that its two processes first write to."""
    for module in _USED_BY_SETUPS:
        importlib.import_module(module)
    logging_format.log_to_stderr(logging.INFO)
    settings_files.compile_ahead()
    parser.parse_args(["job", "task", "1", "--engine", "short", "--redirect_output"])
    versioned_json.decode(versioned_json.encode(ProcessId.own()), dict, "")
    literals.unpickled(literals.pickled(None))
    staleness.digest(b"")
    errors.user_line()
    usage.user_name()
    time.strftime("%c")
    task_sources.note_modules_without_recipes()
    gc.freeze()  # or each worker's first collection would copy every page
