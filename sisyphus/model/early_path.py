"""Paths that come and go while their creator runs, and so must hear from the manager who needs them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sisyphus.job_path import Path

if TYPE_CHECKING:
    from sisyphus.graph import OutputTarget, SISGraph
    from sisyphus.job import Job


class EarlyPath(Path):
    """Once available it is whole, so no consumer waits for it to age. Only a manager calls these methods."""

    def hold_for(self, holder: Job | OutputTarget, graph: SISGraph) -> None:
        """An unfinished job, or a target, of this graph needs it."""

    def release_for(self, holder: Job | OutputTarget) -> None:
        """That job is finished, or that target reached."""

    def versions(self) -> dict[str, str | None]:
        """What can be made again under this name, and a sign of which it is now. Workers call this one too."""
        return {}

    def why_missing(self) -> str | None:
        """Why it will not become available, and what to do. None while it still may."""
        return None
