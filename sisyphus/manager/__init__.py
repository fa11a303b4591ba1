"""The manager, which computes the targets of a graph."""

from collections.abc import Iterable

from sisyphus.job import Job
from sisyphus.manager.manager import Manager

__all__ = ["Manager", "create_aliases"]


def create_aliases(jobs: Iterable[Job]) -> None:
    """Makes the links under alias/ for these jobs."""
    from sisyphus.manager.links import Links

    links = Links()
    for job in jobs:
        links.link_aliases(job)
