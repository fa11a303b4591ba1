"""The files through which a user's managers and allocations share tasks, in `work/.uphill/pools/USER/`.

    waiting/ENTRY           a task id. The name says all that is needed to choose it, so a listing is enough
    open/POOL.N             an allocation that may be queued or running
    open/POOL.N.started     so that those which are still queued cost no look
    POOL.N/request          what it was asked to be
    POOL.N/gate             whether it began or was called off: whoever is first
    POOL.N/running/ENTRY    moved here by rename(), which one allocation wins. Deleting it stops the task
    POOL.N/journal          what became of each, appended by that allocation alone

An entry only starts a worker. The attempt's claim still decides whether that runs the task.
"""

import contextlib
import functools
import hashlib
import os
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sisyphus.base import filesystem, versioned_json
from sisyphus.base.copies import Origin
from sisyphus.base.process import ProcessId, user_name
from sisyphus.base.settings_files import private_folder
from sisyphus.base.versioned_json import build
from sisyphus.engines.pool.packing import Size

_ENTRY = re.compile(r"([0-9a-f]+)\.([0-9a-f]{20})\.([0-9a-f]+)\.(\d+)\.(\d+)\.(\d+)\.(\d+)")
_ALLOCATION = re.compile(r"([0-9a-f]+)\.(\d+)")
_STARTED = ".started"
_KEPT_S = 30 * 24 * 3600


def key_of(name: str, task_id: int) -> str:
    return hashlib.sha256(os.fsencode(f"{name}#{task_id}")).hexdigest()[:16]


class Entry(NamedTuple):
    pool: str
    token: str  # unique, and in the order of submission
    key: str
    size: Size

    @classmethod
    def new(cls, pool: str, key: str, size: Size) -> "Entry":
        return cls(pool, f"{time.time_ns():016x}{os.urandom(2).hex()}", key, size)

    @property
    def name(self) -> str:
        return ".".join([self.pool, self.token, self.key, *(str(int(amount)) for amount in self.size)])

    @property
    def time(self) -> float:
        return int(self.token[:16], 16) / 1e9


@functools.lru_cache(maxsize=1 << 17)
def entry_named(name: str) -> Entry | None:
    match = _ENTRY.fullmatch(name)
    return match and Entry(match[1], match[2], match[3], Size(*map(int, match.groups()[3:])))


def entries_in(folder: str) -> list[Entry]:
    """The oldest of each pool first."""
    return list(filter(None, map(entry_named, sorted(filesystem.listing(folder)))))


class Call(NamedTuple):
    """The content of an entry. Paths are relative to the setup's folder."""

    argv: Sequence[str]
    task_id: int
    output: str
    log: str


class AllocationRequest(NamedTuple):
    requester: ProcessId
    time: float  # of the request, and then of the scheduler's reply
    size: Size
    idle_s: float
    in_turn: bool
    grace_s: float
    partition: str
    cluster: str | None
    work_dir: Origin  # by its real path, which the scheduler's job has in its tag
    receipt: Any = None

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "AllocationRequest":
        parts = {"requester": ProcessId, "size": Size, "work_dir": Origin}
        return build(cls, data | {name: build(kind, data[name]) for name, kind in parts.items()})


class Gate(NamedTuple):
    """Without a host, the allocation was called off."""

    process: ProcessId
    host: str = ""
    time: float = 0
    end_time: float = 0

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "Gate":
        return build(cls, data | {"process": ProcessId(**data["process"])})


# The kinds of a journal's events.
STARTED, STOPPING, ENDED, ALIVE, CLOSED = "started", "stopping", "ended", "alive", "closed"
# Why a task is being stopped. The first two are keys of its usage too.
OUT_OF_TIME, OUT_OF_MEMORY, CANCELLED, ALLOCATION_ENDS = "out_of_time", "out_of_memory", "cancelled", "allocation_ends"


class Event(NamedTuple):
    kind: str
    time: float
    entry: str = ""
    detail: Any = None  # why a task is stopped, its worker's exit status, or the name of the allocation's End

    @classmethod
    def now(cls, kind: str, entry: Entry | None = None, detail: Any = None) -> "Event":
        return cls(kind, time.time(), entry.name if entry else "", detail)


