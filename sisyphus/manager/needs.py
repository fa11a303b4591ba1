"""Turns paths into what the scheduler waits for, and watches those that no job's end announces."""

import contextlib
import logging
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from sisyphus import global_settings as gs
from sisyphus.base import filesystem, notices
from sisyphus.base.errors import describe_exception
from sisyphus.graph import OutputTarget, SISGraph
from sisyphus.job import Job, created_jobs
from sisyphus.job_path import AbstractPath, availability_hook
from sisyphus.manager.events import Need
from sisyphus.model.job_progress import follows_creator
from sisyphus.model.traits import EarlyPath, horizon_of, traits_of
from sisyphus.store.job_folder import folder_of


class WatchedPath(NamedTuple):
    path: AbstractPath
    user: Job | None  # the first job found waiting for it
    unwritten: bool = False  # its creator is finished, but the file is not there
    why_missing: str | None = None  # what an early path says, once it is sure not to come


class Needs:
    def __init__(self, graph: SISGraph) -> None:
        self.jobs: dict[str, Job] = {}
        self.watched: dict[Hashable, WatchedPath] = {}
        self._by_creator: dict[str, list[Hashable]] = {}
        self._known: set[Hashable] = set()
        self._new: list[Hashable] = []
        self._graph = graph
        self._held: dict[Job | OutputTarget, set[EarlyPath]] = {}
        self._reached: list[OutputTarget] = []
        self._to_tend: set[Job] = set()  # creators of early paths

    def of(self, paths: Iterable[AbstractPath], user: Job | None) -> list[Need]:
        return [self._need(path, user) for path in paths]

    def _need(self, path: AbstractPath, user: Job | None) -> Need:
        creator = None
        if path.creator is not None:
            creator = path.creator._sis_id()
            # Recipes make stand-ins with a real job's id. If the real one exists, it is the one to run.
            self.jobs.setdefault(creator, created_jobs.get(creator, path.creator))
            if follows_creator(path):
                return Need(creator, creator)
        return Need(self._watch(_key_of(path), WatchedPath(path, user)), creator, horizon_of(path))

    def _watch(self, key: Hashable, watch: WatchedPath) -> Hashable:
        if key not in self._known:
            self._known.add(key)
            self._new.append(key)
            self.watched[key] = watch
            if watch.path.creator is not None:
                self._by_creator.setdefault(watch.path.creator._sis_id(), []).append(key)
        return key

    def unwritten_inputs(self, job: Job, were_just_seen: bool = False) -> list[Need]:
        """Inputs whose creator finished without writing them. The job would only fail on those."""
        unseen = () if were_just_seen else job._sis_inputs
        paths = [path for path in unseen if must_be_on_disk(path) and was_never_written(path)]
        paths += [path for path in job._sis_inputs if isinstance(path, EarlyPath) and why_missing(path)]  # gone again
        if paths and not gs.TASK_INPUTS_MUST_BE_AVAILABLE:
            notices.warn(
                "unwritten", f"{job} takes {paths[0].rel_path()}, which its creator never wrote.", job._sis_origin
            )
            return []
        keys = [("file", path.get_path()) for path in paths]
        return [
            Need(self._watch(key, WatchedPath(path, job, unwritten=True)), None)
            for key, path in zip(keys, paths, strict=True)
        ]

    def check_new(self) -> Iterator[Hashable]:
        new, self._new = self._new, []
        return self._check(new)

    def check_outputs_of(self, job_id: str) -> Iterator[Hashable]:
        return self._check(self._by_creator.pop(job_id, []))

    def check(self, paths: Iterable[AbstractPath]) -> Iterator[Hashable]:
        return self._check([_key_of(path) for path in paths])

    def check_all(self) -> Iterator[Hashable]:
        return self._check(list(self.watched))

    def _check(self, keys: list[Hashable]) -> Iterator[Hashable]:
        for key in keys:
            if (watch := self.watched.get(key)) is None:
                continue
            if _is_available(watch):
                del self.watched[key]
                yield key
            elif isinstance(watch.path, EarlyPath):
                self.watched[key] = watch._replace(why_missing=why_missing(watch.path))

    def is_open(self, path: AbstractPath) -> bool:
        """Whether it is still waited for. Any thread may ask."""
        if path.creator is None or not follows_creator(path):
            return _key_of(path) in self.watched
        creator = self.jobs.get(path.creator._sis_id(), path.creator)
        return not creator._sis_is_finished or ("file", path.get_path()) in self.watched

    def missing(self) -> list[WatchedPath]:
        """The watched paths that no job is going to make."""
        return [watch for watch in self.watched.values() if _is_missing(watch)]

    @property
    def wants_polling(self) -> bool:
        return bool(self.watched or self._to_tend or self._reached)

    # Early paths, such as checkpoints, are told who needs them and for how long.

    def hold(self, holder: Job | OutputTarget, paths: Iterable[AbstractPath]) -> None:
        for path in paths:
            if isinstance(path, EarlyPath) and path.creator is not None and path not in self._held.get(holder, ()):
                self._held.setdefault(holder, set()).add(path)
                self._to_tend.add(path.creator)
                with contextlib.suppress(PermissionError):  # its creator is reported as inaccessible
                    path.hold_for(holder, self._graph)

    def release(self, holder: Job | OutputTarget) -> None:
        for path in self._held.pop(holder, ()):
            path.release_for(holder)
            self._to_tend.update(filter(None, [path.creator]))

    def release_later(self, target: OutputTarget) -> None:
        """A callback may have built jobs that need the same paths, and are yet to be looked at."""
        if target in self._held:
            self._reached.append(target)

    def tend(self) -> None:
        """Only when every known job has been looked at, for what nobody holds may now be deleted."""
        while self._reached:
            self.release(self._reached.pop())
        for job in self._to_tend:
            with contextlib.suppress(PermissionError):  # which must not keep the others from their turn
                traits_of(job).tend()
        self._to_tend = {job for job in self._to_tend if not job._sis_is_finished}


