"""What torchrun, mpirun and srun start in place of a rank. It is run as a file, and needs only the standard library.

It asks this node's supervisor for the rank's command, starts that, and tells how it ended. So logs, signals and
failures work alike under every launcher, and no launcher's idea of stopping cuts a checkpoint short.
"""

import contextlib
import json
import os
import resource
import signal
import socket
import struct
import sys
import time
from typing import Any, NoReturn

_RLIMIT_LOCKS = 10  # see base/descendants.py
_FOR_THE_RANK = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def address(meeting: str, node_rank: int) -> str:
    """In Linux's abstract namespace, which leaves no file behind."""
    return f"\0uphill.{meeting}.{node_rank}"


def is_own_user(connection: socket.socket) -> bool:
    """Anyone on the host can use such an address."""
    _, uid, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(uid == os.getuid())


def _connect(where: str, patience_s: float) -> socket.socket:
    deadline = time.monotonic() + patience_s
    while time.monotonic() < deadline:  # this node may be slower than the one that runs the launcher
        connection = socket.socket(socket.AF_UNIX)
        if connection.connect_ex(where) == 0 and is_own_user(connection):
            return connection
        connection.close()
        time.sleep(0.02)
    sys.exit(f"No worker on {os.uname().nodename} expects this rank. Do launcher_args change where ranks run?")


def _become_rank(order: dict[str, Any]) -> NoReturn:
    try:
        os.setsid()
        log = os.open(order["log"], os.O_WRONLY | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.chdir(order["cwd"])
        for number in (*_FOR_THE_RANK, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(order["argv"][0], order["argv"], {**os.environ, **order["env"]})
    except OSError as error:
        print(f"Could not start {order['argv'][0]}: {error.strerror}", file=sys.stderr, flush=True)
    finally:
        os._exit(127)


def _main(meeting: str, rank_variable: str, ranks_per_node: str, patience_s: str) -> int:
    rank = int(os.environ[rank_variable])
    supervisor = _connect(address(meeting, rank // int(ranks_per_node)), float(patience_s))

    def tell(**message: int) -> None:
        with contextlib.suppress(ConnectionError):
            supervisor.sendall(json.dumps(message).encode() + b"\n")

    tell(rank=rank)
    line = supervisor.makefile("rb").readline()
    if not line:
        sys.exit(f"The worker on {os.uname().nodename} does not want rank {rank} to start.")
    order = json.loads(line)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(_RLIMIT_LOCKS, (order["label"], resource.getrlimit(_RLIMIT_LOCKS)[1]))
    for number in _FOR_THE_RANK:
        signal.signal(number, lambda *_: None)
    pid = os.fork()
    if pid == 0:
        _become_rank(order)
    tell(pid=pid)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    tell(status=status)
    if status != 0:
        with contextlib.suppress(ConnectionError):
            supervisor.recv(1)  # the launcher would kill the other ranks, which may be saving
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
