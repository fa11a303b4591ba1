"""What runs in a pool's allocation: it takes the tasks that fit, starts their workers, and keeps each to its limits.

Like the fork server behind it, it runs neither settings.py nor a recipe.
"""

import contextlib
import dataclasses
import itertools
import math
import os
import signal
import time
from collections import deque

import psutil

from sisyphus.base import descendants, filesystem, visible_gpus
from sisyphus.base.errors import UserError
from sisyphus.base.ipc import STOP_SIGNALS, Signals
from sisyphus.base.measuring import GIGABYTE
from sisyphus.base.notices import duration, note, timestamp
from sisyphus.base.process import ProcessId, host_name
from sisyphus.engines.batch.scheduler import END_VARIABLE
from sisyphus.engines.local.launcher import Launcher, WorkerCommand
from sisyphus.engines.pool import files, node, packing
from sisyphus.engines.pool.files import AllocationRequest, Call, Entry, Event, Gate, PoolAllocation
from sisyphus.engines.pool.packing import End, Size

_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.01, 0.5  # between looks for work
_PAUSE_PER_QUIET_S = 0.1  # the next task of a chain comes soon, and an hour of waiting should cost the server little
_LISTING_DUTY = 5
_WATCH_S = 1
_ALIVE_S = 60  # so that a report knows how long a lost allocation lasted
_LONGEST_HICCUP_S = 30
_LONGEST_TURN_S = 5  # a longer one means that the scheduler had suspended the job, which is not a task's time
_KILL_AFTER_GRACE_S = 10


def serve(folder: str) -> int:
    """`sis worker --pool FOLDER`."""
    allocation, signals = PoolAllocation(os.path.abspath(folder)), Signals(STOP_SIGNALS)
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # meant for tasks
        signals.ignore(number)
    allocation.look()
    if (request := allocation.request) is None:
        raise UserError(f"{folder} has no request on {host_name()}. Each node must see the setup under this path.")
    now = time.time()
    end_time = float(os.environ.get(END_VARIABLE) or now + request.size.seconds)
    if not allocation.pass_gate(Gate(ProcessId.own(), host_name(), now, end_time)):
        _say("This allocation was called off, or has run before.")
        return 0
    allocation.mark_started()
    end = _Dispatcher(allocation, request, end_time, signals).run()
    allocation.record(Event.now(files.CLOSED, detail=end.name))
    allocation.close()
    _say(f"This allocation ends, because {end.value}.")
    return 0


def _say(text: str) -> None:
    print(f"[{timestamp()}] {text}", flush=True)


@dataclasses.dataclass
class _Task:
    entry: Entry
    call: Call
    gpus: list[str]
    watched_at: float
    ran_s: float = 0
    kill_at: float | None = None  # once it has been told to stop


