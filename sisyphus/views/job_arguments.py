"""The arguments of any job, by its id: from the config, or from what its folder still holds."""

import contextlib
import functools
import os

from sisyphus.base import notices
from sisyphus.job import Job, created_jobs
from sisyphus.model import job_setup
from sisyphus.model.job_parts import folder_of
from sisyphus.provenance import argument_trees
from sisyphus.provenance.argument_trees import Tree
from sisyphus.store import filesystem
from sisyphus.store.job_folder import JobFolder, work_dir_path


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
        return {name: argument_trees.with_creators(tree) for name, tree in arguments.items()}

    @functools.cached_property
    def info(self) -> str | None:
        if self.job is None:
            return argument_trees.info_of(self.folder)
        with notices.silenced():
            return "".join(f"{line}\n" for line in job_setup.info_lines(self.job))

    @functools.cached_property
    def trees_from_text(self) -> dict[str, Tree] | None:
        """Coarser, and comparable only with their like."""
        return None if self.info is None else argument_trees.from_info(self.info)

    @functools.cached_property
    def unhashed(self) -> set[str]:
        """The arguments on which the id does not depend. A job's own hash() is tried with other values."""
        job = self.job
        if job is None:
            return set()
        names = set(job._sis_unhashed_names())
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


def class_of(job_id: str) -> str:
    """With its module."""
    return job_id.partition(".")[0]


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
    names.sort(key=lambda name: argument_trees.set_up_age_s(JobFolder(f"{parent}/{name}")))
    return list(dict.fromkeys(f"{kind}.{name.split('.')[1]}" for name in names))
