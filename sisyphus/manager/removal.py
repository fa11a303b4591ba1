"""The one rule for which job folders may be deleted or moved, and the one way in which they go."""

import contextlib
import io
import os
import pickle
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import NamedTuple

from sisyphus import global_settings as gs
from sisyphus.base import filesystem, versioned_json
from sisyphus.base.errors import UserError
from sisyphus.base.notices import ProgressLine
from sisyphus.base.process import ProcessId
from sisyphus.base.settings_files import work_dir_path
from sisyphus.graph import graph, line_of
from sisyphus.job import Job
from sisyphus.job_path import AbstractPath, creators_of
from sisyphus.loader import config_manager, loading
from sisyphus.manager.liveness import is_live
from sisyphus.store import link_notes, removals, work_directory
from sisyphus.store.job_folder import JobFolder, folder_of
from sisyphus.store.reach import Inputs, Reach, place
from sisyphus.store.records import Cause, Step
from sisyphus.store.task_files import FINISHED, History

_NOT_A_JOB = "it is not a job's folder"
_OUT_OF_PLACE = "it is not where its id would put it, so someone has copied or renamed it"
_LAUNCHED = "`sis launch` started it, and no config tells whether you still need it"
_HAS_NEW_READER = "a job that reads from it has just been submitted, or a link to it has just been made"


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
        linked_job = os.path.realpath(folder) if os.path.islink(folder) else None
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
        if linked_job is not None:
            link_notes.withdraw(folder, linked_job)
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


def live_roots(folders: Collection[str]) -> Reach:
    """Those of them that are queued or running, and what they read; and those that other setups have links to."""
    live, looked_at = {}, 0
    progress = ProgressLine(lambda: f"Looking for queued and running jobs: {looked_at:,} of {len(folders):,} folders")
    published = dict(removals.published_inputs())
    for folder in folders:
        looked_at += 1
        progress.tell_if_due()
        with contextlib.suppress(PermissionError):  # then it has published its inputs, if it is unfinished
            if not JobFolder(folder).is_finished() and _is_under_way(folder):
                live[folder] = Inputs.of(folder)
            published.pop(folder, None)
    reach = Reach()
    for folder in live:
        reach.add_place(folder, "one of its tasks is queued or running")
    for folder, inputs in live.items():
        reach.add_inputs(inputs, f"a queued or running job reads from it, {shown(folder)}")
    for folder, reason in link_notes.linked(folders):
        reach.add_place(folder, reason)
        reach.add_job(folder, reason)
    for folder, names in published.items():
        for name in names if _may_exist(folder) else ():
            reach.add_name(name, f"{shown(folder)} reads from it, is unfinished, and cannot be read by you")
    return reach


def _entered_afresh(folder: str) -> bool:
    if os.path.basename(folder).isidentifier():  # a recipe's package, in which a new job may not be listed yet
        filesystem.refresh(folder)
    return True


def _may_exist(folder: str) -> bool:
    try:
        os.lstat(folder)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return True


def _is_under_way(folder: str) -> bool:
    """In doubt it is."""
    job = JobFolder(folder)
    with versioned_json.passing_over_newer(), contextlib.suppress(PermissionError):
        job.refresh_records()
        submitted = work_directory.submitted_ids(folder)
        tasks = [job.task(name, task_id) for name, task_ids in submitted.items() for task_id in task_ids]
        listed = job.names()
        for task in tasks:
            if task.name(FINISHED) not in listed:
                task.refresh_records()
        histories = [one for name, task_ids in submitted.items() for one in job.histories(name, task_ids).values()]
        return is_live(folder) or _is_between_attempts(histories)
    return True


def _is_between_attempts(histories: list[History]) -> bool:
    """One has just ended, and its manager is about to submit the next, or the job's next task."""
    if any(history.stopped for history in histories):
        return False
    ended = [(one.last.verdict, one.last_intent) for one in histories if one.last and one.last.verdict]
    if any(verdict.step in (Step.FAIL, Step.PAUSE) for verdict, _ in ended):
        return False
    since = time.time() - gs.WAIT_PERIOD_BETWEEN_CHECKS - gs.HEARTBEAT_TIMEOUT
    managers = {
        intent.submitter
        for verdict, intent in ended
        if intent and verdict.time > since and verdict.outcome.cause is not Cause.WITHDRAWN
    }
    return any(manager.is_alive() is not False for manager in managers - {ProcessId.own()})


def named_roots(jobs: Collection[Job]) -> Reach:
    """What these jobs and the graph's targets read by name, and not as the output of a job."""
    reach = Reach()

    def add_named(origin: str, paths: Iterable[AbstractPath]) -> None:
        for path in paths:
            if path.creator is None:
                reach.add(path.get_path(), f"{origin or 'the config'} reads from it by the name {path.rel_path()}")

    for job in jobs:
        add_named(job._sis_origin, job._sis_inputs)
    for target in graph.targets:
        add_named(line_of(target), target.required_full_list)
    for job in jobs:
        held = _Held(job)
        add_named(job._sis_origin, held.paths)
        known = [one._sis_id() for one in (job, *creators_of(job))]  # a text may only repeat a real dependency
        texts = (text for text in held.texts if "/" not in text or not any(one in text for one in known))
        reach.add_texts(texts, f"{job._sis_origin} names it in a string", [gs.BASE_DIR])
    return reach


class _Held(pickle.Pickler):
    """The strings and paths that a job's worker would get through pickle."""

    def __init__(self, job: Job) -> None:
        super().__init__(io.BytesIO())
        self.texts: set[str] = set()
        self.paths: set[AbstractPath] = set()
        for name, value in vars(job).items():
            if not name.startswith("_sis_") or name in ("_sis_kwargs", "_sis_dropped_kwargs", "_sis_environment"):
                with contextlib.suppress(Exception):  # a finished job need not be picklable
                    self.dump(value)

    def persistent_id(self, value: object) -> int | None:
        """A result other than None makes pickle pass over the value."""
        if isinstance(value, AbstractPath):
            self.paths.add(value)
        elif isinstance(value, str | PurePath):
            self.texts.add(str(value))
        elif not isinstance(value, Job | FunctionType | ModuleType):
            return None
        return 0


def job_folders() -> list[str]:
    """All in the work directory, whoever made them."""
    work = os.path.normpath(work_dir_path())
    filesystem.refresh(work)
    return list(work_directory.job_folders(work, enter=_entered_afresh))


def check_configs_are_loaded() -> None:
    """A config may itself call the cleaner, once those before it have loaded."""
    named, current = loading.named, config_manager.current_config
    to_come = named[named.index(current) + 1 :] if current in named else []
    failed = ["an async config"] if loading.async_configs is not None and loading.async_configs.has_lost_a_task else []
    if missing := [name for name in (*loading.incomplete, *to_come, *failed) if name != current]:
        raise UserError(
            f"Nothing was removed, because {missing[0]} has not loaded to its end, and so its jobs are unknown. "
            "Fix that config, and start again."
        )


def shown(folder: str) -> str:
    return folder.removeprefix(os.path.join(gs.BASE_DIR, ""))
