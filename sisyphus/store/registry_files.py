"""The folders in which the nodes of an attempt find each other: one for their entries, and one for each generation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sisyphus.base.process import ProcessId
from sisyphus.store import filesystem, records
from sisyphus.store.records import Outcome, build
from sisyphus.store.task_files import TaskFiles

_ENTRY = "node."
_MASTER, _ROSTER, _END = "master", "roster", "end"


class NodeEntry(NamedTuple):
    id: str
    process: ProcessId
    addresses: list[str]  # with prefix length
    gpus: str
    beat: int = 0
    name: str = ""  # as the scheduler knows its host
    succeeded_in: int = -1  # a generation
    stopped_in: int = -1  # of this generation, no process is left on the node
    left: bool = False
    beacon: int = 0  # the port at which a master shows that it can be reached
    probed: str = ""  # the master that `reached` is about
    reached: Sequence[str] = ()

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "NodeEntry":
        return build(cls, data | {"process": ProcessId(**data["process"])})


class Roster(NamedTuple):
    """An empty one keeps a generation from ever starting."""

    ids: Sequence[str] = ()  # by node rank; the master is first
    hosts: Sequence[str] = ()
    master_addr: str = ""
    master_port: int = 0
    names: Sequence[str] = ()


class End(NamedTuple):
    """The lists carry on those of earlier generations."""

    outcome: Outcome
    dropped: Sequence[str] = ()  # nodes that take no further part
    silent: Sequence[str] = ()  # those of them whose word nobody waits for
    obstacle: Outcome | None = None  # why no further generation can start
    master: str | None = None  # of the next generation; without one, that elects its own

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "End":
        return build(cls, data | {key: Outcome.parse(data[key]) for key in ("outcome", "obstacle") if data[key]})


class RegistryFiles:
    """A name is opened only when it is known to exist, so that no "not found" is ever cached."""

    def __init__(self, task: TaskFiles, number: int) -> None:
        self._task = task
        self._number = number
        self._nodes = task.nodes_folder(number)

    def node_ids(self) -> list[str]:
        return _ids_in(self._nodes)

    def entry(self, node_id: str) -> NodeEntry | None:
        return records.read(f"{self._nodes}/{_ENTRY}{node_id}", NodeEntry.parse)

    def entries(self) -> list[NodeEntry]:
        # The workers of releases without spares keep theirs in the folder of their only generation.
        folder = self._nodes if self.node_ids() else self._folder(0)
        found = (records.read(f"{folder}/{_ENTRY}{node_id}", NodeEntry.parse) for node_id in _ids_in(folder))
        return [entry for entry in found if entry is not None]

    def published(self, generation: int, known: Roster | None) -> tuple[Roster | None, End | None]:
        folder = self._folder(generation)
        names = filesystem.listing(folder)
        roster = known or (records.read_flat(f"{folder}/{_ROSTER}", Roster) if _ROSTER in names else None)
        return roster, records.read(f"{folder}/{_END}", End.parse) if roster and _END in names else None

    def register(self, entry: NodeEntry) -> None:
        filesystem.make_subfolder(self._nodes)
        self.write_entry(entry)

    def write_entry(self, entry: NodeEntry) -> None:
        filesystem.write_atomically(f"{self._nodes}/{_ENTRY}{entry.id}", records.encode(entry))

    def enter(self, generation: int) -> None:
        filesystem.make_subfolder(self._folder(generation))

    def elect(self, generation: int, candidate: NodeEntry) -> str | None:
        """The id of the first candidate."""
        folder = self._folder(generation)
        if _MASTER not in filesystem.listing(folder) and self._publish(generation, _MASTER, candidate):
            return candidate.id
        master = records.read(f"{folder}/{_MASTER}", NodeEntry.parse)
        return None if master is None else master.id

    def publish_roster(self, generation: int, roster: Roster) -> bool:
        return self._publish(generation, _ROSTER, roster)

    def publish_end(self, generation: int, end: End) -> bool:
        return self._publish(generation, _END, end)

    def _publish(self, generation: int, name: str, record: Any) -> bool:
        return filesystem.publish(f"{self._folder(generation)}/{name}", records.encode(record))

    def _folder(self, generation: int) -> str:
        return self._task.registry_folder(self._number, generation)


def _ids_in(folder: str) -> list[str]:
    return sorted(name.removeprefix(_ENTRY) for name in filesystem.listing(folder) if name.startswith(_ENTRY))
