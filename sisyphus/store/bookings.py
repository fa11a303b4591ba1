"""Submissions to engines without a queue that we could ask: one folder each, for as long as its workers live."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from sisyphus.base.process import ProcessId
from sisyphus.store import copies, filesystem, records
from sisyphus.store.job_folder import work_dir_path
from sisyphus.store.records import Heartbeat, Origin, build
from sisyphus.store.task_files import PRIVATE


class Place(NamedTuple):
    host: str
    slots: Sequence[int]


class Booking(NamedTuple):
    owner: ProcessId
    name: str
    task_id: int
    workers: int  # spares included
    spares: int
    places: Sequence[Place]  # one for each worker, unless a scheduler chooses
    heartbeat_timeout: float
    origin: Origin | None = None  # the folder of all bookings, which outlives this one
    cluster: str | None = None

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "Booking":
        places = [build(Place, place) for place in data["places"]]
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


class BookingState(NamedTuple):
    """Workers are known by their index."""

    arrived: frozenset[int] = frozenset()
    ended: frozenset[int] = frozenset()
    is_decided: bool = False
    is_cancelled: bool = False


def bookings_folder(kind: str) -> str:
    return os.path.join(work_dir_path(), PRIVATE, kind)


def booking_ids(folder: str) -> set[str]:
    return {name for name in filesystem.listing(folder) if not name.startswith(".")}


class BookingFiles:
    def __init__(self, path: str) -> None:
        self.path = path
        self.id = os.path.basename(path)

    @classmethod
    def create(cls, folder: str, booking: Booking, call: WorkerCall, private: bool) -> "BookingFiles":
        """It appears whole. `private` hides the call from other users, since variables may hold secrets."""
        files = cls(os.path.join(folder, os.urandom(8).hex()))
        draft = filesystem.draft_name(files.path)
        filesystem.make_folder(draft)
        booking = booking._replace(origin=copies.origin_of(folder))
        try:
            for name, record, mode in (("booking", booking, 0o666), ("call", call, 0o600 if private else 0o666)):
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

    def booking(self) -> Booking | None:
        with records.passing_over_newer():
            return records.read(f"{self.path}/booking", Booking.parse)
        return None

    def call(self) -> WorkerCall | None:
        return records.read(f"{self.path}/call", lambda data: build(WorkerCall, data))

    def call_if_readable(self) -> WorkerCall | None:
        """A colleague's is private."""
        with contextlib.suppress(PermissionError):
            return self.call()
        return None

    def is_copy(self, booking: Booking) -> bool:
        folder, origin = os.path.dirname(self.path), booking.origin
        if origin is None and (call := self.call_if_readable()) is not None:
            origin = copies.origin_in(call.cwd, folder)
        return origin is not None and copies.is_copy(folder, origin)

    def state(self) -> BookingState | None:
        """None once the booking is removed."""
        names = filesystem.listing(self.path)
        if "booking" not in names:
            return None

        def indices(kind: str) -> frozenset[int]:
            return frozenset(int(name.removeprefix(kind)) for name in names if name.startswith(kind))

        return BookingState(indices("arrival."), indices("exit."), "gate" in names, "cancel" in names)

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


def output_prefix(logpath: str, task_name: str, task_id: int) -> str:
    return os.path.join(logpath, f"{task_name}.{task_id}")


def output_file(prefix: str, host: str) -> str:
    """One for each host, because NFS cannot append from several. A dotted number would pass for a task id."""
    return f"{prefix}.on-{host.replace('.', '_')}"
