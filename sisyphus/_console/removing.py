"""Removes job folders: lists them, asks, and spares whatever is in use."""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from sisyphus import global_settings as gs
from sisyphus._console._parameters import check_mode, one_or_many
from sisyphus._errors import BadValue, UserError
from sisyphus.graph import graph
from sisyphus.job import Job, created_jobs
from sisyphus.job_path import AbstractPath
from sisyphus.manager._terminal import ask, printable
from sisyphus.store import _work_directory
from sisyphus.views._descendants import with_descendants
from sisyphus.views._liveness import is_live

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
    folders = sorted(job._sis_path() for job in with_descendants(roots, known))
    folders = [folder for folder in folders if os.path.lexists(absolute(folder))]
    if not folders:
        print("No job that depends on this has a folder.")
        return
    print(f"{'Moving' if mode == 'move' else 'Deleting'} the following directories:")
    print("\n".join(map(_described, folders)))
    if mode == "dryrun":
        return
    _check_none_is_live(folders)
    if ask("Start deleting? (y/N): ") != "y":
        print("Nothing was changed.")
        return
    _check_none_is_live(folders)  # the question may have been open for hours
    _dispose_of(folders, _work_directory.remove if mode == "remove" else _work_directory.set_aside)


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


def _check_none_is_live(folders: list[str]) -> None:
    """Sparing only those would leave results whose inputs are gone."""
    live = [folder for folder in folders if is_live(absolute(folder))]
    if live:
        raise UserError(
            f"Nothing was removed, because tasks of {', '.join(live)} are queued or running. "
            "Wait for their end, or cancel them."
        )


def remove_folders(
    folders: Iterable[str], message: str, move_postfix: str, mode: str, force: bool, shown: Sequence[str] | None
) -> None:
    check_mode(mode, MODES)
    doomed = _removable(sorted(folder for folder in folders if os.path.lexists(absolute(folder))))
    print(f"{message}\nNumber of affected directories: {len(doomed)}")
    if not doomed:
        return
    _list(doomed, shown)
    if mode == "dryrun":
        return
    if not force and ask(f"{'Move' if mode == 'move' else 'Delete'} directories? (y/n): ") != "y":
        print("Nothing was changed.")
        return
    doomed = _removable(doomed)  # the question may have been open for hours
    if mode == "move":
        _dispose_of(doomed, lambda path: _work_directory.move(path, f".{move_postfix}"))
    else:
        _dispose_of(doomed, _work_directory.remove)


def _removable(folders: list[str]) -> list[str]:
    kept = reasons_to_keep(folders)
    for folder, reason in kept.items():
        logging.warning("%s is kept: %s.", folder, reason)
    return [folder for folder in folders if folder not in kept]


def reasons_to_keep(folders: list[str]) -> dict[str, str]:
    jobs = {folder: _jobs_in(absolute(folder)) for folder in folders}
    live = {job for inside in jobs.values() for job in inside if is_live(job)}
    needed = {absolute(folder) for job in live for folder in _work_directory.input_folders(job)}
    reasons = {}
    for folder, inside in jobs.items():
        if _work_directory.is_hidden(absolute(folder)) or _holds_the_work_directory(absolute(folder)):
            reasons[folder] = "it is not a job's folder"
        elif live.intersection(inside):
            reasons[folder] = "one of its tasks is queued or running"
        elif needed.intersection(inside):
            reasons[folder] = "a queued or running job reads from it"
        elif any(map(_work_directory.is_launched_run, inside)):
            reasons[folder] = "`sis launch` started it, and no config tells whether you still need it"
    return reasons


def delete(folders: list[str]) -> list[str]:
    """Returns those that went. It looks again, because a question may have been open for hours."""
    doomed = _removable(folders)
    _dispose_of(doomed, _work_directory.remove)
    return doomed


def _jobs_in(path: str) -> list[str]:
    if _work_directory.is_job_folder(path):
        return [path]
    return list(_work_directory.job_folders(path, enter=lambda folder: not os.path.islink(folder)))


def _holds_the_work_directory(path: str) -> bool:
    return os.path.commonpath([path, absolute(gs.WORK_DIR)]) == path


def _list(folders: list[str], shown: Sequence[str] | None) -> None:
    listed = [folder for folder in folders if matches(folder, shown)]
    if ask("Calculate size of affected directories? (Y/n): ") != "n":
        sizes = {folder: _work_directory.disk_usage(absolute(folder)) for folder in folders}
        for folder in listed:
            print(f"{readable_size(sizes[folder]):>8}  {_described(folder)}")
        print(f"{readable_size(sum(sizes.values())):>8}  total")
    elif ask("List affected directories? (Y/n): ") != "n":
        print("\n".join(map(_described, listed)))


def _described(folder: str) -> str:
    path = absolute(folder)
    notes = [f"alias {alias}" for alias in _work_directory.recorded_aliases(path)] if gs.CLEANER_PRINT_ALIAS else []
    if os.path.islink(path):
        notes.append("only the link")
    return printable(folder + "".join(f" ({note})" for note in notes))


def readable_size(size: float) -> str:
    for unit in "KMG":
        size /= 1024
        if size < 1000:
            return f"{size:.1f}{unit}"
    return f"{size / 1024:.1f}T"


def _dispose_of(folders: list[str], dispose: Callable[[str], str | None]) -> None:
    failures = []
    for folder in folders:
        try:
            moved = dispose(absolute(folder))
        except OSError as error:
            failures.append(f"{folder} ({error})")
        else:
            logging.info("%s", f"Removed {folder}" if moved is None else f"Moved {folder} to {os.path.relpath(moved)}")
    _forget_progress()
    if failures:
        raise UserError(f"Not all folders could be removed: {', '.join(failures)}. Check their permissions.")


def _forget_progress() -> None:
    for job in created_jobs.values():
        job._sis_is_finished = job._sis_is_set_up = False
