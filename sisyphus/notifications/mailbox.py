"""The events of one receiver, in the work directory. One sender at a time has the turn to deliver them."""

import functools
import hashlib
from typing import Any, NamedTuple

from sisyphus import global_settings as gs
from sisyphus.base import filesystem, versioned_json
from sisyphus.base.process import ProcessId
from sisyphus.base.settings_files import private_folder
from sisyphus.notifications.events import Event

LONGEST_TURN_S = 90  # a sender ends itself then

_CLOCK_SLACK_S = 30
_HASH_ROUNDS = 50_000  # the folder's name must be no help in guessing a password


class _Presence(NamedTuple):
    process: ProcessId | None

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "_Presence":
        return cls(data["process"] and ProcessId(**data["process"]))


@functools.cache
def folder_for(url: str) -> str:
    return private_folder(
        f"notifications/{hashlib.pbkdf2_hmac('sha256', url.encode(), b'uphill', _HASH_ROUNDS, 6).hex()}"
    )


class Mailbox:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._due, self._sent, self._turns = f"{folder}/due", f"{folder}/sent", f"{folder}/turns"
        self._manager = f"{folder}/manager"

    # Events

    def keys(self) -> frozenset[str]:
        """Of all that it has ever held."""
        return self.due_keys() | filesystem.listing(self._sent)

    def due_keys(self) -> frozenset[str]:
        return frozenset(name for name in filesystem.listing(self._due) if not filesystem.is_draft(name))

    def put(self, event: Event) -> None:
        """It replaces a less complete telling. One that has been sent meanwhile is dropped by `due`."""
        filesystem.make_folder(self._due)
        filesystem.write_atomically(f"{self._due}/{event.key}", versioned_json.encode(event))

    def due(self) -> list[Event]:
        """For the sender that has the turn."""
        for folder in (self._due, self._sent):
            filesystem.make_folder(folder)
            filesystem.refresh(folder)
        events, sent = [], filesystem.listing(self._sent)
        for key in self.due_keys():
            if key not in sent and (event := versioned_json.read_flat(f"{self._due}/{key}", Event)):
                events.append(event)
            else:
                filesystem.remove(f"{self._due}/{key}")
        return events

    def mark_sent(self, events: list[Event]) -> None:
        for event in events:
            filesystem.touch(f"{self._sent}/{event.key}")
        for event in events:
            filesystem.remove(f"{self._due}/{event.key}")

    # Turns are numbered, and each is published by link(). One without a process says that the last is over.

    def take_turn(self) -> int | None:
        """None while another sender has it. That of a dead sender passes on."""
        number = self._last_turn()
        if number and _is_present(f"{self._turns}/{number}", LONGEST_TURN_S + _CLOCK_SLACK_S):
            return None
        is_ours = self._publish_turn(number + 1, ProcessId.own())
        # The name may have been free only because it is old enough to be removed.
        return number + 1 if is_ours and self._last_turn() == number + 1 else None

    def end_turn(self, number: int) -> None:
        self._publish_turn(number + 1, None)
        for name in filesystem.listing(self._turns):
            if name.isdecimal() and int(name) < number:
                filesystem.remove(f"{self._turns}/{name}")

    def _last_turn(self) -> int:
        filesystem.make_folder(self._turns)
        filesystem.refresh(self._turns)
        return max((int(name) for name in filesystem.listing(self._turns) if name.isdecimal()), default=0)

    def _publish_turn(self, number: int, process: ProcessId | None) -> bool:
        return filesystem.publish(f"{self._turns}/{number}", versioned_json.encode(_Presence(process)))

    # Workers leave the sending to a manager that has this receiver, since it sees the whole burst.

    def attend(self) -> None:
        """At each heartbeat."""
        filesystem.make_folder(self.folder)
        filesystem.write_atomically(self._manager, versioned_json.encode(_Presence(ProcessId.own())))

    def leave(self) -> None:
        filesystem.remove(self._manager)

    def is_attended(self) -> bool:
        filesystem.refresh(self.folder)
        return filesystem.is_visible(self._manager) and _is_present(self._manager, gs.HEARTBEAT_TIMEOUT)


def _is_present(file: str, longest_s: float) -> bool:
    """On another host, only the file's age can tell."""
    record = versioned_json.read(file, _Presence.parse)
    if record is None or record.process is None:
        return False
    return record.process.is_alive() is not False and filesystem.age_s(file) < longest_s
