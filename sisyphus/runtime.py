"""What a running task, or a script that it starts, may ask about its allocation.

Outside a task the answers are those for one task on one node, so that a script also runs by hand.
"""

import contextlib
import dataclasses
import functools
import json
import math
import numbers
import os
import time
from typing import Any

from sisyphus.base import filesystem, versioned_json
from sisyphus.base.errors import UserError, UserTypeError
from sisyphus.base.process import host_name
from sisyphus.model import task_context
from sisyphus.store import gang_files, records, timing

__all__ = [
    "Rendezvous",
    "cur_node_id",
    "job_nodes",
    "n_job_nodes",
    "n_tasks",
    "names",
    "node_rank",
    "remaining_time",
    "rendezvous",
    "report_progress",
    "stop_requested",
    "task_id",
]

CONTROLLER = "controller"  # the group that speaks for a gang
_PROGRESS_INTERVAL_S = 0.5
_progress_written_at = -math.inf
_step: float | None = None  # the latest that this process has reported
_total: float | None = None


@dataclasses.dataclass(frozen=True)
class Rendezvous:
    """Where the nodes of a task meet. `env` holds torch's variables for one process per node."""

    master_addr: str
    master_port: int
    node_rank: int
    n_nodes: int
    generation: int
    env: dict[str, str]


def job_nodes() -> list[str]:
    """Host names by node rank. The master is first."""
    context = task_context.current()
    return [host_name()] if context is None else list(context.hosts)


def n_job_nodes() -> int:
    return len(job_nodes())


def node_rank() -> int:
    context = task_context.current()
    return 0 if context is None else context.node_rank


def cur_node_id() -> str:
    """This node's entry in `job_nodes()`."""
    return job_nodes()[node_rank()]


def task_id() -> int:
    """Counted from 1."""
    context = task_context.current()
    return 1 if context is None else context.task_id


def n_tasks() -> int:
    context = task_context.current()
    return 1 if context is None else context.n_tasks


def rendezvous() -> Rendezvous:
    context = task_context.current()
    if context is None:
        raise UserError("runtime.rendezvous() needs a running task. Start this code through `sis manager`.")
    rank, size = str(context.node_rank), str(len(context.hosts))
    env = {"MASTER_ADDR": context.master_addr, "MASTER_PORT": str(context.master_port)}
    env |= dict.fromkeys(("RANK", "GROUP_RANK", "NODE_RANK"), rank)
    env |= dict.fromkeys(("WORLD_SIZE", "GROUP_WORLD_SIZE"), size)
    env |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    interface = context.interface
    if interface is not None:
        # Left alone, Gloo announces whatever the host's name resolves to. NCCL matches by prefix unless given "=".
        env["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME", interface)
        env["NCCL_SOCKET_IFNAME"] = os.environ.get("NCCL_SOCKET_IFNAME", f"={interface}")
    return Rendezvous(
        context.master_addr, context.master_port, context.node_rank, len(context.hosts), context.generation, env
    )


def remaining_time() -> float:
    """Seconds until the engine ends this attempt; infinity where it enforces no limit."""
    context = task_context.current()
    return math.inf if context is None or context.end_time is None else max(0.0, context.end_time - time.time())


def stop_requested() -> bool:
    """Whether the task should save and stop.

    It was warned of its time limit, is being sent SIGTERM, or has reported the step after which it is to pause.
    """
    if has_reached_pause() and not is_last_step():
        say_pausing()
        return True
    return has_stop_flag()


def has_stop_flag() -> bool:
    context = task_context.current()
    if context is None or not os.path.exists(context.stop_flag):
        return False
    raise_flag(gang_files.ALERTED)
    return True


def note_step(step: float, total: float | None) -> None:
    global _step, _total
    _step, _total = step, total


def has_reached_pause(step: float | None = None) -> bool:
    """By default at the latest step that was noted. A training that saves nothing cannot pause."""
    context, step = task_context.current(), _step if step is None else step
    if context is None or context.pause_at is None or step is None:
        return False
    return bool(step >= context.pause_at) and os.environ.get("UPHILL_SAVE_RECOVER_STATE") != "0"


def is_last_step(step: float | None = None) -> bool:
    """False while the total is unknown."""
    step = _step if step is None else step
    return step is not None and _total is not None and bool(step == _total)


