"""What the controller and its workers agree on: the messages, and how they find each other."""

import os
import secrets
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sisyphus import runtime

Array = NDArray[Any]
Policy = dict[str, Array]  # the state_dict of the learner's network


class Episodes(NamedTuple):
    """By time and episode."""

    states: Array
    actions: Array
    rewards: Array  # 1 while the pole stands, and 0 from then on

    @staticmethod
    def joined(parts: "list[Episodes]") -> "Episodes":
        return Episodes(*(np.concatenate(arrays, axis=1) for arrays in zip(*parts, strict=True)))

    def share(self, number: int, of: int) -> "Episodes":
        return Episodes(*(array[:, number::of] for array in self))

    def mean_reward(self) -> float:
        return float(self.rewards.sum(axis=0).mean())


def accept_workers(sizes: dict[str, int]) -> dict[str, list[Connection]]:
    """For the controller: a connection to each worker, by group. The key keeps strangers out."""
    key, count = secrets.token_hex(), sum(sizes.values())
    with Listener((os.environ["UPHILL_ADDRESS"], 0), backlog=count, authkey=key.encode()) as listener:
        runtime.names.set("controller", {"address": listener.address, "key": key})
        connections = (listener.accept() for _ in range(count))
        workers = {connection.recv(): connection for connection in connections}
    return {group: [workers[group, index] for index in range(size)] for group, size in sizes.items()}


def call_controller() -> Connection:
    controller = runtime.names.wait("controller")
    connection = Client(tuple(controller["address"]), authkey=controller["key"].encode())
    connection.send((os.environ["UPHILL_GROUP"], int(os.environ["UPHILL_GROUP_INDEX"])))
    return connection
