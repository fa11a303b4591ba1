"""Whether a job folder is in use, found without a config and without loading the job."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from sisyphus import global_settings as gs
from sisyphus.attempts.policy import WITH_ENGINE, Status
from sisyphus.base import versioned_json
from sisyphus.base.settings_files import work_dir_path
from sisyphus.engine import process_engine
from sisyphus.job import Job
from sisyphus.store import work_directory
from sisyphus.store.job_folder import JobFolder
from sisyphus.task import Task, recorded_task

if TYPE_CHECKING:
    from sisyphus.attempts.observer import Observer

_TAGGED = re.compile(r"([^.]+\.[0-9A-Za-z]{12})\.(.{1,79})")


def is_live(folder: str) -> bool:
    """Whether one of its tasks is queued or running. In doubt it is."""
    with versioned_json.passing_over_newer(), contextlib.suppress(OSError):
        return any(live_ids(folder))
    return True


def live_ids(folder: str) -> Iterator[tuple[Task, int, Status]]:
    return (entry for entry in submitted_ids(folder) if entry[2].state in WITH_ENGINE)


def submitted_ids(folder: str, observer: "Observer | None" = None) -> Iterator[tuple[Task, int, Status]]:
    """Of an unfinished job. The tasks are stand-ins, with the names by which engines know them.

    Only an `observer` that has looked before can tell that a heartbeat has stopped.
    """
    from sisyphus.attempts.observer import Observer  # slow to import, and `stand_in` has no need of it

    if JobFolder(folder).is_finished():
        return
    for task_name, task_ids in work_directory.submitted_ids(folder).items():
        task = recorded_task(stand_in(folder), task_name, min(task_ids, default=1))
        statuses = (observer or Observer(process_engine(), read_only=True)).statuses(task, sorted(task_ids))
        yield from ((task, task_id, status) for task_id, status in statuses.items())


def stand_in(folder: str) -> Job:
    """Has the id and the folder of a job whose recipe may be long gone, and nothing else."""
    job = object.__new__(Job)
    job._sis_id_cache = os.path.normpath(folder).removeprefix(os.path.normpath(work_dir_path()) + os.sep)
    tagged = _TAGGED.fullmatch(job._sis_id()) if gs.JOB_USE_TAGS_IN_PATH and ".cleared." not in folder else None
    if tagged is not None:  # engines know it by its id alone
        job._sis_id_cache, job._sis_tags = tagged[1], [tagged[2]]
    return job
