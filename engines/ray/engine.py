"""Runs tasks on a Ray cluster whose nodes share the setup's filesystem."""

import contextlib
import dataclasses
import os
import re
import shlex
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.backend import Finding, Handle, Placement, Preview, Refused, Request, Resources, Submission
from sisyphus.backend.values import Rqmt, ok, warning
from sisyphus.base import filesystem, notices, units
from sisyphus.base.errors import BadValue, UserError
from sisyphus.base.measuring import GIGABYTE
from sisyphus.base.notices import counted
from sisyphus.engine import BackendEngine
from sisyphus.engines import sizes
from sisyphus.engines.ray.actors import RayNode
from sisyphus.engines.ray.driver import Cluster
from sisyphus.engines.spool import SpoolBackend, starter
from sisyphus.engines.spool.entries import SpoolEntry

_ADDRESS = re.compile(r"([\w.-]+|\[[0-9A-Fa-f:]+\]):\d{1,5}")
_LEAST_CPU = 0.001  # Ray refuses an empty bundle


class RayEngine(BackendEngine):
    """Gives each task id a placement group. docs/reference/ray.md explains the arguments."""

    __module__ = "sisyphus.engines"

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
        super().__init__(RayBackend(address, autoscaling, env, export), default_rqmt)


class RayBackend(SpoolBackend):
    kind = "ray"

    def __init__(self, address: str, autoscaling: bool, env: Mapping[str, Any] | None, export: Iterable[str]) -> None:
        super().__init__(env, export)
        self._cluster = Cluster(address)
        self._autoscaling = autoscaling
        self._watched: dict[str, int] = {}  # entry ids, with the connection that knows of each
        self._to_release: list[SpoolEntry] = []

    def stop(self) -> None:
        if self._to_release:
            with contextlib.suppress(UserError):
                self._cluster.nodes()  # which waits for a first connection
                self._release()
        self._cluster.close()
        super().stop()

    def gpus_per_node(self, nodes: int = 1) -> int:
        gpus = sorted((int(node.resources.get("GPU", 0)) for node in self._cluster.nodes()), reverse=True)
        return gpus[nodes - 1] if nodes <= len(gpus) else 0

    def check(self) -> Iterator[Finding]:
        nodes, address = self._cluster.nodes(), self._cluster.address
        alive = [node for node in nodes if node.is_alive]
        cpus, gpus = (sum(node.resources.get(key, 0) for node in alive) for key in ("CPU", "GPU"))
        yield ok(f"Ray at {address} answers, with {len(alive)} nodes, {cpus:g} CPUs and {gpus:g} GPUs.")
        if dead := sorted(node.name for node in nodes if not node.is_alive):
            yield warning(f"Ray has lost {', '.join(dead)}.", "Tasks that need them will wait. See: ray status")

    def place(self, request: Request) -> Placement:
        resources, address = request.resources, self._cluster.address
        workers, found = sizes.worker_counts(resources)[-1], len(self._suitable(resources))
        if found >= workers and not self._autoscaling:
            sizes.warn_if_always_short(request, found, f"Ray at {address}")
        if found >= workers or self._autoscaling:
            return Placement(resources, cluster=address)
        if request.has_started and "mem" in request.asked:
            roomy = self._suitable(resources | {"mem": request.asked["mem"]})
            if len(roomy) >= workers:
                most = sorted(node.resources.get("memory", 0) for node in roomy)[-workers]
                return Placement(resources | {"mem": most / GIGABYTE}, cluster=address)
        keys = [key for key in ("cpu", "gpu", "mem", "resources", "nodelist", "exclude") if resources.get(key)]
        raise Refused(
            f"it needs {counted(workers, 'node')} with {', '.join(f'{key}={resources[key]}' for key in keys)}, "
            f"but Ray at {address} has {found} such. Ask for less, or, if the cluster grows on demand, "
            "give RayEngine autoscaling=True."
        )

    def render(self, submission: Submission) -> Preview:
        return Preview(submission.argv, place=self._cluster.address, env=self.env)

    def room(self, submission: Submission) -> Sequence[int]:
        room = self._cluster.room
        if self._cluster.trouble is not None:
            message = f"Ray at {self._cluster.address} cannot be reached, so new tasks wait: {self._cluster.trouble}."
            notices.warn("ray", message, where="")
        return super().room(submission)[:room]

    def submit(self, submission: Submission) -> list[tuple[list[int], str]]:
        submission = dataclasses.replace(submission, cluster=self._cluster.address)  # `submit_call` names none
        resources, groups = submission.resources, []
        wishes = sizes.worker_counts(resources)[-1], _bundle(resources), resources.nodelist, self._barred(resources)
        for task_id in submission.task_ids:
            entry = self._add(submission, task_id)
            commands = [starter.command(entry, index, detach=False) for index in range(entry.header.workers)]
            self._cluster.ask("start", entry, order=[entry.path, commands, *wishes])
            self._watched[entry.id] = self._cluster.connections
            groups.append(([task_id], f"uphill-{entry.id}"))
        return groups

    def _why_waiting(self, handle: Handle, entries: Sequence[SpoolEntry]) -> str:
        if any(entry.arrived or entry.has_started for entry in entries):
            return ""
        for other in filter(self._is_on_another_cluster, entries):
            stop = shlex.join(["sis", "stop", os.path.relpath(os.path.dirname(handle.log_folder), gs.BASE_DIR)])
            return f"it went to Ray at {other.header.cluster}. If it is no longer there, give it up with: {stop}"
        return "Ray has not placed it yet"

    def _is_on_another_cluster(self, entry: SpoolEntry) -> bool:
        """Ours would not know its placement group, and take it for gone."""
        return entry.header.cluster not in (None, self._cluster.address)

    def _suitable(self, resources: Resources) -> list[RayNode]:
        bundle, only, never = _bundle(resources), resources.nodelist, resources.exclude
        return [
            node
            for node in self._cluster.nodes()
            if all(node.resources.get(key, 0) >= amount for key, amount in bundle.items())
            and (not only or node.is_among(only))
            and not node.is_among(never)
        ]

    def _barred(self, resources: Resources) -> Sequence[str]:
        others = [node for node in self._suitable(resources) if node.is_alive and not node.is_among(resources.avoid)]
        can_avoid = len(others) >= sizes.worker_counts(resources)[-1]
        return resources.exclude + resources.avoid if can_avoid else resources.exclude

    def _advance(self) -> None:
        for message in self._cluster.failures():
            if entry := self._spool.by_id.get(message["id"]):
                with contextlib.suppress(OSError):
                    self._note_failure(entry, message["failure"])
        for entry in self._spool.by_id.values():
            if self._needs_watching(entry) and self._cluster.room:
                self._cluster.ask("watch", entry)
                self._watched[entry.id] = self._cluster.connections
        self._release()

    def _needs_watching(self, entry: SpoolEntry) -> bool:
        """Whether it may never have reached Ray, or nobody would hear that its actors fail."""
        if entry.has_started or entry.is_over or self._is_on_another_cluster(entry):
            return False
        if entry.id in self._watched:
            return not self._cluster.is_connected() or self._watched[entry.id] != self._cluster.connections
        is_old = time.monotonic() - entry.seen_since > gs.HEARTBEAT_TIMEOUT
        return is_old or entry.header.owner.is_alive() is False

    def _note_failure(self, entry: SpoolEntry, failure: str) -> None:
        """Workers that have started are followed by their files alone."""
        filesystem.refresh(entry.path)
        entry.look()
        if not entry.is_over and not entry.has_started:
            self._explain(entry.call_if_readable(), "ray", failure)
            entry.call_off()

    def _note_end(self, entry: SpoolEntry) -> None:
        self._watched.pop(entry.id, None)
        self._to_release.append(entry)

    def _release(self) -> None:
        """The actors do this themselves, unless they never ran or were all lost."""
        while self._to_release and self._cluster.room:
            self._cluster.ask("release", self._to_release.pop())


def _bundle(resources: Resources) -> dict[str, float]:
    """What each node of the task reserves."""
    custom = resources.get("resources") or {}
    if not isinstance(custom, Mapping):
        raise BadValue(f'resources={custom!r} is not a dict. Give amounts by name, as in {{"licence": 1}}.')
    bundle = {
        **{str(name): units.amount(custom, name) for name in custom},
        "CPU": max(resources.cpu, _LEAST_CPU),
        "GPU": resources.gpu,
        "memory": int(resources.mem * GIGABYTE),
    }
    return {name: amount for name, amount in bundle.items() if amount}
