"""The spool has a folder for each submitted task id, for as long as its workers live."""

import contextlib
import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from sisyphus.base import copies, filesystem, versioned_json
from sisyphus.base.copies import Origin
from sisyphus.base.process import Lease, ProcessId, beat_interval_s
from sisyphus.base.versioned_json import build

_KILLED = 128  # a shell adds the signal's number to it


class HostSlots(NamedTuple):
    host: str
    slots: Sequence[int]


class Header(NamedTuple):
    owner: ProcessId
    name: str
    task_id: int
    workers: int  # spares included
    spares: int
    places: Sequence[HostSlots]  # one for each worker, unless a scheduler chooses
    heartbeat_timeout: float
    origin: Origin | None = None  # the folder of all entries, which outlives this one
    cluster: str | None = None
    is_elastic: bool = False  # then each worker lives and ends by itself

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "Header":
        places = [build(HostSlots, place) for place in data["places"]]
        return build(cls, data | {"owner": ProcessId(**data["owner"]), "places": places, "origin": Origin.within(data)})


class WorkerCall(NamedTuple):
    """What each host is to run. Times are in seconds."""

    argv: Sequence[str]
    cwd: str
    env: dict[str, str]  # on top of the host's
    output: str  # the host's name is added
    log: str
    has_gpus: bool
    start_timeout: float
    grace: float
    umask: int | None = None


def output_file(prefix: str, host: str) -> str:
    """One for each host, because NFS cannot append from several. A dotted number would pass for a task id."""
    return f"{prefix}.on-{host.replace('.', '_')}"


