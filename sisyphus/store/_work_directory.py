"""Job folders that are known only by their place: finds, measures, removes and takes them over."""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator

from sisyphus import global_constants as names
from sisyphus.store import _files, _task_files
from sisyphus.store._job_folder import LAUNCHED, JobFolder, _move_aside

_JOB_NAME = re.compile(r"\w+\.[0-9A-Za-z]{12}(\..*)?")
_JOB_FILES = (names.JOB_INFO, names.JOB_SAVE, names.JOB_FINISHED_MARKER, names.JOB_FINISHED_ARCHIVE)
_TASK_AND_ID = re.compile(r"(\w+)\.(\d+)")


def is_hidden(path: str) -> bool:
    return os.path.basename(path).startswith(".")


def is_job_folder(path: str) -> bool:
    """Also true of a link to one, even if it dangles, and of a folder that was moved aside."""
    if _JOB_NAME.fullmatch(os.path.basename(path)):
        return os.path.isdir(path) or os.path.islink(path)
    return any(os.path.isfile(f"{path}/{name}") for name in _JOB_FILES) and os.path.isdir(f"{path}/{names.JOB_OUTPUT}")


def leads_into_a_job(link: str) -> bool:
    path, own = os.path.realpath(link), os.path.realpath(os.path.dirname(link))
    while not f"{own}/".startswith(os.path.join(path, "")):  # the whole setup may lie in a job's folder
        if _JOB_NAME.fullmatch(os.path.basename(path)) or is_job_folder(path):
            return True
        path = os.path.dirname(path)
    return False


def job_folders(top: str, enter: Callable[[str], bool]) -> Iterator[str]:
    """The job folders below `top`. `enter` decides about every other folder. Hidden entries are passed over."""
    stack = [top]
    while stack:
        parent = stack.pop()
        for path in (os.path.join(parent, name) for name in sorted(_files.listing(parent))):
            if is_hidden(path):
                continue
            if is_job_folder(path):
                yield path
            elif os.path.isdir(path) and enter(path):
                stack.append(path)


def submitted_ids(folder: str) -> dict[str, set[int]]:
    """By task name: the ids that were ever submitted or started, by us or by the original."""
    listed = _files.listing(folder)
    found: dict[str, set[int]] = {}
    for name in listed:
        if name.startswith(f"{names.ENGINE_SUBMIT}."):
            task_name = name.partition(".")[2]
            found[task_name] = set(_task_files.submissions_of(folder, task_name, listed))
    started = [name.partition(".")[2] for name in listed if name.startswith(f"{names.PLOGGING_FILE}.")]
    for name in [*started, *_files.listing(f"{folder}/{_task_files.PRIVATE}")]:
        if match := _TASK_AND_ID.fullmatch(name):
            found.setdefault(match[1], set()).add(int(match[2]))
    return found


def input_folders(folder: str) -> list[str]:
    links = f"{folder}/{names.JOB_INPUT}"
    return [target for name in _files.listing(links) if (target := _files.link_target(f"{links}/{name}"))]


def logs(folder: str) -> list[str]:
    return [f"{folder}/{name}" for name in sorted(_files.listing(folder)) if name.startswith(f"{names.JOB_LOG}.")]


def recorded_aliases(folder: str) -> list[str]:
    return [line.removeprefix("ALIAS: ") for line in _end_of_info(folder) if line.startswith("ALIAS: ")]


def is_launched_run(folder: str) -> bool:
    """Not once `--again` has set it aside."""
    return ".cleared." not in os.path.basename(folder) and LAUNCHED in _end_of_info(folder)


def _end_of_info(folder: str) -> list[str]:
    return _files.tail(f"{folder}/{names.JOB_INFO}", 200).splitlines()


def disk_usage(path: str) -> int:
    """In bytes. Links are not followed."""
    total, stack = 0, [path]
    while stack:
        current = stack.pop()
        with contextlib.suppress(OSError):
            total += os.lstat(current).st_blocks * 512
            if not os.path.islink(current):
                stack += [f"{current}/{name}" for name in _files.listing(current)]
    return total


def remove(path: str) -> None:
    """Of a link, only the link. A folder is renamed first, or a half-deleted job could pass for a finished one."""
    _files.remove_tree(path if os.path.islink(path) else move(path, ".removed"))


def move(path: str, suffix: str) -> str:
    """Returns the new name, which is numbered if it is taken. Of a link, only the link moves."""
    target, number = path + suffix, 1
    while os.path.lexists(target):
        number += 1
        target = f"{path}{suffix}.{number}"
    os.rename(path, target)
    return target


def set_aside(path: str) -> str:
    """Names it like a cleared job. Unlike JobFolder.clear it never touches what a link leads to."""
    return _move_aside(path)


def take_over(source: str, folder: JobFolder, transfer: Callable[[str, str], object]) -> None:
    """Has `transfer(source, target)` make the folder, which appears whole or not at all."""
    os.makedirs(os.path.dirname(folder.path), exist_ok=True)
    draft = _files.draft_name(folder.path)
    try:
        transfer(source, draft)
        if os.path.islink(folder.path):  # it dangles
            os.unlink(folder.path)
        os.rename(draft, folder.path)
    finally:
        _files.remove_tree(draft)


def copy(source: str, target: str) -> None:
    shutil.copytree(source, target, symlinks=True)


def relocate(source: str, folder: JobFolder) -> None:
    """Moves a job. Across filesystems the source goes only when the copy is whole."""
    os.makedirs(os.path.dirname(folder.path), exist_ok=True)
    if os.path.islink(source):
        take_over(os.path.realpath(source), folder, os.symlink)
    else:
        with contextlib.suppress(OSError):
            return os.rename(source, folder.path)
        take_over(source, folder, copy)
    remove(source)
