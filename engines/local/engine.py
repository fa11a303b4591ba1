"""Runs tasks on the manager's machine."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import os
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.base import invocation, notices, units, visible_gpus
from sisyphus.base.descendants import terminate_worker
from sisyphus.base.errors import BadValue
from sisyphus.base.process import host_name
from sisyphus.engine import Call, EngineBase, FoundWorker, Preview, Refused, Submitted
from sisyphus.engines.local import slots
from sisyphus.engines.local.launcher import Launcher, Request
from sisyphus.engines.local.slots import Demand, Slots
from sisyphus.engines.local.workers import output_file
from sisyphus.model import task_context
from sisyphus.store.records import Intent, Rqmt
from sisyphus.task import Task

_PARAMETERS = {"cpu": "cpus", "gpu": "gpus"}
_LOCK_POLL_S = 0.25


@dataclasses.dataclass(eq=False)
class Run:
    """One task id, waiting or running."""

    name: str
    task_id: int
    demand: Demand
    nodes: int  # spares included
    order: int
    call: Sequence[str] = ()
    output: str = ""
    spares: int = 0  # that are left
    gpus: list[str] = dataclasses.field(default_factory=list)
    workers: set[int] = dataclasses.field(default_factory=set)
    was_locked_out: bool = False


class LocalEngine(EngineBase):
    """Starts any waiting task that fits. It counts resources and enforces no limit, not even `time`.

    Further keywords are further limits, such as `mem=64`. The nodes of a multi-node task are processes here.
    """

    _sis_kind = "local"
    _sis_capabilities = frozenset({"nodes", "spare_nodes"})
    _sis_queue_dies_with_manager = True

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
        self._slots = Slots(limits, gpu_ids)
        self._locks_gpus = lock_gpus and task_context.current() is None  # a task would wait for its own locks
        self._try_locks_at: float | None = None  # while a task waits for one
        self._env = {key: str(value) for key, value in (env or {}).items()}
        self.default_rqmt: Rqmt = {"cpu": 1, "mem": 1, "time": 1}
        self._launcher = Launcher()
        self._counter = itertools.count()
        self._runs: dict[tuple[str, int], Run] = {}
        self._waiting: dict[Demand, deque[Run]] = {}  # by demand, so that a long queue costs no scan
        self._by_worker: dict[int, Run] = {}
        self._changed: list[tuple[str, int]] = []

    def start_engine(self) -> None:
        self._launcher.prepare()

    def stop_engine(self) -> None:
        """Running tasks go on, and the next manager adopts them."""
        for run in itertools.chain(*self._waiting.values()):
            del self._runs[run.name, run.task_id]
        self._waiting.clear()
        self._launcher.close()

    def reset_cache(self) -> None:
        self._collect()

    def get_default_rqmt(self, task: Task) -> Rqmt:
        return self.default_rqmt

    def get_task_id(self, task_id: int | None) -> int:
        return 1 if task_id is None else task_id

    def gpus_per_node(self, nodes: int = 1) -> int:
        return int(self._slots.limits["gpu"]) // nodes

    def task_state(self, task: Task, task_id: int) -> str:
        run = self._runs.get((task.task_name(), task_id))
        return gs.STATE_UNKNOWN if run is None else gs.STATE_RUNNING if run.workers else gs.STATE_QUEUE

    def submit_call(
        self, call: list[str], logpath: str, rqmt: Rqmt, name: str, task_name: str, task_ids: list[int]
    ) -> tuple[str, Any]:
        nodes, demand = self._sis_worker_count(rqmt), self._demand(rqmt)
        for task_id in task_ids:
            if (earlier := self._runs.get((name, task_id))) and not earlier.workers:  # another manager withdrew it
                self._waiting[earlier.demand].remove(earlier)
            output = output_file(logpath, task_name, task_id)
            run = self._runs[name, task_id] = Run(name, task_id, demand, nodes, next(self._counter), call, output)
            run.spares = units.spare_count(rqmt)
            self._waiting.setdefault(demand, deque()).append(run)
        self._start_what_fits()
        return self._sis_kind, host_name()

    def _sis_fit(self, task: Task, rqmt: Rqmt, asked: Rqmt) -> Rqmt:
        limits = self._slots.limits
        for key in self._slots.exceeded_by(self._demand(rqmt)):
            nodes = self._sis_worker_count(rqmt) if key == "gpu" else self._sis_node_count(rqmt)
            if not task.started() or key in self._slots.exceeded_by(self._demand(asked)):
                amount = float(rqmt[key])
                each = f" ({amount:g} on each of {nodes} nodes)" if nodes > 1 else ""
                raise Refused(
                    f"it needs {key}={amount * nodes:g}{each}, but the local engine has {key}={limits[key]:g}. "
                    f"Ask for less, or raise LocalEngine({_PARAMETERS.get(key, key)}=...) in settings.py."
                )
            rqmt = rqmt | {key: limits[key] / nodes}
        return rqmt

    def _sis_room_for(self, rqmt: Rqmt, task_ids: list[int]) -> list[int]:
        if self._locks_gpus and units.amount(rqmt, "gpu"):
            slots.check(self._slots.free_gpus())
        return task_ids

    def _sis_preview(self, call: Call, task_ids: Sequence[int], rqmt: Rqmt) -> Preview:
        run = Run(call.name, task_ids[0], self._demand(rqmt), nodes=1, order=0, call=call.argv)
        return Preview("", self._env, self._render(run)[0].argv)

    def _sis_environment(self, rqmt: Rqmt) -> Mapping[str, str]:
        return self._env

    def _sis_why_unseen(self, submitted: Submitted) -> str:
        return ""  # what waits in another manager is known by that manager's heartbeat

    def _sis_would_list(self, intent: Intent, unlisted_s: float) -> bool:
        return True

    def _sis_adopt(self, name: str, task_id: int, rqmt: Rqmt, workers: Sequence[FoundWorker]) -> None:
        if workers and (name, task_id) not in self._runs:
            demand = self._demand(rqmt)
            run = self._runs[name, task_id] = Run(name, task_id, demand, len(workers), next(self._counter))
            run.gpus = [gpu for worker in workers for gpu in worker.gpus.split(",") if gpu]
            run.spares = max(0, len(workers) - self._sis_node_count(rqmt))
            self._slots.take(demand, run.gpus)
            for worker in workers:
                self._launcher.watch(self._new_worker(run), worker.process)

    def _sis_cancel(self, name: str, task_ids: Sequence[int]) -> None:
        for run in filter(None, (self._runs.get((name, task_id)) for task_id in task_ids)):
            if run.workers:
                self._terminate(run)
            else:
                self._waiting[run.demand].remove(run)
                self._forget(run)

    def _sis_reports_end_of(self, name: str, task_id: int) -> bool:
        run = self._runs.get((name, task_id))
        return run is not None and all(map(self._launcher.reports, run.workers))

    def _sis_event_sources(self) -> list[int]:
        return self._launcher.sources()

    def _sis_changes(self) -> list[tuple[str, int]]:
        self._collect()
        changed, self._changed = self._changed, []
        return changed

    def _demand(self, rqmt: Rqmt) -> Demand:
        return self._slots.demand(rqmt, self._sis_node_count(rqmt), units.spare_count(rqmt))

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

    def _forget(self, run: Run) -> None:
        if self._runs.get((run.name, run.task_id)) is run:  # a worker may linger after its id was submitted again
            del self._runs[run.name, run.task_id]
        self._changed.append((run.name, run.task_id))

    def _terminate(self, run: Run) -> None:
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
                    logging.info("%s waits for GPUs that other tasks on this host have locked.", run.name)
        self._try_locks_at = time.monotonic() + _LOCK_POLL_S if locked_out else None

    def _start(self, run: Run, gpus: list[str], locks: Sequence[int]) -> None:
        self._waiting[run.demand].popleft()
        run.gpus = gpus
        self._slots.take(run.demand, gpus)
        self._launcher.start({self._new_worker(run): request for request in self._render(run)}, locks)
        self._changed.append((run.name, run.task_id))

    def _new_worker(self, run: Run) -> int:
        key = next(self._counter)
        run.workers.add(key)
        self._by_worker[key] = run
        return key

    @staticmethod
    def _render(run: Run) -> list[Request]:
        """One request per node."""
        argv = [*run.call, str(run.task_id), "--redirect_output"]
        if run.nodes > 1:
            argv += ["--allocation", f"local-{os.urandom(8).hex()}"]
        share = len(run.gpus) // run.nodes
        return [
            Request(argv, visible_gpus.showing(run.gpus[node * share : (node + 1) * share], os.environ), run.output)
            for node in range(run.nodes)
        ]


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
