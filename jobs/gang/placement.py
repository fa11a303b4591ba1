"""The groups of a gang's workers, and which workers share a node. Pure, so that the manager and every node agree."""

import dataclasses
import heapq
import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from sisyphus.base import units
from sisyphus.base.errors import BadValue
from sisyphus.base.hostlist import expand_hosts
from sisyphus.base.units import MOST_IN_A_COUNT
from sisyphus.jobs import script_arguments
from sisyphus.jobs.script_arguments import RANK_VARIABLES
from sisyphus.runtime import CONTROLLER

_SET_BY_THE_GANG = (*RANK_VARIABLES, "UPHILL_GROUP", "UPHILL_GROUP_INDEX", "UPHILL_GROUP_SIZE", "CUDA_VISIBLE_DEVICES")
SPREAD, PACK = "empty_first", "allocated_first"


@dataclasses.dataclass(frozen=True, eq=False)
class WorkerGroup:
    """`count` processes that run `command`. `cpu`, `gpu` and `mem` are for each. See docs/reference/gang-job.md."""

    __module__ = "sisyphus.jobs"

    command: Sequence[Any]
    count: int = 1
    cpu: float = 1
    gpu: int = 0
    mem: float | str = 1
    env: Mapping[str, Any] | None = None
    image: Any = None
    nodelist: Sequence[str] | str | None = None
    exclude: Sequence[str] | str | None = None
    _: dataclasses.KW_ONLY
    hashed_env: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        try:
            for name, value in self._in_one_form().items():
                object.__setattr__(self, name, value)
        except BadValue as error:
            raise BadValue(f"WorkerGroup: {error}") from None

    def _in_one_form(self) -> dict[str, Any]:
        command = script_arguments.normalised(self.command, "command")
        if not script_arguments.flattened(command):
            raise BadValue('its command is empty. Write it as in [GangJob.PYTHON, script, "--lr", 0.1].')
        count = script_arguments.plain_number(self.count)
        if type(count) is not int or not 1 <= count <= MOST_IN_A_COUNT:
            raise BadValue(f"count={self.count!r} is not a number of workers. Give from 1 up to {MOST_IN_A_COUNT}.")
        if not isinstance(self.image, str | os.PathLike | None):
            raise BadValue(f"image={self.image!r} is not an image. Give a path, or docker://NAME.")
        env, hashed_env = _variables("env", self.env), _variables("hashed_env", self.hashed_env)
        if twice := sorted(env.keys() & hashed_env.keys()):
            raise BadValue(f"{twice[0]} is in both env and hashed_env. Keep one.")
        amounts = {"cpu": self.cpu, "gpu": self.gpu, "mem": units.gigabytes(self.mem)}
        return {
            "command": command,
            "count": count,
            "cpu": units.amount(amounts, "cpu"),
            "gpu": int(units.amount(amounts, "gpu")),
            "mem": units.amount(amounts, "mem"),
            "env": env,
            "hashed_env": hashed_env,
            "nodelist": host_names(self.nodelist, "nodelist"),
            "exclude": host_names(self.exclude, "exclude"),
        }


def host_names(value: Any, argument: str) -> list[str]:
    patterns = [value] if isinstance(value, str) else value or []
    if not isinstance(patterns, list | tuple) or not all(isinstance(one, str) for one in patterns):
        raise BadValue(f'{argument}={value!r} names no hosts. Give a list of names, or a string as in "n[1-3],gpu1".')
    words = (word.strip(",") for pattern in patterns for word in pattern.split())
    return list(dict.fromkeys(host for word in words for host in expand_hosts(word)))


def _variables(argument: str, env: Any) -> dict[str, Any]:
    script_arguments.check_variables(argument, env, "GangJob", _SET_BY_THE_GANG)
    return script_arguments.normalised_variables(env)


Groups = Mapping[str, WorkerGroup]  # with the controller


class Size(NamedTuple):
    gpu: float = 0
    cpu: float = 0
    mem: float = 0

    def plus(self, other: "Size", times: int = 1) -> "Size":
        return Size(*(round(mine + times * theirs, 6) for mine, theirs in zip(self, other, strict=True)))


class Worker(NamedTuple):
    group: str
    number: int  # within its group


class Layout(NamedTuple):
    """With `hosts`, each share belongs to the host of that name. Without, to the node of that rank."""

    shares: list[list[Worker]]  # without the controller, which joins node 0
    size: Size  # enough for any node
    hosts: Sequence[str] = ()


class _NodeLoad:
    def __init__(self, host: str | None) -> None:
        self.host = host
        self.load = Size()
        self.counts: Counter[str] = Counter()

    def take(self, name: str, size: Size, count: int) -> None:
        self.load = self.load.plus(size, count)
        self.counts[name] += count


