"""The process that talks to Ray for a manager, which so has none of Ray's threads, signal handlers or sudden exits.

An entry of the spool becomes a detached placement group with one detached actor in each bundle, which runs a starter.
For an elastic one, a further actor makes a group for each worker.
"""

import contextlib
import importlib.util
import logging
import os
import select
import socket
import subprocess
import sys
import tempfile
import time
from typing import IO, Any

from sisyphus import global_settings as gs
from sisyphus.base.errors import UserError
from sisyphus.base.ipc import Channel, Message
from sisyphus.base.settings_files import call_of_main
from sisyphus.engines.ray import actors
from sisyphus.engines.ray.actors import Order, RayNode
from sisyphus.engines.spool.entries import SpoolEntry

NAMESPACE = "uphill"

_PAUSE_S = 0.2
_NODES_EVERY_S = 10
_CONNECT_WITHIN_S = 10
_LINGER_S = 1  # Ray drops an actor whose creator leaves before the request has gone out
_ANSWER_WITHIN_S = 120
_MOST_UNANSWERED = 32  # more could fill the socket, and then sending would block


class Cluster:
    """The manager's side: what it knows of the cluster, and how it asks the driver for things."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.trouble: str | None = None  # why the last driver ended
        self.connections = 0  # made so far
        self._nodes: list[RayNode] | None = None
        self._failures: list[Message] = []
        self._channel: Channel | None = None
        self._driver: subprocess.Popen[bytes] | None = None
        self._output: IO[bytes] | None = None
        self._is_connected = False
        self._unanswered = 0
        self._retry_at = 0.0

    def nodes(self) -> list[RayNode]:
        """Dead ones too, which may come back. Only the first call waits."""
        deadline = time.monotonic() + _ANSWER_WITHIN_S
        while self._nodes is None and not self.is_connected() and self._channel is not None:
            if not select.select([self._channel], [], [], max(0, deadline - time.monotonic()))[0]:
                self._lose(f"no answer within {_ANSWER_WITHIN_S} s")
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

    def ask(self, action: str, entry: SpoolEntry, **details: object) -> None:
        """Only if there is `room`. If the driver has just died, the next one is told to watch what was spooled."""
        if self._channel is not None:
            self._unanswered += 1
            details |= {"id": entry.id, "workers": entry.header.workers, "is_elastic": entry.header.is_elastic}
            with contextlib.suppress(OSError):
                self._channel.send_while_listening({"do": action, **details})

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
                [*call_of_main(__name__), self.address, str(theirs.fileno())],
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
                self._nodes = _one_for_each_machine([RayNode(*node) for node in message["nodes"]])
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


def _one_for_each_machine(nodes: list[RayNode]) -> list[RayNode]:
    """Ray lists a machine once more each time it restarts."""
    alive = [node for node in nodes if node.is_alive]
    dead = {node.address: node for node in nodes if node.address not in {one.address for one in alive}}
    return [*alive, *dead.values()]


# In the driver's process


def main() -> None:
    address, descriptor = sys.argv[1:]
    channel = Channel(socket.socket(fileno=int(descriptor)))
    try:
        host, _, port = address.rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_WITHIN_S).close()  # Ray would try for minutes
        import ray

        ray.init(address=address, namespace=NAMESPACE, log_to_driver=False, logging_level=logging.ERROR)
        _Driver(ray, channel).serve()
    except Exception as error:
        with contextlib.suppress(OSError):
            channel.send({"error": " ".join(str(error).split()) or type(error).__name__})


class _Driver:
    def __init__(self, ray: Any, channel: Channel) -> None:
        self._ray = ray
        self._channel = channel
        ray.cloudpickle.register_pickle_by_value(actors)
        self._worker, self._keeper = ray.remote(actors.UphillWorker), ray.remote(actors.UphillKeeper)
        self._watched: dict[Any, str] = {}  # entry ids, by Ray's reference to an actor's end
        self._nodes_at = 0.0

    def serve(self) -> None:
        while self._channel.is_open:
            self._report()
            select.select([self._channel], [], [], _PAUSE_S)
            for message in self._channel.receive():
                name = f"uphill-{message['id']}"
                try:
                    {"start": self._start, "watch": self._watch, "release": self._release}[message["do"]](name, message)
                except ValueError as error:  # Ray's answer to a request that it refuses, and to an unknown name
                    self._tell({"id": message["id"], "failure": f"Ray says: {error}"})
                self._tell({"done": message["do"]})
        time.sleep(_LINGER_S)

    def _report(self) -> None:
        if time.monotonic() >= self._nodes_at:
            self._nodes_at = time.monotonic() + _NODES_EVERY_S
            self._tell({"nodes": actors.list_nodes()})
        waiting = list(self._watched)
        for reference in self._ray.wait(waiting, num_returns=len(waiting), timeout=0)[0] if waiting else ():
            entry_id = self._watched.pop(reference)
            if failure := actors.failure_of(reference):
                self._tell({"id": entry_id, "failure": failure})

    def _tell(self, message: Message) -> None:
        with contextlib.suppress(OSError):  # what a manager sent before it ended is still carried out
            self._channel.send(message)

    def _start(self, name: str, message: Message) -> None:
        order = Order(name, *message["order"])
        if message["is_elastic"]:
            failures = [actors.start_keeper(self._keeper, order)]
        else:
            group = actors.reserve(order, name, len(order.commands))
            failures = [actors.start_worker(self._worker, order, n, group) for n in range(len(order.commands))]
        self._watched |= dict.fromkeys(failures, message["id"])

    def _watch(self, name: str, message: Message) -> None:
        for actor in [name] if message["is_elastic"] else [f"{name}-{n}" for n in range(message["workers"])]:
            self._watched[self._ray.get_actor(actor).failure.remote()] = message["id"]

    def _release(self, name: str, message: Message) -> None:
        if message["is_elastic"]:
            with contextlib.suppress(ValueError):
                self._ray.kill(self._ray.get_actor(name))
        actors.release(name, message["workers"] if message["is_elastic"] else 0)
