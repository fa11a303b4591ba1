"""What a running task, or a script that it starts, may ask about its allocation.

Outside a task the answers are those for one task on one node, so that a script also runs by hand.
"""

import contextlib
import dataclasses
import functools
import math
import os
import time

from sisyphus import _task_context
from sisyphus._errors import UserError
from sisyphus._process import host_name
from sisyphus.store import _board, _files, _records

__all__ = [
    "Rendezvous",
    "cur_node_id",
    "job_nodes",
    "n_job_nodes",
    "n_tasks",
    "node_rank",
    "remaining_time",
    "rendezvous",
    "report_progress",
    "stop_requested",
    "task_id",
]

_PROGRESS_INTERVAL_S = 0.5
_progress_written_at = -math.inf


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
    context = _task_context.current()
    return [host_name()] if context is None else list(context.hosts)


def n_job_nodes() -> int:
    return len(job_nodes())


def node_rank() -> int:
    context = _task_context.current()
    return 0 if context is None else context.node_rank


def cur_node_id() -> str:
    """This node's entry in `job_nodes()`."""
    return job_nodes()[node_rank()]


def task_id() -> int:
    """Counted from 1."""
    context = _task_context.current()
    return 1 if context is None else context.task_id


def n_tasks() -> int:
    context = _task_context.current()
    return 1 if context is None else context.n_tasks


def rendezvous() -> Rendezvous:
    from sisyphus.rendezvous._addresses import interface_towards

    context = _task_context.current()
    if context is None:
        raise UserError("runtime.rendezvous() needs a running task. Start this code through `sis manager`.")
    rank, size = str(context.node_rank), str(len(context.hosts))
    env = {"MASTER_ADDR": context.master_addr, "MASTER_PORT": str(context.master_port)}
    env |= dict.fromkeys(("RANK", "GROUP_RANK", "NODE_RANK"), rank)
    env |= dict.fromkeys(("WORLD_SIZE", "GROUP_WORLD_SIZE"), size)
    env |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    interface = interface_towards(context.master_addr)
    if interface is not None:
        # Left alone, Gloo announces whatever the host's name resolves to. NCCL matches by prefix unless given "=".
        env["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME", interface)
        env["NCCL_SOCKET_IFNAME"] = os.environ.get("NCCL_SOCKET_IFNAME", f"={interface}")
    return Rendezvous(
        context.master_addr, context.master_port, context.node_rank, len(context.hosts), context.generation, env
    )


def remaining_time() -> float:
    """Seconds until the engine ends this attempt; infinity where it enforces no limit."""
    context = _task_context.current()
    return math.inf if context is None or context.end_time is None else max(0.0, context.end_time - time.time())


def stop_requested() -> bool:
    """Whether the task should save and stop: it was warned of its time limit, or is being sent SIGTERM."""
    context = _task_context.current()
    if context is None or not os.path.exists(context.stop_flag):
        return False
    _raise_flag(_board.ALERTED)
    return True


@functools.cache
def _raise_flag(flag: str) -> None:
    context = _task_context.current()
    if context is not None and context.board:
        _board.Board(context.board).raise_flag(flag)


def report_progress(step: float, total: float | None = None) -> None:
    """Feeds the manager's view. Cheap enough for every step on every rank."""
    global _progress_written_at
    context = _task_context.current()
    if context is None or context.node_rank != 0 or os.environ.get("LOCAL_RANK", "0") != "0":
        return
    now = time.monotonic()
    if step == total or now - _progress_written_at >= _PROGRESS_INTERVAL_S:
        _progress_written_at = now
        progress = _records.Progress(float(step), None if total is None else float(total))
        with contextlib.suppress(OSError):  # a full disk is no reason to lose a training here
            _files.write_atomically(context.progress_file, _records.encode(progress))