class PoolAllocation:
    """One allocation's folder, and what was last seen there."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.user_folder, self.id = os.path.split(folder)
        self.pool, _, number = self.id.partition(".")
        self.number = int(number)
        self.waiting_folder, self.running_folder = f"{self.user_folder}/waiting", f"{folder}/running"
        self.request: AllocationRequest | None = None
        self.gate: Gate | None = None
        self.running: list[Entry] = []  # taken, and not known to have ended
        self.events: dict[str, dict[str, Event]] = {}  # by token and kind. The allocation's own have the token ""
        self.last_event_at = 0.0
        self._offset = 0
        self._unended: set[Entry] = set()  # by the journal

    @property
    def has_started(self) -> bool:
        return self.gate is not None and bool(self.gate.host)

    @property
    def is_submitted(self) -> bool:
        return self.request is not None and self.request.receipt is not None

    @property
    def task_count(self) -> int:
        return len(self.events) - ("" in self.events)

    def event(self, kind: str, token: str = "") -> Event | None:
        return self.events.get(token, {}).get(kind)

    def taken_among(self, tokens: set[str]) -> set[str]:
        return tokens.intersection(entry.token for entry in self.running) | (self.events.keys() & tokens)

    def runs(self) -> Iterator[Size]:
        """What each task took, and for how long. One that has no end counts up to the last sign of life."""
        for events in self.events.values():
            if (start := events.get(STARTED)) and (entry := entry_named(start.entry)):
                yield entry.size.lasting((events[ENDED].time if ENDED in events else self.last_event_at) - start.time)

    def look(self) -> list[Event]:
        """In the order in which a task leaves its traces, so that none is missed. Returns the new events."""
        if self.gate is None or not self.is_submitted:
            names = filesystem.listing(self.folder)
            if "request" in names and not self.is_submitted:
                self.request = versioned_json.read(f"{self.folder}/request", AllocationRequest.parse)
            if "gate" in names and self.gate is None:
                self.gate = versioned_json.read(f"{self.folder}/gate", Gate.parse) or Gate(ProcessId.own())
        listed = entries_in(self.running_folder)
        events = self._read_journal() if self.has_started else []
        self.running = [entry for entry in sorted(self._unended.union(listed)) if not self.event(ENDED, entry.token)]
        return events

    def look_behind_gate(self) -> list[Event]:
        """At one that is known to have begun or closed, although a cached listing may not show its gate yet."""
        events = self.look()
        if self.gate is None:
            filesystem.refresh(self.folder)
            events += self.look()
        return events

    def _read_journal(self) -> list[Event]:
        path = f"{self.folder}/journal"
        filesystem.forget_size(path)
        try:
            with open(path, "rb") as file:
                file.seek(self._offset)
                *lines, _ = file.read().split(b"\n")
        except FileNotFoundError:
            return []
        self._offset += sum(map(len, lines)) + len(lines)
        events = list(filter(None, (versioned_json.decode(line, _parse_event, path) for line in lines)))
        for event in events:
            entry = entry_named(event.entry)
            self.events.setdefault(entry.token if entry else "", {})[event.kind] = event
            self.last_event_at = event.time
            if entry and event.kind == STARTED:
                self._unended.add(entry)
            elif entry and event.kind == ENDED:
                self._unended.discard(entry)
        return events

    def write_request(self, request: AllocationRequest) -> None:
        filesystem.write_atomically(f"{self.folder}/request", versioned_json.encode(request))
        self.request = request

    def pass_gate(self, gate: Gate) -> bool:
        return filesystem.publish(f"{self.folder}/gate", versioned_json.encode(gate))

    def record(self, event: Event) -> None:
        filesystem.append_line(f"{self.folder}/journal", versioned_json.encode(event).decode().rstrip())

    def take(self, entry: Entry) -> Call | None:
        """None if it is another's, or was cancelled."""
        ours = f"{self.running_folder}/{entry.name}"
        with contextlib.suppress(FileNotFoundError):  # which NFS also says if it has repeated our own call
            os.rename(f"{self.waiting_folder}/{entry.name}", ours)
        call = versioned_json.read_flat(ours, Call)
        if call is None:
            filesystem.remove(ours)
        return call

    def drop(self, entry: Entry) -> None:
        filesystem.remove(f"{self.running_folder}/{entry.name}")

    def is_open(self) -> bool:
        return filesystem.exists(f"{self.user_folder}/open/{self.id}")

    def mark_started(self) -> None:
        filesystem.touch(f"{self.user_folder}/open/{self.id}{_STARTED}")

    def close(self) -> None:
        for name in (self.id, f"{self.id}{_STARTED}"):
            filesystem.remove(f"{self.user_folder}/open/{name}")


def _parse_event(data: dict[str, Any]) -> Event:
    return build(Event, data)


