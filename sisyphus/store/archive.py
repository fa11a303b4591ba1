"""Packs a finished job into finished.tar.gz, and reopens one. After each step the job is either finished or open."""

import contextlib
import os
import re
import tarfile

from sisyphus import global_constants as names
from sisyphus import global_settings as gs
from sisyphus.base import filesystem
from sisyphus.base.errors import UserError
from sisyphus.base.settings_files import PRIVATE
from sisyphus.store import literals, snapshots, work_directory
from sisyphus.store.job_folder import JobFolder
from sisyphus.store.task_files import FINISHED, PINS, STOPPED

_ABANDONED_AFTER_S = 3600  # until then a draft may be another manager's archive in the making
DAMAGE_ERRORS = (tarfile.TarError, *literals.GZIP_ERRORS)
_STOP_MARKER = re.compile(rf"{STOPPED}\.(\w+)\.(\d+)")


def is_cleanable(folder: str) -> bool:
    """Finished, ours to change, and not yet cleaned to the end. A link leads to someone else's job."""
    listed = filesystem.listing(folder)
    return names.JOB_FINISHED_MARKER in listed and not os.path.islink(folder) and os.access(folder, os.W_OK)


def clean_up(folder: str) -> None:
    """Can be interrupted at any point and repeated: nothing is deleted before the archive is whole."""
    archive = f"{folder}/{names.JOB_FINISHED_ARCHIVE}"
    if not gs.JOB_CLEANUP_KEEP_WORK:
        filesystem.remove_tree(f"{folder}/{names.JOB_WORK_DIR}")
    for name in filter(filesystem.is_draft, filesystem.listing(folder)):
        if filesystem.age_s(f"{folder}/{name}") > _ABANDONED_AFTER_S:
            filesystem.remove(f"{folder}/{name}")
    members = _members(folder)
    packed = _packed_names(archive)
    if not packed:
        _pack(folder, members, archive)
        packed = _packed_names(archive)
    for name in members:
        if name in packed:
            filesystem.remove_tree(f"{folder}/{name}")
    filesystem.remove(f"{folder}/{names.JOB_FINISHED_MARKER}")  # last: beside the archive it means "not done yet"


def removed_by_clean_up(folder: str) -> list[str]:
    work = [] if gs.JOB_CLEANUP_KEEP_WORK else [names.JOB_WORK_DIR]
    return [f"{folder}/{name}" for name in (*work, *_members(folder))]


def _members(folder: str) -> list[str]:
    kept = {names.JOB_OUTPUT, names.JOB_INFO, names.JOB_WORK_DIR, PRIVATE}
    kept |= {names.JOB_FINISHED_ARCHIVE, names.JOB_FINISHED_MARKER}
    if gs.JOB_CLEANUP_KEEP_INPUT:
        kept.add(names.JOB_INPUT)
    visible = [name for name in filesystem.listing(folder) if name not in kept and not filesystem.is_draft(name)]
    if os.path.islink(f"{folder}/{PRIVATE}"):  # what lies behind it is not ours to delete
        return sorted(visible)
    private = filesystem.listing(f"{folder}/{PRIVATE}") - {PINS}  # evaluations may outlast their training
    attempts = [f"{PRIVATE}/{name}" for name in private if not name.endswith(".json")]
    return sorted(visible + attempts)


def _packed_names(archive: str) -> set[str]:
    try:
        with tarfile.open(archive) as tar:
            return set(tar.getnames())
    except FileNotFoundError:
        return set()
    except DAMAGE_ERRORS:
        os.unlink(archive)  # the original was interrupted while writing it, so the files themselves are still here
        return set()


def _pack(folder: str, members: list[str], archive: str) -> None:
    with filesystem.draft_beside(archive) as draft:
        with open(draft, "xb") as file:
            with tarfile.open(fileobj=file, mode="w:gz", compresslevel=6) as tar:
                for name in [*members, names.JOB_FINISHED_MARKER]:
                    tar.add(f"{folder}/{name}", name)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft, archive)  # not a rename, which could replace the archive of a faster manager


def stopped_ids(folder: JobFolder) -> set[tuple[str, int]]:
    """By task name and id. One that finished all the same stays so."""
    listed = folder.names()
    matches = filter(None, map(_STOP_MARKER.fullmatch, listed))
    return {(match[1], int(match[2])) for match in matches if f"{FINISHED}.{match[1]}.{match[2]}" not in listed}


def unpack(folder: JobFolder) -> None:
    """Undoes clean-up, as far as the archive goes. The job stays finished."""
    if not folder.has_archive():
        return
    archive = f"{folder.path}/{names.JOB_FINISHED_ARCHIVE}"
    try:
        with tarfile.open(archive) as tar:
            tar.extraction_filter = getattr(tarfile, "tar_filter", None)
            tar.extractall(folder.path, [one for one in tar if not os.path.lexists(f"{folder.path}/{one.name}")])
    except DAMAGE_ERRORS as error:
        raise UserError(f"{archive} cannot be unpacked: {error}. Start the job over with --fresh.") from None
    folder.mark_finished()
    filesystem.remove(archive)


def set_done_file_aside(folder: JobFolder, name: str) -> None:
    if os.path.lexists(path := os.path.join(folder.path, name)):
        work_directory.move(path, ".before")


def release_code(folder: JobFolder) -> None:
    """Its next submission takes a new snapshot, if any."""
    filesystem.remove(f"{folder.path}/{snapshots.RECORD}")


def unmark(folder: JobFolder) -> None:
    filesystem.remove(f"{folder.path}/{names.JOB_FINISHED_MARKER}")