def _key_of(path: AbstractPath) -> Hashable:
    creator = None if path.creator is None else path.creator._sis_id()
    return creator, path.path, id(type(path)), id(availability_hook(path))  # a user's callable need not be hashable


def _is_missing(watch: WatchedPath) -> bool:
    if watch.path.creator is None:
        return True
    return watch.why_missing is not None if isinstance(watch.path, EarlyPath) else watch.path.creator._sis_is_finished


def why_missing(path: EarlyPath) -> str | None:
    try:
        return path.why_missing()
    except Exception as error:  # as did its test of availability, which has said so
        return (
            f"{path.rel_path()} cannot be examined: {error}."
            if path.creator and path.creator._sis_is_finished
            else None
        )


def must_be_on_disk(path: AbstractPath) -> bool:
    """A worker asks no creator, but it does ask a path that has a test of its own."""
    return availability_hook(path) is None and type(path).available is AbstractPath.available


def was_never_written(path: AbstractPath) -> bool:
    """Raises PermissionError if there is no telling."""
    if path.creator is None or not path.creator._sis_is_finished or filesystem.exists(path.get_path()):
        return False
    folder = folder_of(path.creator)
    return not folder.output_may_still_appear(path.path, gs.WAIT_PERIOD_FOR_INPUTS_AVAILABLE)


def describe_absence(creator: Job, output: str) -> str:
    """Completes "the job is finished, but"."""
    record, why = folder_of(creator).output_sizes(), traits_of(creator).why_unwritten(output)
    never = "never wrote it" if why is None else f"never wrote it, as {why}"
    if record is None or output not in record.sizes:
        return f"{never}, or it was deleted"
    return never if record.sizes[output] is None else "the file has since been deleted"


def _is_available(watch: WatchedPath) -> bool:
    if watch.unwritten:
        return filesystem.is_visible(watch.path.get_path())
    try:
        if isinstance(watch.path, EarlyPath):
            watch.path.secure()
        return watch.path.available()
    except Exception as error:
        if notices.is_new(f"availability of {watch.path.rel_path()}"):
            logging.error(
                "Testing whether %s is available failed:\n%s", watch.path.rel_path(), describe_exception(error)
            )
        return False
