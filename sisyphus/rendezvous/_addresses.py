"""Addresses, interfaces and ports, found without DNS."""

import ipaddress
import socket
from collections.abc import Sequence

import psutil

LOOPBACK = "127.0.0.1"


def _interfaces() -> list[tuple[str, ipaddress.IPv4Interface]]:
    return [
        (name, ipaddress.IPv4Interface(f"{address.address}/{address.netmask or 32}"))
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family == socket.AF_INET
    ]


def own_addresses() -> list[str]:
    """This host's addresses with their prefix lengths, without loopback and interfaces that are down."""
    down = {name for name, status in psutil.net_if_stats().items() if not status.isup}
    return [str(address) for name, address in _interfaces() if name not in down and not address.is_loopback]


def master_address(own: Sequence[str], other_hosts: Sequence[Sequence[str]]) -> str:
    """The master's address that the most other hosts share a network with."""
    # With all the same addresses it is this machine, though a container may give it another name.
    theirs = [[ipaddress.IPv4Interface(address) for address in host] for host in other_hosts if set(host) != set(own)]
    # An address that another host has too belongs to a private bridge, such as Docker's.
    taken = {address.ip for host in theirs for address in host}
    candidates = [address for address in map(ipaddress.IPv4Interface, own) if address.ip not in taken]
    if not theirs or not candidates:
        return LOOPBACK

    def merit(mine: ipaddress.IPv4Interface) -> tuple[bool, int]:
        # Link-local addresses all seem to share a network, but usually lead only to the host's service processor.
        return not mine.is_link_local, sum(any(other.ip in mine.network for other in host) for host in theirs)

    return str(max(candidates, key=merit).ip)


def interface_towards(address: str) -> str | None:
    """The name of the interface through which this host reaches `address`."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((address, 9))  # only looks up the route; nothing is sent
        except OSError:
            return None
        source = probe.getsockname()[0]
    return next((name for name, own in _interfaces() if str(own.ip) == source), None)


def reserve_port() -> socket.socket:
    """While this socket is open, rank 0 can listen on its port, and the kernel hands that port to nobody else."""
    holder = socket.socket(socket.AF_INET, socket.SOCK_STREAM)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("", 0))
    return holder
