"""The process that talks to Ray for a manager, which so has none of Ray's threads, signal handlers or sudden exits.

A booking becomes a detached placement group with one detached actor in each bundle. The actor runs a starter.
"""

import contextlib
import logging
import select
import socket
import subprocess
import sys
import threading
import time
from typing import Any

from sisyphus.worker.channel import Channel, Message

NAMESPACE = "uphill"

_PAUSE_S = 0.2
_NODES_EVERY_S = 10
_CONNECT_WITHIN_S = 10
_LINGER_S = 1  # Ray drops an actor whose creator leaves before the request has gone out
_FAILURE_KEPT_S = 30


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


def _actor_class() -> type:
    """Ray sends a local class by value, so its own Python need not have Uphill."""

    class UphillWorker:
        def __init__(self, argv: list[str], is_alone: bool) -> None:
            import ray

            self._group = ray.util.get_current_placement_group()
            self._failure = ""
            self._has_ended = threading.Event()
            threading.Thread(target=self._run, args=(argv, is_alone), daemon=True).start()

        def failure(self) -> str:
            self._has_ended.wait()
            return self._failure

        def _run(self, argv: list[str], is_alone: bool) -> None:
            import ray

            try:
                ended = subprocess.run(argv, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, start_new_session=True)
                if ended.returncode:
                    self._failure = f"status {ended.returncode}: {ended.stderr.decode(errors='replace').strip()}"
            except OSError as error:
                self._failure = f"{argv[0]}: {error.strerror}"
            if self._failure:
                self._failure = f"{socket.gethostname()} cannot start a worker: {self._failure}"
            self._has_ended.set()
            # A starter succeeds only once all workers have ended. If it failed, the others release the group.
            if not self._failure or is_alone:
                time.sleep(_FAILURE_KEPT_S if self._failure else 0)
                assert self._group is not None
                ray.util.remove_placement_group(self._group)

    return UphillWorker


class _Driver:
    def __init__(self, ray: Any, channel: Channel) -> None:
        self._ray = ray
        self._channel = channel
        self._actor = ray.remote(_actor_class())
        self._watched: dict[Any, str] = {}  # booking ids, by Ray's reference to an actor's end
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
            keys = ("NodeID", "NodeManagerHostname", "NodeManagerAddress", "Alive", "Resources")
            self._tell({"nodes": [[node[key] for key in keys] for node in self._ray.nodes()]})
        waiting = list(self._watched)
        for reference in self._ray.wait(waiting, num_returns=len(waiting), timeout=0)[0] if waiting else ():
            booking_id = self._watched.pop(reference)
            try:
                failure = self._ray.get(reference)
            except self._ray.exceptions.RayError as error:
                failure = f"Ray has ended its actor: {' '.join(str(error).split())}"
            if failure:
                self._tell({"id": booking_id, "failure": failure})

    def _tell(self, message: Message) -> None:
        with contextlib.suppress(OSError):  # what a manager sent before it ended is still carried out
            self._channel.send(message)

    def _start(self, name: str, message: Message) -> None:
        commands, bundle = message["commands"], message["bundle"]
        count = len(commands)
        selector = {"bundle_label_selector": [message["labels"]] * count} if message["labels"] else {}
        group = self._ray.util.placement_group([bundle] * count, "STRICT_SPREAD", name, "detached", **selector)
        for index, argv in enumerate(commands):
            actor = self._actor.options(
                name=f"{name}-{index}",
                lifetime="detached",
                num_cpus=bundle.get("CPU", 0),
                num_gpus=bundle.get("GPU", 0),
                scheduling_strategy=self._ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, index),
            ).remote(argv, count == 1)
            self._watched[actor.failure.remote()] = message["id"]

    def _watch(self, name: str, message: Message) -> None:
        for index in range(message["workers"]):
            self._watched[self._ray.get_actor(f"{name}-{index}").failure.remote()] = message["id"]

    def _release(self, name: str, message: Message) -> None:
        with contextlib.suppress(ValueError):  # usually an actor has done it
            self._ray.util.remove_placement_group(self._ray.util.get_placement_group(name))
