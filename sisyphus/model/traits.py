"""How a library job, and its paths, describe themselves to the core, which tests for no such class."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from sisyphus.job_path import AbstractPath, Path, Variable
from sisyphus.model.frozen_code import SCRIPT_SUFFIXES
from sisyphus.model.job_setup import argument_record

if TYPE_CHECKING:
    from sisyphus.graph import OutputTarget, SISGraph
    from sisyphus.job import Job


class PlannedGroup(NamedTuple):
    """Of a gang. The amounts are for each worker."""

    name: str
    workers: int
    cpu: float
    gpu: int
    mem: float
    image: str | None
    env: dict[str, str]
    command: list[str]


class Traits:
    """Those of an ordinary job. They are no methods of Job, since any name there could clash with a recipe's."""

    is_training = False  # it may have checkpoints, metrics and notes

    def __init__(self, job: Job) -> None:
        self.job = job

    def scripts(self) -> list[str]:
        """The programs that it runs, by absolute path. STAGE_CODE freezes those that no job makes."""
        paths = [path for path in list(self.job._sis_inputs) if path.creator is None]
        return sorted(path.get_path() for path in paths if path.path.endswith(SCRIPT_SUFFIXES))

    def unhashed_names(self) -> Collection[str]:
        """The arguments that are known not to enter the id."""
        return self.job._sis_dropped_kwargs

    def arguments(self) -> dict[str, Any]:
        """As they are recorded, by name."""
        return argument_record(self.job)["arguments"]  # type: ignore[no-any-return]

    def result_variables(self) -> list[Variable]:
        return [path for path in self.job._sis_outputs.values() if isinstance(path, Variable)]

    def constructed_again(self, arguments: dict[str, Any]) -> None:
        """Another construction has given the same id."""

    def grow(self) -> None:
        """Adds the targets that follow from what the job has written so far."""

    def tend(self) -> None:
        """A manager has told the job's early paths of everyone who needs them. This one may write."""

    def chosen(self) -> list[Job] | None:
        """Of a selection that has been made: the jobs behind what it chose. Any thread may ask."""
        return None

    def why_unwritten(self, output: str) -> str | None:
        """If the job may leave that output out on purpose."""
        return None

    # What `sis plan` shows

    def program(self) -> list[str] | None:
        """What its ranks run, after the interpreter."""
        return None

    def variables(self) -> dict[str, str]:
        """Those that it sets for its ranks."""
        return {}

    def accumulation(self, nodes: int) -> list[int]:
        """The values of its placeholders for gradient accumulation on this many nodes."""
        return []

    def groups(self) -> list[PlannedGroup]:
        return []


@functools.singledispatch
def traits_of(job: Job) -> Traits:
    """A library job registers its own with `traits_of.register(ItsClass, ItsTraits)`."""
    return Traits(job)


def is_training(job: Job) -> bool:
    """It asks only the class, so any thread may."""
    return _is_class_of_trainings(type(job))


@functools.cache
def _is_class_of_trainings(kind: type[Job]) -> bool:
    return getattr(traits_of.dispatch(kind), "is_training", False)


class EarlyPath(Path):
    """It comes and goes while its creator runs. Once available it is whole, so no consumer waits for it to age."""

    horizon: int | None = None  # the step of its training beyond which it needs nothing; None is the end
    accepts_failure = False  # the wait for it ends also if its creator fails

    # Only a manager calls these three, and only they write.

    def hold_for(self, holder: Job | OutputTarget, graph: SISGraph) -> None:
        """An unfinished job, or a target, of this graph needs it."""

    def release_for(self, holder: Job | OutputTarget) -> None:
        """That job is finished, or that target reached."""

    def secure(self) -> None:
        """Called before each look at it, so that what is found available stays so."""

    # Queries

    def gathered(self) -> Sequence[AbstractPath]:
        """The paths that it stands for so far. Any thread may ask."""
        return ()

    def outlasts_reopening(self) -> bool:
        """Whether it stays as it is when its training goes on."""
        return False

    def versions(self) -> dict[str, str | None]:
        """What can be made again under this name, and a sign of which it is now."""
        return {}

    def why_missing(self) -> str | None:
        """Why it will not become available, and what to do. None while it still may."""
        return None


def horizon_of(path: AbstractPath) -> int | None:
    return path.horizon if isinstance(path, EarlyPath) else None
