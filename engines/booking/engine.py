"""What the engines share that book their submissions in the work directory and run them through starters."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import json
import logging
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.attempts.lease import beat_interval_s
from sisyphus.base import units, visible_gpus
from sisyphus.base.errors import BadValue, UserError, why_unwritable
from sisyphus.base.hostlist import expand_hosts
from sisyphus.base.process import ProcessId, umask
from sisyphus.engine import Allocation, Call, EngineBase, Submitted
from sisyphus.engines.booking.ledger import Followed, Ledger
from sisyphus.engines.booking.starter import ALLOCATION_VARIABLE
from sisyphus.store import filesystem
from sisyphus.store.bookings import (
    Booking,
    BookingFiles,
    Place,
    WorkerCall,
    bookings_folder,
    output_file,
    output_prefix,
)
from sisyphus.store.job_folder import JobFolder, work_dir_path
from sisyphus.store.records import Claim, Intent, Rqmt
from sisyphus.task import Task

# What a worker needs to find the same code and settings as the manager.
_ALWAYS_EXPORTED = ("SIS_*", "UPHILL_*", "PYTHON*", "PATH", "LD_LIBRARY_PATH", "VIRTUAL_ENV", "CONDA_PREFIX")
_OF_THE_HOST = {"HOME", "PWD", "SGE_STDERR_PATH", "SGE_TASK_ID", "TMP", "TMPDIR", "USER"}
_SHORTEST_PAUSE_S = 0.1
_SCAN_DUTY = 20


class BookingEngine(EngineBase):
    """A subclass books submissions, has their starters run, and says in `_advance` what became of that."""

    def __init__(self, default_rqmt: Rqmt | None, env: Mapping[str, Any] | None, export: Iterable[str]) -> None:
        self.default_rqmt = {"cpu": 1, "mem": 1, "time": 1} if default_rqmt is None else default_rqmt
        self._env = {key: str(value) for key, value in (env or {}).items()}
        self._export = [export] if isinstance(export, str) else list(export)
        self._is_managing = False  # or it only answers questions
        self._changed: list[tuple[str, int]] = []
        self._scan_at = 0.0

    def start_engine(self) -> None:
        self._is_managing = True

    def stop_engine(self) -> None:
        """Tasks that are booked go on, and the next manager adopts them."""
        self._is_managing = False

    def reset_cache(self) -> None:
        self._scan_at = 0

    def get_default_rqmt(self, task: Task) -> Rqmt:
        return self.default_rqmt

    def get_task_id(self, task_id: int | None) -> int:
        return int(_own_allocation().get("task_id", 1)) if task_id is None else task_id

    def task_state(self, task: Task, task_id: int) -> str:
        self._scan_if_due()
        return _state(self._ledger.of(task.task_name(), task_id))

    def _sis_room_for(self, rqmt: Rqmt, task_ids: list[int]) -> list[int]:
        if why := why_unwritable(self._ledger.folder):
            raise UserError(f"The task cannot be booked: {why}")
        return task_ids

    def _sis_would_list(self, intent: Intent, unlisted_s: float) -> bool:
        filesystem.refresh(self._ledger.folder)
        self._ledger.discover()
        return True

    def _sis_why_unseen(self, submitted: Submitted) -> str:
        """Two work directories may share a job's folder by a link, but each has bookings of its own."""
        with contextlib.suppress(OSError):
            if submitted.work_dir is not None and not os.path.samefile(submitted.work_dir, work_dir_path()):
                return f"it was booked in {submitted.work_dir}"
        return ""

    def _sis_state_of(self, claim: Claim, submitted: Submitted) -> str | None:
        kind, _, booking_id = (claim.allocation or "").partition("-")
        if kind != self._sis_kind:
            return None
        self._scan_if_due()
        followed = self._ledger.find(booking_id)
        if followed is None and self._sis_why_unseen(submitted):
            return None
        return gs.STATE_UNKNOWN if followed is None or followed.is_over else gs.STATE_RUNNING

    def _sis_cancel(self, name: str, task_ids: Sequence[int]) -> None:
        self._ledger.discover()
        for task_id in task_ids:
            for followed in self._ledger.of(name, task_id):
                if not followed.has_started:
                    self._explain(followed.files.call_if_readable(), self._sis_kind, "It was cancelled.")
                try:
                    followed.cancel()
                except PermissionError:
                    raise UserError(f"{name} is not cancelled: {why_unwritable(followed.files.path)}") from None

    def _sis_changes(self) -> list[tuple[str, int]]:
        self._scan_if_due()
        changed, self._changed = self._changed, []
        return changed

    # In a worker

    def _sis_allocation(self) -> Allocation | None:
        own = _own_allocation()
        return Allocation(f"{self._sis_kind}-{own['id']}", own["hosts"], node_name=own["node_name"]) if own else None

    def _sis_environment(self, rqmt: Rqmt) -> Mapping[str, str]:
        return self._env

    # For subclasses

    @functools.cached_property
    def _ledger(self) -> Ledger:
        return Ledger(bookings_folder(self._sis_kind))

    def _book(
        self, call: Call, task_id: int, rqmt: Rqmt, places: Sequence[Place] = (), private: bool = True
    ) -> Followed:
        workers, spares = self._sis_worker_count(rqmt), units.spare_count(rqmt)
        booking = Booking(ProcessId.own(), call.name, task_id, workers, spares, places, gs.HEARTBEAT_TIMEOUT)
        booking = booking._replace(cluster=self._sis_cluster_for(rqmt))
        logpath = os.path.normpath(os.path.join(gs.BASE_DIR, call.logpath))
        worker_call = WorkerCall(
            call.argv,
            gs.BASE_DIR,
            self._exported(),
            output_prefix(logpath, call.task_name, task_id),
            JobFolder(os.path.dirname(logpath)).task(call.task_name, task_id).log,
            has_gpus=units.amount(rqmt, "gpu") > 0,
            start_timeout=gs.RENDEZVOUS_TIMEOUT,
            grace=gs.STOP_GRACE_PERIOD,
            umask=umask(),
        )
        files = BookingFiles.create(self._ledger.folder, booking, worker_call, private)
        return self._ledger.find(files.id) or Followed(files, booking)

    def _advance(self) -> None:
        """Runs after each look at the bookings, while a manager works. It must not block."""

    def _note_lost(self, host: str) -> None:
        """Its starter's heartbeat has stopped."""

    def _note_exits(self, followed: Followed) -> None:
        """Runs after each look at a booking of which a worker has ended, while a manager works."""

    def _note_end(self, followed: Followed) -> None:
        """No worker of this booking is left."""

    @staticmethod
    def _explain(call: WorkerCall | None, host: str, text: str) -> None:
        """Leaves the reason for a false start where the manager looks for it."""
        if call is not None:
            with contextlib.suppress(OSError):
                filesystem.append_line(output_file(call.output, host), text)

    def _exported(self) -> dict[str, str]:
        patterns = [*_ALWAYS_EXPORTED, *self._export, *(set(gs.DEFAULT_ENVIRONMENT_KEEP) - _OF_THE_HOST)]
        names = [name for name in os.environ if name not in visible_gpus.VARIABLES]  # those name the manager's GPUs
        return {name: os.environ[name] for pattern in patterns for name in fnmatch.filter(names, pattern)}

    def _scan_if_due(self) -> None:
        began = time.monotonic()
        if began < self._scan_at:
            return
        with contextlib.suppress(OSError):  # no answer is not "no"
            self._ledger.discover()
        for followed in list(self._ledger.by_id.values()):
            with contextlib.suppress(OSError):
                self._follow(followed)
        now = time.monotonic()
        self._scan_at = now + max(
            _SHORTEST_PAUSE_S, min(_SCAN_DUTY * (now - began), beat_interval_s(gs.HEARTBEAT_TIMEOUT))
        )
        if self._is_managing:
            self._advance()

    def _follow(self, followed: Followed) -> None:
        had_started = followed.has_started
        # Listening writes, which a command that takes one look should not. `sis stop` waits, and so must listen.
        has_waited = time.monotonic() - followed.seen_since > beat_interval_s(followed.booking.heartbeat_timeout)
        for index in followed.end_the_silent() if self._is_managing or has_waited else ():
            host = followed.files.host(index)
            logging.warning("%s has fallen silent. It ran a worker of %s.", host, followed.booking.name)
            self._note_lost(host)
        followed.look()
        if self._is_managing and followed.state.ended:
            self._note_exits(followed)
        if followed.is_over or followed.has_started != had_started:
            self._changed.append(followed.key)
        if followed.is_over:
            self._ledger.forget(followed)
            if self._is_managing:
                self._note_end(followed)
                followed.files.remove()


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def named_hosts(value: Any, subject: str) -> list[str]:
    """From a list, or from a string such as "n[1-3],gpu1"."""
    patterns = [value] if isinstance(value, str) else value or []
    if not isinstance(patterns, list | tuple | set | frozenset) or not all(isinstance(one, str) for one in patterns):
        raise BadValue(f'{subject}={value!r} names no hosts. Give a list of names, or a string such as "n[1-3],gpu1".')
    return [host for one in patterns for word in one.split() for host in expand_hosts(word.strip(","))]


def _state(bookings: Sequence[Followed]) -> str:
    if not bookings:
        return gs.STATE_UNKNOWN
    return gs.STATE_RUNNING if all(one.has_started for one in bookings) else gs.STATE_QUEUE


def _own_allocation() -> dict[str, Any]:
    allocation: dict[str, Any] = json.loads(os.environ.get(ALLOCATION_VARIABLE) or "{}")
    return allocation
