"""What the checks of all batch schedulers share."""

import math
from collections.abc import Iterable, Iterator, Mapping

from sisyphus.backend.values import Finding, error, ok, warning
from sisyphus.base import units
from sisyphus.engines.batch import requests
from sisyphus.engines.batch.backend import BatchBackend
from sisyphus.engines.batch.scheduler import Reply
from sisyphus.engines.partitions import Partition, has_gpus, limit_of


def against_limits(declared: Partition, real: Mapping[str, float]) -> Iterator[Finding]:
    """`real` has the scheduler's own figures for some of the partition's fields."""
    for field, limit in real.items():
        if (value := getattr(declared, field) or 0) > limit:
            text = f"Partition {declared.name} is declared with {field}={value:g}, but has {limit:g}."
            yield error(text, f"A task that asks for so much will never start. Write {field}={limit:g}.")
    if declared.max_time is None and math.isfinite(hours := real.get("max_time", math.inf)):
        text = f"Partition {declared.name} allows {hours:g} h, but is declared with no limit."
        yield warning(text, f"Write max_time={hours:g}, so that longer tasks go elsewhere or are split.")


def with_dry_run(found: Iterable[Finding], backend: BatchBackend, partition: Partition) -> list[Finding]:
    """After an error it would only fail for the same cause."""
    found = list(found)
    if any(finding.level == "error" for finding in found):
        return found
    tried = try_submitting(backend, partition)
    return found if found and tried.level == "ok" else [*found, tried]


def try_submitting(backend: BatchBackend, partition: Partition | None) -> Finding:
    """Only the scheduler knows whether this user may have the account, the QOS and the other options."""
    rqmt, own_args = units.normalised(dict(backend.engine.default_rqmt)), f"{backend.dry_run[0]}_args"
    if own_args in rqmt:
        rqmt[own_args] = requests.words(rqmt[own_args], own_args)
    if partition is not None:
        rqmt |= {key: min(rqmt[key], limit_of(partition, key)) for key in ("time", "mem") if key in rqmt}
        rqmt["gpu"] = int(has_gpus(partition))
    rqmt = backend.with_partitions(rqmt, [] if partition is None else [partition])
    reply = dry_run(backend, backend.engine.options(rqmt))
    if reply.status != 0:
        where = "" if partition is None else f" in partition {partition.name}"
        text = f"{backend.scheduler.name} would refuse a job{where}: {reply.text.rstrip('.')}."
        return error(text, f"Check default_rqmt, and the partition's account, qos and {own_args}.")
    if partition is None:
        return ok(f"{backend.scheduler.name} would take a job with the default requirements.")
    return ok(f"Partition {partition.name} is as declared, and would take a job.")


def dry_run(backend: BatchBackend, options: list[str]) -> Reply:
    return backend.home.ask([*backend.dry_run, *options], "#!/bin/sh\ntrue\n")


def silence(backend: BatchBackend, said: str) -> Finding:
    remedy = "Check that ssh to the gateway needs no password." if backend.engine.gateway else "Work on a login node."
    return error(f"{backend.scheduler.name} does not answer: {said}.", remedy)


def unknown(partition: Partition) -> Finding:
    return error(f"Partition {partition.name} does not exist.", "Correct its name, or remove it.")
