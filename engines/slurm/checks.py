"""Compares a SlurmEngine's partitions with what Slurm itself says."""

import re
from collections.abc import Iterator

from sisyphus.base.errors import UserError
from sisyphus.doctor.findings import Finding, error, ok, warning
from sisyphus.engines import Partition, SlurmEngine
from sisyphus.engines.batch.checks import against_limits, silence, try_submitting, unknown, with_dry_run
from sisyphus.engines.batch.queue import NoAnswer
from sisyphus.engines.slurm import sinfo, squeue

_DRY_RUN = ["sbatch", "--test-only"]


def check(engine: SlurmEngine) -> Iterator[Finding]:
    reply = engine._ask([*sinfo.COMMAND, "--all"])
    if reply.status != 0:
        yield silence(engine, reply.errors)
        return
    real = sinfo.parse(reply.lines)
    yield ok(f"Slurm answers, and has the partitions {', '.join(real)}.")
    yield from _check_commands(engine)
    for partition in engine._partitions():
        if partition.name not in real:
            yield unknown(partition)
        else:
            yield from with_dry_run(_compare(partition, real[partition.name]), engine, partition, _DRY_RUN)
    if not engine._partitions():
        yield try_submitting(engine, None, _DRY_RUN)
    accounting = engine._ask(["sacct", "--noheader", "--format=JobID", "--starttime=now"])
    if accounting.status != 0:
        yield warning(
            f"sacct does not answer: {accounting.errors}.",
            "Tasks will run, but a kill for memory or time can then be told only from the logs.",
        )


def _check_commands(engine: SlurmEngine) -> Iterator[Finding]:
    version = re.search(r"\b\d\d\.\d\d\b", " ".join(engine._ask(["sinfo", "--version"]).lines))
    if version and version[0] < squeue.OLDEST_SLURM:
        yield error(f"This is Slurm {version[0]}, and Uphill needs {squeue.OLDEST_SLURM}.", "Ask for an upgrade.")
    try:
        engine._read_queue(None)
    except NoAnswer as trouble:
        yield silence(engine, str(trouble))
    except UserError as refusal:
        text, _, remedy = str(refusal).rpartition("\n")
        yield error(text, remedy)


def _compare(declared: Partition, nodes: list[sinfo.Nodes]) -> Iterator[Finding]:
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
    if declared._has_gpus and not gpus and not declared.gpus_per_node:
        yield error(f"Partition {name} is declared with GPUs, but Slurm knows of none.", "Remove gpu_mem and gpu_type.")
