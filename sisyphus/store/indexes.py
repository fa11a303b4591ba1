"""Caches that spare a manager the look into each finished job. They may be deleted, and a write may be lost."""

import contextlib
import os
from collections.abc import Mapping

from sisyphus.store import filesystem, records
from sisyphus.store.job_folder import work_dir_path
from sisyphus.store.task_files import PRIVATE


class JobIndex:
    """A text for each of some job ids."""

    def __init__(self, name: str) -> None:
        self._name = name

    def read(self) -> dict[str, str]:
        with contextlib.suppress(OSError, records.NewerFormat):
            return records.read(self._file, lambda cache: dict(cache["jobs"])) or {}
        return {}

    def update(self, changes: Mapping[str, str | None]) -> None:
        """None removes a job."""
        jobs = {job_id: text for job_id, text in {**self.read(), **changes}.items() if text is not None}
        with contextlib.suppress(OSError):
            filesystem.make_subfolder(os.path.dirname(self._file))
            filesystem.write_atomically(self._file, records.encode({"jobs": jobs}))

    @property
    def _file(self) -> str:
        return os.path.join(work_dir_path(), PRIVATE, self._name)


CHECKED = JobIndex("checked.json")  # the state in which each was not stale
CLEANED = JobIndex("cleaned.json")
