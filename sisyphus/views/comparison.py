"""Compares jobs by their arguments, to tell why an id is new."""

import contextlib
import functools
import math
import os
import re
from collections import deque
from typing import NamedTuple

from sisyphus import global_settings as gs
from sisyphus.base import filesystem, notices
from sisyphus.base.masking import looks_secret
from sisyphus.base.settings_files import work_dir_path
from sisyphus.job import Job, created_jobs
from sisyphus.model import job_setup
from sisyphus.model.traits import traits_of
from sisyphus.store import argument_records
from sisyphus.store.argument_records import ABSENT, Tree, is_path, job_of, share_an_alias, text_of, varying
from sisyphus.store.job_folder import JobFolder, folder_of
from sisyphus.views.search import Names, job_on_disk
from sisyphus.views.snapshot import class_of
from sisyphus.views.states import passing_over_denial

_MOST_COMPARED = 100


class JobArguments:
    def __init__(self, job_id: str) -> None:
        self.id = job_id
        self.job = created_jobs.get(job_id)  # if the config builds it
        self.folder = _folder_of(job_id) if self.job is None else folder_of(self.job)
        self.paths_are_absolute = False  # so that one relative to the setup cannot be told from its hash

    @functools.cached_property
    def trees(self) -> dict[str, Tree] | None:
        record = self.folder.arguments() if self.job is None else job_setup.argument_record(self.job)
        return self._from_saved_job() if record is None else record["arguments"]

    def _from_saved_job(self) -> dict[str, Tree] | None:
        known = len(created_jobs)
        try:
            arguments = job_setup.argument_record(self.folder.load_job())["arguments"]
        except Exception:  # its recipe is gone, or has changed too much
            return None
        finally:
            while len(created_jobs) > known:  # loading registers it, but the config does not build it
                created_jobs.popitem()
        self.paths_are_absolute = True
        return {name: argument_records.with_creators(tree) for name, tree in arguments.items()}

    @functools.cached_property
    def info(self) -> str | None:
        if self.job is None:
            return argument_records.info_of(self.folder)
        with notices.silenced():
            return "".join(f"{line}\n" for line in job_setup.info_lines(self.job))

    @functools.cached_property
    def trees_from_text(self) -> dict[str, Tree] | None:
        """Coarser, and comparable only with their like."""
        return None if self.info is None else argument_records.from_info(self.info)

    @functools.cached_property
    def unhashed(self) -> set[str]:
        """The arguments on which the id does not depend. A job's own hash() is tried with other values."""
        job = self.job
        if job is None:
            return set()
        names = set(traits_of(job).unhashed_names())
        if getattr(type(job).hash, "__module__", "").startswith("sisyphus."):
            return names
        arguments = {**job._sis_kwargs, **job._sis_dropped_kwargs}
        for name in arguments.keys() - names:
            with contextlib.suppress(Exception), notices.silenced():
                others: tuple[object, ...] = (arguments[name], None, "another value", {}, 7)
                if len({type(job).hash(arguments | {name: other}) for other in others}) == 1:
                    names.add(name)
        return names

    def is_excluded_default(self, name: str) -> bool:
        """Whether `__sis_hash_exclude__` makes its value the same as not having it."""
        if self.job is None or name not in self.job._sis_kwargs:
            return False
        with contextlib.suppress(Exception):
            return bool(self.job.__sis_hash_exclude__[name] == self.job._sis_kwargs[name])
        return False


def _folder_of(job_id: str) -> JobFolder:
    path = os.path.join(work_dir_path(), job_id)
    if not os.path.isdir(path):  # its name may go on with tags, or it may have been cleared
        parent, name = os.path.split(path)
        path = min(
            (f"{parent}/{one}" for one in filesystem.listing(parent) if one.startswith(f"{name}.")), default=path
        )
    return JobFolder(path)


def siblings(job: Job) -> list[str]:
    """The ids of the other jobs of its class that have a folder, the latest first."""
    kind = class_of(job._sis_id())
    parent, prefix = os.path.split(os.path.join(work_dir_path(), f"{kind}."))
    own = os.path.basename(job._sis_id())
    names = [
        name for name in filesystem.listing(parent) if name.startswith(prefix) and not f"{name}.".startswith(f"{own}.")
    ]
    names.sort(key=lambda name: argument_records.set_up_age_s(JobFolder(f"{parent}/{name}")))
    return list(dict.fromkeys(f"{kind}.{name.split('.')[1]}" for name in names))


class Change(NamedTuple):
    """The fields are keys of `sis diff --json`."""

    job: str
    other: str
    argument: str | None  # the route to the value
    before: str | None
    after: str | None
    hashed: bool = True
    note: str | None = None
    through: tuple[str, ...] = ()  # the arguments that lead from the job that was asked about to this one


class _Step(NamedTuple):
    changes: list[Change]
    upstream: list[tuple[str, str, str]]  # the route, and the two jobs behind it


