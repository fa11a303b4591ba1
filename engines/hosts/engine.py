"""Runs tasks on a pool of machines that share the setup's filesystem."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from sisyphus import global_settings as gs
from sisyphus.base import notices, units
from sisyphus.base.process import host_name
from sisyphus.engine import Call, Preview, Refused
from sisyphus.engines.booking import starter
from sisyphus.engines.booking.engine import BookingEngine, counted, named_hosts
from sisyphus.engines.booking.ledger import Followed
from sisyphus.engines.hosts.hostfile import Host
from sisyphus.engines.hosts.placement import Demand, place, suitable
from sisyphus.engines.hosts.pool import Pool
from sisyphus.engines.hosts.runners import Connections, Failure, Runner
from sisyphus.store import filesystem
from sisyphus.store.bookings import Place, output_file
from sisyphus.store.records import Rqmt
from sisyphus.task import Task


class _Submission(NamedTuple):
    order: int
    call: Call
    task_id: int
    rqmt: Rqmt
    demand: Demand

    @property
    def key(self) -> tuple[str, int]:
        return self.call.name, self.task_id


class HostsEngine(BookingEngine):
    """Starts any waiting task for which enough hosts have free slots.

    docs/reference/hosts.md explains the arguments.
    """

    __module__ = "sisyphus.engines"

    _sis_kind = "hosts"
    _sis_capabilities = frozenset({"nodes", "spare_nodes", "nodelist", "exclude"})
    _sis_queue_dies_with_manager = True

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
        super().__init__(default_rqmt, env, export)
        self._pool = Pool(hostfile, hosts, include, exclude)
        self._runner = Runner(runner, runner_args)
        self._connections = Connections(self._runner)
        self._counter = itertools.count()
        self._waiting: dict[Demand, dict[tuple[str, int], _Submission]] = {}  # by demand: a long queue costs no scan
        self._failed_on: dict[tuple[str, int], set[str]] = {}  # for each task id, since its own image may be to blame

    def stop_engine(self) -> None:
        self._waiting.clear()
        super().stop_engine()

    def reset_cache(self) -> None:
        self._pool.read_again()
        super().reset_cache()

    def gpus_per_node(self, nodes: int = 1) -> int:
        slots = sorted((host.slots for host in self._pool.hosts), reverse=True)
        return slots[nodes - 1] if nodes <= len(slots) else 0

    def task_state(self, task: Task, task_id: int) -> str:
        self._scan_if_due()
        return gs.STATE_QUEUE if self._demand_of(task.task_name(), task_id) else super().task_state(task, task_id)

    def submit_call(
        self, call: list[str], logpath: str, rqmt: Rqmt, name: str, task_name: str, task_ids: list[int]
    ) -> tuple[str, Any]:
        common, parts = self._demand(rqmt), Call(call, logpath, name, task_name)
        for task_id in task_ids:
            demand = common._replace(avoid=common.avoid.union(self._failed_on.get((name, task_id), ())))
            submission = _Submission(next(self._counter), parts, task_id, rqmt, demand)
            self._waiting.setdefault(demand, {})[submission.key] = submission
        self._ledger.discover()
        self._start_what_fits()
        self._connections.advance()
        return self._sis_kind, host_name()

    def _sis_fit(self, task: Task, rqmt: Rqmt, asked: Rqmt) -> Rqmt:
        self._runner.check()
        demand, hosts = self._demand(rqmt), self._pool.hosts
        if unknown := ", ".join(sorted(demand.only - {host.name for host in hosts})):
            raise Refused(f"its nodelist has {unknown}, but the engine's hosts do not. Correct one of them.")
        if (found := len(suitable(hosts, demand))) < demand.workers:
            keys = [key for key in ("nodes", "spare_nodes", "gpu", "nodelist", "exclude") if rqmt.get(key)]
            raise Refused(
                f"{', '.join(f'{key}={rqmt[key]}' for key in keys)} needs {counted(demand.workers, 'host')} with "
                f"{counted(demand.slots, 'slot')}, but that fits {found} of the engine's {len(hosts)}. "
                "Ask for less, or add hosts, or slots as in `node1 slots=8`."
            )
        return rqmt

    def _sis_preview(self, call: Call, task_ids: Sequence[int], rqmt: Rqmt) -> Preview:
        """The hosts are those that it would get if all were idle."""
        places = place(self._pool.hosts, {}, self._demand(rqmt)) or []
        return Preview(",".join(one.host for one in places), self._env, call.argv)

    def _sis_why_waiting(self, task: Task, task_id: int) -> str:
        demand = self._demand_of(task.task_name(), task_id)
        if demand is None:
            return ""
        if len(suitable(self._pool.reachable, demand)) >= demand.workers:
            return "no free slots"
        missed = [host.name for host in suitable(self._pool.hosts, demand) if host.name in self._pool.unreachable]
        return f"{', '.join(missed)} cannot be reached" if missed else "the host file no longer has enough hosts"

    def _sis_cancel(self, name: str, task_ids: Sequence[int]) -> None:
        for task_id in task_ids:
            if demand := self._demand_of(name, task_id):
                del self._waiting[demand][name, task_id]
                self._changed.append((name, task_id))
        super()._sis_cancel(name, task_ids)

    def _demand(self, rqmt: Rqmt) -> Demand:
        lists = (frozenset(named_hosts(rqmt.get(key), key)) for key in ("nodelist", "exclude", "avoid"))
        return Demand(self._sis_worker_count(rqmt), max(1, int(units.amount(rqmt, "gpu"))), *lists)

    def _demand_of(self, name: str, task_id: int) -> Demand | None:
        """If the task waits."""
        return next((demand for demand, queue in self._waiting.items() if (name, task_id) in queue), None)

    def _advance(self) -> None:
        self._connections.advance()
        for followed in self._ledger.by_id.values():
            if not (followed.has_started or followed.is_over) and _is_abandoned(followed):
                with contextlib.suppress(OSError):
                    followed.call_off()
        if any(self._waiting.values()):
            for host in self._pool.due_for_a_try():
                self._connections.run(host, ["true"], lambda: True, functools.partial(self._note_try, host))
            self._start_what_fits()
        if self._connections.has_backlog:
            self._connections.advance()

    def _note_lost(self, host: str) -> None:
        self._pool.set_aside(host, "its heartbeat has stopped")

    def _note_exits(self, followed: Followed) -> None:
        for index, status in followed.breakdowns().items():
            host, known = followed.booking.places[index].host, self._failed_on.setdefault(followed.key, set())
            if host not in known:
                known.add(host)
                call = followed.files.call_if_readable()
                where = "" if call is None else f" See {os.path.relpath(output_file(call.output, host))}"
                logging.warning(
                    "A worker ended with status %d on %s, which its task now avoids.%s", status, host, where
                )

    def _note_try(self, host: Host, failure: Failure | None) -> None:
        if failure is None or failure.was_reached:
            self._pool.take_back(host.name)
        else:
            self._pool.set_aside(host.name, failure.message)

    def _taken(self, but_for: Followed | None = None) -> dict[str, set[int]]:
        taken: dict[str, set[int]] = {}
        for followed in self._ledger.by_id.values():
            for index, (host, slots) in enumerate(followed.booking.places):
                if not (followed is but_for or followed.is_over or index in followed.state.ended):
                    taken.setdefault(host, set()).update(slots)
        return taken

    def _start_what_fits(self) -> None:
        queues = [queue for queue in self._waiting.values() if queue]
        while queues := [queue for queue in queues if queue]:
            queue = min(queues, key=lambda queue: next(iter(queue.values())).order)
            submission = next(iter(queue.values()))
            demand = submission.demand._replace(avoid=submission.demand.avoid | self._pool.broken)
            places = place(self._pool.reachable, self._taken(), demand)
            if places is not None and self._start(submission, places):
                del queue[submission.key]
            else:
                queues.remove(queue)

    def _start(self, submission: _Submission, places: list[Place]) -> bool:
        """Of two managers that book one slot, at least one sees the other's booking afterwards, and gives way."""
        by_name = {host.name: host for host in self._pool.hosts}
        hosts = [by_name[one.host] for one in places]
        followed = None
        try:
            private = not any(host.user for host in hosts)
            followed = self._book(submission.call, submission.task_id, submission.rqmt, places, private)
            self._ledger.discover()
            taken = self._taken(but_for=followed)
            is_free = all(taken.get(host, set()).isdisjoint(slots) for host, slots in places)
        except OSError as error:
            notices.warn("booking", f"Tasks wait, because no host can be booked: {error}", where="")
            is_free = False
        if followed is None or not is_free:
            if followed is not None:
                followed.files.remove()
                followed.is_over = True
            return False
        for index, host in enumerate(hosts):
            on_end = functools.partial(self._note_start, submission, followed, index)
            argv = starter.command(followed.files, index, detach=True)
            self._connections.run(host, argv, lambda: not followed.is_over, on_end)
        return True

    def _note_start(self, submission: _Submission, followed: Followed, index: int, failure: Failure | None) -> None:
        if failure is None:
            return
        host = followed.booking.places[index].host
        with contextlib.suppress(OSError):
            filesystem.refresh(followed.files.path)
            was_open = not followed.is_over
            followed.look()
            if index in followed.state.arrived or followed.has_started:
                return  # only the connection was lost
            if not failure.was_reached:
                self._pool.set_aside(host, failure.message)
            if not was_open or followed.is_over:
                return
            call = followed.files.call()
            if not followed.call_off():
                return
            if failure.was_reached:
                self._pool.note_broken(host, failure.message)
                if len(suitable(self._pool.hosts, submission.demand, self._pool.broken)) < submission.demand.workers:
                    self._explain(call, host, f"{host} cannot start a worker: {failure.message}")
                    return
            queue = self._waiting.get(submission.demand, {})
            self._waiting[submission.demand] = {submission.key: submission, **queue}


def _is_abandoned(followed: Followed) -> bool:
    """Its manager may have ended before it had connected to every host."""
    is_late = time.monotonic() - followed.seen_since > gs.RENDEZVOUS_TIMEOUT
    return followed.booking.owner.is_alive() is False or is_late
