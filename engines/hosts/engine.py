"""Runs tasks on a pool of machines that share the setup's filesystem."""

import contextlib
import functools
import itertools
import logging
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sisyphus import global_settings as gs
from sisyphus.backend import (
    Answer,
    Finding,
    Handle,
    Placement,
    Preview,
    QueueState,
    Refused,
    Request,
    Resources,
    Submission,
)
from sisyphus.backend.values import Rqmt, error, ok, warning
from sisyphus.base import filesystem, notices
from sisyphus.base.notices import counted
from sisyphus.base.process import host_name
from sisyphus.engine import BackendEngine
from sisyphus.engines import sizes
from sisyphus.engines.hosts.pool import Demand, Host, HostPool, place, suitable
from sisyphus.engines.hosts.runners import Connections, Failure, Runner
from sisyphus.engines.spool import SpoolBackend, starter
from sisyphus.engines.spool.entries import HostSlots, SpoolEntry, output_file

_POLL_S = 0.05


class HostsEngine(BackendEngine):
    """Starts any waiting task for which enough hosts have free slots.

    docs/reference/hosts.md explains the arguments.
    """

    __module__ = "sisyphus.engines"

    def __init__(
        self,
        hostfile: str | os.PathLike[str] | None = None,
        runner: str = "ssh",
        *,
        hosts: Iterable[str] | str | None = None,
        runner_args: Sequence[str] | str = (),
        include: Iterable[str] | str = (),
        exclude: Iterable[str] | str = (),
        env: Mapping[str, Any] | None = None,
        export: Iterable[str] = (),
        default_rqmt: Rqmt | None = None,
    ) -> None:
        pool = HostPool(hostfile, hosts, include, exclude)
        super().__init__(HostsBackend(pool, Runner(runner, runner_args), env, export), default_rqmt)


class _Waiting(NamedTuple):
    """A task id that has no hosts yet."""

    order: int
    submission: Submission
    task_id: int
    demand: Demand

    @property
    def key(self) -> tuple[str, int]:
        return self.submission.name, self.task_id


