"""The manager's side of the driver: what it knows of a Ray cluster, and how it asks for things."""

import contextlib
import importlib.util
import os
import select
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping
from typing import IO, NamedTuple

from sisyphus import global_settings as gs
from sisyphus.base.errors import UserError
from sisyphus.engines.booking.starter import call_of_main
from sisyphus.worker.channel import Channel, Message

_CONNECT_WITHIN_S = 120
_MOST_UNANSWERED = 32  # more could fill the socket, and then sending would block


class Node(NamedTuple):
    id: str
    name: str
    address: str
    is_alive: bool
    resources: Mapping[str, float]


class Cluster:
    def __init__(self, address: str) -> None:
        self.address = address
        self.trouble: str | None = None  # why the last driver ended
        self.connections = 0  # made so far
        self._nodes: list[Node] | None = None
        self._failures: list[Message] = []
        self._channel: Channel | None = None
        self._driver: subprocess.Popen[bytes] | None = None
        self._output: IO[bytes] | None = None
        self._is_connected = False
        self._unanswered = 0
        self._retry_at = 0.0

    def nodes(self) -> list[Node]:
        """Dead ones too, which may come back. Only the first call waits."""
        deadline = time.monotonic() + _CONNECT_WITHIN_S
        while self._nodes is None and not self.is_connected() and self._channel is not None:
            if not select.select([self._channel], [], [], max(0, deadline - time.monotonic()))[0]:
                self._lose(f"no answer within {_CONNECT_WITHIN_S} s")
        if self._nodes is None:
            raise UserError(
                f"Ray at {self.address} cannot be reached: {self.trouble}. Check the address with `ray status`, "
                "and run the manager on a machine that has joined the cluster with `ray start`."
            )
        return self._nodes

    def is_connected(self) -> bool:
        """If not, it tries to be, in the background."""
        if self._channel is None and time.monotonic() >= self._retry_at:
            self._connect()
        self._read()
        return self._is_connected

    @property
    def room(self) -> int:
        return max(0, _MOST_UNANSWERED - self._unanswered) if self.is_connected() else 0

    def ask(self, action: str, booking_id: str, **details: object) -> None:
        """Only if there is `room`. If the driver has just died, the next one is told to watch what was booked."""
        if self._channel is not None:
            self._unanswered += 1
            with contextlib.suppress(OSError):
                self._channel.send_while_listening({"do": action, "id": booking_id, **details})

    def failures(self) -> list[Message]:
        self._read()
        failures, self._failures = self._failures, []
        return failures

    def close(self) -> None:
        """The driver finishes what it was asked, and ends."""
        if self._channel is not None and self._output is not None:
            self._channel.close()
            self._output.close()
        self._channel = self._output = None
        self._is_connected, self._unanswered = False, 0

    def _connect(self) -> None:
        if importlib.util.find_spec("ray") is None:
            raise UserError('RayEngine needs Ray. Install the version that the cluster has: pip install "ray==VERSION"')
        ours, theirs = socket.socketpair()
        self._output = tempfile.TemporaryFile()
        with theirs:
            self._driver = subprocess.Popen(
                [*call_of_main("sisyphus.engines.ray.driver"), self.address, str(theirs.fileno())],
                env={key: value for key, value in os.environ.items() if key != "RAY_ADDRESS"},
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._channel = Channel(ours)

    def _read(self) -> None:
        for message in self._channel.receive() if self._channel is not None else ():
            if "nodes" in message:
                self._nodes = _one_for_each_machine([Node(*node) for node in message["nodes"]])
                self.connections += not self._is_connected
                self._is_connected, self.trouble = True, None
            elif "done" in message:
                self._unanswered -= 1
            elif "error" in message:
                self._lose(message["error"])
            else:
                self._failures.append(message)
        if self._channel is not None and self._output is not None and not self._channel.is_open:
            self._output.seek(0)
            said = self._output.read().decode(errors="replace").strip()
            self._lose(said.rpartition("\n")[2][-500:] or "its driver has ended")

    def _lose(self, trouble: str) -> None:
        self.close()
        self.trouble = trouble.rstrip(".")
        self._retry_at = time.monotonic() + gs.WAIT_PERIOD_BETWEEN_CHECKS
        if self._driver is not None:
            self._driver.kill()
            self._driver.wait()


def _one_for_each_machine(nodes: list[Node]) -> list[Node]:
    """Ray lists a machine once more each time it restarts."""
    alive = [node for node in nodes if node.is_alive]
    dead = {node.address: node for node in nodes if node.address not in {one.address for one in alive}}
    return [*alive, *dead.values()]
