"""How a library job, in the task's process, has the supervisor start its ranks or workers."""

import os
import select
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sisyphus import runtime
from sisyphus.backend.containers import PID_FILE_VARIABLE
from sisyphus.base import filesystem
from sisyphus.base.ipc import Channel
from sisyphus.model import task_context
from sisyphus.provenance import recording
from sisyphus.store.gang_files import ALERTED, CUT_SHORT, DONE, GenerationFiles
from sisyphus.worker.exit import flush_output

# Roles
RANK = "rank"  # it must exit with 0
WORKER = "worker"  # it must not fail, but nobody waits for it
OPTIONAL = "optional"  # it may fail
LAUNCHER = "launcher"  # it starts others, here or elsewhere, and gets no signal that is meant for them

MPI_AGENT = __name__  # the module that mpirun calls in place of ssh

_EARLIER = "uphill: the done_file before this run"
_CHORE_INTERVAL_S = 0.2
_FOR_THE_RANKS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)

_supervisor: Channel | None = None
_workers_path = ""


class CutShort(BaseException):
    """The ranks have exited with 0 before their work was complete. The rest of the task must not run."""


class ProcessSpec(NamedTuple):
    name: str  # such as "rank 3"; without the space it ends the name of the log
    argv: list[str]
    env: dict[str, str]
    cwd: str
    role: str = RANK
    launched_as: int | None = None  # the number under which a launcher starts it; else the supervisor does
    patience_s: float = 0  # for which its failure is held back, in case the task succeeds meanwhile
    is_python: bool = False  # argv[0] is a Python on this host, so it may have a standby


def connect(supervisor: Channel) -> None:
    global _supervisor, _workers_path
    _supervisor, _workers_path = supervisor, os.environ.get("PATH", "")


def workers_path() -> str:
    """PATH as it was before the environment was cleaned."""
    return _workers_path


def run_processes(
    specs: Sequence[ProcessSpec],
    while_waiting: Callable[[], None] | None = None,
    done_file: str | None = None,
    last_chore: Callable[[], None] | None = None,
) -> None:
    """Returns when all ranks on this node have completed their work. If one fails, the supervisor ends the task.

    `last_chore` is called once the ranks are gone, in either case.
    """
    context = task_context.current()
    assert _supervisor is not None and context is not None
    shared = GenerationFiles(context.board)
    flush_output()
    recording.note_processes([(spec.argv, spec.env) for spec in specs if spec.role != LAUNCHER], context.python)
    if done_file is not None and (version := _version(done_file)) is not None:
        shared.set(_EARLIER, version)  # to tell one that this run writes from one that an earlier run has left
    # A scheduler signals every process. This one must see the ranks through saving, and maybe finishing.
    before = {number: signal.signal(number, lambda *_: shared.raise_flag(ALERTED)) for number in _FOR_THE_RANKS}
    if last_chore is not None:
        _supervisor.send({"has_last_chore": True})
    _supervisor.send({"start": [_with_pid_file(spec, context.board)._asdict() for spec in specs]})
    while while_waiting is not None and not select.select([_supervisor], [], [], _CHORE_INTERVAL_S)[0]:
        while_waiting()
    answers = _supervisor.receive(block=True)
    if answers and last_chore is not None:
        last_chore()
        _supervisor.send({"has_last_chore": False})
    if answers and not answers[-1]["succeeded"]:
        answers = _supervisor.receive(block=True)  # until the supervisor ends this process
    if not answers:
        sys.exit("The supervisor is gone.")
    for number, handler in before.items():
        signal.signal(number, handler)
    flags = settled_flags(context.board, done_file)
    if DONE not in flags and (ALERTED in flags or done_file is not None):
        shared.raise_flag(CUT_SHORT)
        raise CutShort


def _with_pid_file(spec: ProcessSpec, folder: str) -> ProcessSpec:
    if PID_FILE_VARIABLE not in spec.env:
        return spec
    filesystem.make_folder(folder)
    return spec._replace(env=spec.env | {PID_FILE_VARIABLE: f"{folder}/pid.{os.urandom(8).hex()}"})


def torchrun_defaults() -> dict[str, str]:
    """With these, a torchrun that is given no address and no rank finds its peers."""
    meeting = runtime.rendezvous()
    interfaces = {name: value for name, value in meeting.env.items() if name.endswith("_SOCKET_IFNAME")}
    return interfaces | {
        "PET_MASTER_ADDR": meeting.master_addr,
        "PET_MASTER_PORT": str(meeting.master_port),
        "PET_NODE_RANK": str(meeting.node_rank),
        "PET_NNODES": str(meeting.n_nodes),
        **({"PET_LOCAL_ADDR": meeting.master_addr} if meeting.node_rank == 0 else {}),
    }


def settled_flags(folder: str, done_file: str | None) -> frozenset[str]:
    """A generation's flags, past this host's cache. A done_file that exists counts as DONE."""
    filesystem.refresh(folder)
    shared = GenerationFiles(folder)
    flags = shared.flags()
    if done_file is None:
        return flags
    filesystem.refresh(os.path.dirname(done_file))
    # After a signal, only a new one counts. With no signal, a script may find nothing left to do.
    is_left_over = ALERTED in flags and shared.get(_EARLIER) == _version(done_file)
    return flags | {DONE} if filesystem.is_visible(done_file) and not is_left_over else flags


def _version(path: str) -> list[int] | None:
    if not filesystem.is_visible(path):
        return None
    filesystem.forget_size(path)
    status = os.stat(path)
    return [status.st_size, status.st_mtime_ns]


def mpi_daemon_key(host: str) -> str:
    return f"uphill: mpirun's daemon on {host}"


if __name__ == "__main__":  # as MPI_AGENT, it leaves the command for that host's task to pick up
    _context = task_context.current()
    assert _context is not None
    GenerationFiles(_context.board).set(mpi_daemon_key(sys.argv[1]), " ".join(sys.argv[2:]))
