"""Runs tasks on the manager's machine."""

import dataclasses
import itertools
import logging
import os
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import psutil

from sisyphus.backend import (
    Answer,
    Backend,
    Finding,
    Handle,
    Placement,
    Preview,
    QueueState,
    Refused,
    Request,
    Resources,
    Submission,
    Watcher,
)
from sisyphus.backend.values import ok, warning
from sisyphus.base import invocation, notices, units, visible_gpus
from sisyphus.base.descendants import terminate_worker
from sisyphus.base.errors import BadValue
from sisyphus.base.measuring import GIGABYTE
from sisyphus.base.process import host_name
from sisyphus.engine import BackendEngine
from sisyphus.engines.local import slots
from sisyphus.engines.local.launcher import Launcher, WorkerCommand
from sisyphus.engines.local.slots import Demand, Slots

_PARAMETERS = {"cpu": "cpus", "gpu": "gpus"}
_LOCK_POLL_S = 0.25


class LocalEngine(BackendEngine):
    """Starts any waiting task that fits. It counts resources and enforces no limit, not even `time`.

    Further keywords are further limits, such as `mem=64`. The nodes of a multi-node task are processes here.
    """

    def __init__(
        self,
        cpus: float = 1,
        gpus: int = 0,
        available_gpus: str = "",
        *,
        env: Mapping[str, Any] | None = None,
        lock_gpus: bool = False,
        **kwargs: Any,
    ) -> None:
        limits = units.normalised({"cpu": cpus, "gpu": gpus, **kwargs})
        for key, limit in limits.items():
            if not isinstance(limit, int | float):
                raise BadValue(f"LocalEngine got {key}={limit!r}, but its further keywords are limits. Give a number.")
        limits.pop("time", None)  # hours are not something that running tasks use up
        gpu_ids = _gpu_ids(int(limits["gpu"]), available_gpus)
        if not isinstance(lock_gpus, bool):
            raise BadValue(f"LocalEngine got lock_gpus={lock_gpus!r}. Give True or False.")
        if lock_gpus and len(set(gpu_ids)) < len(gpu_ids):
            raise BadValue(
                f"LocalEngine has the GPUs {','.join(gpu_ids)}, but lock_gpus=True gives each to one task at a time. "
                "Name each once, or do without lock_gpus."
            )
        lock_gpus = lock_gpus and not invocation.in_task()  # a task would wait for its own locks
        super().__init__(LocalBackend(Slots(limits, gpu_ids), env or {}, lock_gpus))


@dataclasses.dataclass(eq=False)
class _Run:
    """One task id, waiting or running."""

    key: tuple[str, int]  # its name and id
    demand: Demand
    spares: int  # that are left
    order: int
    submission: Submission | None = None  # unless it was adopted
    gpus: list[str] = dataclasses.field(default_factory=list)
    workers: set[int] = dataclasses.field(default_factory=set)
    was_locked_out: bool = False