class _Dispatcher:
    def __init__(self, allocation: PoolAllocation, request: AllocationRequest, end_time: float, signals: Signals):
        self._allocation, self._request, self._end_time, self._signals = allocation, request, end_time, signals
        self._gpus = visible_gpus.visible(os.environ) or [str(index) for index in range(request.size.gpu)]
        self._launcher = Launcher()
        self._keys = itertools.count()
        self._tasks: dict[int, _Task] = {}  # by the launcher's key
        self._backlog: dict[Size, deque[Entry]] = {}  # as last listed, so that a long one costs no look for each task
        self._unrecorded: deque[Event] = deque()
        self._end: End | None = None  # once it takes no more
        self._active_at = self._alive_at = time.monotonic()
        self._list_at = self._watch_at = 0.0

    def run(self) -> End:
        self._launcher.prepare()
        try:
            while self._end is None or self._tasks:
                self._turn()
        finally:
            self._launcher.close()
        return self._end

    def _turn(self) -> None:
        self._collect()
        if self._signals.received is not None:
            self._end = End.SIGNALLED
            for key in self._tasks:
                self._stop(key, files.ALLOCATION_ENDS, f"its pool's allocation received {self._signals.received.name}")
        if time.monotonic() >= self._watch_at:
            self._watch_at = time.monotonic() + _WATCH_S
            self._keep_to_limits()
            with contextlib.suppress(OSError):  # a file server's hiccup must not end healthy work
                self._watch_files()
        wake_at = self._watch_at
        if self._end is None:
            try:
                self._start_what_fits()
            except OSError as error:
                self._bear(error)
            if self._free().cpu:
                wake_at = min(wake_at, max(self._list_at, time.monotonic() + _SHORTEST_PAUSE_S))
        if not self._collect() and (self._end is None or self._tasks):
            self._signals.wait(wake_at - time.monotonic(), self._launcher.sources())

    # Starting

    def _free(self) -> Size:
        size = self._request.size.beside(task.entry.size for task in self._tasks.values())
        return size.lasting(self._end_time - time.time())

    def _start_what_fits(self) -> None:
        self._start_from_backlog()
        if not self._free().cpu or time.monotonic() < self._list_at:
            return
        self._list()
        self._start_from_backlog()
        if not self._tasks:
            idle_for_s = time.monotonic() - self._active_at
            self._end = packing.end_of_empty(bool(self._backlog), idle_for_s, self._request.idle_s)

    def _bear(self, error: OSError) -> None:
        now = time.monotonic()
        self._list_at, self._backlog = now + _WATCH_S, {}
        if not self._tasks and now - self._active_at > max(self._request.idle_s, _LONGEST_HICCUP_S):
            _say(str(error))
            self._end = End.CUT_OFF

    def _list(self) -> None:
        began, backlog = time.monotonic(), dict[Size, deque[Entry]]()
        for entry in files.entries_in(self._allocation.waiting_folder):
            if entry.pool == self._allocation.pool:
                backlog.setdefault(entry.size, deque()).append(entry)
        self._backlog, now = backlog, time.monotonic()
        pause_s = min(max(_SHORTEST_PAUSE_S, _PAUSE_PER_QUIET_S * (now - self._active_at)), _LONGEST_PAUSE_S)
        self._list_at = now + max(pause_s, _LISTING_DUTY * (now - began))

    def _start_from_backlog(self) -> None:
        backlog = self._backlog
        while size := packing.next_size(self._free(), {size: queue[0].token for size, queue in backlog.items()}):
            entry = backlog[size].popleft()
            if not backlog[size]:
                del backlog[size]
            if call := self._allocation.take(entry):
                self._start(entry, call)

    def _start(self, entry: Entry, call: Call) -> None:
        taken = {gpu for task in self._tasks.values() for gpu in task.gpus}
        gpus = [gpu for gpu in self._gpus if gpu not in taken][: entry.size.gpu]
        told = node.Told(self._allocation.id, entry.token, call.task_id, time.time() + entry.size.seconds, len(gpus))
        env = told.variables()
        if not self._request.in_turn:
            env |= visible_gpus.showing(gpus, os.environ) if gpus else {}
            env |= _share_variables(entry.size)
        key = next(self._keys)
        # Grid Engine kills only a job's process group, which a worker has left.
        self._launcher.start({key: WorkerCommand(list(call.argv), env, call.output, ends_with_us=True)})
        self._active_at = time.monotonic()
        self._tasks[key] = _Task(entry, call, gpus, self._active_at)
        self._record(files.STARTED, entry)

    def _collect(self) -> bool:
        ended = self._launcher.ended()
        for key, status in ended:
            entry = self._tasks.pop(key).entry
            self._record(files.ENDED, entry, status)
            with contextlib.suppress(OSError):
                self._allocation.drop(entry)
            self._active_at = time.monotonic()
            self._list_at = min(self._list_at, self._active_at + _SHORTEST_PAUSE_S)
        return bool(ended)

    # Stopping

    def _watch_files(self) -> None:
        allocation = self._allocation
        self._write_journal()
        filesystem.refresh(allocation.waiting_folder)
        if self._end is None and not allocation.is_open():
            self._end = End.GIVEN_UP
        running = set(files.entries_in(allocation.running_folder))
        for key, task in self._tasks.items():
            if task.entry not in running:
                self._stop(key, files.CANCELLED, "it was cancelled")
        for entry in running - {task.entry for task in self._tasks.values()}:  # left by an error, and would seem to run
            allocation.drop(entry)
        if time.monotonic() - self._alive_at > _ALIVE_S:
            self._alive_at = time.monotonic()
            self._record(files.ALIVE)

    def _keep_to_limits(self) -> None:
        now = time.monotonic()
        for key, task in self._tasks.items():
            task.ran_s += min(now - task.watched_at, _LONGEST_TURN_S)
            task.watched_at, size, ran_s = now, task.entry.size, task.ran_s
            if now >= (task.kill_at or math.inf):
                descendants.send({process.pid for process in self._processes(key)}, signal.SIGKILL)
            elif ran_s > size.seconds:
                self._stop(key, files.OUT_OF_TIME, f"it reached its time limit of {duration(size.seconds / 3600)}")
            elif size.mem and ran_s > _WATCH_S and (used := _memory_over(self._processes(key), size.mem)):
                self._stop(key, files.OUT_OF_MEMORY, f"it used {used:.2f} GB of memory, and its limit is {size.mem} GB")

    def _processes(self, key: int) -> list[psutil.Process]:
        worker = self._launcher.process(key)
        with contextlib.suppress(psutil.Error):
            if worker is not None and worker.is_alive():
                root = psutil.Process(worker.pid)
                return [root, *root.children(recursive=True)]
        return []

    def _stop(self, key: int, why: str, text: str) -> None:
        """The journal comes first, since the manager reads it as soon as the worker has given its verdict."""
        task = self._tasks[key]
        if task.kill_at is not None:
            return
        task.kill_at = time.monotonic() + self._request.grace_s + _KILL_AFTER_GRACE_S
        self._record(files.STOPPING, task.entry, why)
        with contextlib.suppress(OSError):  # to create the log would mark the task as started
            note(task.call.log if filesystem.is_visible(task.call.log) else task.call.output, f"Stopping, as {text}.")
        self._launcher.terminate(key)

    def _record(self, kind: str, entry: Entry | None = None, detail: object = None) -> None:
        self._unrecorded.append(Event.now(kind, entry, detail))
        self._write_journal()

    def _write_journal(self) -> None:
        """What fails is tried again, since a task without its end would seem to run for as long as the allocation."""
        with contextlib.suppress(OSError):
            while self._unrecorded:
                self._allocation.record(self._unrecorded[0])
                self._unrecorded.popleft()


def _share_variables(size: Size) -> dict[str, str]:
    """Programs size themselves by these, and would otherwise take the whole allocation for their own."""
    shares = dict.fromkeys(("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "SLURM_JOB_CPUS_PER_NODE", "NSLOTS"), size.cpu)
    shares |= {"SLURM_MEM_PER_NODE": size.mem * 1024, "SLURM_GPUS_ON_NODE": size.gpu}
    return {name: str(share) for name, share in shares.items() if share and name in os.environ}


def _memory_over(processes: list[psutil.Process], limit: float) -> float | None:
    """The gigabytes in use, if they are too many. As in a control group, mapped files are no excess."""
    own = shares = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            memory = process.memory_info()
            own += memory.rss - memory.shared
    if own <= limit * GIGABYTE:
        return None
    for process in processes:  # this is slower, but counts what a fork shares with its parent only once
        with contextlib.suppress(psutil.Error):
            shares += process.memory_full_info().pss
    return min(own, shares) / GIGABYTE if shares > limit * GIGABYTE else None
