"""A note beside a job, by which another setup says that it has a link to it. Removals keep the job while that lasts."""

import contextlib
import hashlib
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sisyphus.base import filesystem, versioned_json
from sisyphus.base.process import host_name, user_name
from sisyphus.base.settings_files import work_dir_path
from sisyphus.store import removals
from sisyphus.store.reach import place

_NOTE = ".linked."


class _Note(NamedTuple):
    job: str  # the name of the folder beside it
    link: str
    work_dir: str  # in which the link lies
    user: str
    host: str


def leave(link: str, job_folder: str) -> None:
    """For a link that has been made. If the job is still there afterwards, it stays."""
    job, user = os.path.realpath(job_folder), user_name(os.getuid())
    note = _Note(os.path.basename(job), place(link), os.path.realpath(work_dir_path()), user, host_name())
    removals.write_for_all(_path(link, job), note)
    removals.protect_foreign(job)


def withdraw(link: str, job_folder: str) -> None:
    """The owner may be unable to see that the link is gone."""
    with contextlib.suppress(OSError):
        os.unlink(_path(link, job_folder))


def _path(link: str, job_folder: str) -> str:
    parent, job = os.path.split(job_folder)
    return f"{parent}/{_NOTE}" + hashlib.sha256(os.fsencode(f"{job}\0{place(link)}")).hexdigest()[:16]


def linked(job_folders: Iterable[str]) -> Iterator[tuple[str, str]]:
    """The jobs beside these that another setup has a link to, each with that reason."""
    for parent in set(map(os.path.dirname, job_folders)):
        with contextlib.suppress(PermissionError):  # then none of its jobs can be removed
            listed = filesystem.listing(parent)
            for path in (f"{parent}/{name}" for name in sorted(listed) if name.startswith(_NOTE)):
                if (note := _read(path)) is None:
                    continue
                if reason := _reason(note, f"{parent}/{note.job}", os.path.relpath(path)):
                    yield f"{parent}/{note.job}", reason
                elif note.job not in listed:
                    with contextlib.suppress(OSError):
                        os.unlink(path)


def _read(path: str) -> _Note | None:
    with contextlib.suppress(PermissionError):  # then its author has yet to look for a removal
        return versioned_json.read_flat(path, _Note)
    return None


def _reason(note: _Note, job_folder: str, path: str) -> str | None:
    """In doubt the link exists."""
    reason = f"{note.user} has a link to it, {note.link}"
    doubt = f"{reason}, which cannot be checked from here. If that is gone, delete {path}"
    try:
        target = os.readlink(note.link)
    except (FileNotFoundError, NotADirectoryError):
        return doubt if note.host != host_name() and not os.path.isdir(note.work_dir) else None
    except PermissionError:
        return doubt
    except OSError:  # it is no link any more
        return None
    # By its name, since another host may mount it elsewhere.
    leads_to_it = note.job in (*target.split("/"), *os.path.realpath(note.link).split("/"))
    return reason if leads_to_it and os.path.lexists(job_folder) else None
