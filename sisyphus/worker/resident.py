"""A supervisor that serves one attempt after another, and forks only the process of each task.

That process must be fresh, so a resident runs none of the user's code. It borrows the settings instead: the task's
process runs them, and sends back their values. Where values will not do, the resident runs the settings too, and
ends with that attempt.
"""

import argparse
import contextlib
import functools
import marshal
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn

from sisyphus import global_settings as gs
from sisyphus.attempts.logs import redirect_descriptors, redirect_output
from sisyphus.base import descendants, measuring, portable, settings_files
from sisyphus.base.ipc import Channel, Message
from sisyphus.base.process import change_environment, environment_changes, umask
from sisyphus.base.settings_files import ProcessState
from sisyphus.engine import BackendEngine, EngineBase, own_backend
from sisyphus.worker import children, main, start_up, task_process
from sisyphus.worker.exit import exit_promptly, flush_output
from sisyphus.worker.node import SHORT_TASK_S

_LARGEST_RESERVE = 8
_SETTINGS = [name for name, value in vars(gs).items() if name.isupper() and not callable(value)]
_SUPERVISORS_HOOKS = ("get_task_id", "get_job_used_resources")


class _Borrowed(NamedTuple):
    """What the settings and `engine()` have made of the task's process."""

    settings: str  # marshalled, which keeps tuples and sets
    backend: str
    env: dict[str, str | None]  # the changes
    cwd: str
    umask: int


def serve(request: Message, server: Channel) -> int:
    """Tells the server of each attempt's end but the last, whose status it returns."""
    footprint, idle = _footprint(), ProcessState.now()
    task = functools.partial(_become_task, server, os.getpid())
    short_in_a_row = 0
    descendants.inherit_orphans()
    try:
        while True:
            began = time.monotonic()
            status, is_free = _serve_one(request, task)
            if not is_free or _footprint() != footprint or not _report(server, status):
                return status
            idle.restore()
            short_in_a_row = short_in_a_row + 1 if time.monotonic() - began < SHORT_TASK_S else 0
            if not children.has_reserve():
                with contextlib.suppress(OSError):  # at the user's limit of processes; the next request forks its own
                    children.fill_reserve(task, max(1, min(short_in_a_row, _LARGEST_RESERVE)))
            if not (requests := server.receive(block=True)):
                return status
            (request,) = requests
    finally:
        children.dismiss_reserve()


def _report(server: Channel, status: int) -> bool:
    """False if the server is gone, or has no further use for this worker."""
    flush_output()
    redirect_descriptors(os.devnull)  # by its output, a manager tells which task a worker has
    try:
        server.send({"status": status})
    except ConnectionError:
        return False
    return True


def enter(request: Message) -> None:
    """Makes this process look as if the request's command had started it."""
    os.chdir(request["cwd"])
    redirect_output(request["output"])
    change_environment(request["env"])
    sys.argv[1:] = ["worker", *(request["arguments"] or ())]
    sys.orig_argv = request["argv"]  # which starts the task's process of a later generation


def _footprint() -> tuple[int, int]:
    """A library that an attempt has loaded, such as NVML, must not reach the next task."""
    return len(sys.modules), threading.active_count()


def _serve_one(request: Message, task: Callable[[Channel], NoReturn]) -> main.Served:
    options = argparse.Namespace(**request["options"])
    try:
        while not children.take_from_reserve(request):
            children.fill_reserve(task, 1)
        enter(request)
        measuring.start_anew()
        answer = children.hear_early_task()
        if not answer:
            children.dismiss_reserve()
            start_up.load_settings()
            return main.supervise(options, start_up.activate_engine(options.engine))
        with _borrowing(_Borrowed(**answer)) as engine:
            return main.supervise(options, engine, may_stay=True)
    finally:
        children.dismiss_early_task()


@contextlib.contextmanager
def _borrowing(borrowed: _Borrowed) -> Iterator[EngineBase]:
    defaults = dict(vars(gs))
    settings_files.start = ProcessState.now()
    vars(gs).update(zip(_SETTINGS, marshal.loads(bytes.fromhex(borrowed.settings)), strict=True))
    change_environment(borrowed.env)
    os.chdir(borrowed.cwd)
    mask = os.umask(borrowed.umask)
    gs.active_engine = BackendEngine(portable.rebuild(borrowed.backend))
    yield gs.active_engine
    os.umask(mask)
    vars(gs).update(defaults)
    settings_files.start = None


# In the task's process


def _become_task(server: Channel, resident: int, supervisor: Channel) -> NoReturn:
    """It is forked ahead of its request, and reads nothing of the user's until that has come."""
    server.close()
    os.register_at_fork(after_in_child=supervisor.close)  # or a helper of settings.py would hide this one's death
    descendants.die_with(resident)
    end = task_process.begin()
    if not (requests := supervisor.receive(block=True)):
        os._exit(1)
    (request,) = requests
    options = argparse.Namespace(**request["options"])
    try:
        enter(request)
        start_up.load_settings()
        start_up.warn_of_missing_settings()
        engine = start_up.activate_engine(options.engine)
    except BaseException:
        exit_promptly(1)  # the supervisor meets the same error, and reports it
    supervisor.send(_to_lend(engine))
    task_process.main(supervisor, options, end)


def _to_lend(engine: EngineBase) -> Message:
    """Empty if a supervisor needs the site's own code."""
    backend = portable.describe(own_backend(engine))
    hooks = (getattr(getattr(engine, name), "__module__", None) for name in _SUPERVISORS_HOOKS)
    if backend is None or any(module != EngineBase.__module__ for module in hooks):
        return {}
    try:
        settings = marshal.dumps([getattr(gs, name) for name in _SETTINGS]).hex()
    except (ValueError, AttributeError):  # one is of a class of its own, or deleted
        return {}
    assert settings_files.start is not None
    env = environment_changes(settings_files.start.env, dict(os.environ))
    return _Borrowed(settings, backend, env, os.getcwd(), umask())._asdict()
