"""The roots that keep job folders: what queued and running jobs read, and what the loaded configs name."""

import contextlib
import io
import os
import pickle
import time
from collections.abc import Collection, Iterable
from pathlib import PurePath
from types import FunctionType, ModuleType

from sisyphus import global_settings as gs
from sisyphus.base.errors import UserError
from sisyphus.base.notices import Progress
from sisyphus.base.process import ProcessId
from sisyphus.graph import graph, line_of
from sisyphus.job import Job
from sisyphus.job_path import AbstractPath
from sisyphus.loader import config_manager, loading
from sisyphus.manager.liveness import is_live
from sisyphus.model.job_parts import creators_of
from sisyphus.store import filesystem, records, removals, work_directory
from sisyphus.store.job_folder import JobFolder, work_dir_path
from sisyphus.store.reach import Inputs, Reach
from sisyphus.store.records import Cause, Step
from sisyphus.store.task_files import FINISHED, History


def live_roots(folders: Collection[str]) -> Reach:
    """Those of them that are queued or running, and what they read."""
    live, looked_at = {}, 0
    progress = Progress(lambda: f"Looking for queued and running jobs: {looked_at:,} of {len(folders):,} folders")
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
    with records.passing_over_newer(), contextlib.suppress(PermissionError):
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
    if any(verdict.step is Step.FAIL for verdict, _ in ended):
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
