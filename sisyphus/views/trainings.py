"""What the views say of trainings. Any other job costs no look at the disk, and any thread may ask."""

import contextlib

from sisyphus.attempts.policy import saved_step
from sisyphus.base.versioned_json import passing_over_newer
from sisyphus.job import Job
from sisyphus.model.traits import is_training
from sisyphus.store import training_notes
from sisyphus.store.job_folder import folder_of
from sisyphus.store.job_records import JobRecords
from sisyphus.store.task_files import Attempt, History


def cut_short_at(finished: Job) -> int | None:
    if is_training(finished):
        with contextlib.suppress(PermissionError), passing_over_newer():
            record = training_notes.cut_short(folder_of(finished).path)
            return None if record is None else record.step
    return None


def cut_short_text(step: int | None) -> str | None:
    return None if step is None else f"cut short at step {step}"


def warnings_of(job: Job) -> list[str]:
    with contextlib.suppress(PermissionError), passing_over_newer():
        return training_notes.warnings(folder_of(job).path) if is_training(job) else []
    return []


def attempts_at_training(job: Job) -> list[Attempt]:
    """Those of the task that saves its checkpoints."""
    with contextlib.suppress(PermissionError):
        records = JobRecords(folder_of(job).path)
        for task, task_id in records.task_ids():
            own = records.attempts(task, task_id)
            if any(one.intent and one.intent.policy.checkpoints is not None for one in own):
                return own
    return []


def paused_at(paused: Job) -> int | None:
    return saved_step(History(attempts=attempts_at_training(paused)))
