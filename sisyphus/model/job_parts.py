"""A job's folder and its inputs' creators. These are no methods, since any name on Job could clash with a recipe's."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from sisyphus.store.job_folder import JobFolder

if TYPE_CHECKING:
    from sisyphus.job import Job


def folder_of(job: Job) -> JobFolder:
    return JobFolder(job._sis_path(abspath=True))


def creators_of(job: Job) -> Iterable[Job]:
    return (path.creator for path in job._sis_inputs if path.creator is not None)
