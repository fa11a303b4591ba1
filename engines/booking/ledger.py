"""Follows bookings by their files, whichever manager made them, and finds the hosts that have fallen silent."""

import contextlib
import time

from sisyphus.attempts.lease import Lease, beat_interval_s
from sisyphus.store import filesystem
from sisyphus.store.bookings import Booking, BookingFiles, BookingState, booking_ids

_KILLED = 128  # a shell adds the signal's number to it


class Followed:
    """One booking, as last seen."""

    def __init__(self, files: BookingFiles, booking: Booking) -> None:
        self.files = files
        self.booking = booking
        self.state = BookingState()
        self.has_started = False
        self.is_over = False
        self.seen_since = time.monotonic()
        self._statuses: dict[int, int | None] = {}
        self._leases: dict[int, Lease] = {}
        self._listen_at = 0.0

    @property
    def key(self) -> tuple[str, int]:
        return self.booking.name, self.booking.task_id

    def look(self) -> None:
        state = self.files.state()
        self.state = state or self.state
        self.has_started = self.has_started or (self.state.is_decided and self.files.starts())
        was_called_off = self.state.is_decided and not self.has_started
        self.is_over = state is None or was_called_off or len(state.ended) == self.booking.workers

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
        now, timeout_s = time.monotonic(), self.booking.heartbeat_timeout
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


class Ledger:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.by_id: dict[str, Followed] = {}
        self._copied: set[str] = set()  # with the setup: they are another's
        self._by_key: dict[tuple[str, int], list[Followed]] = {}

    def of(self, name: str, task_id: int) -> list[Followed]:
        """Usually one. The last attempt's workers may still be leaving when the next is booked."""
        return [one for one in self._by_key.get((name, task_id), ()) if not one.is_over]

    def find(self, booking_id: str) -> Followed | None:
        """By name, since a cached listing may lack it. The caller knows that it once existed."""
        if booking_id not in self.by_id:
            files = BookingFiles(f"{self.folder}/{booking_id}")
            booking = files.booking()
            if booking is None:
                return None
            if files.is_copy(booking):
                self._copied.add(booking_id)
                return None
            followed = Followed(files, booking)
            followed.look()
            self.by_id[booking_id] = followed
            self._by_key.setdefault(followed.key, []).append(followed)
        return self.by_id[booking_id]

    def discover(self) -> list[Followed]:
        """Returns the new ones."""
        return list(filter(None, map(self.find, booking_ids(self.folder) - self.by_id.keys() - self._copied)))

    def forget(self, followed: Followed) -> None:
        del self.by_id[followed.files.id]
        self._by_key[followed.key].remove(followed)
        if not self._by_key[followed.key]:
            del self._by_key[followed.key]
