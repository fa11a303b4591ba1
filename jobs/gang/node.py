"""What one node of a gang gives its workers: their share of it, and the places where their groups meet."""

import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from sisyphus import global_settings as gs
from sisyphus import runtime
from sisyphus.base import visible_gpus
from sisyphus.base.errors import UserError
from sisyphus.base.units import port_range
from sisyphus.jobs.gang.placement import Groups, Layout, Worker
from sisyphus.jobs.recoverable import awaited, own_context
from sisyphus.rendezvous import addresses
from sisyphus.runtime import CONTROLLER
from sisyphus.store.board import Board


def own_workers(layout: Layout) -> list[Worker]:
    rank = own_context().node_rank
    share = layout.shares[_place_among(layout.hosts) if layout.hosts else rank]
    return [Worker(CONTROLLER, 0), *share] if rank == 0 else share


def _place_among(hosts: Sequence[str]) -> int:
    context = own_context()
    name, host = context.node_names[context.node_rank], context.hosts[context.node_rank]
    for own in (name, host, host.partition(".")[0], *(one.partition("/")[0] for one in addresses.own_addresses())):
        if own in hosts:
            return hosts.index(own)
    raise UserError(f"The gang runs on {name}, but its nodelists have {', '.join(hosts)}. Use the engine's names.")


def variables(groups: Groups, workers: Sequence[Worker]) -> list[dict[str, str]]:
    """For each worker. It sees only its own GPUs, so to torch it is a node with one rank."""
    address = _own_address()
    masters = _masters(workers, address)
    interfaces = {name: value for name, value in runtime.rendezvous().env.items() if name.endswith("_SOCKET_IFNAME")}
    gpus = iter(_own_gpus(sum(groups[worker.group].gpu for worker in workers)))
    return [
        {
            **interfaces,
            **masters[name],
            **dict.fromkeys(("UPHILL_GROUP_INDEX", "RANK", "GROUP_RANK", "NODE_RANK"), str(number)),
            **dict.fromkeys(("UPHILL_GROUP_SIZE", "WORLD_SIZE", "GROUP_WORLD_SIZE"), str(groups[name].count)),
            "UPHILL_GROUP": name,
            "UPHILL_ADDRESS": address,
            "LOCAL_RANK": "0",
            "LOCAL_WORLD_SIZE": "1",
            **visible_gpus.showing([next(gpus) for _ in range(groups[name].gpu)], os.environ),
        }
        for name, number in workers
    ]


def _own_address() -> str:
    """The one on the network over which the nodes have met."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((own_context().master_addr, 9))  # only looks up the route; nothing is sent
        return str(probe.getsockname()[0])


def _masters(workers: Sequence[Worker], address: str) -> dict[str, Any]:
    """By group. The node of its first worker chooses for all."""
    board = Board(own_context().board)
    try:
        allowed = port_range(gs.MASTER_PORT_RANGE)
        holders = {name: addresses.reserve_port(allowed) for name, number in workers if number == 0}
    except addresses.NoFreePort as error:
        raise UserError(f"Each group needs a port, but {error}.") from None
    for name, holder in holders.items():
        board.set(f"uphill: master of {name}", {"MASTER_ADDR": address, "MASTER_PORT": str(holder.getsockname()[1])})
    _keep_open(list(holders.values()))
    return {name: awaited(board, f"uphill: master of {name}") for name in {worker.group for worker in workers}}


def _keep_open(holders: Sequence[socket.socket]) -> None:
    """In a process that the supervisor ends with the workers. Without a controller to wait for, this one ends now."""
    if holders:
        command = [sys.executable, "-I", "-S", "-c", "import signal; signal.pause()  # holds a gang's ports"]
        subprocess.Popen(command, pass_fds=[holder.fileno() for holder in holders], stdin=subprocess.DEVNULL)
    for holder in holders:
        holder.close()


def _own_gpus(needed: int) -> list[str]:
    gpus = visible_gpus.visible(os.environ)
    if gpus is None:
        return [str(index) for index in range(needed)]
    if len(gpus) < needed:
        share = " and ".join(f"{name}={value!r}" for name, value in visible_gpus.share(os.environ).items())
        raise UserError(
            f"The workers on {runtime.cur_node_id()} need {needed} GPUs, but it has {share}. "
            "See that neither settings.py nor the job changes that variable, or lowers the task's requirements."
        )
    return gpus