class PoolFiles:
    """One user's, as it was last seen."""

    def __init__(self, colleague: str | None = None) -> None:
        self.colleague = colleague
        self.folder = os.path.join(private_folder("pools"), colleague or user_name(os.getuid()))
        self.waiting: dict[str, Entry] = {}  # by key
        self.running: dict[str, tuple[PoolAllocation, Entry]] = {}  # by key
        self.open: dict[str, PoolAllocation] = {}  # by id
        self._taken: set[str] = set()  # tokens that the last listing of those that wait still had
        self._last_numbers: dict[str, int] = {}  # by pool
        self._waiting_folder, self._open_folder = f"{self.folder}/waiting", f"{self.folder}/open"

    def scan(self, fresh: bool) -> tuple[list[Event], list[PoolAllocation]]:
        """Returns the new events, and the allocations that are no longer open. `fresh` gets past cached listings.

        Entries move on meanwhile. Each counts once, where it has come furthest, or the need would be misjudged.
        """
        for folder in (self._waiting_folder, self._open_folder) if fresh else ():
            filesystem.refresh(folder)
        listed = entries_in(self._waiting_folder)
        names = filesystem.listing(self._open_folder)
        ids = set(filter(_ALLOCATION.fullmatch, names))
        known = self.open | {one: self.allocation(one) for one in ids}
        events = []
        for allocation in known.values():
            if allocation.id not in ids or f"{allocation.id}{_STARTED}" in names:
                if fresh:
                    filesystem.refresh(allocation.running_folder)
                events += allocation.look_behind_gate()
            elif not allocation.is_submitted:
                events += allocation.look()
        tokens = {entry.token for entry in listed}
        self._taken = (self._taken & tokens).union(*(one.taken_among(tokens) for one in known.values()))
        self.waiting = {entry.key: entry for entry in listed if entry.token not in self._taken}
        self.open = {one: known[one] for one in ids}
        running = [(one, entry) for one in self.open.values() for entry in one.running]
        # The worker of an id's last submission may still be leaving.
        self.running = {entry.key: (one, entry) for one, entry in sorted(running, key=lambda pair: pair[1].token)}
        return events, [one for one in known.values() if one.id not in ids]

    def allocation(self, allocation_id: str) -> PoolAllocation:
        return self.open.get(allocation_id) or PoolAllocation(f"{self.folder}/{allocation_id}")

    def open_of(self, pool: str) -> list[PoolAllocation]:
        """The oldest first."""
        return sorted((one for one in self.open.values() if one.pool == pool), key=lambda one: one.number)

    def add(self, entry: Entry, call: Call) -> None:
        path, data = f"{self._waiting_folder}/{entry.name}", versioned_json.encode(call)
        try:
            filesystem.write_atomically(path, data)
        except FileNotFoundError:
            filesystem.make_folder(self._waiting_folder)
            filesystem.write_atomically(path, data)
        self.waiting[entry.key] = entry

    def withdraw(self, key: str) -> Entry | None:
        """If it waits."""
        if entry := self.waiting.get(key):
            filesystem.remove(f"{self._waiting_folder}/{entry.name}")
            del self.waiting[key]
        return entry

    def create(self, pool: str, request: AllocationRequest) -> PoolAllocation | None:
        """None if another manager has just requested one too, so that the need must be worked out again."""
        last = self._last_numbers.pop(pool, None)
        if last is None:
            _remove_old(self.folder)
            last = max((one.number for one in _allocations_in(self.folder) if one.pool == pool), default=0)
            filesystem.make_folder(self._open_folder)
            if f"{pool}.{last}" in filesystem.listing(self._open_folder) - self.open.keys():
                return None
        allocation = PoolAllocation(f"{self.folder}/{pool}.{last + 1}")
        try:
            os.mkdir(allocation.folder)
        except (FileExistsError, FileNotFoundError):  # or the folder was deleted
            return None
        self._last_numbers[pool] = allocation.number
        os.mkdir(allocation.running_folder)
        filesystem.touch(f"{allocation.folder}/journal")  # or a host might remember it as missing
        allocation.write_request(request)
        filesystem.touch(f"{self._open_folder}/{allocation.id}")
        self.open[allocation.id] = allocation
        return allocation


@functools.cache
def _remove_old(folder: str) -> None:
    for allocation in _allocations_in(folder):
        if filesystem.age_s(allocation.folder) > _KEPT_S and not allocation.is_open():
            with contextlib.suppress(OSError):
                filesystem.remove_tree(allocation.folder)


def _allocations_in(folder: str) -> list[PoolAllocation]:
    return [PoolAllocation(f"{folder}/{name}") for name in filesystem.listing(folder) if _ALLOCATION.fullmatch(name)]


def all_allocations() -> Iterator[PoolAllocation]:
    """Of every user of this work directory, ended or not."""
    for user in sorted(filesystem.listing(private_folder("pools"))):
        with contextlib.suppress(PermissionError), versioned_json.passing_over_newer():
            for allocation in _allocations_in(os.path.join(private_folder("pools"), user)):
                allocation.look()
                yield allocation
