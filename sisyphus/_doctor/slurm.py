"""Compares a SlurmEngine's partitions with what Slurm itself says."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from sisyphus._doctor._findings import Finding, error, ok, warning
from sisyphus._doctor._partitions import against_limits, silence, try_submitting, unknown
from sisyphus.engines import Partition, SlurmEngine
from sisyphus.engines._slurm import _accounting

_DRY_RUN = ["sbatch", "--test-only"]
_GPUS = re.compile(r"\bgpu:(?:[^:,(]+:)?(\d+)")
_OUT_OF_SERVICE = re.compile(r"down|drain|fail|inval|maint|unk|\*$")


class _Nodes(NamedTuple):
    """Nodes of one kind and state in a partition."""

    is_open: bool
    hours: float
    number: int
    gigabytes: float
    cpus: int
    gpus: int
    in_service: bool


def check(engine: SlurmEngine) -> Iterator[Finding]:
    reply = engine._ask(["sinfo", "--noheader", "--exact", "--all", "--format=%R|%a|%l|%D|%m|%c|%G|%t"])
    if reply.status != 0:
        yield silence(engine, reply.errors)
        return
    real = _parse(reply.lines)
    yield ok(f"Slurm answers, and has the partitions {', '.join(real)}.")
    for partition in engine._partitions():
        if partition.name not in real:
            yield unknown(partition)
        else:
            yield from [*_compare(partition, real[partition.name])] or [try_submitting(engine, partition, _DRY_RUN)]
    if not engine._partitions():
        yield try_submitting(engine, None, _DRY_RUN)
    accounting = engine._ask(["sacct", "--noheader", "--format=JobID", "--starttime=now"])
    if accounting.status != 0:
        yield warning(
            f"sacct does not answer: {accounting.errors}.",
            "Tasks will run, but a kill for memory or time can then be told only from the logs.",
        )


def _parse(lines: list[str]) -> dict[str, list[_Nodes]]:
    found = defaultdict(list)
    for fields in (line.strip().split("|") for line in lines):
        if len(fields) == 8:  # not a site's banner
            name, availability, limit, count, megabytes, cpus, resources, state = fields
            found[name].append(
                _Nodes(
                    is_open=availability == "up",
                    hours=_accounting._hours(limit),
                    number=_number(count),
                    gigabytes=_number(megabytes) / 1024,
                    cpus=_number(cpus),
                    gpus=sum(map(int, _GPUS.findall(resources))),
                    in_service=not _OUT_OF_SERVICE.search(state),
                )
            )
    return found


def _number(text: str) -> int:
    return int(match[0]) if (match := re.match(r"\d+", text)) else 0


def _compare(declared: Partition, nodes: list[_Nodes]) -> Iterator[Finding]:
    name, hours, gpus = declared.name, nodes[0].hours, max(one.gpus for one in nodes)
    if not nodes[0].is_open or not any(one.in_service for one in nodes):
        yield warning(f"Partition {name} is closed, or none of its nodes is in service.", "Tasks will wait. See: sinfo")
    most = {
        "max_time": hours,
        "max_mem": max(one.gigabytes for one in nodes),
        "max_nodes": sum(one.number for one in nodes),
        "gpus_per_node": gpus,
        "cpus_per_gpu": max(one.cpus for one in nodes),
    }
    yield from against_limits(declared, most)
    if declared._has_gpus and not gpus and not declared.gpus_per_node:
        yield error(f"Partition {name} is declared with GPUs, but Slurm knows of none.", "Remove gpu_mem and gpu_type.")
