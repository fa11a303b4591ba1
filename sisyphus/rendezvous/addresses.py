"""Addresses, interfaces and ports, found without DNS, and the check that a node reaches its master."""

import contextlib
import ipaddress
import random
import socket
from collections.abc import Sequence

from sisyphus.base.process import host_name

LOOPBACK = "127.0.0.1"
_WAIT_FOR_OTHER_ROUTES_S = 0.1


class NoFreePort(Exception):
    pass


def _interfaces() -> list[tuple[str, ipaddress.IPv4Interface]]:
    import psutil

    return [
        (name, ipaddress.IPv4Interface(f"{address.address}/{address.netmask or 32}"))
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family == socket.AF_INET
    ]


def _speeds() -> dict[ipaddress.IPv4Interface, tuple[bool, int]]:
    """InfiniBand first, known by its name as NCCL knows it. Then megabits a second, or 0 if the driver tells none."""
    import psutil

    megabits = {name: status.speed for name, status in psutil.net_if_stats().items()}
    return {address: (name.startswith("ib"), megabits.get(name, 0)) for name, address in _interfaces()}


def own_addresses() -> list[str]:
    """This host's addresses with their prefix lengths, without loopback and interfaces that are down."""
    import psutil

    down = {name for name, status in psutil.net_if_stats().items() if not status.isup}
    return [str(address) for name, address in _interfaces() if name not in down and not address.is_loopback]


def candidates(master: Sequence[str], own: Sequence[str]) -> list[str]:
    """The addresses at which this host may find the master."""
    theirs = [str(ipaddress.IPv4Interface(address).ip) for address in master]
    if set(master) == set(own):  # probably this machine, though a container may give it another name
        return [LOOPBACK, *theirs]
    # An address that this host has too belongs to a private bridge, such as Docker's.
    taken = {str(ipaddress.IPv4Interface(address).ip) for address in own}
    return [address for address in theirs if address not in taken]


def master_address(own: Sequence[str], others: Sequence[tuple[Sequence[str], Sequence[str]]]) -> str:
    """The master's address that the most others have reached. They are given by their addresses and by those.

    Its network will carry the training's traffic, so of equals the fastest wins.
    """
    speeds = _speeds()
    hosts = [[ipaddress.IPv4Interface(address).ip for address in addresses] for addresses, _ in others]

    def merit(mine: ipaddress.IPv4Interface) -> tuple[int, bool, bool, int, tuple[bool, int]]:
        reached_by = sum(str(mine.ip) in reached for _, reached in others)
        neighbours = sum(any(address in mine.network for address in host) for host in hosts)
        # Link-local addresses all seem to share a network, but usually lead only to the host's service processor.
        return reached_by, mine.is_loopback, not mine.is_link_local, neighbours, speeds.get(mine, (False, 0))

    return str(max(map(ipaddress.IPv4Interface, [LOOPBACK, *own]), key=merit).ip)


def own_address_towards(address: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))  # only looks up the route; nothing is sent
        return str(probe.getsockname()[0])


def interface_towards(address: str) -> str | None:
    """The name of the interface through which this host reaches `address`."""
    if address == LOOPBACK:  # as for every task on one node, which should not pay for a listing
        return socket.if_indextoname(1)
    try:
        source = own_address_towards(address)
    except OSError:
        return None
    return next((name for name, own in _interfaces() if str(own.ip) == source), None)


def reserve_port(allowed: range | None = None) -> socket.socket:
    """While this socket is open, rank 0 can listen on its port, and the kernel hands that port to nobody else."""
    ports = [0] if allowed is None else random.SystemRandom().sample(allowed, len(allowed))
    holder = socket.socket(socket.AF_INET, socket.SOCK_STREAM)
    for port in ports:
        with contextlib.suppress(OSError):
            holder.bind(("", port))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # only now, or two masters could share a port
            return holder
    holder.close()
    raise NoFreePort(f"no port of MASTER_PORT_RANGE is free on {host_name()}. Widen that range in settings.py")


class Network:
    """All that a node does on the network: it holds ports as a master, and otherwise checks that it reaches one.

    Nothing here blocks. A master's beacon answers with its id, so that no stranger is taken for it.
    """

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
