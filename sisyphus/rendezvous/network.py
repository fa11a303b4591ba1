"""All that a node does on the network: it holds ports as a master, and otherwise checks that it reaches one."""

import contextlib
import socket
from collections.abc import Sequence

from sisyphus.rendezvous.addresses import own_addresses, reserve_port

_WAIT_FOR_OTHER_ROUTES_S = 0.1


class Network:
    """Nothing here blocks. A master's beacon answers with its id, so that no stranger is taken for it."""

    def __init__(self, allowed_ports: range | None) -> None:
        self.addresses = own_addresses()
        self._allowed_ports = allowed_ports
        self._held: socket.socket | None = None
        self._beacon: socket.socket | None = None
        self._own_token = self._token = b""
        self._calls: dict[str, socket.socket] = {}
        self._reached: list[str] = []
        self._deadline = 0.0

    def fresh_port(self) -> int:
        """For a generation's rank 0."""
        before, self._held = self._held, reserve_port(self._allowed_ports)
        if before is not None:
            before.close()
        return int(self._held.getsockname()[1])

    def open_beacon(self, master_id: str) -> int:
        self._own_token = master_id.encode()
        self._beacon = reserve_port(self._allowed_ports)
        self._beacon.setblocking(False)
        self._beacon.listen(socket.SOMAXCONN)
        return int(self._beacon.getsockname()[1])

    def answer_calls(self) -> None:
        with contextlib.suppress(OSError):  # until none is waiting
            while self._beacon is not None:
                with self._beacon.accept()[0] as caller:
                    caller.send(self._own_token, socket.MSG_DONTWAIT)

    def start_probe(self, master_id: str, addresses: Sequence[str], port: int, deadline: float) -> None:
        self.hang_up()
        self._token, self._reached, self._deadline = master_id.encode(), [], deadline
        for address in addresses:
            call = self._calls[address] = socket.socket(socket.AF_INET, socket.SOCK_STREAM)
            call.setblocking(False)
            call.connect_ex((address, port))

    def probe_result(self, now: float) -> list[str] | None:
        """The addresses at which the master answered, once the probe is over."""
        for address, call in list(self._calls.items()):
            try:
                answer = call.recv(len(self._token))
            except BlockingIOError:
                continue
            except OSError:
                answer = b""
            self._calls.pop(address).close()
            if answer == self._token:
                self._reached.append(address)
                self._deadline = min(self._deadline, now + _WAIT_FOR_OTHER_ROUTES_S)
        if self._calls and now < self._deadline:
            return None
        self.hang_up()
        return sorted(self._reached)

    def sources(self) -> list[int]:
        return [one.fileno() for one in (self._beacon, *self._calls.values()) if one is not None]

    def close(self) -> None:
        self.hang_up()
        for one in (self._held, self._beacon):
            if one is not None:
                one.close()
        self._held = self._beacon = None

    def hang_up(self) -> None:
        while self._calls:
            self._calls.popitem()[1].close()
