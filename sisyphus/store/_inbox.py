"""Notes from workers to managers on other hosts. A note only means "look now", and may be lost."""

import contextlib
import os

from sisyphus.store import _files
from sisyphus.store._job_folder import work_dir_path
from sisyphus.store._task_files import PRIVATE, TaskFiles

_ABANDONED_AFTER_S = 24 * 3600
_SIGN_OF_LIFE = ".alive"


def _inboxes() -> str:
    return os.path.join(work_dir_path(), PRIVATE, "inbox")


def subject_of(job_folder: str, task_name: str) -> str:
    return f"{os.path.basename(job_folder)[-120:]}.{task_name[-100:]}"


def notify_managers(files: TaskFiles) -> None:
    # Always a new name: this host may still believe in an earlier note that a manager has removed.
    note = f"{subject_of(files.job_folder, files.task_name)}.{files.task_id}.{os.urandom(4).hex()}"
    with contextlib.suppress(OSError):
        for manager in _files.listing(_inboxes()):
            with contextlib.suppress(OSError):
                _files.touch(f"{_inboxes()}/{manager}/{note}")


class Inbox:
    def __init__(self) -> None:
        self._folder = f"{_inboxes()}/{os.urandom(8).hex()}"

    def keep_open(self) -> None:
        """To be called now and then. It also removes the inboxes of managers that were killed."""
        with contextlib.suppress(OSError):
            _files.make_folder(self._folder)
            _files.write_atomically(f"{self._folder}/{_SIGN_OF_LIFE}", b"")
            for name in _files.listing(_inboxes()):
                if _ABANDONED_AFTER_S < _files.age_s(f"{_inboxes()}/{name}/{_SIGN_OF_LIFE}") < float("inf"):
                    _files.remove_tree(f"{_inboxes()}/{name}")

    def take_notes(self) -> dict[str, list[int]]:
        """Task ids by subject."""
        notes: dict[str, list[int]] = {}
        with contextlib.suppress(OSError):
            for name in _files.listing(self._folder):
                subject, _, task_id = name.rpartition(".")[0].rpartition(".")
                if task_id.isdigit():
                    notes.setdefault(subject, []).append(int(task_id))
                    _files.remove(f"{self._folder}/{name}")
        return notes

    def close(self) -> None:
        with contextlib.suppress(OSError):
            _files.remove_tree(self._folder)
