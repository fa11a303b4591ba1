"""What pools and bundles would cost, and what they did. The records' fields are keys of JSON."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sisyphus.engines.pool import files, packing
from sisyphus.engines.pool.files import PoolAllocation
from sisyphus.engines.pool.packing import Rules, Size
from sisyphus.store.records import Rqmt
from sisyphus.views.attempts import amount


class PlannedPool(NamedTuple):
    """The figures hold if all its tasks are ready together, and use their whole time."""

    engine: str
    partition: str | None
    size: dict[str, float]  # of one allocation
    max_allocations: int | None  # None for bundles
    tasks: int
    allocations: int
    cpu_hours: float
    gpu_hours: float
    fill: float  # the share that tasks take of its GPUs, or else of its CPUs


class PoolReport(NamedTuple):
    """A fill is the share of the allocations that tasks had taken, whether or not they used it."""

    user: str
    partition: str | None
    size: dict[str, float]  # of one allocation
    in_turn: bool  # bundles
    allocations: int
    tasks: int
    hours: float
    cpu_hours: float
    gpu_hours: float
    cpu_fill: float
    mem_fill: float | None
    gpu_fill: float | None


def described(size: Mapping[str, float]) -> str:
    return " ".join(f"{key}={value:.4g}" for key, value in size.items() if value)


def is_pooled(rqmt: Rqmt) -> bool:
    """A site's own key of that name does not count."""
    return isinstance(rqmt.get("pool"), dict) and rqmt["pool"].keys() >= {"cpu", "mem", "gpu", "time", "idle"}


def planned_pools(submissions: Iterable[tuple[str, str | None, Rqmt, int]]) -> list[PlannedPool]:
    """Each submission as its engine, partition, requirements and number of ids."""
    backlogs: dict[tuple[str, str | None, Rules], Counter[Size]] = defaultdict(Counter)
    for engine, partition, rqmt, count in submissions:
        if is_pooled(rqmt):
            pool = rqmt["pool"]
            in_turn = "max_allocations" not in pool
            rules = Rules(_size(pool), pool.get("max_allocations", math.inf), pool["idle"], in_turn)
            task = Size._make(map(min, _size(rqmt), rules.usable))  # the engine may round, or not count memory
            backlogs[engine, partition, rules][task] += count
    return [_planned(*key, backlog) for key, backlog in backlogs.items()]


def _size(rqmt: Rqmt) -> Size:
    cpu, mem, gpu = (math.ceil(amount(rqmt, key)) for key in ("cpu", "mem", "gpu"))
    return Size(max(cpu, 1), mem, gpu, max(round(amount(rqmt, "time") * 3600), 1))


def _planned(engine: str, partition: str | None, rules: Rules, backlog: Counter[Size]) -> PlannedPool:
    size, lives_s = rules.size, packing.lifetimes(rules, backlog)
    hours, unit = sum(lives_s) / 3600, "gpu" if size.gpu else "cpu"
    taken_hours = sum(getattr(task, unit) * task.seconds * count for task, count in backlog.items()) / 3600
    return PlannedPool(
        engine,
        partition,
        size.as_rqmt(),
        None if rules.in_turn else int(rules.max_allocations),
        tasks=backlog.total(),
        allocations=len(lives_s),
        cpu_hours=hours * size.cpu,
        gpu_hours=hours * size.gpu,
        fill=taken_hours / (hours * getattr(size, unit)),
    )


def pool_reports() -> list[PoolReport]:
    """Of the allocations whose folders are still kept. The costliest first."""
    groups: dict[tuple[str, str, Size, bool], list[PoolAllocation]] = defaultdict(list)
    for allocation in files.all_allocations():
        if (request := allocation.request) is not None and allocation.has_started:
            size = request.size.lasting(0) if request.in_turn else request.size  # each bundle has a time of its own
            groups[os.path.basename(allocation.user_folder), request.partition, size, request.in_turn].append(
                allocation
            )
    reports = [_reported(*key, allocations) for key, allocations in groups.items()]
    return sorted(reports, key=lambda one: (-one.gpu_hours, -one.cpu_hours))


def _reported(user: str, partition: str, size: Size, in_turn: bool, allocations: list[PoolAllocation]) -> PoolReport:
    hours = sum(max(one.last_event_at - one.gate.time, 0) for one in allocations if one.gate) / 3600
    runs = [run for allocation in allocations for run in allocation.runs()]

    def fill(unit: str) -> float | None:
        there_s = getattr(size, unit) * hours * 3600
        return sum(getattr(run, unit) * run.seconds for run in runs) / there_s if there_s else None

    return PoolReport(
        user,
        partition or None,
        size.as_rqmt(),
        in_turn,
        allocations=len(allocations),
        tasks=len(runs),
        hours=hours,
        cpu_hours=hours * size.cpu,
        gpu_hours=hours * size.gpu,
        cpu_fill=fill("cpu") or 0,
        mem_fill=fill("mem"),
        gpu_fill=fill("gpu"),
    )
