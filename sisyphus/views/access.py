"""Whether this user may look into a job's folder, or change it."""

import contextlib
from collections.abc import Iterator

from sisyphus.base import notices
from sisyphus.base.errors import describe_denial
from sisyphus.job import Job
from sisyphus.model.job_parts import folder_of
from sisyphus.store.job_records import JobRecords


@contextlib.contextmanager
def passing_over_denial(job_id: str) -> Iterator[None]:
    """For a view of many jobs, which one closed folder must not spoil."""
    try:
        yield
    except PermissionError as error:
        notices.warn("inaccessible", f"its records are left out. {describe_denial(error)}", job_id)


def why_inaccessible(job: Job, to_write: bool = False) -> str | None:
    """None if all is well, and so for a job that has no folder yet."""
    try:
        JobRecords(folder_of(job).path).check_access(to_write)
    except PermissionError as error:
        return describe_denial(error)
    return None
