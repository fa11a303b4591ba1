"""Tells a copy of a folder from the folder itself. A copy has the records of work that goes on somewhere else."""

import contextlib
import functools
import os
from typing import Any, NamedTuple

from sisyphus import global_settings as gs
from sisyphus.base import filesystem
from sisyphus.base.process import ProcessId, host_name
from sisyphus.base.versioned_json import build


class Origin(NamedTuple):
    """The folder for which a record was written, as its writer saw it."""

    path: str
    inode: int | None
    host: str

    @classmethod
    def within(cls, data: dict[str, Any]) -> "Origin | None":
        return build(cls, data["origin"]) if data.get("origin") else None


def origin_of(folder: str) -> Origin:
    return Origin(folder, _inode(folder), host_name())


def origin_in(setup: str, folder: str) -> Origin:
    """For a record without one: where `folder` would lie in the setup that wrote it."""
    in_work_dir = os.path.relpath(folder, os.path.join(gs.BASE_DIR, gs.WORK_DIR))
    return Origin(os.path.normpath(os.path.join(setup, gs.WORK_DIR, in_work_dir)), None, "")


def origin_by_process(process: ProcessId, folder: str) -> Origin | None:
    """Managers and workers stay in their setup's folder."""
    setup = process.cwd()
    return None if setup is None else origin_in(setup, folder)


def is_copy(folder: str, origin: Origin) -> bool:
    """In doubt it is not. A rename and a second mount keep a folder's inode; no way of copying does."""
    if origin.path == folder:
        return False
    has_new_inode = origin.inode is None or _inode(folder) not in (origin.inode, None)
    is_from_here = origin.host == host_name()  # on another host, the same path may mean another folder
    if os.path.isdir(origin.path) and (has_new_inode or is_from_here):
        return not _is_same_folder(folder, origin.path)
    return origin.inode is not None and has_new_inode and is_from_here


def _inode(folder: str) -> int | None:
    try:
        return os.stat(folder).st_ino
    except OSError:
        return None


def _is_same_folder(folder: str, other: str) -> bool:
    """Two mounts of one share may agree on no number, but each shows what is written through the other."""
    probe = filesystem.draft_name(f"{folder}/")
    try:
        if os.path.samefile(folder, other):
            return True
        os.close(os.open(probe, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
    except OSError:
        return _inode(folder) == _inode(other)
    try:
        return os.path.lexists(os.path.join(other, os.path.basename(probe)))
    finally:
        filesystem.remove(probe)


@functools.cache
def separate(folder: str, origin: str) -> None:
    """After `cp -al`, a task that went on here would write into the files of the one that runs at the origin."""
    import shutil

    for parent, _, names in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names):
            with contextlib.suppress(FileNotFoundError):
                twin = os.path.join(origin, os.path.relpath(path, folder))
                if not os.path.islink(path) and os.path.samefile(path, twin):
                    os.replace(shutil.copy2(path, filesystem.draft_name(path)), path)
