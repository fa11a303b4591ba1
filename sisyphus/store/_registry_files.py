"""The folder in which the nodes of one generation find each other."""

from typing import Any, NamedTuple

from sisyphus._process import ProcessId
from sisyphus.store import _files, _records
from sisyphus.store._records import Outcome, build

_ENTRY = "node."
_MASTER, _ROSTER, _END = "master", "roster", "end"


class NodeEntry(NamedTuple):
    id: str
    process: ProcessId
    addresses: list[str]  # with prefix length, best first
    gpus: str
    beat: int = 0
    succeeded: bool = False
    stopped: bool = False  # none of its processes is left

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "NodeEntry":
        return build(cls, data | {"process": ProcessId(**data["process"])})


class Roster(NamedTuple):
    ids: list[str]  # by node rank; the master is first
    hosts: list[str]
    master_addr: str
    master_port: int

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "Roster":
        return build(cls, data)


class RegistryView:
    """What one listing showed. Only listed names are opened, so no "not found" is ever cached."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._names = _files.listing(folder)

    def node_ids(self) -> list[str]:
        return sorted(name.removeprefix(_ENTRY) for name in self._names if name.startswith(_ENTRY))

    def entry(self, node_id: str) -> NodeEntry | None:
        return self._entry(_ENTRY + node_id)

    def entries(self) -> list[NodeEntry]:
        return [entry for entry in map(self.entry, self.node_ids()) if entry is not None]

    def master(self) -> NodeEntry | None:
        """As it was when elected. Its heartbeat is in its own entry."""
        return self._entry(_MASTER)

    def roster(self) -> Roster | None:
        return _records.read(f"{self._folder}/{_ROSTER}", Roster.parse) if _ROSTER in self._names else None

    def end(self) -> Outcome | None:
        return _records.read(f"{self._folder}/{_END}", Outcome.parse) if _END in self._names else None

    def _entry(self, name: str) -> NodeEntry | None:
        return _records.read(f"{self._folder}/{name}", NodeEntry.parse) if name in self._names else None


class RegistryFiles:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def create(self) -> None:
        _files.make_folder(self._folder)

    def view(self) -> RegistryView:
        return RegistryView(self._folder)

    def write_entry(self, entry: NodeEntry) -> None:
        _files.write_atomically(f"{self._folder}/{_ENTRY}{entry.id}", _records.encode(entry))

    def run_for_master(self, entry: NodeEntry) -> bool:
        return self._publish(_MASTER, entry)

    def publish_roster(self, roster: Roster) -> bool:
        return self._publish(_ROSTER, roster)

    def publish_end(self, outcome: Outcome) -> bool:
        return self._publish(_END, outcome)

    def _publish(self, name: str, record: Any) -> bool:
        return _files.publish(f"{self._folder}/{name}", _records.encode(record))