class LocalBackend(Backend, Watcher):
    kind = "local"
    capabilities = frozenset({"nodes", "spare_nodes"})
    is_remote = False
    queues_in_manager = True

    def __init__(self, machine: Slots, env: Mapping[str, Any], lock_gpus: bool) -> None:
        self.env = {key: str(value) for key, value in env.items()}
        self.watcher = self
        self._slots = machine
        self._locks_gpus = lock_gpus
        self._try_locks_at: float | None = None  # while a task waits for one
        self._launcher = Launcher()
        self._counter = itertools.count()
        self._runs: dict[tuple[str, int], _Run] = {}
        self._waiting: dict[Demand, deque[_Run]] = {}  # by demand, so that a long queue costs no scan
        self._by_worker: dict[int, _Run] = {}
        self._changed: list[tuple[str, int]] = []

    def start(self) -> None:
        self._launcher.prepare()

    def stop(self) -> None:
        for run in itertools.chain(*self._waiting.values()):
            del self._runs[run.key]
        self._waiting.clear()
        self._launcher.close()

    def refresh(self) -> None:
        self._collect()

    def check(self) -> Iterator[Finding]:
        limits = self._slots.limits
        memory = psutil.virtual_memory().total / GIGABYTE
        there = {"cpu": os.cpu_count() or 1, "mem": memory, "gpu": visible_gpus.installed()}
        excess = [key for key, amount in there.items() if limits.get(key, 0) > amount]
        for key in excess:
            text = f"The local engine hands out {key}={limits[key]:g}, but this machine has {there[key]:.4g}."
            yield warning(text, "Lower it in settings.py, unless tasks are meant to share.")
        if not excess:
            yield ok(
                f"The local engine has {limits['cpu']:g} CPUs and {limits['gpu']:g} GPUs, and so has this machine."
            )

    def gpus_per_node(self, nodes: int = 1) -> int:
        return int(self._slots.limits["gpu"]) // nodes

    def place(self, request: Request) -> Placement:
        resources, limits = request.resources, self._slots.limits
        for key in self._slots.exceeded_by(resources):
            nodes = slots.takers(resources, key)
            if not request.has_started or key in self._slots.exceeded_by(Resources(request.asked)):
                amount = float(resources[key])
                each = f" ({amount:g} on each of {nodes} nodes)" if nodes > 1 else ""
                raise Refused(
                    f"it needs {key}={amount * nodes:g}{each}, but the local engine has {key}={limits[key]:g}. "
                    f"Ask for less, or raise LocalEngine({_PARAMETERS.get(key, key)}=...) in settings.py."
                )
            resources |= {key: limits[key] / nodes}
        return Placement(resources)

    def render(self, submission: Submission) -> Preview:
        return Preview(submission.command(submission.task_ids[0]), env=self.env)

    def room(self, submission: Submission) -> Sequence[int]:
        if self._locks_gpus and submission.resources.gpu:
            slots.check(self._slots.free_gpus())
        return submission.task_ids

    def submit(self, submission: Submission) -> str:
        demand, spares = self._slots.demand(submission.resources), submission.resources.spare_nodes
        for task_id in submission.task_ids:
            key = submission.name, task_id
            if (earlier := self._runs.get(key)) and not earlier.workers:  # another manager withdrew it
                self._waiting[earlier.demand].remove(earlier)
            run = self._runs[key] = _Run(key, demand, spares, next(self._counter), submission)
            self._waiting.setdefault(demand, deque()).append(run)
        self._start_what_fits()
        return host_name()

    def poll(self, handle: Handle) -> Answer:
        if handle.allocation is not None:  # its workers may be another manager's
            return Answer(QueueState.CANNOT_TELL)
        run = self._runs.get((handle.name, handle.task_id))
        if run is None:
            return Answer(QueueState.UNLISTED)
        return Answer(QueueState.RUNNING if run.workers else QueueState.QUEUED)

    def cancel(self, handles: Sequence[Handle]) -> None:
        for run in filter(None, (self._runs.get((handle.name, handle.task_id)) for handle in handles)):
            if run.workers:
                self._terminate(run)
            else:
                self._waiting[run.demand].remove(run)
                self._forget(run)

    def adopt(self, handle: Handle, resources: Resources, gpus_by_pid: Mapping[int, str]) -> None:
        key = handle.name, handle.task_id
        if gpus_by_pid and key not in self._runs:
            spares = max(0, len(gpus_by_pid) - resources.nodes)
            run = self._runs[key] = _Run(key, self._slots.demand(resources), spares, next(self._counter))
            run.gpus = [gpu for gpus in gpus_by_pid.values() for gpu in gpus.split(",") if gpu]
            self._slots.take(run.demand, run.gpus)
            for pid in gpus_by_pid:
                self._launcher.watch(self._new_worker(run), pid)

    def reports_end_of(self, name: str, task_id: int) -> bool:
        run = self._runs.get((name, task_id))
        return run is not None and all(map(self._launcher.reports, run.workers))

    def event_sources(self) -> list[int]:
        return self._launcher.sources()

    def events(self) -> list[tuple[str, int]]:
        self._collect()
        changed, self._changed = self._changed, []
        return changed

    def variables_for(self, gpus: list[str]) -> dict[str, str]:
        """Of the worker that gets these."""
        return visible_gpus.showing(gpus, os.environ)

    def _collect(self) -> None:
        ended = self._launcher.ended()
        for key, status in ended:
            run = self._by_worker.pop(key)
            run.workers.remove(key)
            if not run.workers:
                self._slots.give_back(run.demand, run.gpus)
                self._forget(run)
            elif status != 0 and run.spares:
                run.spares -= 1
            elif status != 0:  # it may never have registered, and the others would wait
                self._terminate(run)
        if ended or (self._try_locks_at is not None and time.monotonic() >= self._try_locks_at):
            self._start_what_fits()

    def _forget(self, run: _Run) -> None:
        if self._runs.get(run.key) is run:  # a worker may linger after its id was submitted again
            del self._runs[run.key]
        self._changed.append(run.key)

    def _terminate(self, run: _Run) -> None:
        for process in map(self._launcher.process, list(run.workers)):
            if process is not None and process.is_alive():
                terminate_worker(process.pid)

    def _start_what_fits(self) -> None:
        locked_out: set[Demand] = set()
        while queues := [
            queue
            for demand, queue in self._waiting.items()
            if queue and demand not in locked_out and self._slots.has_room_for(demand)
        ]:
            run = min(queues, key=lambda queue: queue[0].order)[0]
            count, free = int(dict(run.demand)["gpu"]), self._slots.free_gpus()
            if not (self._locks_gpus and count):
                self._start(run, free[:count], [])
            elif locks := slots.acquire(free, count):
                try:
                    self._start(run, list(locks), list(locks.values()))
                finally:
                    slots.close(locks.values())
            else:
                locked_out.add(run.demand)
                if not run.was_locked_out:
                    run.was_locked_out = True
                    logging.info("%s waits for GPUs that other tasks on this host have locked.", run.key[0])
        self._try_locks_at = time.monotonic() + _LOCK_POLL_S if locked_out else None

    def _start(self, run: _Run, gpus: list[str], locks: Sequence[int]) -> None:
        submission, task_id = run.submission, run.key[1]
        assert submission is not None
        self._waiting[run.demand].popleft()
        run.gpus = gpus
        self._slots.take(run.demand, gpus)
        nodes = submission.resources.nodes + run.spares
        argv = submission.command(task_id, f"local-{os.urandom(8).hex()}" if nodes > 1 else None)
        # By this name the next manager finds the workers, even if its config no longer has their job.
        output = os.path.join(submission.log_folder, f"{submission.task_name}.{task_id}.local")
        each = len(gpus) // nodes
        shares = [gpus[node * each : (node + 1) * each] for node in range(nodes)]
        commands = {self._new_worker(run): WorkerCommand(argv, self.variables_for(one), output) for one in shares}
        self._launcher.start(commands, locks)
        self._changed.append(run.key)

    def _new_worker(self, run: _Run) -> int:
        key = next(self._counter)
        run.workers.add(key)
        self._by_worker[key] = run
        return key


def _gpu_ids(count: int, available_gpus: str) -> list[str]:
    named = visible_gpus.split(available_gpus) if available_gpus else visible_gpus.visible(os.environ)
    ids = [str(index) for index in range(count)] if named is None else named
    if len(ids) < count and not invocation.in_worker():
        sources = {"available_gpus": available_gpus} if available_gpus else visible_gpus.share(os.environ)
        source = " with ".join(f"{name}={value!r}" for name, value in sources.items())
        raise BadValue(f"LocalEngine has gpus={count}, but {source} names only {len(ids)}. Make them agree.")
    if (outside := visible_gpus.outside_rocr(ids, os.environ)) and not invocation.in_worker():
        message = (
            f"LocalEngine has available_gpus={available_gpus!r}, but ROCm numbers the GPUs in "
            f"{visible_gpus.ROCR}={os.environ[visible_gpus.ROCR]!r} from 0, "
            f"so a task that gets {outside[0]} sees none. Count from 0, or leave available_gpus out."
        )
        notices.warn("GPUs outside ROCR's", message)
    return ids
