"""For the backends that have no queue to ask. They spool submissions in the work directory, for starters to run."""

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
from sisyphus.backend import (
    Allocation,
    Answer,
    Backend,
    Handle,
    NodeEnvironment,
    QueueState,
    Resources,
    Submission,
    Watcher,
)
from sisyphus.base import filesystem, masking, notices, visible_gpus
from sisyphus.base.errors import UserError, why_unwritable
from sisyphus.base.process import ProcessId, beat_interval_s, umask
from sisyphus.base.settings_files import private_folder, sets_variable, without_secrets, work_dir_path
from sisyphus.engines.spool.entries import Header, HostSlots, Spool, SpoolEntry, WorkerCall, output_file
from sisyphus.engines.spool.starter import ALLOCATION_VARIABLE

# What a worker needs to find the same code and settings as the manager.
_ALWAYS_EXPORTED = ("SIS_*", "UPHILL_*", "PYTHON*", "PATH", "LD_LIBRARY_PATH", "VIRTUAL_ENV", "CONDA_PREFIX")
_OF_THE_HOST = {"HOME", "PWD", "SGE_STDERR_PATH", "SGE_TASK_ID", "TMP", "TMPDIR", "USER"}
_SHORTEST_PAUSE_S = 0.1
_SCAN_DUTY = 20


