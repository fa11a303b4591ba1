"""What spares a manager the look into each job: notes from workers, and indexes. Any of it may be lost.

A note only means "look now". A manager's inbox also holds its heartbeat.
"""

import contextlib
import functools
import hashlib
import os
from collections.abc import Mapping

from sisyphus import global_settings as gs
from sisyphus.base import filesystem, notices, versioned_json
from sisyphus.base.errors import why_unwritable
from sisyphus.base.process import ProcessId
from sisyphus.base.settings_files import private_folder
from sisyphus.store.task_files import TaskFiles

_ABANDONED_AFTER_S = 24 * 3600
_SIGN_OF_LIFE = ".alive"


def _inboxes() -> str:
    return private_folder("inbox")


def _inbox_of(manager: ProcessId) -> str:
    return f"{_inboxes()}/{_name_of_inbox(manager)}"


@functools.cache
def _name_of_inbox(manager: ProcessId) -> str:
    return hashlib.sha256(repr(tuple(manager)).encode()).hexdigest()[:16]


def subject_of(job_folder: str, task_name: str) -> str:
    return f"{os.path.basename(job_folder)[-120:]}.{task_name[-100:]}"


def notify_managers(files: TaskFiles, but: ProcessId | None = None) -> None:
    # Always a new name: this host may still believe in an earlier note that a manager has removed.
    note = f"{subject_of(files.job_folder, files.task_name)}.{files.task_id}.{os.urandom(4).hex()}"
    with contextlib.suppress(OSError):
        inboxes = _inboxes()
        for name in filesystem.listing(inboxes) - {but and _name_of_inbox(but)}:
            with contextlib.suppress(OSError):
                filesystem.touch(f"{inboxes}/{name}/{note}")


def heartbeat_of(manager: ProcessId) -> str:
    """It changes for as long as that manager has tasks under way."""
    inbox = _inbox_of(manager)
    with contextlib.suppress(OSError):
        if os.path.basename(inbox) in filesystem.listing(_inboxes()):
            return filesystem.tail(f"{inbox}/{_SIGN_OF_LIFE}", 1)
    return ""


def has_manager() -> bool:
    """Whether one has tasks under way in this work directory. One that was killed counts for HEARTBEAT_TIMEOUT."""
    with contextlib.suppress(OSError):
        signs = (f"{_inboxes()}/{name}/{_SIGN_OF_LIFE}" for name in filesystem.listing(_inboxes()))
        return any(filesystem.age_s(sign) < gs.HEARTBEAT_TIMEOUT for sign in signs)
    return False


class Inbox:
    def __init__(self) -> None:
        self._folder = _inbox_of(ProcessId.own())
        with contextlib.suppress(OSError):  # those of managers that were killed
            for name in filesystem.listing(_inboxes()):
                if _ABANDONED_AFTER_S < filesystem.age_s(f"{_inboxes()}/{name}/{_SIGN_OF_LIFE}") < float("inf"):
                    filesystem.remove_tree(f"{_inboxes()}/{name}")

    def keep_open(self) -> None:
        """To be called at each heartbeat."""
        try:
            filesystem.make_folder(self._folder)
            filesystem.write_atomically(f"{self._folder}/{_SIGN_OF_LIFE}", os.urandom(6).hex().encode())
        except OSError:
            if why := why_unwritable(_inboxes()):
                notices.warn("inbox", f"This manager learns of ended tasks late, by polling: {why}", where="")

    def take_notes(self) -> dict[str, list[int]]:
        """Task ids by subject."""
        notes: dict[str, list[int]] = {}
        with contextlib.suppress(OSError):
            for name in filesystem.listing(self._folder):
                subject, _, task_id = name.rpartition(".")[0].rpartition(".")
                if task_id.isdigit():
                    notes.setdefault(subject, []).append(int(task_id))
                    filesystem.remove(f"{self._folder}/{name}")
        return notes

    def close(self) -> None:
        with contextlib.suppress(OSError):
            filesystem.remove_tree(self._folder)


class JobIndex:
    """A text for each of some job ids."""

    def __init__(self, name: str) -> None:
        self._name = name

    def read(self) -> dict[str, str]:
        with contextlib.suppress(OSError, versioned_json.NewerFormat):
            return versioned_json.read(self._file, lambda cache: dict(cache["jobs"])) or {}
        return {}

    def update(self, changes: Mapping[str, str | None]) -> None:
        """None removes a job."""
        jobs = {job_id: text for job_id, text in {**self.read(), **changes}.items() if text is not None}
        with contextlib.suppress(OSError):
            filesystem.make_subfolder(os.path.dirname(self._file))
            filesystem.write_atomically(self._file, versioned_json.encode({"jobs": jobs}))

    @property
    def _file(self) -> str:
        return private_folder(self._name)


CHECKED = JobIndex("checked.json")  # the state in which each was not stale
CLEANED = JobIndex("cleaned.json")