def say_pausing() -> None:
    raise_flag(gang_files.PAUSING)
    raise_flag(gang_files.ALERTED)


@functools.cache
def raise_flag(flag: str) -> None:
    context = task_context.current()
    if context is not None and context.board and (flag != gang_files.DONE or _speaks_for_the_task()):
        gang_files.GenerationFiles(context.board).raise_flag(flag)


def _speaks_for_the_task() -> bool:
    return os.environ.get("UPHILL_GROUP", CONTROLLER) == CONTROLLER


def reporting_context() -> task_context.TaskContext | None:
    """None except in a task's first rank."""
    context = task_context.current()
    is_first_rank = os.environ.get("LOCAL_RANK", "0") == "0" and _speaks_for_the_task()
    return context if context is not None and context.node_rank == 0 and is_first_rank else None


def report_progress(step: float, total: float | None = None) -> None:
    """Feeds the manager's view, and the account of where the time went. Cheap enough for every step on every rank."""
    global _progress_written_at
    note_step(step, total)
    context = reporting_context()
    if context is None:
        return
    now = time.monotonic()
    is_due = step == total or now - _progress_written_at >= _PROGRESS_INTERVAL_S
    if context.board:
        timing.stopwatch(context.board).note_step(float(step), is_due)
    if is_due:
        _progress_written_at = now
        progress = records.Progress(float(step), None if total is None else float(total))
        with contextlib.suppress(OSError):  # a full disk is no reason to lose a training here
            filesystem.write_atomically(context.progress_file, versioned_json.encode(progress))


def _as_number(value: Any) -> int | float:
    """For NumPy's, which JSON does not know."""
    if not isinstance(value, numbers.Real):
        raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


class _NameTimeout(UserError, TimeoutError):
    pass


class _Names:
    """Small values that the processes of a task leave for each other. Each restart begins without any."""

    _ABSENT = object()
    _LONGEST_PAUSE_S = 0.25

    def __init__(self) -> None:
        self._in_this_process: dict[str, str] = {}

    def set(self, name: str, value: Any) -> None:
        """`value` is anything that JSON can hold. It replaces an earlier one."""
        key, folder = self._key(name), self._folder()
        try:
            text = json.dumps(value, default=_as_number)
        except (TypeError, ValueError) as error:
            raise UserTypeError(
                f"runtime.names cannot hold the value of {name!r}: {error}. Give strings, numbers, lists and dicts."
            ) from None
        if folder:
            gang_files.GenerationFiles(folder).set(key, json.loads(text))
        else:
            self._in_this_process[key] = text

    def get(self, name: str, default: Any = None) -> Any:
        key, folder = self._key(name), self._folder()
        if folder:
            return gang_files.GenerationFiles(folder).get(key, default)
        return json.loads(self._in_this_process[key]) if key in self._in_this_process else default

    def wait(self, name: str, timeout: float | None = 600) -> Any:
        """The value, as soon as there is one. After `timeout` seconds it raises a TimeoutError."""
        deadline, pause_s = time.monotonic() + (math.inf if timeout is None else timeout), 0.005
        while (value := self.get(name, self._ABSENT)) is self._ABSENT:
            if time.monotonic() >= deadline:
                remedy = (
                    "Check its spelling and the log of the worker that sets it, or raise the timeout."
                    if self._folder()
                    else "Outside a task, processes share names only if UPHILL_NAMES_DIR gives them a common folder."
                )
                raise _NameTimeout(f"Nobody has set the name {name!r} within {timeout:g} s. {remedy}")
            time.sleep(pause_s)
            pause_s = min(pause_s * 1.2, self._LONGEST_PAUSE_S)
            if pause_s == self._LONGEST_PAUSE_S and (folder := self._folder()):
                filesystem.refresh(folder)
        return value

    @staticmethod
    def _folder() -> str | None:
        context = task_context.current()
        return os.environ.get("UPHILL_NAMES_DIR") if context is None else context.board

    @staticmethod
    def _key(name: str) -> str:
        if not isinstance(name, str):
            raise UserTypeError(f'runtime.names got {name!r} as a name. Give a string, as in "actor/0".')
        return f"user: {name}"  # ours lie in the same folder


names = _Names()
