"""Removes job folders for a user at a terminal: lists them, asks, and tells what came of it."""

import functools
import logging
import os
from collections.abc import Iterable, Sequence
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.base.errors import BadValue, UserError
from sisyphus.base.notices import printable, readable_size
from sisyphus.base.parameters import check_mode, one_or_many
from sisyphus.graph import graph, inputs_first
from sisyphus.job import Job, created_jobs
from sisyphus.job_path import AbstractPath
from sisyphus.manager.removal import Removal, Result, shown
from sisyphus.store import work_directory
from sisyphus.ui.text import ask
from sisyphus.views.snapshot import with_descendants

MODES = ("remove", "move", "dryrun")


def absolute(path: str) -> str:
    """Also drops a final slash, which would make a link stand for its target."""
    return os.path.normpath(os.path.join(gs.BASE_DIR, path))


def matches(path: str, parts: Iterable[str] | str | None) -> bool:
    """No filter lets everything pass."""
    return not parts or any(part in path for part in one_or_many(parts))


def remove_job_and_descendants(jobs: Any, mode: str = "remove") -> None:
    """Removes jobs and all that depend on them, after asking. A path stands for its creator and its users.

    Other modes: "move" renames the folders as if they were cleared, and "dryrun" only lists them.
    """
    check_mode(mode, MODES)
    known = graph.jobs()
    roots = [job for subject in one_or_many(jobs) for job in _jobs_meant(subject, known)]
    doomed = with_descendants(roots, known)
    users_first = [job for job in reversed([*inputs_first(sorted(doomed))]) if job in doomed]
    folders = [path for job in users_first if os.path.lexists(path := absolute(job._sis_path()))]
    if not folders:
        print("No job that depends on this has a folder.")
        return
    print(f"{'Moving' if mode == 'move' else 'Deleting'} the following directories:")
    print("\n".join(map(_described, sorted(folders))))
    if mode == "dryrun":
        return
    removal = Removal(work_directory.cleared_name if mode == "move" else None, picked=doomed)
    refuse_if_kept(Result({}, removal.reasons_to_keep(folders), {}))
    if ask("Start deleting? (y/N): ") != "y":
        print("Nothing was changed.")
        return
    result = removal.carry_out(folders, together=True)
    _tell_what_went(result)
    refuse_if_kept(result)


def _jobs_meant(subject: Any, known: list[Job]) -> list[Job]:
    if isinstance(subject, Job):
        return [subject]
    if isinstance(subject, AbstractPath) and subject.creator is not None:
        return [subject.creator]
    if not isinstance(subject, str | AbstractPath):
        raise BadValue(f"{subject!r} names no job. Give jobs, paths, or the names of files or job folders.")
    name = absolute(subject if isinstance(subject, str) else subject.get_path())

    def names_of(job: Job) -> list[str]:
        return [job._sis_path(), *(path.get_path() for path in (*job._sis_inputs, *job._sis_outputs.values()))]

    return [job for job in known if name in map(absolute, names_of(job))]


def refuse_if_kept(result: Result) -> None:
    """For jobs that go together: sparing only some would leave results whose inputs are gone."""
    if obstacles := result.kept | result.failed:
        opening = "Not all could go" if result.gone else "Nothing was changed"
        lines = (f"  {shown(folder)} must stay: {reason}." for folder, reason in obstacles.items())
        remedy = "Wait for a job that is queued or running, or stop it. Remove any other that is in the way first."
        raise UserError("\n".join([f"{opening}, because:", *lines, remedy]))


def remove_folders(
    names: Iterable[str], message: str, move_postfix: str, mode: str, force: bool, filter_printed: Sequence[str] | None
) -> None:
    check_mode(mode, MODES)
    suffixed = functools.partial(work_directory.suffixed_name, suffix=f".{move_postfix}")
    removal = Removal(suffixed if mode == "move" else None)
    folders = sorted({folder for name in names for folder in _folders_meant(absolute(name))})
    kept = removal.reasons_to_keep(folders)
    _tell_what_stays(kept)
    doomed = [folder for folder in folders if folder not in kept]
    print(f"{message}\nNumber of affected directories: {len(doomed)}")
    if not doomed:
        return
    _list(doomed, filter_printed)
    if mode == "dryrun":
        return
    if not force and ask(f"{'Move' if mode == 'move' else 'Delete'} directories? (y/n): ") != "y":
        print("Nothing was changed.")
        return
    check_failures(carry_out(removal, doomed))


def _folders_meant(path: str) -> list[str]:
    """A package's folder stands for the jobs in it."""
    if not os.path.lexists(path):
        return []
    is_package = not (
        work_directory.is_job_folder(path)
        or work_directory.is_hidden(path)
        or os.path.islink(path)
        or _holds_the_work_directory(path)
    )
    inside = list(work_directory.job_folders(path, lambda folder: not os.path.islink(folder))) if is_package else []
    return inside or [path]


def carry_out(removal: Removal, folders: list[str]) -> Result:
    result = removal.carry_out(folders)
    _tell_what_stays(result.kept)
    _tell_what_went(result)
    return result


def check_failures(result: Result) -> None:
    if result.failed:
        lines = (f"  {shown(folder)}: {cause}." for folder, cause in result.failed.items())
        raise UserError("\n".join(["Not all folders could be removed:", *lines, "Mend that, and try again."]))


def _tell_what_stays(kept: dict[str, str]) -> None:
    for folder, reason in kept.items():
        logging.warning("%s is kept: %s.", shown(folder), reason)


def _tell_what_went(result: Result) -> None:
    for folder, moved in result.gone.items():
        logging.info("%s", f"Removed {shown(folder)}" if moved is None else f"Moved {shown(folder)} to {shown(moved)}")
    for job in created_jobs.values():
        job._sis_is_finished = job._sis_is_set_up = False


def _holds_the_work_directory(path: str) -> bool:
    return os.path.commonpath([path, absolute(gs.WORK_DIR)]) == path


def _list(folders: list[str], filter_printed: Sequence[str] | None) -> None:
    listed = [folder for folder in folders if matches(shown(folder), filter_printed)]
    if ask("Calculate size of affected directories? (Y/n): ") != "n":
        sizes = {folder: work_directory.disk_usage(folder) for folder in folders}
        for folder in listed:
            print(f"{readable_size(sizes[folder]):>8}  {_described(folder)}")
        print(f"{readable_size(sum(sizes.values())):>8}  total")
    elif ask("List affected directories? (Y/n): ") != "n":
        print("\n".join(map(_described, listed)))


def _described(path: str) -> str:
    notes = [f"alias {alias}" for alias in work_directory.recorded_aliases(path)] if gs.CLEANER_PRINT_ALIAS else []
    if os.path.islink(path):
        notes.append("only the link")
    return printable(shown(path) + "".join(f" ({note})" for note in notes))
