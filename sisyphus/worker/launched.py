"""The supervisor's end of the ranks that a launcher starts. `rank_shim.py` is the other."""

import contextlib
import signal
import socket
from collections.abc import Iterator
from dataclasses import dataclass

from sisyphus.base.process import ProcessId
from sisyphus.worker import rank_shim
from sisyphus.worker.channel import Channel, Message


@dataclass
class _Shim:
    channel: Channel
    rank: int | None = None
    process: ProcessId | None = None  # the rank's
    has_ended: bool = False


class LaunchedRanks:
    def __init__(self, meeting: str, node_rank: int, orders: dict[int, Message]) -> None:
        self.unstarted = dict(orders)
        self._shims: list[_Shim] = []
        self._door = socket.socket(socket.AF_UNIX)
        self._door.bind(rank_shim.address(meeting, node_rank))
        self._door.listen(socket.SOMAXCONN)
        self._door.setblocking(False)

    def sources(self) -> list[int]:
        channels = [shim.channel.fileno() for shim in self._shims if shim.channel.is_open]
        return [descriptor for descriptor in (self._door.fileno(), *channels) if descriptor >= 0]

    def pids(self) -> dict[int | None, int]:
        """Of those that are running, by rank."""
        return {shim.rank: shim.process.pid for shim in self._shims if shim.process is not None and not shim.has_ended}

    def ended(self, adopted: dict[int, int]) -> Iterator[tuple[int, int]]:
        """Ranks and their statuses. `adopted` has those of processes that outlived their shims, by pid."""
        self._let_in()
        for shim in self._shims:
            status = self._listen_to(shim)
            if status is None and not shim.channel.is_open and not (shim.process and shim.process.is_alive()):
                # Without word of it, whatever ended the shim is taken to have interrupted the rank.
                status = adopted.get(shim.process.pid if shim.process else 0, -signal.SIGTERM)
            if status is not None and shim.rank is not None and not shim.has_ended:
                shim.has_ended = True
                yield shim.rank, status

    def _let_in(self) -> None:
        with contextlib.suppress(OSError):  # until none is waiting
            while True:
                connection = self._door.accept()[0]
                if rank_shim.is_own_user(connection):
                    self._shims.append(_Shim(Channel(connection)))
                else:
                    connection.close()

    def _listen_to(self, shim: _Shim) -> int | None:
        status = None
        for message in shim.channel.receive():
            if message.get("rank") in self.unstarted:
                shim.rank = message["rank"]
                with contextlib.suppress(ConnectionError):
                    shim.channel.send(self.unstarted.pop(message["rank"]))
            elif "pid" in message:
                shim.process = ProcessId.of(message["pid"])
            elif "status" in message:
                status = message["status"]
            else:
                shim.channel.close()
        return status

    def close(self) -> None:
        self._door.close()
        for shim in self._shims:
            shim.channel.close()
