"""The graph's shape as plain columns. It can be saved, and a query over all jobs need not touch any of them."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from sisyphus import global_settings as gs
from sisyphus.job import Job
from sisyphus.job_path import AbstractPath, availability_hook
from sisyphus.model.job_progress import follows_creator
from sisyphus.model.traits import is_training

if TYPE_CHECKING:
    from sisyphus.views.snapshot import Entry


class NeedsConfig(BaseException):
    """The index lacks what was asked of it. It is no Exception, which would be taken for a fault of the job."""


class Restored:
    """Marks a job that comes from the index."""


@dataclasses.dataclass
class Outline:
    """A job is known by its number, and comes after its inputs."""

    jobs: Sequence[Job]
    ids: list[str]
    sources: list[list[int]]  # the creators of its inputs
    files: dict[int, list[str]]  # its inputs that no job makes
    special: set[int]  # these, or their inputs, have their own rules for being finished or available
    trainings: set[int]
    folders: dict[int, str]  # below the work directory, where that is not the id
    aliases: dict[int, list[str]]  # with and without their prefixes
    # Jobs with the same likeness have the same class, tasks and hold, and take only plain outputs. 0 is unknown.
    likeness: Sequence[int]

    @functools.cached_property
    def numbers(self) -> dict[str, int]:
        return dict(zip(self.ids, range(len(self.ids)), strict=True))


def outline_of(entries: Sequence[Entry]) -> Outline:
    jobs, ids = [entry.job for entry in entries], [entry.id for entry in entries]
    outline = Outline(jobs, ids, [], {}, set(), set(), {}, {}, [0] * len(ids))
    work = os.path.join(gs.WORK_DIR, "")
    for number, entry in enumerate(entries):
        job, folder = entry.job, entry.job._sis_path()
        outline.sources.append([outline.numbers[source.id] for source in entry.inputs])
        if files := [path.get_path() for path in entry.paths if path.creator is None]:
            outline.files[number] = files
        is_unlisted = folder.endswith(("/", ".")) or overrides(job, "_sis_path")  # hash() may end an id so
        if is_unlisted or overrides(job, "_sis_finished") or not all(map(is_plain, entry.paths)):
            outline.special.add(number)
        if is_training(job):
            outline.trainings.add(number)
        if folder != work + entry.id:
            outline.folders[number] = folder.removeprefix(work)
        if aliases := job.get_aliases():
            outline.aliases[number] = sorted({form for alias in aliases for form in forms_of(job, alias)})
    return outline


def forms_of(job: Job, name: str) -> set[str]:
    """Of one of its aliases or outputs."""
    return {name, *(os.path.join(prefix, name) for prefix in job._sis_alias_prefixes if prefix)}


def overrides(job: Job, method: str) -> bool:
    return getattr(getattr(job, method), "__module__", None) != Job.__module__


def is_plain(path: AbstractPath) -> bool:
    """Whether it is available once its creator is finished, or else once it exists."""
    if path.creator is not None:
        return follows_creator(path)
    return availability_hook(path) is None and type(path).available is AbstractPath.available
