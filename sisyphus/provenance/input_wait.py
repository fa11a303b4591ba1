"""Waits for a task's inputs, but only while there is a reason to think that the filesystem is late."""

import logging
import os
import time
from collections.abc import Callable

from sisyphus import global_settings as gs
from sisyphus.base.errors import UserError
from sisyphus.identity import hashed_file
from sisyphus.job import Job
from sisyphus.job_path import AbstractPath, availability_hook
from sisyphus.model.traits import EarlyPath
from sisyphus.store import filesystem
from sisyphus.store.job_folder import JobFolder, output_size
from sisyphus.store.records import OutputSizes


def await_inputs(job: Job, submitted_elsewhere: bool) -> None:
    records: dict[str, OutputSizes | None] = {}  # of finished jobs, by folder
    for path in sorted(job._sis_inputs):
        file = path.get_path()
        if _await_existence(path, file, submitted_elsewhere):
            if not isinstance(path, EarlyPath):
                _await_content(file, records)
            hashed_file.check_unchanged(path)
        elif gs.TASK_INPUTS_MUST_BE_AVAILABLE:
            raise UserError(
                f"The input {file} does not exist on this host. Restore it, or clear the job that should have made it."
            )
        else:
            logging.warning("The input %s does not exist.", file)


def _await_existence(path: AbstractPath, file: str, submitted_elsewhere: bool) -> bool:
    def exists() -> bool:
        hook = availability_hook(path)
        return bool(hook(path)) if hook is not None else filesystem.is_visible(file)

    if (availability_hook(path) is None and os.path.exists(file)) or exists():
        return True
    limit_s = gs.WAIT_PERIOD_FOR_INPUTS_AVAILABLE
    made_by = JobFolder.containing(file)
    late = submitted_elsewhere or (made_by is not None and made_by[0].output_may_still_appear(made_by[1], limit_s))
    return late and wait_for(exists, limit_s, f"{file} to appear")


def _await_content(file: str, records: dict[str, OutputSizes | None]) -> None:
    limit_s = gs.WAIT_PERIOD_MTIME_OF_INPUTS
    made_by = JobFolder.containing(file) if filesystem.age_s(file) < limit_s else None
    if made_by is None:
        return
    folder, name = made_by

    def is_whole() -> bool:
        if folder.path not in records:
            if not folder.is_finished():  # released early: only its age can vouch for it
                return filesystem.age_s(file) >= limit_s
            records[folder.path] = folder.output_sizes()
        record = records[folder.path]
        size = None if record is None else record.sizes.get(name)
        return size is None or size == output_size(file)

    if not is_whole():
        wait_for(is_whole, limit_s - max(filesystem.age_s(file), 0), f"{file} to be complete")


def wait_for(condition: Callable[[], bool], limit_s: float, subject: str) -> bool:
    logging.info("Waiting up to %.0f s for %s", limit_s, subject)
    deadline = time.monotonic() + limit_s
    pause_s = 0.01
    while (left_s := deadline - time.monotonic()) > 0:
        time.sleep(min(pause_s, left_s))
        if condition():
            return True
        pause_s = min(pause_s * 1.5, 0.5)
    return False
