"""The spool has a folder for each submitted task id, for as long as its workers live."""

import contextlib
import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from sisyphus.attempts.lease import Lease, beat_interval_s
from sisyphus.base.process import ProcessId
from sisyphus.store import copies, filesystem, records
from sisyphus.store.records import Heartbeat, Origin, build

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


class EntryState(NamedTuple):
    """Workers are known by their index."""

    arrived: frozenset[int] = frozenset()
    ended: frozenset[int] = frozenset()
    is_decided: bool = False
    is_cancelled: bool = False


class EntryFiles:
    def __init__(self, path: str) -> None:
        self.path = path
        self.id = os.path.basename(path)

    @classmethod
    def create(cls, folder: str, header: Header, call: WorkerCall, private: bool) -> "EntryFiles":
        """It appears whole. `private` hides the call from other users, since variables may hold secrets."""
        files = cls(os.path.join(folder, os.urandom(8).hex()))
        draft = filesystem.draft_name(files.path)
        filesystem.make_folder(draft)
        header = header._replace(origin=copies.origin_of(folder))
        try:
            for name, record, mode in (("booking", header, 0o666), ("call", call, 0o600 if private else 0o666)):
                with open(os.open(f"{draft}/{name}", os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
                    file.write(records.encode(record))
            os.rename(draft, files.path)
        except BaseException:
            filesystem.remove_tree(draft)
            raise
        return files

    def remove(self) -> None:
        """Several may try, and none needs to succeed."""
        draft = filesystem.draft_name(self.path)
        with contextlib.suppress(OSError):
            os.rename(self.path, draft)
            filesystem.remove_tree(draft)

    def header(self) -> Header | None:
        with records.passing_over_newer():
            return records.read(f"{self.path}/booking", Header.parse)
        return None

    def call(self) -> WorkerCall | None:
        return records.read(f"{self.path}/call", lambda data: build(WorkerCall, data))

    def call_if_readable(self) -> WorkerCall | None:
        """A colleague's is private."""
        with contextlib.suppress(PermissionError):
            return self.call()
        return None

    def is_copy(self, header: Header) -> bool:
        folder, origin = os.path.dirname(self.path), header.origin
        if origin is None and (call := self.call_if_readable()) is not None:
            origin = copies.origin_in(call.cwd, folder)
        return origin is not None and copies.is_copy(folder, origin)

    def state(self) -> EntryState | None:
        """None once the entry is removed."""
        names = filesystem.listing(self.path)
        if "booking" not in names:
            return None

        def indices(kind: str) -> frozenset[int]:
            return frozenset(int(name.removeprefix(kind)) for name in names if name.startswith(kind))

        return EntryState(indices("arrival."), indices("exit."), "gate" in names, "cancel" in names)

    def arrive(self, index: int, host: str) -> bool:
        """False if this worker's place is taken."""
        return filesystem.publish(f"{self.path}/arrival.{index}", records.encode({"host": host, "pid": os.getpid()}))

    def host(self, index: int) -> str:
        return str(self._field(f"arrival.{index}", "host") or "")

    def decide(self, start: bool) -> bool:
        """Whether the workers start. The first decision holds for all, and is returned."""
        filesystem.publish(f"{self.path}/gate", records.encode({"start": start}))
        return self.starts()

    def starts(self) -> bool:
        return bool(self._field("gate", "start"))

    def write_heartbeat(self, index: int, beat: int) -> None:
        filesystem.write_atomically(f"{self.path}/heartbeat.{index}", records.encode(Heartbeat(beat)))

    def heartbeat(self, index: int) -> Heartbeat | None:
        return records.read(f"{self.path}/heartbeat.{index}", Heartbeat.parse)

    def record_exit(self, index: int, status: int | None) -> bool:
        """Without a status the host is lost. False if someone else has said otherwise."""
        return filesystem.publish(f"{self.path}/exit.{index}", records.encode({"status": status}))

    def exit_status(self, index: int) -> int | None:
        status: int | None = self._field(f"exit.{index}", "status")
        return status

    def cancel(self) -> None:
        filesystem.publish(f"{self.path}/cancel", b"")

    def _field(self, name: str, field: str) -> Any:
        return records.read(f"{self.path}/{name}", lambda data: data[field])


def output_file(prefix: str, host: str) -> str:
    """One for each host, because NFS cannot append from several. A dotted number would pass for a task id."""
    return f"{prefix}.on-{host.replace('.', '_')}"


class Entry:
    """One task id in the spool, as last seen."""

    def __init__(self, files: EntryFiles, header: Header) -> None:
        self.files = files
        self.header = header
        self.state = EntryState()
        self.has_started = False
        self.is_over = False
        self.seen_since = time.monotonic()
        self._statuses: dict[int, int | None] = {}
        self._leases: dict[int, Lease] = {}
        self._listen_at = 0.0

    @property
    def key(self) -> tuple[str, int]:
        return self.header.name, self.header.task_id

    def look(self) -> None:
        state = self.files.state()
        self.state = state or self.state
        self.has_started = self.has_started or (self.state.is_decided and self.files.starts())
        was_called_off = self.state.is_decided and not self.has_started
        self.is_over = state is None or was_called_off or len(state.ended) == self.header.workers

    def statuses(self) -> dict[int, int | None]:
        """Of the workers that have ended."""
        self._statuses |= {index: self.files.exit_status(index) for index in self.state.ended - self._statuses.keys()}
        return self._statuses

    def breakdowns(self) -> dict[int, int]:
        """The statuses of workers that failed by themselves. A task's failure leaves its worker's status at 0."""
        return {index: status for index, status in self.statuses().items() if status and 0 < status < _KILLED}

    def call_off(self) -> bool:
        """Keeps all workers from starting. False if it is too late."""
        with contextlib.suppress(FileNotFoundError):
            self.files.decide(start=False)
        self.look()
        return self.is_over and not self.has_started

    def cancel(self) -> None:
        if not self.call_off():
            with contextlib.suppress(FileNotFoundError):
                self.files.cancel()

    def end_the_silent(self) -> list[int]:
        """To be called often. Returns the workers that it has just declared lost."""
        now, timeout_s = time.monotonic(), self.header.heartbeat_timeout
        if now < self._listen_at or self.is_over:
            return []
        self._listen_at = now + beat_interval_s(timeout_s)
        can_write = filesystem.can_write(self.files.path)  # which also drops a cached listing
        lost = []
        for index in self.state.arrived - self.state.ended:
            lease = self._leases.setdefault(index, Lease(timeout_s))
            lease.observe(self.files.heartbeat(index), now, can_write)
            if lease.expired and self.files.record_exit(index, None):
                lost.append(index)
        return lost


class Spool:
    """The entries of one kind of engine, whichever manager made them."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.by_id: dict[str, Entry] = {}
        self._copied: set[str] = set()  # with the setup: they are another's
        self._by_key: dict[tuple[str, int], list[Entry]] = {}

    def of(self, name: str, task_id: int) -> list[Entry]:
        """Usually one. The last attempt's workers may still be leaving when the next is booked."""
        return [one for one in self._by_key.get((name, task_id), ()) if not one.is_over]

    def find(self, entry_id: str) -> Entry | None:
        """By name, since a cached listing may lack it. The caller knows that it once existed."""
        if entry_id not in self.by_id:
            files = EntryFiles(f"{self.folder}/{entry_id}")
            header = files.header()
            if header is None:
                return None
            if files.is_copy(header):
                self._copied.add(entry_id)
                return None
            entry = Entry(files, header)
            entry.look()
            self.by_id[entry_id] = entry
            self._by_key.setdefault(entry.key, []).append(entry)
        return self.by_id[entry_id]

    def discover(self) -> None:
        for name in set(filesystem.listing(self.folder)) - self._copied:
            if not name.startswith("."):
                self.find(name)

    def forget(self, entry: Entry) -> None:
        del self.by_id[entry.files.id]
        self._by_key[entry.key].remove(entry)
        if not self._by_key[entry.key]:
            del self._by_key[entry.key]