class SpoolEntry:
    """One task id in the spool: its folder, and what was last seen there. Workers are known by their index."""

    def __init__(self, path: str, header: Header) -> None:
        self.path = path
        self.id = os.path.basename(path)
        self.header = header
        self.key = header.name, header.task_id
        self.workers = header.workers  # or fewer, once a scheduler has said so
        self.arrived: set[int] = set()
        self.ended: set[int] = set()
        self.has_started = self.is_cancelled = self.is_over = False
        self.seen_since = time.monotonic()
        self._statuses: dict[int, int | None] = {}
        self._leases: dict[int, Lease] = {}
        self._listen_at = 0.0

    @classmethod
    def create(cls, folder: str, header: Header, call: WorkerCall, private: bool) -> "SpoolEntry":
        """It appears whole. `private` hides the call from other users, since variables may hold secrets."""
        path = os.path.join(folder, os.urandom(8).hex())
        draft = filesystem.draft_name(path)
        filesystem.make_folder(draft)
        header = header._replace(origin=copies.origin_of(folder))
        try:
            for name, record, mode in (("booking", header, 0o666), ("call", call, 0o600 if private else 0o666)):
                with open(os.open(f"{draft}/{name}", os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
                    file.write(versioned_json.encode(record))
            os.rename(draft, path)
        except BaseException:
            filesystem.remove_tree(draft)
            raise
        return cls(path, header)

    @classmethod
    def read(cls, path: str) -> "SpoolEntry | None":
        with versioned_json.passing_over_newer():
            header = versioned_json.read(f"{path}/booking", Header.parse)
            return None if header is None else cls(path, header)
        return None

    def remove(self) -> None:
        """Several may try, and none needs to succeed."""
        draft = filesystem.draft_name(self.path)
        with contextlib.suppress(OSError):
            os.rename(self.path, draft)
            filesystem.remove_tree(draft)

    def call(self) -> WorkerCall | None:
        return versioned_json.read_flat(f"{self.path}/call", WorkerCall)

    def call_if_readable(self) -> WorkerCall | None:
        """A colleague's is private."""
        with contextlib.suppress(PermissionError):
            return self.call()
        return None

    def is_copy(self) -> bool:
        folder, origin = os.path.dirname(self.path), self.header.origin
        if origin is None and (call := self.call_if_readable()) is not None:
            origin = copies.origin_in(call.cwd, folder)
        return origin is not None and copies.is_copy(folder, origin)

    def look(self) -> None:
        names = filesystem.listing(self.path)
        if "booking" not in names:
            self.is_over = True  # it was removed
            return
        self.arrived, self.ended, granted = (
            {int(name.removeprefix(kind)) for name in names if name.startswith(kind)}
            for kind in ("arrival.", "exit.", "workers.")
        )
        self.workers = min(granted, default=self.workers)
        self.is_cancelled = "cancel" in names
        self.has_started = self.has_started or ("gate" in names and bool(self._field("gate", "start")))
        was_called_off = "gate" in names and not self.has_started
        self.is_over = was_called_off or len(self.ended) == self.workers

    def grant(self, workers: int) -> None:
        """Only so many will come. Each says so before it arrives."""
        filesystem.publish(f"{self.path}/workers.{workers}", b"")

    def arrive(self, index: int, host: str) -> bool:
        """False if this worker's place is taken."""
        return filesystem.publish(
            f"{self.path}/arrival.{index}", versioned_json.encode({"host": host, "pid": os.getpid()})
        )

    def host(self, index: int) -> str:
        return str(self._field(f"arrival.{index}", "host") or "")

    def decide(self, start: bool) -> bool:
        """Whether the workers start. The first decision holds for all, and is returned."""
        filesystem.publish(f"{self.path}/gate", versioned_json.encode({"start": start}))
        return bool(self._field("gate", "start"))

    def write_heartbeat(self, index: int, beat: int) -> None:
        filesystem.write_atomically(f"{self.path}/heartbeat.{index}", versioned_json.encode({"beat": beat}))

    def record_exit(self, index: int, status: int | None) -> bool:
        """Without a status the host is lost. False if someone else has said otherwise."""
        return filesystem.publish(f"{self.path}/exit.{index}", versioned_json.encode({"status": status}))

    def statuses(self) -> dict[int, int | None]:
        """Of the workers that have ended."""
        self._statuses |= {n: self._field(f"exit.{n}", "status") for n in self.ended - self._statuses.keys()}
        return self._statuses

    def breakdowns(self) -> dict[int, int]:
        """The statuses of workers that failed by themselves. A task's failure leaves its worker's status at 0."""
        return {index: status for index, status in self.statuses().items() if status and 0 < status < _KILLED}

    def call_off(self) -> bool:
        """Keeps all workers from starting. False if it is too late."""
        with contextlib.suppress(FileNotFoundError):
            self.decide(start=False)
        self.look()
        return self.is_over and not self.has_started

    def cancel(self) -> None:
        if not self.call_off():
            with contextlib.suppress(FileNotFoundError):
                filesystem.publish(f"{self.path}/cancel", b"")

    def end_the_silent(self) -> list[int]:
        """To be called often. Returns the workers that it has just declared lost."""
        now, timeout_s = time.monotonic(), self.header.heartbeat_timeout
        if now < self._listen_at or self.is_over:
            return []
        self._listen_at = now + beat_interval_s(timeout_s)
        can_write = filesystem.can_write(self.path)  # which also drops a cached listing
        lost = []
        for index in self.arrived - self.ended:
            lease = self._leases.setdefault(index, Lease(timeout_s))
            lease.observe(self._field(f"heartbeat.{index}", "beat"), now, can_write)
            if lease.expired and self.record_exit(index, None):
                lost.append(index)
        return lost

    def _field(self, name: str, field: str) -> Any:
        return versioned_json.read(f"{self.path}/{name}", lambda data: data[field])


class Spool:
    """The entries of one kind of engine, whichever manager made them."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.by_id: dict[str, SpoolEntry] = {}
        self._copied: set[str] = set()  # with the setup: they are another's
        self._by_key: dict[tuple[str, int], list[SpoolEntry]] = {}

    def of(self, name: str, task_id: int) -> list[SpoolEntry]:
        """Usually one. The last attempt's workers may still be leaving when the next is submitted."""
        return [one for one in self._by_key.get((name, task_id), ()) if not one.is_over]

    def find(self, entry_id: str) -> SpoolEntry | None:
        """By name, since a cached listing may lack it. The caller knows that it once existed."""
        if entry_id not in self.by_id:
            entry = SpoolEntry.read(f"{self.folder}/{entry_id}")
            if entry is None:
                return None
            if entry.is_copy():
                self._copied.add(entry_id)
                return None
            entry.look()
            self.by_id[entry_id] = entry
            self._by_key.setdefault(entry.key, []).append(entry)
        return self.by_id[entry_id]

    def discover(self) -> None:
        for name in set(filesystem.listing(self.folder)) - self._copied:
            if not name.startswith("."):
                self.find(name)

    def forget(self, entry: SpoolEntry) -> None:
        del self.by_id[entry.id]
        self._by_key[entry.key].remove(entry)
        if not self._by_key[entry.key]:
            del self._by_key[entry.key]
