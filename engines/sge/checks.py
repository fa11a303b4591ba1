"""Compares a SonOfGridEngine's partitions with the queues that Grid Engine has."""

from collections.abc import Iterator

from sisyphus.doctor.findings import Finding, ok, warning
from sisyphus.engine import Refused
from sisyphus.engines import SonOfGridEngine
from sisyphus.engines.batch.checks import against_limits, silence, try_submitting, unknown, with_dry_run

_DRY_RUN = ["qsub", "-w", "v"]


def check(engine: SonOfGridEngine) -> Iterator[Finding]:
    reply = engine._ask(["qselect"])
    if reply.status != 0:
        yield silence(engine, reply.text)
        return
    queues = sorted({line.partition("@")[0] for line in reply.lines if "@" in line})
    yield ok(f"Grid Engine answers, and has the queues {', '.join(queues)}.")
    for partition in engine._partitions():
        if partition.name not in queues:
            yield unknown(partition)
            continue
        real = {f"max_{key}": limit for key, limit in engine._limits().get(partition.name, {}).items()}
        yield from with_dry_run(against_limits(partition, real), engine, partition, _DRY_RUN)
    if not engine._partitions():
        yield try_submitting(engine, None, _DRY_RUN)
    try:
        engine._slots({"nodes": 2})
    except Refused as refusal:
        yield warning("No task can run on several nodes.", f"Tasks on {refusal}")
