"""What the checks of all batch schedulers share."""

import math
from collections.abc import Iterable, Iterator, Mapping

from sisyphus.base import units
from sisyphus.doctor.findings import Finding, error, ok, warning
from sisyphus.engines import Partition, SlurmEngine
from sisyphus.engines.batch import requests
from sisyphus.engines.batch.engine import BatchEngine
from sisyphus.engines.slurm import placement


def against_limits(declared: Partition, real: Mapping[str, float]) -> Iterator[Finding]:
    """`real` has the scheduler's own figures for some of the partition's fields."""
    for field, limit in real.items():
        if (value := getattr(declared, field) or 0) > limit:
            text = f"Partition {declared.name} is declared with {field}={value:g}, but has {limit:g}."
            yield error(text, f"A task that asks for so much will never start. Write {field}={limit:g}.")
    if declared.max_time is None and math.isfinite(hours := real.get("max_time", math.inf)):
        text = f"Partition {declared.name} allows {hours:g} h, but is declared with no limit."
        yield warning(text, f"Write max_time={hours:g}, so that longer tasks go elsewhere or are split.")


def with_dry_run(
    found: Iterable[Finding], engine: BatchEngine, partition: Partition, dry_run: list[str]
) -> list[Finding]:
    """After an error it would only fail for the same cause."""
    found = list(found)
    if any(finding.level == "error" for finding in found):
        return found
    tried = try_submitting(engine, partition, dry_run)
    return found if found and tried.level == "ok" else [*found, tried]


def try_submitting(engine: BatchEngine, partition: Partition | None, dry_run: list[str]) -> Finding:
    """Only the scheduler knows whether this user may have the account, the QOS and the other options."""
    rqmt, own_args = units.normalised(engine.default_rqmt), f"{dry_run[0]}_args"
    if own_args in rqmt:
        rqmt[own_args] = requests.words(rqmt[own_args], own_args)
    if partition is not None:
        rqmt |= {key: min(rqmt[key], partition._limit(key)) for key in ("time", "mem") if key in rqmt}
        rqmt["gpu"] = int(partition._has_gpus)
    chosen = [] if partition is None else [partition]
    if isinstance(engine, SlurmEngine):
        rqmt = placement.with_partitions(rqmt, chosen)
    else:
        rqmt = requests.with_partitions(rqmt, chosen, own_args)
    reply = engine._ask([*dry_run, *engine.options(rqmt)], "#!/bin/sh\ntrue\n")  # type: ignore[attr-defined]
    if reply.status != 0:
        where = "" if partition is None else f" in partition {partition.name}"
        text = f"{engine._scheduler.name} would refuse a job{where}: {reply.text.rstrip('.')}."
        return error(text, f"Check default_rqmt, and the partition's account, qos and {own_args}.")
    if partition is None:
        return ok(f"{engine._scheduler.name} would take a job with the default requirements.")
    return ok(f"Partition {partition.name} is as declared, and would take a job.")


def silence(engine: BatchEngine, said: str) -> Finding:
    remedy = "Check that ssh to the gateway needs no password." if engine.gateway else "Work on a login node."
    return error(f"{engine._scheduler.name} does not answer: {said}.", remedy)


def unknown(partition: Partition) -> Finding:
    return error(f"Partition {partition.name} does not exist.", "Correct its name, or remove it.")
