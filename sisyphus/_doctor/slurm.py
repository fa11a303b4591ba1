"""Compares a SlurmEngine's partitions with what Slurm itself says."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from sisyphus import _units
from sisyphus._doctor._findings import Finding, error, ok, warning
from sisyphus.engines import Partition, SlurmEngine
from sisyphus.engines._slurm import _accounting, _placement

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
        remedy = "Check that ssh to the gateway needs no password." if engine.gateway else "Work on a login node."
        yield error(f"Slurm does not answer: {reply.errors}.", remedy)
        return
    real = _parse(reply.lines)
    yield ok(f"Slurm answers, and has the partitions {', '.join(real)}.")
    for partition in engine._partitions():
        if partition.name not in real:
            yield error(f"Partition {partition.name} does not exist.", "Correct its name, or remove it.")
            continue
        problems = [*_compare(partition, real[partition.name])] or [*_try_submitting(engine, partition)]
        yield from problems or [ok(f"Partition {partition.name} is as declared, and would take a job.")]
    if not engine._partitions():
        yield from [*_try_submitting(engine, None)] or [ok("Slurm would take a job with the default requirements.")]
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
    for field, limit in most.items():
        if (value := getattr(declared, field) or 0) > limit:
            text = f"Partition {name} is declared with {field}={value:g}, but Slurm has {limit:g}."
            yield error(text, f"A task that asks for so much will never start. Write {field}={limit:g}.")
    if declared._has_gpus and not gpus and not declared.gpus_per_node:
        yield error(f"Partition {name} is declared with GPUs, but Slurm knows of none.", "Remove gpu_mem and gpu_type.")
    if declared.max_time is None and math.isfinite(hours):
        text = f"Partition {name} allows {hours:g} h, but is declared with no limit."
        yield warning(text, f"Write max_time={hours:g}, so that longer tasks go elsewhere or are split.")


def _try_submitting(engine: SlurmEngine, partition: Partition | None) -> Iterator[Finding]:
    """Only Slurm knows whether this user may have the account, the QOS and the other options."""
    rqmt = _units.normalised(engine.default_rqmt)
    if partition is not None:
        rqmt |= {key: min(rqmt[key], partition._limit(key)) for key in ("time", "mem") if key in rqmt}
        rqmt = _placement._with_partitions(rqmt | {"gpu": int(partition._has_gpus)}, [partition])
    reply = engine._ask(["sbatch", "--test-only", *engine.options(rqmt)], "#!/bin/sh\ntrue\n")
    if reply.status != 0:
        where = "" if partition is None else f" in partition {partition.name}"
        text = f"Slurm would refuse a job{where}: {reply.errors}."
        yield error(text, "Check default_rqmt, and the partition's account, qos and sbatch_args.")