class Comparer:
    def __init__(self) -> None:
        self._arguments = functools.cache(JobArguments)
        self._step = functools.cache(self._compare)

    def nearest(self, job: Job, names: Names) -> str | None:
        """One that has had its alias or output; then the one with the fewest changes; then a former one; the latest."""
        linked = (job_on_disk(f"{gs.OUTPUT_DIR}/{name}") for name in names.outputs(job))
        hinted = {one._sis_id() for one in linked if one is not None}
        infos: dict[str, set[str]] = {}
        for other in siblings(job):
            with passing_over_denial(other):
                infos[other] = set((self._arguments(other).info or "").splitlines())
        own = set((self._arguments(job._sis_id()).info or "").splitlines())
        former = [other for other in infos if other not in created_jobs]
        namesakes = [other for other in former if other in hinted or share_an_alias(own, infos[other])]
        likely = sorted(namesakes or infos, key=lambda other: len(own ^ infos[other]))[:_MOST_COMPARED]  # cheap to tell
        others = sorted(filter(set(likely).__contains__, infos), key=lambda other: other in created_jobs)
        best, fewest = None, math.inf
        for other in filter(self._is_readable, others):
            count = sum(change.hashed for change in self.changes(job._sis_id(), other, give_up_at=fewest))
            if count < fewest:
                best, fewest = other, count
        return best

    def _is_readable(self, job_id: str) -> bool:
        arguments = self._arguments(job_id)
        with passing_over_denial(job_id):
            return arguments.trees is not None or arguments.trees_from_text is not None
        return False

    def changes(self, job_id: str, other: str, give_up_at: float = math.inf) -> list[Change]:
        found: list[Change] = []
        reached_by: dict[tuple[str, str], tuple[tuple[str, str], str] | None] = {(job_id, other): None}
        queue, hashed = deque(reached_by), 0
        while queue and hashed < give_up_at:
            pair = queue.popleft()
            step = self._step(*pair)
            through: list[str] = []
            link = reached_by[pair] if step.changes else None
            while link is not None:
                through.append(link[1])
                link = reached_by[link[0]]
            found += [change._replace(through=tuple(reversed(through))) for change in step.changes]
            hashed += sum(change.hashed for change in step.changes)
            for route, new, old in step.upstream:
                if (new, old) not in reached_by:
                    reached_by[new, old] = (pair, route)
                    queue.append((new, old))
        return found

    def _compare(self, job_id: str, other: str) -> _Step:
        new, old = self._arguments(job_id), self._arguments(other)
        change = functools.partial(Change, job_id, other)
        after, before = new.trees, old.trees
        from_text = after is None or before is None
        if from_text:
            after, before = new.trees_from_text, old.trees_from_text
        if after is None or before is None:
            gone = other if before is None else job_id
            return _Step([change(None, None, None, note=f"{gone} has left no record of its arguments")], [])
        step = _Step([], [])
        if class_of(job_id) != class_of(other):
            step.changes.append(change("(class)", class_of(other), class_of(job_id)))
        places = list(varying([before, after]))
        moved = {job_of(was) for _, _, (was, _) in places} & {job_of(now) for _, _, (_, now) in places}
        for name, route, (was, now) in places:
            sources = job_of(now), job_of(was)
            if was == ABSENT and route == name and new.is_excluded_default(name):
                continue
            if (old.paths_are_absolute or new.paths_are_absolute) and _may_be_one_file(was, now):
                continue
            if name in new.unhashed:
                step.changes.append(change(route, _shown(was, route), _shown(now, route), hashed=False))
                continue
            if sources[0] and sources[1] and _are_versions(sources[0], sources[1]) and moved.isdisjoint(sources):
                step.upstream.append((route, sources[0], sources[1]))
                if not is_path(now) or not is_path(was) or now["name"] == was["name"]:
                    continue
            step.changes.append(change(route, _shown(was, route), _shown(now, route)))
        if job_id != other and not step.upstream and not any(one.hashed for one in step.changes):
            unseen = "the inside of an argument, " if from_text else ""
            note = f"no hashed argument differs, so {unseen}its hash() or __sis_version__ has changed"
            step.changes.append(change(None, None, None, note=note))
        return step


def _shown(value: Tree, route: str) -> str:
    secret = next(filter(looks_secret, re.findall(r"[\w-]+", route)), "")
    return text_of(argument_records.without_secrets(value, secret))


def _are_versions(job_id: str, other: str) -> bool:
    return job_id != other and class_of(job_id) == class_of(other)


def _may_be_one_file(one: Tree, other: Tree) -> bool:
    if not (is_path(one) and is_path(other)) or one["origin"] or other["origin"]:
        return False
    shorter, longer = sorted((one["name"], other["name"]), key=len)
    return bool(longer.endswith(f"/{shorter}"))


def words_of(route: str) -> list[str]:
    """As a user would name an argument: args[--batch-size] has args and batch_size."""
    return [word.lstrip("-").replace("-", "_") for word in re.findall(r"[\w-]+", route.lower())]