class SpoolBackend(Backend, Watcher):
    """A subclass spools submissions, has their starters run, and says in `_advance` what became of that."""

    capabilities = frozenset({"nodes", "spare_nodes", "min_nodes", "nodelist", "exclude"})

    def __init__(self, env: Mapping[str, Any] | None, export: Iterable[str]) -> None:
        self.watcher = self
        self.env = {key: str(value) for key, value in (env or {}).items()}
        self._export = [export] if isinstance(export, str) else list(export)
        self._is_managing = False  # or it only answers questions
        self._changed: list[tuple[str, int]] = []
        self._scan_at = 0.0

    def start(self) -> None:
        self._is_managing = True

    def stop(self) -> None:
        self._is_managing = False

    def refresh(self) -> None:
        self._scan_at = 0

    def node(self) -> NodeEnvironment:
        return _StartedNode(self.kind, self.env)

    def room(self, submission: Submission) -> Sequence[int]:
        if why := why_unwritable(self._spool.folder):
            raise UserError(f"The task cannot be submitted: {why}")
        return submission.task_ids

    def poll(self, handle: Handle) -> Answer:
        if handle.allocation is not None:
            return Answer(self._state_of(handle.allocation, handle))
        if handle.missing_s is not None:
            filesystem.refresh(self._spool.folder)
            self._spool.discover()
        self._scan_if_due()
        entries = self._spool.of(handle.name, handle.task_id)
        if not entries and _is_in_another_spool(handle):
            return Answer(QueueState.CANNOT_TELL, f"it was submitted from {handle.work_dir}")
        if not entries:
            return Answer(QueueState.UNLISTED)
        if all(entry.has_started for entry in entries):
            return Answer(QueueState.RUNNING)
        return Answer(QueueState.QUEUED, self._why_waiting(handle, entries))

    def _state_of(self, allocation: str, handle: Handle) -> QueueState:
        kind, _, entry_id = allocation.partition("-")
        if kind != self.kind:
            return QueueState.CANNOT_TELL
        self._scan_if_due()
        entry = self._spool.find(entry_id)
        if entry is None and _is_in_another_spool(handle):
            return QueueState.CANNOT_TELL
        return QueueState.ENDED if entry is None or entry.is_over else QueueState.RUNNING

    def cancel(self, handles: Sequence[Handle]) -> None:
        filesystem.refresh(self._spool.folder)
        self._spool.discover()
        for handle in handles:
            for entry in self._spool.of(handle.name, handle.task_id):
                if not entry.has_started:
                    self._explain(entry.call_if_readable(), self.kind, "It was cancelled.")
                try:
                    entry.cancel()
                except PermissionError:
                    raise UserError(f"{handle.name} is not cancelled: {why_unwritable(entry.path)}") from None

    def events(self) -> list[tuple[str, int]]:
        self._scan_if_due()
        changed, self._changed = self._changed, []
        return changed

    # For subclasses

    @functools.cached_property
    def _spool(self) -> Spool:
        return Spool(private_folder(self.kind))

    def _add(
        self, submission: Submission, task_id: int, places: Sequence[HostSlots] = (), private: bool = True
    ) -> SpoolEntry:
        resources = submission.resources
        workers, spares = len(places) or resources.nodes + resources.spare_nodes, resources.spare_nodes
        header = Header(ProcessId.own(), submission.name, task_id, workers, spares, places, gs.HEARTBEAT_TIMEOUT)
        header = header._replace(cluster=submission.cluster, is_elastic=resources.is_elastic)
        folder = os.path.normpath(os.path.join(gs.BASE_DIR, submission.log_folder))
        stem = f"{submission.task_name}.{task_id}"
        call = WorkerCall(
            submission.argv,
            gs.BASE_DIR,
            without_secrets(self._exported()),
            output=os.path.join(folder, stem),
            log=os.path.join(os.path.dirname(folder), f"{gs.JOB_LOG}.{stem}"),
            has_gpus=resources.gpu > 0,
            start_timeout=gs.RENDEZVOUS_TIMEOUT,
            grace=gs.STOP_GRACE_PERIOD,
            umask=umask(),
        )
        entry = SpoolEntry.create(self._spool.folder, header, call, private)
        return self._spool.find(entry.id) or entry

    def _why_waiting(self, handle: Handle, entries: Sequence[SpoolEntry]) -> str:
        return ""

    def _advance(self) -> None:
        """Runs after each look at the entries, while a manager works. It must not block."""

    def _note_lost(self, host: str) -> None:
        """Its starter's heartbeat has stopped."""

    def _note_exits(self, entry: SpoolEntry) -> None:
        """Runs after each look at an entry of which a worker has ended, while a manager works."""

    def _note_end(self, entry: SpoolEntry) -> None:
        """No worker of this entry is left."""

    @staticmethod
    def _explain(call: WorkerCall | None, host: str, text: str) -> None:
        """Leaves the reason for a false start where the manager looks for it."""
        if call is not None:
            with contextlib.suppress(OSError):
                filesystem.append_line(output_file(call.output, host), text)

    def _exported(self) -> dict[str, str]:
        patterns = [*_ALWAYS_EXPORTED, *self._export, *(set(gs.DEFAULT_ENVIRONMENT_KEEP) - _OF_THE_HOST)]
        names = [name for name in os.environ if name not in visible_gpus.VARIABLES]  # those name the manager's GPUs
        exported = {name: os.environ[name] for pattern in patterns for name in fnmatch.filter(names, pattern)}
        for name in masking.passed_names & exported.keys():
            del exported[name]
            if not sets_variable(name):
                message = f"{name} is forwarded to no task on {self.kind}: that takes a file, and pass_env names it."
                notices.warn(f"unforwarded {name}", message, where="")
        return exported

    def _scan_if_due(self) -> None:
        began = time.monotonic()
        if began < self._scan_at:
            return
        with contextlib.suppress(OSError):  # no answer is not "no"
            self._spool.discover()
        for entry in list(self._spool.by_id.values()):
            with contextlib.suppress(OSError):
                self._follow(entry)
        now = time.monotonic()
        self._scan_at = now + max(
            _SHORTEST_PAUSE_S, min(_SCAN_DUTY * (now - began), beat_interval_s(gs.HEARTBEAT_TIMEOUT))
        )
        if self._is_managing:
            self._advance()

    def _follow(self, entry: SpoolEntry) -> None:
        had_started = entry.has_started
        # Listening writes, which a command that takes one look should not. `sis stop` waits, and so must listen.
        has_waited = time.monotonic() - entry.seen_since > beat_interval_s(entry.header.heartbeat_timeout)
        for index in entry.end_the_silent() if self._is_managing or has_waited else ():
            host = entry.host(index)
            logging.warning("%s has fallen silent. It ran a worker of %s.", host, entry.header.name)
            self._note_lost(host)
        entry.look()
        if self._is_managing and entry.ended:
            self._note_exits(entry)
        if entry.is_over or entry.has_started != had_started:
            self._changed.append(entry.key)
        if entry.is_over:
            self._spool.forget(entry)
            if self._is_managing:
                self._note_end(entry)
                entry.remove()


class _StartedNode(NodeEnvironment):
    """Reads what its starter tells a worker."""

    def __init__(self, kind: str, env: Mapping[str, str]) -> None:
        super().__init__(env)
        self._kind = kind
        self._told: dict[str, Any] = json.loads(os.environ.get(ALLOCATION_VARIABLE) or "{}")

    def task_id(self) -> int:
        return int(self._told.get("task_id", 1))

    def allocation(self) -> Allocation | None:
        told = self._told
        return Allocation(f"{self._kind}-{told['id']}", told["hosts"], node_name=told["node_name"]) if told else None

    def worker_count(self, resources: Resources) -> int:
        return len(self._told["hosts"]) if self._told else super().worker_count(resources)


def _is_in_another_spool(handle: Handle) -> bool:
    """Two work directories may share a job's folder by a link, but each has a spool of its own."""
    with contextlib.suppress(OSError):
        return handle.work_dir is not None and not os.path.samefile(handle.work_dir, work_dir_path())
    return False