class HostsBackend(SpoolBackend):
    kind = "hosts"
    queues_in_manager = True

    def __init__(self, pool: HostPool, runner: Runner, env: Mapping[str, Any] | None, export: Iterable[str]) -> None:
        super().__init__(env, export)
        self._pool = pool
        self._runner = runner
        self._connections = Connections(runner)
        self._counter = itertools.count()
        self._waiting: dict[Demand, dict[tuple[str, int], _Waiting]] = {}  # by demand: a long queue costs no scan
        self._failed_on: dict[tuple[str, int], set[str]] = {}  # for each task id, since its own image may be to blame

    def stop(self) -> None:
        self._waiting.clear()
        super().stop()

    def refresh(self) -> None:
        self._pool.read_again()
        super().refresh()

    def gpus_per_node(self, nodes: int = 1) -> int:
        slots = sorted((host.slots for host in self._pool.hosts), reverse=True)
        return slots[nodes - 1] if nodes <= len(slots) else 0

    def check(self) -> Iterator[Finding]:
        """Asks each host, through the runner, whether it sees the setup and this Python."""
        self._runner.check()
        hosts, connections = self._pool.hosts, Connections(self._runner)
        answers: dict[str, Failure | None] = {}
        probe = [sys.executable, "-I", "-c", "import os, sys; os.listdir(sys.argv[1])", gs.BASE_DIR]
        for host in hosts:
            connections.run(host, probe, lambda: True, functools.partial(answers.__setitem__, host.name))
        while len(answers) < len(hosts):
            connections.advance()
            time.sleep(_POLL_S)
        by_answer = defaultdict(list)
        for host in hosts:
            by_answer[answers[host.name]].append(host.name)
        for failure, names in by_answer.items():
            if failure is None:
                yield ok(f"The setup and this Python are seen on {', '.join(names)}.")
            elif failure.was_reached:
                text = f"No worker can start on {', '.join(names)}: {failure.message}"
                yield error(text, f"Each host needs {gs.BASE_DIR} and {sys.executable} under these paths.")
            else:
                report = warning if None in by_answer else error
                text = f"{', '.join(names)} cannot be reached: {failure.message}"
                yield report(text, "Check the name, and that ssh needs no password.")

    def place(self, request: Request) -> Placement:
        self._runner.check()
        resources = request.resources
        demand, hosts = _demand(resources), self._pool.hosts
        if unknown := ", ".join(sorted(demand.only - {host.name for host in hosts})):
            raise Refused(f"its nodelist has {unknown}, but the engine's hosts do not. Correct one of them.")
        if (found := len(suitable(hosts, demand))) < demand.workers:
            counts = ["min_nodes"] if resources.is_elastic else ["nodes", "spare_nodes"]
            keys = [key for key in (*counts, "gpu", "nodelist", "exclude") if resources.get(key)]
            raise Refused(
                f"{', '.join(f'{key}={resources[key]}' for key in keys)} needs {counted(demand.workers, 'host')} with "
                f"{counted(demand.slots, 'slot')}, but that fits {found} of the engine's {len(hosts)}. "
                "Ask for less, or add hosts, or slots as in `node1 slots=8`."
            )
        sizes.warn_if_always_short(request, found, "the hosts engine")
        return Placement(resources)

    def render(self, submission: Submission) -> Preview:
        """The hosts are those that it would get if all were idle."""
        places = place(self._pool.hosts, {}, _demand(submission.resources)) or []
        return Preview(submission.argv, place=",".join(one.host for one in places), env=self.env)

    def submit(self, submission: Submission) -> str:
        common = _demand(submission.resources)
        for task_id in submission.task_ids:
            demand = common._replace(avoid=common.avoid.union(self._failed_on.get((submission.name, task_id), ())))
            waiting = _Waiting(next(self._counter), submission, task_id, demand)
            self._waiting.setdefault(demand, {})[waiting.key] = waiting
        self._spool.discover()
        self._start_what_fits()
        self._connections.advance()
        return host_name()

    def poll(self, handle: Handle) -> Answer:
        answer = super().poll(handle)  # first, because it may start what waits, or put it back
        demand = self._demand_of(handle) if handle.allocation is None else None
        return answer if demand is None else Answer(QueueState.QUEUED, self._why_unplaced(demand))

    def cancel(self, handles: Sequence[Handle]) -> None:
        for handle in handles:
            if demand := self._demand_of(handle):
                self._changed.append(self._waiting[demand].pop((handle.name, handle.task_id)).key)
        super().cancel(handles)

    def _why_unplaced(self, demand: Demand) -> str:
        if len(suitable(self._pool.reachable, demand)) >= demand.workers:
            return "no free slots"
        missed = [host.name for host in suitable(self._pool.hosts, demand) if host.name in self._pool.unreachable]
        return f"{', '.join(missed)} cannot be reached" if missed else "the host file no longer has enough hosts"

    def _demand_of(self, handle: Handle) -> Demand | None:
        """If the task id waits."""
        key = handle.name, handle.task_id
        return next((demand for demand, queue in self._waiting.items() if key in queue), None)

    def _advance(self) -> None:
        self._connections.advance()
        for entry in self._spool.by_id.values():
            if not (entry.has_started or entry.is_over) and _is_abandoned(entry):
                with contextlib.suppress(OSError):
                    entry.call_off()
        if any(self._waiting.values()):
            for host in self._pool.due_for_a_try():
                self._connections.run(host, ["true"], lambda: True, functools.partial(self._note_try, host))
            self._start_what_fits()
        if self._connections.has_backlog:
            self._connections.advance()

    def _note_lost(self, host: str) -> None:
        self._pool.set_aside(host, "its heartbeat has stopped")

    def _note_exits(self, entry: SpoolEntry) -> None:
        for index, status in entry.breakdowns().items():
            host, known = entry.header.places[index].host, self._failed_on.setdefault(entry.key, set())
            if host not in known:
                known.add(host)
                call = entry.call_if_readable()
                where = "" if call is None else f" See {os.path.relpath(output_file(call.output, host))}"
                logging.warning(
                    "A worker ended with status %d on %s, which its task now avoids.%s", status, host, where
                )

    def _note_try(self, host: Host, failure: Failure | None) -> None:
        if failure is None or failure.was_reached:
            self._pool.take_back(host.name)
        else:
            self._pool.set_aside(host.name, failure.message)

    def _taken(self, but_for: SpoolEntry | None = None) -> dict[str, set[int]]:
        taken: dict[str, set[int]] = {}
        for entry in self._spool.by_id.values():
            for index, (host, slots) in enumerate(entry.header.places):
                if not (entry is but_for or entry.is_over or index in entry.ended):
                    taken.setdefault(host, set()).update(slots)
        return taken

    def _start_what_fits(self) -> None:
        queues = [queue for queue in self._waiting.values() if queue]
        while queues := [queue for queue in queues if queue]:
            queue = min(queues, key=lambda queue: next(iter(queue.values())).order)
            waiting = next(iter(queue.values()))
            demand = waiting.demand._replace(avoid=waiting.demand.avoid | self._pool.broken)
            places = place(self._pool.reachable, self._taken(), demand)
            if places is not None and self._start(waiting, places):
                del queue[waiting.key]
            else:
                queues.remove(queue)

    def _start(self, waiting: _Waiting, places: list[HostSlots]) -> bool:
        """Of two managers that book one slot, at least one sees the other's entry afterwards, and gives way."""
        by_name = {host.name: host for host in self._pool.hosts}
        hosts = [by_name[one.host] for one in places]
        entry = None
        try:
            private = not any(host.user for host in hosts)
            entry = self._add(waiting.submission, waiting.task_id, places, private)
            self._spool.discover()
            taken = self._taken(but_for=entry)
            is_free = all(taken.get(host, set()).isdisjoint(slots) for host, slots in places)
        except OSError as problem:
            notices.warn("no host", f"Tasks wait, because no host can be chosen: {problem}", where="")
            is_free = False
        if entry is None:
            return False
        if not is_free:
            entry.remove()
            entry.is_over = True
            return False
        for index, host in enumerate(hosts):
            on_end = functools.partial(self._note_start, waiting, entry, index)
            argv = starter.command(entry, index, detach=True)
            self._connections.run(host, argv, lambda: not entry.is_over, on_end)
        return True

    def _note_start(self, waiting: _Waiting, entry: SpoolEntry, index: int, failure: Failure | None) -> None:
        if failure is None:
            return
        host = entry.header.places[index].host
        with contextlib.suppress(OSError):
            filesystem.refresh(entry.path)
            was_open = not entry.is_over
            entry.look()
            if index in entry.arrived or entry.has_started:
                return  # only the connection was lost
            if not failure.was_reached:
                self._pool.set_aside(host, failure.message)
            if not was_open or entry.is_over:
                return
            call = entry.call()
            if not entry.call_off():
                return
            if failure.was_reached:
                self._pool.note_broken(host, failure.message)
                if len(suitable(self._pool.hosts, waiting.demand, self._pool.broken)) < waiting.demand.workers:
                    self._explain(call, host, f"{host} cannot start a worker: {failure.message}")
                    return
            queue = self._waiting.get(waiting.demand, {})
            self._waiting[waiting.demand] = {waiting.key: waiting, **queue}


def _demand(resources: Resources) -> Demand:
    only, never, avoid = map(frozenset, (resources.nodelist, resources.exclude, resources.avoid))
    counts = sizes.worker_counts(resources)
    return Demand(counts[-1], max(1, resources.gpu), only, never, avoid, optional=len(counts) - 1)


def _is_abandoned(entry: SpoolEntry) -> bool:
    """Its manager may have ended before it had connected to every host."""
    is_late = time.monotonic() - entry.seen_since > gs.RENDEZVOUS_TIMEOUT
    return entry.header.owner.is_alive() is False or is_late
