"""What a supervisor tells the processes it starts about their task. It travels in one environment variable."""

import json
import os
from collections.abc import Sequence
from typing import NamedTuple

from sisyphus.base.invocation import CONTEXT_VARIABLE


class TaskContext(NamedTuple):
    task_id: int
    hosts: list[str]
    node_rank: int
    master_addr: str
    master_port: int
    generation: int
    restart_count: int
    cpus: float
    end_time: float | None
    stop_flag: str
    progress_file: str
    board: str = ""  # the generation's folder
    continues_run: bool = False  # it follows by itself on a failure or an interruption, and not on a user's act
    node_names: Sequence[str] = ()  # as the scheduler knows the hosts
    meeting: str = ""  # unique to the generation, and equal on all its nodes
    gpus: float = 0  # on each node, as submitted
    exclusive_cpus: int | None = None  # all of a node's, if the task has its nodes to itself
    sizes: Sequence[int] = ()  # the numbers of nodes that an elastic task may have
    sizes_file: str = ""  # where a script says which of them it can use
    pause_at: int | None = None  # the step after which a training should save and stop
    interface: str | None = None  # through which this node reaches the master
    python: str | None = None  # as rqmt names it
    import_logs: str = ""  # how the names of the attempt's logs of imported modules begin
    # Filled in by the task's process, which alone has loaded the job:
    n_tasks: int = 1
    chosen_variables: Sequence[str] = ()  # set by the engine or the job, not by the defaults


_current: TaskContext | None = None


def enter(context: TaskContext) -> None:
    global _current
    _current = context
    os.environ[CONTEXT_VARIABLE] = json.dumps(context._asdict())


def current() -> TaskContext | None:
    """None outside a task."""
    global _current
    if _current is None and CONTEXT_VARIABLE in os.environ:
        fields = json.loads(os.environ[CONTEXT_VARIABLE])  # a script may have another release than its worker
        _current = TaskContext(**{name: fields[name] for name in TaskContext._fields if name in fields})
    return _current
