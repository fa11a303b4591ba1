"""How a library job, in the task's process, has the supervisor start its ranks or workers."""

import select
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sisyphus import runtime
from sisyphus._errors import UserError
from sisyphus.worker._channel import Channel
from sisyphus.worker._exit import flush_output

# Roles
RANK = "rank"  # it must exit with 0
WORKER = "worker"  # it must not fail, but nobody waits for it
OPTIONAL = "optional"  # it may fail
LAUNCHER = "launcher"  # it starts others, here or elsewhere, and gets no signal that is meant for them

_CHORE_INTERVAL_S = 0.2

_supervisor: Channel | None = None


class ProcessSpec(NamedTuple):
    name: str  # such as "rank 3"; without the space it ends the name of the log
    argv: list[str]
    env: dict[str, str]
    cwd: str
    role: str = RANK
    launched_as: int | None = None  # the number under which a launcher starts it; else the supervisor does
    patience_s: float = 0  # for which its failure is held back, in case the task succeeds meanwhile


def connect(supervisor: Channel) -> None:
    global _supervisor
    _supervisor = supervisor


def run_processes(specs: Sequence[ProcessSpec], while_waiting: Callable[[], None] | None = None) -> None:
    """Returns when all ranks on this node have succeeded. If any process fails, the supervisor ends the task."""
    if _supervisor is None:
        raise UserError("This job starts its processes through a worker. Run it with `sis manager` or tk.run().")
    flush_output()
    # A scheduler signals every process. This one must see the ranks through saving, and maybe finishing.
    before = signal.signal(signal.SIGTERM, lambda *_: None)
    _supervisor.send({"start": [spec._asdict() for spec in specs]})
    while while_waiting is not None and not select.select([_supervisor], [], [], _CHORE_INTERVAL_S)[0]:
        while_waiting()
    if not _supervisor.receive(block=True):
        sys.exit("The supervisor is gone.")
    signal.signal(signal.SIGTERM, before)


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