def lay_out(groups: Groups, nodes: int, placement: str) -> Layout:
    hosts = named_hosts(groups)[:nodes]
    # Which of the named hosts becomes node 0 is decided only when they meet, so each keeps room for the controller.
    to_place = {name: group for name, group in groups.items() if not hosts or name != CONTROLLER}
    filled = _fill(to_place, hosts or [None] * nodes, quota=None)
    if placement == PACK:
        filled = _fill(to_place, hosts or [None] * nodes, quota=_largest(node.load for node in filled))
    filled.sort(key=lambda node: CONTROLLER not in node.counts)
    size = _largest(node.load for node in filled)
    if hosts:
        size = size.plus(_size(groups[CONTROLLER]))
    numbers = {name: iter(range(group.count)) for name, group in groups.items() if name != CONTROLLER}
    shares = [
        [Worker(name, next(numbers[name])) for name in numbers for _ in range(node.counts[name])] for node in filled
    ]
    return Layout(shares, size, hosts)


def least_size(groups: Groups, nodes: int) -> Size:
    """No layout has smaller nodes. It costs far less to compute than one."""
    total = Size()
    for group in groups.values():
        total = total.plus(_size(group), group.count)
    mean = Size(math.ceil(total.gpu / nodes), total.cpu / nodes, total.mem / nodes)
    return _largest([mean, *map(_size, groups.values())])


def node_counts(groups: Groups) -> range:
    """Those for which there is a layout."""
    hosts, processes = named_hosts(groups), sum(group.count for group in groups.values())
    return range(len(_cover(groups, hosts)), len(hosts) + 1) if hosts else range(1, processes + 1)


def named_hosts(groups: Groups) -> list[str]:
    """The hosts of all nodelists, in the order in which a gang takes them."""
    named = list(dict.fromkeys(host for group in groups.values() for host in group.nodelist or ()))
    if not named:
        return []
    usable = [host for host in named if _allows(groups[CONTROLLER], host)]
    cover = _cover(groups, usable)
    return cover + [host for host in usable if host not in cover]


def _cover(groups: Groups, hosts: Sequence[str]) -> list[str]:
    """A few hosts among which each group finds one."""
    cover: list[str] = []
    for name, group in groups.items():
        allowed = [host for host in hosts if _allows(group, host)]
        if not allowed:
            raise BadValue(
                f"GangJob has no host for {name!r}. A gang with a nodelist runs only on hosts that some group names, "
                f"and any of them must also suit the controller. That leaves {', '.join(hosts) or 'none'}. "
                f"Give {name!r} a nodelist that is not excluded, or let the controller run anywhere."
            )
        if not set(allowed) & set(cover):
            cover.append(max(allowed, key=lambda host: sum(_allows(one, host) for one in groups.values())))
    return sorted(cover, key=hosts.index)


def _fill(groups: Groups, hosts: Sequence[str | None], quota: Size | None) -> list[_NodeLoad]:
    """The choosiest and the largest first. Without a quota, each worker takes the emptiest node."""
    nodes = [_NodeLoad(host) for host in hosts]
    allowed = {name: [node for node in nodes if _allows(group, node.host)] for name, group in groups.items()}

    def order(name: str) -> tuple[float, ...]:
        return len(allowed[name]), *(-amount for amount in _size(groups[name])), name == CONTROLLER

    for name in sorted(groups, key=order):
        size, left = _size(groups[name]), groups[name].count
        if quota is not None:
            left = _pack(allowed[name], name, size, left, quota)
        _spread(allowed[name], name, size, left)
    return nodes


def _scarce(size: Size) -> int:
    """What a worker is placed by: GPUs if it has any, and otherwise CPUs."""
    return Size._fields.index("gpu" if size.gpu else "cpu")


def _spread(nodes: Sequence[_NodeLoad], name: str, size: Size, count: int) -> None:
    scarce = _scarce(size)

    def fullness(index: int) -> tuple[float, int, Size, int]:
        return nodes[index].load[scarce], nodes[index].counts[name], nodes[index].load, index

    heap = sorted(map(fullness, range(len(nodes))))
    for _ in range(count):
        emptiest = heap[0][-1]
        nodes[emptiest].take(name, size, 1)
        heapq.heapreplace(heap, fullness(emptiest))


def _pack(nodes: Sequence[_NodeLoad], name: str, size: Size, left: int, quota: Size) -> int:
    """Fills the roomiest nodes until the rest fits on one. Returns how many found no room."""
    scarce = _scarce(size)
    each = size[scarce]
    rooms = {node: int(round((quota[scarce] - node.load[scarce]) / each, 6)) if each else left for node in nodes}
    for roomiest in sorted(rooms, key=rooms.__getitem__, reverse=True):
        if not left or rooms[roomiest] < 1:
            break
        node = roomiest if rooms[roomiest] < left else next(node for node in rooms if rooms[node] >= left)
        count = min(rooms.pop(node), left)
        node.take(name, size, count)
        left -= count
    return left


def _allows(group: WorkerGroup, host: str | None) -> bool:
    return host is None or (host in (group.nodelist or [host]) and host not in (group.exclude or ()))


def _size(group: WorkerGroup) -> Size:
    return Size(group.gpu, group.cpu, float(group.mem))


def _largest(sizes: Iterable[Size]) -> Size:
    return Size(*map(max, zip(*sizes, strict=True)))
