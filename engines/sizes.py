"""The numbers of workers with which a task may start. Unless it is elastic, there is only one."""

from sisyphus.backend import Request, Resources
from sisyphus.base import notices
from sisyphus.base.notices import counted


def worker_counts(resources: Resources) -> range:
    """Spares included, the best first."""
    most = resources.nodes + resources.spare_nodes
    return range(most, (resources.min_nodes if resources.is_elastic else most) - 1, -1)


def with_workers(resources: Resources, workers: int) -> Resources:
    """What so many of its workers need. Only those beyond its nodes are spares."""
    nodes = min(workers, resources.nodes)
    return resources | {"nodes": nodes, "spare_nodes": workers - nodes}


def smallest(resources: Resources) -> Resources:
    return with_workers(resources, resources.min_nodes) if resources.is_elastic else resources


def warn_if_always_short(request: Request, most: int, where: str) -> None:
    """`most` workers fit there when it is idle."""
    wanted = worker_counts(request.resources)[0]
    if most < wanted:
        spares = ", spares included" if request.resources.spare_nodes else ""
        message = (
            f"task {request.task_name!r} wants {counted(wanted, 'node')}{spares}, but {where} has room for only "
            f"{most} of them, so it runs on fewer. Ask for less, or make room."
        )
        notices.warn("always short of nodes", message, request.origin)
