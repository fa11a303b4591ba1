"""What the processes of one generation tell each other and their supervisors, on any node."""

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

from sisyphus.store import filesystem, records

# Flags
DONE = "done"  # the script has said that its work is complete
ALERTED = "alerted"  # a process has learnt that it should stop, so exit 0 may only mean "saved"
WARNED = "warned"  # the time limit is near
CUT_SHORT = "cut_short"  # the ranks of a node have exited with 0, but not said done where they had to

# States of a node
ENDING = "ending"  # each of its ranks has exited, or has said that it is done
IDLE = "idle"  # and those that are left do nothing
_SAID_DONE, _WARNINGS = "said_done", "warnings"


class Board:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def raise_flag(self, flag: str) -> None:
        filesystem.make_folder(self._folder)
        filesystem.touch(f"{self._folder}/{flag}")

    def flags(self) -> frozenset[str]:
        return filesystem.listing(self._folder) & {DONE, ALERTED, WARNED, CUT_SHORT}

    def settled_flags(self, done_file: str | None) -> frozenset[str]:
        """Past this host's cache. A done_file that exists counts as DONE."""
        filesystem.refresh(self._folder)
        if done_file is not None:
            filesystem.refresh(os.path.dirname(done_file))
        return self.flags() | ({DONE} if done_file is not None and filesystem.is_visible(done_file) else frozenset())

    def set(self, name: str, value: Any) -> None:
        """`value` is anything that JSON can hold."""
        json.dumps(value)  # a record would turn anything else into text
        filesystem.make_folder(self._folder)
        filesystem.write_atomically(f"{self._folder}/{_file(name)}", records.encode({"name": name, "value": value}))

    def get(self, name: str, default: Any = None) -> Any:
        if _file(name) not in filesystem.listing(self._folder):
            return default
        record = records.read(f"{self._folder}/{_file(name)}", dict)
        return default if record is None else record["value"]


def _file(name: str) -> str:
    return f"name.{hashlib.sha256(name.encode(errors='backslashreplace')).hexdigest()[:32]}"


class TeardownFiles:
    def __init__(self, board: str) -> None:
        self._folder = board

    def say_done(self, env: Mapping[str, str]) -> None:
        """A process is known by its variables, which pass through any wrapper or container."""
        Board(self._folder).raise_flag(_said_done(env))

    def has_said_done(self, env: Mapping[str, str]) -> bool:
        return _said_done(env) in filesystem.listing(self._folder)

    def count_done(self) -> int:
        return len(self._named(_SAID_DONE))

    def set_state(self, node_rank: int, state: str, holds: bool) -> None:
        if holds:
            Board(self._folder).raise_flag(f"{state}.{node_rank}")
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
