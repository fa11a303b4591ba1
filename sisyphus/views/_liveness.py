"""Whether a job folder is in use, found without a config and without loading the job."""

import os

from sisyphus import global_constants as s
from sisyphus.engine import _process_engine
from sisyphus.job import Job
from sisyphus.manager._observer import Observer
from sisyphus.store import _work_directory
from sisyphus.store._job_folder import JobFolder, work_dir_path
from sisyphus.task import Task

_LIVE = (s.STATE_QUEUE, s.STATE_QUEUE_ERROR, s.STATE_RUNNING)


def is_live(folder: str) -> bool:
    """Whether one of its tasks is queued or running. In doubt it is."""
    if JobFolder(folder).is_finished():
        return False
    for task_name, task_ids in _work_directory.submitted_ids(folder).items():
        statuses = Observer(_process_engine(), read_only=True).statuses(_stand_in(folder, task_name), task_ids)
        if any(status.state in _LIVE for status in statuses.values()):
            return True
    return False


def _stand_in(folder: str, task_name: str) -> Task:
    """Has the names by which engines know the task. Its recipe may be long gone."""
    job = object.__new__(Job)
    job._sis_id_cache = folder.removeprefix(os.path.normpath(work_dir_path()) + os.sep)
    task = Task(task_name)
    task._job = job
    return task
