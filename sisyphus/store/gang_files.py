"""The folders in which the nodes of an attempt find each other, and in which its processes tell each other things."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sisyphus.base import filesystem, versioned_json
from sisyphus.base.process import ProcessId
from sisyphus.base.versioned_json import build
from sisyphus.store.records import Outcome
from sisyphus.store.task_files import TaskFiles

_ENTRY = "node."
_MASTER, _ROSTER, _END = "master", "roster", "end"

# Flags
DONE = "done"  # the script has said that its work is complete
ALERTED = "alerted"  # a process has learnt that it should stop, so exit 0 may only mean "saved"
WARNED = "warned"  # the time limit is near
CUT_SHORT = "cut_short"  # the ranks of a node have exited with 0, but not said done where they had to
PAUSING = "pausing"  # the script has reached the step at which it is to pause, and has learnt so
RESIZING = "resizing"  # the ranks should save and stop, to go on with another number of nodes

# States of a node
ENDING = "ending"  # each of its ranks has exited, or has said that it is done
IDLE = "idle"  # and those that are left do nothing
_SAID_DONE, _WARNINGS = "said_done", "warnings"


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
    request: int = 0  # the number of the JoinRequest that brought it; 0 in the allocation of the claim
    time: float = 0  # when it came
    lost: Sequence[str] = ()  # the nodes that a master has lost sight of, and no end has dropped yet
    is_warming: bool = False  # its standbys are still importing, so it is too early to stop the ranks for it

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
    time: float = 0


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


class Published(NamedTuple):
    """Of one generation."""

    roster: Roster | None
    end: End | None
    requests: frozenset[str]  # WARNED and RESIZING, where some node has raised them


class RegistryFiles:
    """A name is opened only when it is known to exist, so that no "not found" is ever cached."""

    def __init__(self, task: TaskFiles, number: int) -> None:
        self._task = task
        self._number = number
        self._nodes = task.nodes_folder(number)

    def node_ids(self) -> list[str]:
        return _ids_in(self._nodes)

    def entry(self, node_id: str) -> NodeEntry | None:
        return versioned_json.read(f"{self._nodes}/{_ENTRY}{node_id}", NodeEntry.parse)

    def entries(self) -> list[NodeEntry]:
        # The workers of releases without spares keep theirs in the folder of their only generation.
        folder = self._nodes if self.node_ids() else self._folder(0)
        found = (versioned_json.read(f"{folder}/{_ENTRY}{node_id}", NodeEntry.parse) for node_id in _ids_in(folder))
        return [entry for entry in found if entry is not None]

    def published(self, generation: int, known: Roster | None) -> Published:
        folder = self._folder(generation)
        names = filesystem.listing(folder)
        roster = known or (versioned_json.read_flat(f"{folder}/{_ROSTER}", Roster) if _ROSTER in names else None)
        end = versioned_json.read(f"{folder}/{_END}", End.parse) if roster and _END in names else None
        return Published(roster, end, names & {WARNED, RESIZING})

    def latest(self) -> tuple[Roster | None, End | None]:
        """For an onlooker: the roster of the generation that is running, and the end of the last that is not."""
        prefix = os.path.basename(self._folder(0)).removesuffix("0")
        names = (name for name in filesystem.listing(self._task.records_folder) if name.startswith(prefix))
        number = max((int(name.removeprefix(prefix)) for name in names), default=0)
        roster, end, _ = self.published(number, None)
        if end is not None:
            return None, end
        return roster if roster and roster.ids else None, self.published(number - 1, None).end if number else None

    def usable_sizes(self, sizes: Sequence[int]) -> Sequence[int]:
        return self._task.usable_among(sizes)

    def register(self, entry: NodeEntry) -> None:
        filesystem.make_subfolder(self._nodes)
        self.write_entry(entry)

    def write_entry(self, entry: NodeEntry) -> None:
        filesystem.write_atomically(f"{self._nodes}/{_ENTRY}{entry.id}", versioned_json.encode(entry))

    def enter(self, generation: int) -> None:
        filesystem.make_subfolder(self._folder(generation))

    def elect(self, generation: int, candidate: NodeEntry | None) -> str | None:
        """The id of the first candidate."""
        folder = self._folder(generation)
        if _MASTER not in filesystem.listing(folder):
            if candidate is None:
                return None
            if self._publish(generation, _MASTER, candidate):
                return candidate.id
        master = versioned_json.read(f"{folder}/{_MASTER}", NodeEntry.parse)
        return None if master is None else master.id

    def publish_roster(self, generation: int, roster: Roster) -> bool:
        return self._publish(generation, _ROSTER, roster)

    def publish_end(self, generation: int, end: End) -> bool:
        return self._publish(generation, _END, end)

    def publish_resizing(self, generation: int) -> bool:
        return self._publish(generation, RESIZING, {})

    def _publish(self, generation: int, name: str, record: Any) -> bool:
        return filesystem.publish(f"{self._folder(generation)}/{name}", versioned_json.encode(record))

    def _folder(self, generation: int) -> str:
        return self._task.registry_folder(self._number, generation)


def _ids_in(folder: str) -> list[str]:
    return sorted(name.removeprefix(_ENTRY) for name in filesystem.listing(folder) if name.startswith(_ENTRY))


class GenerationFiles:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def raise_flag(self, flag: str) -> None:
        filesystem.make_folder(self._folder)
        filesystem.touch(f"{self._folder}/{flag}")

    def flags(self) -> frozenset[str]:
        return filesystem.listing(self._folder) & {DONE, ALERTED, WARNED, CUT_SHORT, PAUSING, RESIZING}

    def set(self, name: str, value: Any) -> None:
        """`value` is anything that JSON can hold."""
        json.dumps(value)  # a record would turn anything else into text
        filesystem.make_folder(self._folder)
        filesystem.write_atomically(
            f"{self._folder}/{_file(name)}", versioned_json.encode({"name": name, "value": value})
        )

    def get(self, name: str, default: Any = None) -> Any:
        if _file(name) not in filesystem.listing(self._folder):
            return default
        record = versioned_json.read(f"{self._folder}/{_file(name)}", dict)
        return default if record is None else record["value"]

    def say_done(self, env: Mapping[str, str]) -> None:
        """A process is known by its variables, which pass through any wrapper or container."""
        self.raise_flag(_said_done(env))

    def has_said_done(self, env: Mapping[str, str]) -> bool:
        return _said_done(env) in filesystem.listing(self._folder)

    def count_done(self) -> int:
        return len(self._named(_SAID_DONE))

    def set_state(self, node_rank: int, state: str, holds: bool) -> None:
        if holds:
            self.raise_flag(f"{state}.{node_rank}")
        else:
            filesystem.remove(f"{self._folder}/{state}.{node_rank}")

    def count_nodes(self, state: str) -> int:
        filesystem.refresh(self._folder)
        return len(self._named(state))

    def warn(self, node_rank: int, text: str) -> None:
        filesystem.append_line(f"{self._folder}/{_WARNINGS}.{node_rank}", text)

    def warnings(self) -> list[str]:
        texts = (filesystem.tail(f"{self._folder}/{name}", 0) for name in self._named(_WARNINGS))
        return [line for text in texts for line in text.splitlines()]

    def _named(self, kind: str) -> list[str]:
        return sorted(name for name in filesystem.listing(self._folder) if name.startswith(f"{kind}."))


def _said_done(env: Mapping[str, str]) -> str:
    """With the world's size, so that the ranks of a launcher inside a rank do not speak for ours."""
    return ".".join([_SAID_DONE, *(env.get(name, "") for name in ("UPHILL_GROUP", "RANK", "WORLD_SIZE"))])


def _file(name: str) -> str:
    return f"name.{hashlib.sha256(name.encode(errors='backslashreplace')).hexdigest()[:32]}"
