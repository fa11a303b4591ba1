"""What runs inside Ray. It is sent there by value and imports nothing of ours, so Ray's Python need not have Uphill."""

import contextlib
import os
import socket
import subprocess
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

_NODE_ID_LABEL = "ray.io/node-id"
_FAILURE_KEPT_S = 30
_PLACED_WITHIN_S = 3  # a group that takes longer has no free node


class RayNode(NamedTuple):
    id: str
    name: str
    address: str
    is_alive: bool
    resources: Mapping[str, float]

    def is_among(self, names: Collection[str]) -> bool:
        return not {self.name, self.name.partition(".")[0], self.address}.isdisjoint(names)


class Order(NamedTuple):
    """To run the starters of one entry of the spool."""

    name: str
    folder: str  # the entry's
    commands: Sequence[list[str]]
    least: int  # of them, with which it starts
    bundle: dict[str, float]  # for each
    only: Sequence[str]  # nodes, by name or address. Empty if any will do
    never: Sequence[str]


def list_nodes() -> list[RayNode]:
    import ray

    keys = ("NodeID", "NodeManagerHostname", "NodeManagerAddress", "Alive", "Resources")
    return [RayNode(*(node[key] for key in keys)) for node in ray.nodes()]  # type: ignore[no-untyped-call]


def _selector(order: Order, taken: Collection[str] = ()) -> str:
    """Of the nodes that Ray knows now, since one that restarts has a new id. `taken` are ids."""
    nodes = list_nodes() if order.only or order.never else []
    barred = {*taken, *(node.id for node in nodes if node.is_among(order.never))}
    if order.only:
        ids = sorted({node.id for node in nodes if node.is_among(order.only)} - barred)
        return f"in({','.join(ids) or 'none'})"
    return f"!in({','.join(sorted(barred))})" if barred else ""


def reserve(order: Order, name: str, count: int, taken: Collection[str] = ()) -> Any:
    """A placement group with a bundle on each of so many nodes."""
    import ray

    selector = _selector(order, taken)
    labels = [{_NODE_ID_LABEL: selector}] * count
    options: dict[str, Any] = {"bundle_label_selector": labels} if selector else {}
    return ray.util.placement_group([order.bundle] * count, "STRICT_SPREAD", name, "detached", **options)


def release(name: str, single_groups: int) -> None:
    import ray

    for group in (name, *(f"{name}-{index}" for index in range(single_groups))):
        with contextlib.suppress(ValueError):  # usually an actor has done it
            ray.util.remove_placement_group(ray.util.get_placement_group(group))


def start_worker(remote: Any, order: Order, index: int, group: Any, *more: str) -> Any:
    """Returns Ray's reference to its failure. `remote` is UphillWorker as an actor. `more` is added to its command."""
    import ray

    is_alone = group.bundle_count == 1
    strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, 0 if is_alone else index)
    actor = remote.options(
        name=f"{order.name}-{index}",
        lifetime="detached",
        num_cpus=order.bundle.get("CPU", 0),
        num_gpus=order.bundle.get("GPU", 0),
        scheduling_strategy=strategy,
    )
    return actor.remote([*order.commands[index], *more], is_alone).failure.remote()


def start_keeper(remote: Any, order: Order) -> Any:
    """On this node, which is sure to see the spool. Returns Ray's reference to its failure."""
    import ray

    here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), False)
    actor = remote.options(name=order.name, lifetime="detached", num_cpus=0, scheduling_strategy=here)
    return actor.remote(order).failure.remote()


def failure_of(reference: Any) -> str:
    """Empty if there was none. Once workers have started it means nothing, since an actor ends with its group."""
    import ray

    try:
        return str(ray.get(reference))
    except ray.exceptions.RayError as error:
        return f"Ray has ended its actor: {' '.join(str(error).split())}"


class UphillWorker:
    """Runs one starter."""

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
        # A starter succeeds only once all workers of its group have ended. If it failed, the others release that.
        if not self._failure or is_alone:
            time.sleep(_FAILURE_KEPT_S if self._failure else 0)
            assert self._group is not None
            ray.util.remove_placement_group(self._group)


class UphillKeeper:
    """Gives each worker of an elastic task a group of its own, for as long as that worker lives.

    One group for all could not give up a single bundle, and Ray would move a lost one to the next free node.
    """

    def __init__(self, order: Order) -> None:
        self._order = order
        self._failure = ""
        self._has_news = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def failure(self) -> str:
        self._has_news.wait()
        return self._failure

    def _run(self) -> None:
        import ray

        try:
            groups: list[Any] = []
            while not groups and self._is_wanted():
                groups = self._gather()
            self._keep(groups)
        except Exception as error:
            self._failure = f"Ray says: {error}"
            release(self._order.name, len(self._order.commands))
        self._has_news.set()
        time.sleep(_FAILURE_KEPT_S if self._failure else 0)
        ray.kill(ray.get_actor(self._order.name))

    def _is_wanted(self) -> bool:
        """An entry that is called off gets its gate, and is then removed."""
        try:
            return "gate" not in os.listdir(self._order.folder)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)

    def _gather(self) -> list[Any]:
        """None or enough. It waits with one group for the fewest, since two tasks with some each would block."""
        import ray

        order, selector = self._order, _selector(self._order)
        first = reserve(order, f"{order.name}-0" if order.least == 1 else order.name, order.least)
        while not (is_ready := first.wait(1)) and self._is_wanted() and _selector(order) == selector:
            pass
        groups = [first] if is_ready and order.least == 1 else []
        if not groups:
            ray.util.remove_placement_group(first)
        while is_ready and len(groups) < len(order.commands):
            taken = [ray.util.placement_group_table(group)["bundles_to_node_id"][0] for group in groups]
            groups.append(reserve(order, f"{order.name}-{len(groups)}", 1, taken))
            if not (is_ready := groups[-1].wait(_PLACED_WITHIN_S)):
                ray.util.remove_placement_group(groups.pop())
        while groups and (len(groups) < order.least or not self._is_wanted()):
            ray.util.remove_placement_group(groups.pop())
        return groups

    def _keep(self, groups: list[Any]) -> None:
        import ray

        remote, count = ray.remote(UphillWorker), str(len(groups))
        running = {start_worker(remote, self._order, n, group, count): group for n, group in enumerate(groups)}
        while running:
            (reference,), _ = ray.wait(list(running))
            if failure := failure_of(reference):
                self._failure = self._failure or failure
                self._has_news.set()
            ray.util.remove_placement_group(running.pop(reference))
