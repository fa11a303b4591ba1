"""Asks a RayEngine's cluster what it has."""

from collections.abc import Iterator

from sisyphus.doctor.findings import Finding, ok, warning
from sisyphus.engines import RayEngine


def check(engine: RayEngine) -> Iterator[Finding]:
    nodes = engine._cluster.nodes()
    alive = [node for node in nodes if node.is_alive]
    cpus, gpus = (sum(node.resources.get(key, 0) for node in alive) for key in ("CPU", "GPU"))
    yield ok(f"Ray at {engine._cluster.address} answers, with {len(alive)} nodes, {cpus:g} CPUs and {gpus:g} GPUs.")
    if dead := sorted(node.name for node in nodes if not node.is_alive):
        yield warning(f"Ray has lost {', '.join(dead)}.", "Tasks that need them will wait. See: ray status")
