"""Takes back a job's end, in steps after each of which the folder is either finished or open."""

import os
import re
import tarfile

from sisyphus import global_constants as names
from sisyphus.base.errors import UserError
from sisyphus.store import filesystem, snapshots, work_directory
from sisyphus.store.archive import DAMAGE_ERRORS
from sisyphus.store.job_folder import JobFolder
from sisyphus.store.task_files import FINISHED, STOPPED

_STOP_MARKER = re.compile(rf"{STOPPED}\.(\w+)\.(\d+)")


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
