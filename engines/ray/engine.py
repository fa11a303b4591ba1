"""Runs tasks on a Ray cluster whose nodes share the setup's filesystem."""

from __future__ import annotations

import contextlib
import re
import shlex
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.base import notices, units
from sisyphus.base.errors import BadValue, UserError
from sisyphus.base.measuring import GIGABYTE
from sisyphus.engine import Call, Preview, Refused
from sisyphus.engines.booking import starter
from sisyphus.engines.booking.engine import BookingEngine, counted, named_hosts
from sisyphus.engines.booking.ledger import Followed
from sisyphus.engines.ray.cluster import Cluster, Node
from sisyphus.store import filesystem
from sisyphus.store.records import Rqmt
from sisyphus.task import Task, job_of

_ADDRESS = re.compile(r"([\w.-]+|\[[0-9A-Fa-f:]+\]):\d{1,5}")
_NODE_ID_LABEL = "ray.io/node-id"
_LEAST_CPU = 0.001  # Ray refuses an empty bundle


class RayEngine(BookingEngine):
    """Gives each task id a placement group. docs/reference/ray.md explains the arguments."""

    __module__ = "sisyphus.engines"

    _sis_kind = "ray"
    _sis_capabilities = frozenset({"nodes", "spare_nodes", "nodelist", "exclude"})

    def __init__(
        self,
        address: str,
        *,
        autoscaling: bool = False,
        env: Mapping[str, Any] | None = None,
        export: Iterable[str] = (),
        default_rqmt: Rqmt | None = None,
    ) -> None:
        if not isinstance(address, str) or not _ADDRESS.fullmatch(address):
            raise BadValue(
                f'RayEngine got address={address!r}. Give the head\'s host and port, as in "10.0.0.1:6379". '
                "It neither looks for a cluster nor starts one."
            )
        super().__init__(default_rqmt, env, export)
        self._cluster = Cluster(address)
        self._autoscaling = autoscaling
        self._watched: dict[str, int] = {}  # booking ids, with the connection that knows of each
        self._to_release: list[str] = []

    def stop_engine(self) -> None:
        if self._to_release:
            with contextlib.suppress(UserError):
                self._cluster.nodes()  # which waits for a first connection
                self._release()
        self._cluster.close()
        super().stop_engine()

    def gpus_per_node(self, nodes: int = 1) -> int:
        gpus = sorted((int(node.resources.get("GPU", 0)) for node in self._cluster.nodes()), reverse=True)
        return gpus[nodes - 1] if nodes <= len(gpus) else 0

    def submit_call(
        self, call: list[str], logpath: str, rqmt: Rqmt, name: str, task_name: str, task_ids: list[int]
    ) -> tuple[str, Any]:
        bundle, labels, groups = _bundle(rqmt), self._labels(rqmt), []
        for task_id in task_ids:
            followed = self._book(Call(call, logpath, name, task_name), task_id, rqmt)
            files = followed.files
            commands = [starter.command(files, index, detach=False) for index in range(followed.booking.workers)]
            self._cluster.ask("start", files.id, commands=commands, bundle=bundle, labels=labels)
            self._watched[files.id] = self._cluster.connections
            groups.append(([task_id], f"uphill-{files.id}"))
        return self._sis_kind, groups

    def _sis_fit(self, task: Task, rqmt: Rqmt, asked: Rqmt) -> Rqmt:
        workers = self._sis_worker_count(rqmt)
        found = len(self._suitable(rqmt))
        if found >= workers or self._autoscaling:
            return rqmt
        if task.started() and "mem" in asked and len(roomy := self._suitable(rqmt | {"mem": asked["mem"]})) >= workers:
            most = sorted(node.resources.get("memory", 0) for node in roomy)[-workers]
            return rqmt | {"mem": most / GIGABYTE}
        keys = [key for key in ("cpu", "gpu", "mem", "resources", "nodelist", "exclude") if rqmt.get(key)]
        raise Refused(
            f"it needs {counted(workers, 'node')} with {', '.join(f'{key}={rqmt[key]}' for key in keys)}, but Ray at "
            f"{self._cluster.address} has {found} such. Ask for less, or, if the cluster grows on demand, "
            "give RayEngine autoscaling=True."
        )

    def _sis_preview(self, call: Call, task_ids: Sequence[int], rqmt: Rqmt) -> Preview:
        return Preview(self._cluster.address, self._env, call.argv)

    def _sis_room_for(self, rqmt: Rqmt, task_ids: list[int]) -> list[int]:
        room = self._cluster.room
        if self._cluster.trouble is not None:
            message = f"Ray at {self._cluster.address} cannot be reached, so new tasks wait: {self._cluster.trouble}."
            notices.warn("ray", message, where="")
        return super()._sis_room_for(rqmt, task_ids[:room])

    def _sis_why_waiting(self, task: Task, task_id: int) -> str:
        bookings = self._ledger.of(task.task_name(), task_id)
        if any(one.state.arrived or one.has_started for one in bookings):
            return ""
        for other in filter(self._is_on_another_cluster, bookings):
            stop = shlex.join(["sis", "stop", job_of(task)._sis_path()])
            return f"it went to Ray at {other.booking.cluster}. If it is no longer there, give it up with: {stop}"
        return "Ray has not placed it yet"

    def _sis_cluster_for(self, rqmt: Rqmt) -> str | None:
        return self._cluster.address

    def _is_on_another_cluster(self, followed: Followed) -> bool:
        """Ours would not know its placement group, and take it for gone."""
        return followed.booking.cluster not in (None, self._cluster.address)

    def _suitable(self, rqmt: Rqmt) -> list[Node]:
        bundle = _bundle(rqmt)
        only, never = (named_hosts(rqmt.get(key), key) for key in ("nodelist", "exclude"))
        return [
            node
            for node in self._cluster.nodes()
            if all(node.resources.get(key, 0) >= amount for key, amount in bundle.items())
            and (not only or _is_among(node, only))
            and not _is_among(node, never)
        ]

    def _labels(self, rqmt: Rqmt) -> dict[str, str]:
        only, never, avoid = (named_hosts(rqmt.get(key), key) for key in ("nodelist", "exclude", "avoid"))
        others = [node for node in self._suitable(rqmt) if node.is_alive and not _is_among(node, avoid)]
        never += avoid if len(others) >= self._sis_worker_count(rqmt) else []
        nodes = self._cluster.nodes()
        if only:
            ids = [node.id for node in nodes if _is_among(node, only) and not _is_among(node, never)]
            return {_NODE_ID_LABEL: f"in({','.join(ids)})"}
        ids = [node.id for node in nodes if _is_among(node, never)]
        return {_NODE_ID_LABEL: f"!in({','.join(ids)})"} if ids else {}

    def _advance(self) -> None:
        for message in self._cluster.failures():
            if followed := self._ledger.by_id.get(message["id"]):
                with contextlib.suppress(OSError):
                    self._note_failure(followed, message["failure"])
        for followed in self._ledger.by_id.values():
            if self._needs_watching(followed) and self._cluster.room:
                self._cluster.ask("watch", followed.files.id, workers=followed.booking.workers)
                self._watched[followed.files.id] = self._cluster.connections
        self._release()

    def _needs_watching(self, followed: Followed) -> bool:
        """Whether it may never have reached Ray, or nobody would hear that its actors fail."""
        if followed.has_started or followed.is_over or self._is_on_another_cluster(followed):
            return False
        if followed.files.id in self._watched:
            return not self._cluster.is_connected() or self._watched[followed.files.id] != self._cluster.connections
        is_old = time.monotonic() - followed.seen_since > gs.HEARTBEAT_TIMEOUT
        return is_old or followed.booking.owner.is_alive() is False

    def _note_failure(self, followed: Followed, failure: str) -> None:
        """Workers that have started are followed by their files alone."""
        filesystem.refresh(followed.files.path)
        followed.look()
        if not followed.is_over and not followed.has_started:
            self._explain(followed.files.call_if_readable(), "ray", failure)
            followed.call_off()

    def _note_end(self, followed: Followed) -> None:
        self._watched.pop(followed.files.id, None)
        self._to_release.append(followed.files.id)

    def _release(self) -> None:
        """The actors do this themselves, unless they never ran or were all lost."""
        while self._to_release and self._cluster.room:
            self._cluster.ask("release", self._to_release.pop())


def _is_among(node: Node, names: list[str]) -> bool:
    return not {node.name, node.name.partition(".")[0], node.address}.isdisjoint(names)


def _bundle(rqmt: Rqmt) -> dict[str, float]:
    """What each node of the task reserves."""
    custom = rqmt.get("resources") or {}
    if not isinstance(custom, Mapping):
        raise BadValue(f'resources={custom!r} is not a dict. Give amounts by name, as in {{"licence": 1}}.')
    bundle = {
        **{str(name): units.amount(custom, name) for name in custom},
        "CPU": max(units.amount(rqmt, "cpu"), _LEAST_CPU),
        "GPU": units.amount(rqmt, "gpu"),
        "memory": int(units.amount(rqmt, "mem") * GIGABYTE),
    }
    return {name: amount for name, amount in bundle.items() if amount}
