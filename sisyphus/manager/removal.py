"""The one rule for which job folders may be deleted or moved, and the one way in which they go."""

import os
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from sisyphus.graph import graph
from sisyphus.job import Job
from sisyphus.manager.roots import check_configs_are_loaded, job_folders, live_roots, named_roots, shown
from sisyphus.model.job_parts import folder_of
from sisyphus.store import filesystem, removals, work_directory
from sisyphus.store.job_folder import JobFolder
from sisyphus.store.reach import Reach, place

_NOT_A_JOB = "it is not a job's folder"
_OUT_OF_PLACE = "it is not where its id would put it, so someone has copied or renamed it"
_LAUNCHED = "`sis launch` started it, and no config tells whether you still need it"
_HAS_NEW_READER = "a job that reads from it has just been submitted"


class Result(NamedTuple):
    """Each by absolute folder."""

    gone: dict[str, str | None]  # where to, if it was moved
    kept: dict[str, str]  # why
    failed: dict[str, str]


class Removal:
    """Deletes folders, or moves them to what `new_name` gives. Of a link, only the link goes.

    `picked` are jobs that the user has chosen from the graph, whose rest is then a root. Without them the caller
    has left out what its configs use, and each folder must prove that it is a job's.
    """

    def __init__(self, new_name: Callable[[str], str] | None = None, picked: Collection[Job] | None = None) -> None:
        check_configs_are_loaded()
        self._new_name = new_name
        self._needs_proof = picked is None
        self._picked = [job._sis_path() for job in picked or ()]
        self._named = Reach()
        if picked is not None:
            staying = set(graph.jobs(update_graph=False)).difference(picked)
            self._named = named_roots(staying)
            for link in filter(os.path.islink, (folder_of(job).path for job in staying)):
                self._named.add_place(link, f"{shown(link)} is a link to it")

    def reasons_to_keep(self, folders: Sequence[str]) -> dict[str, str]:
        """As things stand now."""
        return self._with_readers(folders, self._own_reasons(folders))

    def carry_out(self, folders: Sequence[str], together: bool = False) -> Result:
        """`together` is for jobs that depend on each other, users first: none goes if one must stay."""
        result = Result({}, self._own_reasons(folders), {})
        free = [folder for folder in folders if folder not in result.kept]
        to_delete = {folder: folder for folder in free if removals.is_bin(folder)}  # an earlier removal left these
        bins = _make_bins([folder for folder in free if folder not in to_delete], result)
        with removals.announced(bins):
            result.kept.update(self._with_readers(folders, result.kept))
            for folder, its_bin in bins.items():
                if together and (result.kept or result.failed):
                    break
                if folder not in result.kept and self._take(folder, its_bin, result) and self._new_name is None:
                    to_delete[folder] = its_bin
        for folder, its_bin in to_delete.items():  # last, since it may take hours
            if folder not in result.kept:
                _delete(folder, its_bin, result)
        return result

    def _own_reasons(self, folders: Sequence[str]) -> dict[str, str]:
        reasons = {}
        for folder in folders:
            try:
                reason = self._own_reason(folder)
            except FileNotFoundError:
                reason = "someone else is changing it"
            except OSError as error:
                reason = f"{shown(error.filename or folder)} cannot be read: {error.strerror}"
            if reason is not None:
                reasons[folder] = reason
        return reasons

    def _own_reason(self, folder: str) -> str | None:
        if removals.is_bin(folder):
            return _NOT_A_JOB if self._new_name else work_directory.obstacle_to_deleting(folder)
        if self._needs_proof and not work_directory.is_provably_a_job(folder):
            return _NOT_A_JOB
        if self._needs_proof and work_directory.is_out_of_place(folder):
            return _OUT_OF_PLACE
        if self._needs_proof and work_directory.is_launched_run(folder):
            return _LAUNCHED
        obstacle_to = work_directory.obstacle_to_moving if self._new_name else work_directory.obstacle_to_deleting
        return self._named.why(folder) or obstacle_to(folder)

    def _with_readers(self, folders: Sequence[str], reasons: dict[str, str]) -> dict[str, str]:
        """Adds what queued and running jobs read, and what the outputs of the jobs that stay lead into."""
        if not folders:
            return {}
        everything = job_folders()
        reach = live_roots({*everything, *folders})
        if any(JobFolder(folder).is_finished() for folder in folders if folder not in reasons):  # so -co stays quick
            leaving = set(map(place, (*folders, *self._picked)))
            for folder in everything:
                if place(folder) not in leaving and not work_directory.is_set_aside(folder):
                    reach.add_job(folder, f"{shown(folder)} stays, and leads into it")
        return reach.keeps(folders, reasons)

    def _take(self, folder: str, its_bin: str, result: Result) -> bool:
        try:
            binned = removals.put_in_bin(folder, its_bin)
            if binned is None:
                result.kept[folder] = _HAS_NEW_READER if os.path.lexists(folder) else "someone else has removed it"
                return False
            if self._new_name is not None:
                result.gone[folder] = _move_on(binned, self._new_name(folder), back=folder)
        except OSError as error:
            result.failed[folder] = error.strerror or str(error)
            return False
        removals.withdraw_inputs(folder)
        return True


def _make_bins(folders: Sequence[str], result: Result) -> dict[str, str]:
    bins = {}
    for folder in folders:
        try:
            bins[folder] = removals.new_bin(folder)
        except OSError as error:
            result.failed[folder] = f"{shown(os.path.dirname(folder))} cannot be written: {error.strerror}"
    return bins


def _move_on(binned: str, target: str, back: str) -> str:
    try:
        os.rename(binned, target)
    except BaseException:
        if os.path.lexists(binned):
            os.rename(binned, back)
        raise
    return target


def _delete(folder: str, its_bin: str, result: Result) -> None:
    try:
        filesystem.remove_tree(its_bin)
    except OSError as error:
        result.failed[folder] = f"{error.filename}: {error.strerror}. What is left of it is in {shown(its_bin)}"
    else:
        result.gone[folder] = None


def clear(jobs: Sequence[Job], together: bool = False) -> Result:
    """Moves their folders aside, so that they start over. The result is by the folders that the jobs name."""
    named = {_place_to_clear(folder_of(job)): folder_of(job).path for job in jobs}
    gone, kept, failed = Removal(work_directory.cleared_name, jobs).carry_out(list(named), together)
    for folder, aside in gone.items():
        if aside is not None and folder != named[folder]:
            os.makedirs(folder, exist_ok=True)
            gone[folder] = link = work_directory.cleared_name(named[folder])
            os.symlink(aside, link)
    return Result(
        {named[folder]: aside for folder, aside in gone.items()},
        {named[folder]: why for folder, why in kept.items()},
        {named[folder]: why for folder, why in failed.items()},
    )


def _place_to_clear(folder: JobFolder) -> str:
    """A link keeps leading to where the user put the job. One to a finished job leads into someone else's work."""
    real = os.path.realpath(folder.path)
    is_placed = os.path.islink(folder.path) and not folder.is_finished() and os.access(os.path.dirname(real), os.W_OK)
    return real if is_placed else folder.path
