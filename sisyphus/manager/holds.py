"""Tells early paths, such as checkpoints, who needs them and for how long."""

import contextlib
from collections.abc import Iterable

from sisyphus.graph import OutputTarget, SISGraph
from sisyphus.job import Job
from sisyphus.job_path import AbstractPath
from sisyphus.model.early_path import EarlyPath


class Holds:
    def __init__(self, graph: SISGraph) -> None:
        self._graph = graph
        self._held: dict[Job | OutputTarget, set[EarlyPath]] = {}
        self._reached: list[OutputTarget] = []
        self._creators: set[Job] = set()  # that may have something to tend

    def __bool__(self) -> bool:
        return bool(self._creators or self._reached)

    def take(self, holder: Job | OutputTarget, paths: Iterable[AbstractPath]) -> None:
        for path in paths:
            if isinstance(path, EarlyPath) and path.creator is not None and path not in self._held.get(holder, ()):
                self._held.setdefault(holder, set()).add(path)
                self._creators.add(path.creator)
                with contextlib.suppress(PermissionError):  # its creator is reported as inaccessible
                    path.hold_for(holder, self._graph)

    def release(self, holder: Job | OutputTarget) -> None:
        for path in self._held.pop(holder, ()):
            path.release_for(holder)
            self._creators.update(filter(None, [path.creator]))

    def release_later(self, target: OutputTarget) -> None:
        """A callback may have built jobs that need the same paths, and are yet to be looked at."""
        if target in self._held:
            self._reached.append(target)

    def tend(self) -> None:
        """Only when every known job has been looked at, for what nobody holds may now be deleted."""
        while self._reached:
            self.release(self._reached.pop())
        for job in self._creators:
            with contextlib.suppress(PermissionError):  # which must not keep the others from their turn
                job._sis_tend()
        self._creators = {job for job in self._creators if not job._sis_is_finished}
