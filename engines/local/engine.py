"""Runs tasks on the manager's machine."""

import contextlib
import dataclasses
import itertools
import logging
import os
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sisyphus.backend import (
    Answer,
    Backend,
    Finding,
    Handle,
    NodeEnvironment,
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
from sisyphus.base.errors import BadValue
from sisyphus.base.measuring import GIGABYTE
from sisyphus.base.portable import Portable
from sisyphus.base.process import host_name
from sisyphus.engine import BackendEngine
from sisyphus.engines import sizes
from sisyphus.engines.local import slots
from sisyphus.engines.local.launcher import Launcher, WorkerCommand
from sisyphus.engines.local.slots import Demand, Slots

_PARAMETERS = {"cpu": "cpus", "gpu": "gpus"}
_LOCK_POLL_S = 0.25
_WORKERS_VARIABLE = "UPHILL_LOCAL_WORKERS"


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
    resources: Resources
    demand: Demand  # what it has taken, and until then the least with which it starts
    spares: int  # that are left
    order: int
    submission: Submission | None = None  # unless it was adopted
    gpus: list[str] = dataclasses.field(default_factory=list)
    workers: dict[int, list[str]] = dataclasses.field(default_factory=dict)  # with the GPUs of each
    was_locked_out: bool = False


class _LocalNode(NodeEnvironment):
    def worker_count(self, resources: Resources) -> int:
        told = os.environ.get(_WORKERS_VARIABLE) if resources.is_elastic else None
        return int(told) if told else super().worker_count(resources)


class LocalBackend(Backend, Watcher, Portable):
    kind = "local"
    capabilities = frozenset({"nodes", "spare_nodes", "min_nodes"})
    is_remote = False
    carries_environment = True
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

    def facts(self) -> list[Any]:
        return [self.env]

    @classmethod
    def from_facts(cls, *facts: Any) -> "LocalBackend":
        return cls(Slots({}, ()), facts[0], lock_gpus=False)  # a supervisor starts no workers

    def start(self) -> None:
        self._launcher.prepare()

    def stop(self) -> None:
        for run in itertools.chain(*self._waiting.values()):
            del self._runs[run.key]
        self._waiting.clear()
        self._launcher.close()

    def refresh(self) -> None:
        self._collect()

    def node(self) -> NodeEnvironment:
        return _LocalNode(self.env)

    def check(self) -> Iterator[Finding]:
        import psutil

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
        least = sizes.smallest(resources)
        for key in self._slots.exceeded_by(least):
            nodes = slots.takers(least, key)
            if not request.has_started or key in self._slots.exceeded_by(sizes.smallest(Resources(request.asked))):
                amount = float(resources[key])
                each = f" ({amount:g} on each of {nodes} nodes)" if nodes > 1 else ""
                raise Refused(
                    f"it needs {key}={amount * nodes:g}{each}, but the local engine has {key}={limits[key]:g}. "
                    f"Ask for less, or raise LocalEngine({_PARAMETERS.get(key, key)}=...) in settings.py."
                )
            resources |= {key: limits[key] / nodes}
        if resources.is_elastic:
            counts = sizes.worker_counts(resources)
            most = next(n for n in counts if not self._slots.exceeded_by(sizes.with_workers(resources, n)))
            sizes.warn_if_always_short(request, most, "the local engine")
        return Placement(resources)

    def render(self, submission: Submission) -> Preview:
        return Preview(submission.command(submission.task_ids[0]), env=self.env)

    def room(self, submission: Submission) -> Sequence[int]:
        if self._locks_gpus and submission.resources.gpu:
            slots.check(self._slots.free_gpus())
        return submission.task_ids

    def submit(self, submission: Submission) -> str:
        resources = submission.resources
        demand = self._slots.demand(sizes.smallest(resources))
        for task_id in submission.task_ids:
            key = submission.name, task_id
            if (earlier := self._runs.get(key)) and not earlier.workers:  # another manager withdrew it
                self._waiting[earlier.demand].remove(earlier)
            run = self._runs[key] = _Run(key, resources, demand, resources.spare_nodes, next(self._counter), submission)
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
        run = self._runs.get(key)
        if run is not None and not (resources.is_elastic and run.workers):
            return
        if resources.is_elastic:  # those that have joined may be known by another name, or may come later
            known = self._worker_pids()
            gpus_by_pid = {pid: gpus for pid, gpus in gpus_by_pid.items() if known.isdisjoint(_lineage(pid))}
        if gpus_by_pid:
            spares = max(0, len(gpus_by_pid) - resources.nodes)
            run = self._runs[key] = run or _Run(key, resources, (), spares, next(self._counter))
            for pid, gpus in gpus_by_pid.items():
                self._launcher.watch(self._new_worker(run, visible_gpus.split(gpus)), pid)
            self._count_anew(run)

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
            del run.workers[key]
            if not run.workers:
                self._slots.give_back(run.demand, run.gpus)
                self._forget(run)
            elif run.resources.is_elastic:
                self._count_anew(run)
                self._changed.append(run.key)
            elif status != 0 and run.spares:
                run.spares -= 1
            elif status != 0:  # it may never have registered, and the others would wait
                self._terminate(run)
        if ended or (self._try_locks_at is not None and time.monotonic() >= self._try_locks_at):
            self._start_what_fits()

    def _count_anew(self, run: _Run) -> None:
        """Its workers have changed."""
        self._slots.give_back(run.demand, run.gpus)
        run.demand = self._demand(run.resources, len(run.workers))
        run.gpus = list(itertools.chain(*run.workers.values()))
        self._slots.take(run.demand, run.gpus)

    def _demand(self, resources: Resources, workers: int) -> Demand:
        return self._slots.demand(sizes.with_workers(resources, workers) if resources.is_elastic else resources)

    def _worker_pids(self) -> set[int]:
        return {process.pid for process in map(self._launcher.process, list(self._by_worker)) if process is not None}

    def _forget(self, run: _Run) -> None:
        if self._runs.get(run.key) is run:  # a worker may linger after its id was submitted again
            del self._runs[run.key]
        self._changed.append(run.key)

    def _terminate(self, run: _Run) -> None:
        for key in list(run.workers):
            self._launcher.terminate(key)

    def _start_what_fits(self) -> None:
        locked_out: set[Demand] = set()
        while queues := [
            queue
            for demand, queue in self._waiting.items()
            if queue and demand not in locked_out and self._slots.has_room_for(demand)
        ]:
            run = min(queues, key=lambda queue: queue[0].order)[0]
            if not any(self._try_to_start(run, workers) for workers in sizes.worker_counts(run.resources)):
                locked_out.add(run.demand)
                if not run.was_locked_out:
                    run.was_locked_out = True
                    logging.info("%s waits for GPUs that other tasks on this host have locked.", run.key[0])
        self._try_locks_at = time.monotonic() + _LOCK_POLL_S if locked_out else None

    def _try_to_start(self, run: _Run, workers: int) -> bool:
        demand = self._demand(run.resources, workers)
        if not self._slots.has_room_for(demand):
            return False
        count, free = int(dict(demand)["gpu"]), self._slots.free_gpus()
        locks = slots.acquire(free, count) if self._locks_gpus and count else {}
        if locks is None:
            return False
        try:
            self._start(run, workers, list(locks) or free[:count], locks)
        finally:
            slots.close(locks.values())
        return True

    def _start(self, run: _Run, workers: int, gpus: list[str], locks: Mapping[str, int]) -> None:
        submission, task_id = run.submission, run.key[1]
        assert submission is not None
        self._waiting[run.demand].popleft()
        run.demand, run.gpus = self._demand(run.resources, workers), gpus
        self._slots.take(run.demand, gpus)
        is_elastic = run.resources.is_elastic
        argv = submission.command(task_id, f"local-{os.urandom(8).hex()}" if workers > 1 or is_elastic else None)
        # By this name the next manager finds the workers, even if its config no longer has their job.
        output = os.path.join(submission.log_folder, f"{submission.task_name}.{task_id}.local")
        each, told = len(gpus) // workers, {_WORKERS_VARIABLE: str(workers)} if is_elastic else {}
        shares = [gpus[node * each : (node + 1) * each] for node in range(workers)]
        commands = {
            self._new_worker(run, one): WorkerCommand(argv, self.variables_for(one) | told, output) for one in shares
        }
        if is_elastic and locks:  # each holds only its own, so that its loss frees them
            for key, command in commands.items():
                self._launcher.start({key: command}, [locks[gpu] for gpu in run.workers[key]])
        else:
            self._launcher.start(commands, list(locks.values()))
        self._changed.append(run.key)

    def _new_worker(self, run: _Run, gpus: list[str]) -> int:
        key = next(self._counter)
        run.workers[key] = gpus
        self._by_worker[key] = run
        return key


def _lineage(pid: int) -> set[int]:
    """A worker_wrapper may stand between the process that was started and the worker."""
    import psutil

    with contextlib.suppress(psutil.Error):
        return {pid, *(parent.pid for parent in psutil.Process(pid).parents())}
    return {pid}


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
