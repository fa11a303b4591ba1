"""Whether a finished job was made from something that has changed since. It only reads, and calls no hook."""

import functools
import os
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.job import Job
from sisyphus.job_path import AbstractPath, Path
from sisyphus.model.job_parts import folder_of
from sisyphus.model.traits import Traits, traits_of
from sisyphus.provenance import fingerprints
from sisyphus.store import sources
from sisyphus.store.sources import TaskSources


def why_stale(job: Job) -> list[str]:
    """Each reason completes "it is finished, but". For many jobs, use one Present."""
    return Present().why_stale(job)


class Present:
    """Things as they are now. Each outside file is looked at once."""

    def __init__(self) -> None:
        self._status = functools.cache(fingerprints.status_of)
        self._digest = functools.cache(fingerprints.digest_of)
        self._methods = functools.cache(_methods_of)
        self._signatures: dict[Hashable, str] = {}

    def why_stale(self, job: Job) -> list[str]:
        folder = folder_of(job)
        reasons = self.changes(job, sources.sources_of(folder.path))
        is_finished = reasons and (job._sis_is_finished or folder.is_finished())
        return reasons if is_finished else []

    def changes(self, job: Job, recorded: Mapping[str, TaskSources]) -> list[str]:
        return list(dict.fromkeys(one for task in recorded.items() for one in self._changes(job, *task)))

    def signature(self, job: Job) -> str:
        """As long as it stays the same, so does the answer. It needs nothing from the job's folder."""
        is_plain = type(traits_of(job)).scripts is Traits.scripts and all(map(_is_plain_output, list(job._sis_inputs)))
        is_plain = is_plain and not job._sis_hidden_state
        outside, versions = ((), {}) if is_plain else (_outside_names(job), fingerprints.versions_of(job))
        key = type(job), frozenset(outside), frozenset(versions.items())
        if key not in self._signatures:  # the jobs of a sweep have one
            files = [(name, self._status(os.path.join(gs.BASE_DIR, name))) for name in sorted(key[1])]
            state = files, sorted(key[2]), self._methods(type(job))
            self._signatures[key] = fingerprints.digest(repr(state).encode())
        return self._signatures[key]

    def _changes(self, job: Job, task_name: str, recorded: TaskSources) -> Iterator[str]:
        for name in sorted(recorded.files.keys() & _outside_names(job)):
            if self._differs(os.path.join(gs.BASE_DIR, name), recorded.files[name]):
                yield f"{name} has changed since it ran"
        yield from fingerprints.changed_versions(job, recorded.versions)
        if fingerprints.method_differs(recorded.method, fingerprints.method_of(type(job), task_name)):
            yield f"{type(job).__name__}.{task_name}() has changed since it ran"

    def _differs(self, path: str, recorded: list[Any]) -> bool:
        size, modified, digest = recorded[:3]
        status = self._status(path)
        if status is None or status == (size, modified):  # inputs that were deleted after use change no result
            return False
        return status[0] != size or digest is None or self._digest(path) not in (digest, None)


def _is_plain_output(path: AbstractPath) -> bool:
    return type(path) is Path and path.creator is not None


def _outside_names(job: Job) -> set[str]:
    paths = [path.get_path() for path in list(job._sis_inputs) if path.creator is None]
    return set(map(fingerprints.name_of, [*paths, *traits_of(job).scripts()]))


def _methods_of(kind: type) -> str:
    """Any of them may be a task."""
    names = sorted({name for base in kind.__mro__ if base not in (Job, object) for name in vars(base)})
    return fingerprints.digest(repr([fingerprints.method_of(kind, name) for name in names]).encode())
