"""What the processes and nodes of a generation note on its board about their last moments."""

from collections.abc import Mapping

from sisyphus.store import _files
from sisyphus.store._board import Board

# States of a node
ENDING = "ending"  # each of its ranks has exited, or has said that it is done
IDLE = "idle"  # and those that are left do nothing

_SAID_DONE, _WARNINGS = "said_done", "warnings"


class TeardownFiles:
    def __init__(self, board: str) -> None:
        self._folder = board

    def say_done(self, env: Mapping[str, str]) -> None:
        """A process is known by its variables, which pass through any wrapper or container."""
        Board(self._folder).raise_flag(_said_done(env))

    def has_said_done(self, env: Mapping[str, str]) -> bool:
        return _said_done(env) in _files.listing(self._folder)

    def count_done(self) -> int:
        return len(self._named(_SAID_DONE))

    def set_state(self, node_rank: int, state: str, holds: bool) -> None:
        if holds:
            Board(self._folder).raise_flag(f"{state}.{node_rank}")
        else:
            _files.remove(f"{self._folder}/{state}.{node_rank}")

    def count_nodes(self, state: str) -> int:
        _files.refresh(self._folder)
        return len(self._named(state))

    def warn(self, node_rank: int, text: str) -> None:
        _files.append_line(f"{self._folder}/{_WARNINGS}.{node_rank}", text)

    def warnings(self) -> list[str]:
        return [
            line for name in self._named(_WARNINGS) for line in _files.tail(f"{self._folder}/{name}", 0).splitlines()
        ]

    def _named(self, kind: str) -> list[str]:
        return sorted(name for name in _files.listing(self._folder) if name.startswith(f"{kind}."))


def _said_done(env: Mapping[str, str]) -> str:
    """With the world's size, so that the ranks of a launcher inside a rank do not speak for ours."""
    return ".".join([_SAID_DONE, *(env.get(name, "") for name in ("UPHILL_GROUP", "RANK", "WORLD_SIZE"))])
