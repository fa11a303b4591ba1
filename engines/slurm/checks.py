"""What sinfo says about the partitions, and how that compares with what settings.py declares."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from sisyphus.backend.values import Finding, error, ok, warning
from sisyphus.base.errors import UserError
from sisyphus.engines.batch.backend import BatchBackend
from sisyphus.engines.batch.checks import against_limits, silence, try_submitting, unknown, with_dry_run
from sisyphus.engines.batch.queue import NoAnswer
from sisyphus.engines.partitions import Partition, has_gpus
from sisyphus.engines.slurm import control

SINFO = ["sinfo", "--noheader", "--exact", "--format=%P|%a|%l|%s|%D|%m|%c|%G|%t"]

_GPUS = re.compile(r"(?:^|,)gpu:(?:([^:,(]+):)?(\d{1,9})(?=$|[,(])")
_OUT_OF_SERVICE = re.compile(r"down|drain|fail|inval|maint|unk|\*$")


class Nodes(NamedTuple):
    """Nodes of one kind and state in a partition."""

    is_default: bool
    is_open: bool
    hours: float
    most_in_a_job: int  # 0 is no limit
    number: int
    gigabytes: float
    cpus: int
    gpus: Counter[str]  # by type, which may be empty
    in_service: bool


def parse_sinfo(lines: list[str]) -> dict[str, list[Nodes]]:
    found = defaultdict(list)
    for fields in (line.strip().split("|") for line in lines):
        if len(fields) == 9 and fields[4].isdecimal():  # not a site's banner
            name, availability, limit, job_size, count, megabytes, cpus, resources, state = fields
            gpus: Counter[str] = Counter()
            for gpu_type, number in _GPUS.findall(resources):
                gpus[gpu_type] += int(number)
            found[name.removesuffix("*")].append(
                Nodes(
                    is_default=name.endswith("*"),
                    is_open=availability == "up",
                    hours=control.hours_of(limit),
                    most_in_a_job=_number(job_size.rpartition("-")[2]),
                    number=_number(count),
                    gigabytes=_number(megabytes) / 1024,
                    cpus=_number(cpus),
                    gpus=gpus,
                    in_service=not _OUT_OF_SERVICE.search(state),
                )
            )
    return dict(found)


def _number(text: str) -> int:
    """sinfo shortens a large limit to, say, 2K."""
    match = re.match(r"(\d{1,15})(K?)", text)
    return int(match[1]) * (1024 if match[2] else 1) if match else 0


def check(backend: BatchBackend) -> Iterator[Finding]:
    reply = backend.home.ask([*SINFO, "--all"])
    if reply.status != 0:
        yield silence(backend, reply.errors)
        return
    real = parse_sinfo(reply.lines)
    yield ok(f"Slurm answers, and has the partitions {', '.join(real)}.")
    yield from _check_commands(backend)
    for partition in backend.partitions():
        if partition.name not in real:
            yield unknown(partition)
        else:
            yield from with_dry_run(_compare(partition, real[partition.name]), backend, partition)
    if not backend.partitions():
        yield try_submitting(backend, None)
    accounting = backend.home.ask(["sacct", "--noheader", "--format=JobID", "--starttime=now"])
    if accounting.status != 0:
        yield warning(
            f"sacct does not answer: {accounting.errors}.",
            "Tasks will run, but a kill for memory or time can then be told only from the logs.",
        )


def _check_commands(backend: BatchBackend) -> Iterator[Finding]:
    version = re.search(r"\b\d\d\.\d\d\b", " ".join(backend.home.ask(["sinfo", "--version"]).lines))
    if version and version[0] < control.OLDEST_SLURM:
        yield error(f"This is Slurm {version[0]}, and Uphill needs {control.OLDEST_SLURM}.", "Ask for an upgrade.")
    try:
        backend.home.read_queue(None)
    except NoAnswer as trouble:
        yield silence(backend, str(trouble))
    except UserError as refusal:
        text, _, remedy = str(refusal).rpartition("\n")
        yield error(text, remedy)


def _compare(declared: Partition, nodes: list[Nodes]) -> Iterator[Finding]:
    name, hours, gpus = declared.name, nodes[0].hours, max(one.gpus.total() for one in nodes)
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
    if has_gpus(declared) and not gpus and not declared.gpus_per_node:
        yield error(f"Partition {name} is declared with GPUs, but Slurm knows of none.", "Remove gpu_mem and gpu_type.")
