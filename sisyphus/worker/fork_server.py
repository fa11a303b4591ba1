"""Starts local workers in a few milliseconds, by forking a process that has our code loaded and nothing else.

The server has no threads and has run neither settings.py nor a recipe. Each worker has a session of its own, and
outlives server and manager. One that is free again after its attempt is given the next: see `resident.py`.
"""

import argparse
import contextlib
import gc
import importlib
import logging
import os
import sys
import time
from dataclasses import dataclass
from typing import NoReturn

from sisyphus import logging_format
from sisyphus.base import errors, settings_files, versioned_json
from sisyphus.base.descendants import terminate_worker
from sisyphus.base.ipc import Channel, Message, Signals
from sisyphus.base.process import ProcessId
from sisyphus.provenance import staleness
from sisyphus.store import literals
from sisyphus.worker import add_arguments, main, resident, usage
from sisyphus.worker.exit import exit_promptly

_IDLE_S = 30  # after which a resident is not worth its memory
_MOST_RESIDENTS = 512  # each takes a descriptor, and select() knows only 1,024
_USED_BY_SETUPS = (
    "sisyphus.toolkit",
    "sisyphus.jobs",
    "sisyphus.localengine",
    "sisyphus.simple_linux_utility_for_resource_management_engine",
    "sisyphus.son_of_grid_engine",
)


@dataclass(eq=False)
class _Worker:
    process: ProcessId
    channel: Channel | None  # unless it ends with its attempt
    key: int | None  # None while it is idle
    idle_since: float = 0
    ends_with_manager: bool = False


def serve(descriptor: int) -> NoReturn:
    """Answers each request with the worker's process id, and later with its status. Ends with the manager."""
    _Server(Channel.inherited(descriptor)).run()
    os._exit(0)  # the manager is waiting, and there is nothing to save


class _Server:
    def __init__(self, manager: Channel) -> None:
        self._manager = manager
        self._parser = argparse.ArgumentParser(prog="sis worker", exit_on_error=False)
        add_arguments(self._parser)
        self._signals = Signals()
        self._workers: dict[int, _Worker] = {}  # by pid
        self._idle: list[_Worker] = []  # the longest idle first

    def run(self) -> None:
        _warm_up()
        with contextlib.suppress(ConnectionError):
            while self._manager.is_open:
                self._turn()
        for worker in self._workers.values():
            if worker.key is not None and worker.ends_with_manager:
                terminate_worker(worker.process.pid)
        for worker in self._idle:
            self._retire(worker)
        for worker in self._idle:
            os.waitpid(worker.process.pid, 0)

    def _turn(self) -> None:
        busy = {one.channel.fileno(): one for one in self._workers.values() if one.channel and one.key is not None}
        timeout_s = self._idle[0].idle_since + _IDLE_S - time.monotonic() if self._idle else None
        for source in self._signals.wait(timeout_s, [self._manager.fileno(), *busy]):
            if source in busy:
                self._hear(busy[source])
        self._reap()
        for message in self._manager.receive():
            if "terminate" in message:
                self._terminate(message["terminate"])
            else:
                self._start(message)
        while self._idle and time.monotonic() >= self._idle[0].idle_since + _IDLE_S:
            self._retire(self._idle.pop(0))

    def _hear(self, worker: _Worker) -> None:
        assert worker.channel is not None
        for message in worker.channel.receive():
            key, worker.key, worker.idle_since = worker.key, None, time.monotonic()
            self._idle.append(worker)
            self._manager.send({"key": key, "status": message["status"]})
        if not worker.channel.is_open:
            self._retire(worker)

    def _reap(self) -> None:
        while self._workers and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            worker = self._workers.pop(ended[0])
            self._retire(worker)
            if worker in self._idle:
                self._idle.remove(worker)
            if worker.key is not None:
                self._manager.send({"key": worker.key, "status": os.waitstatus_to_exitcode(ended[1])})

    @staticmethod
    def _retire(worker: _Worker) -> None:
        """It ends as soon as it has no attempt."""
        if worker.channel is not None:
            worker.channel.close()
        worker.channel = None

    def _terminate(self, key: int) -> None:
        """The signal may come after its attempt, so the worker gets no other."""
        for worker in self._workers.values():
            if worker.key == key:
                self._retire(worker)
                terminate_worker(worker.process.pid)

    def _start(self, message: Message) -> None:
        inherited = self._manager.take_descriptors(message.get("descriptors", 0))
        # All before any answer, which fails if the manager is gone.
        workers = [self._worker_for(request, bool(inherited)) for request in message["workers"]]
        for worker, request in zip(workers, message["workers"], strict=True):
            worker.ends_with_manager = request.get("ends_with_us", False)
        for number in inherited:
            os.close(number)
        for worker in workers:
            self._manager.send({"key": worker.key, "started": worker.process})

    def _worker_for(self, request: Message, holds_descriptors: bool) -> _Worker:
        """Descriptors must reach all of a task's processes, and be closed with the last. So those get a new worker."""
        request["options"] = self._options(request["arguments"])
        can_stay = request["options"] is not None and not holds_descriptors
        while can_stay and self._idle:
            worker = self._idle.pop()
            if worker.channel is not None:
                with contextlib.suppress(ConnectionError):  # it has been killed
                    worker.channel.send(request)
                    worker.key = request["key"]
                    return worker
        ours, theirs = Channel.pair() if can_stay and len(self._workers) < _MOST_RESIDENTS else (None, None)
        pid = os.fork()
        if pid == 0:
            for channel in filter(None, (self._manager, ours, *(one.channel for one in self._workers.values()))):
                channel.close()
            self._signals.restore()
            _become_worker(request, theirs)
        if theirs is not None:
            theirs.close()
        worker = self._workers[pid] = _Worker(ProcessId.of(pid), ours, request["key"])
        return worker

    def _options(self, arguments: list[str] | None) -> Message | None:
        """None if the command must be executed. One with a wrong argument then says so in its own output."""
        if arguments is None:
            return None
        try:
            options, unknown = self._parser.parse_known_args(arguments)
        except (argparse.ArgumentError, SystemExit):
            return None
        return None if unknown else vars(options)


def _become_worker(request: Message, server: Channel | None) -> NoReturn:
    status = 1
    try:
        os.setsid()
        if server is not None:
            status = resident.serve(request, server)
        else:
            resident.enter(request)
            if request["options"] is None:
                _execute(request["argv"])
            status = main.run(argparse.Namespace(**request["options"]))
    except BaseException as error:
        print(errors.describe_exception(error), file=sys.stderr)
    finally:
        exit_promptly(status)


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


def _warm_up() -> None:
    """Fills the caches once: a short task's time goes into copying each page that its process first writes to."""
    for module in _USED_BY_SETUPS:
        importlib.import_module(module)
    logging_format.log_to_stderr(logging.INFO)
    settings_files.compile_ahead()
    versioned_json.decode(versioned_json.encode(ProcessId.own()), dict, "")
    literals.unpickled(literals.pickled(None))
    staleness.digest(b"")
    errors.user_line()
    usage.user_name()
    time.strftime("%c")
    gc.freeze()  # or each worker's first collection would copy every page
