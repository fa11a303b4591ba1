"""Job folders that are known only by their place: finds, measures, removes and takes them over."""

import contextlib
import os
import re
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator

from sisyphus import global_constants as names
from sisyphus import global_settings as gs
from sisyphus.base import filesystem
from sisyphus.base.errors import UserError, describe_unwritable
from sisyphus.base.settings_files import PRIVATE, work_dir_path
from sisyphus.store import literals, task_files
from sisyphus.store.job_folder import LAUNCHED, JobFolder

JOB_NAME = re.compile(r"(?P<id>\w+\.[0-9A-Za-z]{12})(?P<suffix>\..*)?")
_OUR_SUFFIX = re.compile(r".*\.(cleared\.\d+|cleanup|removed)\b")
_JOB_FILES = (names.JOB_INFO, names.JOB_SAVE, names.JOB_FINISHED_MARKER, names.JOB_FINISHED_ARCHIVE)
_MARKER = re.compile(r"finished|submit_log\.\w+|(finished|error|log|usage)\.\w+\.\d+")
_TASK_AND_ID = re.compile(r"(\w+)\.(\d+)")


def is_hidden(path: str) -> bool:
    return os.path.basename(path).startswith(".")


def is_job_folder(path: str) -> bool:
    """Whether it may be one. Also true of a link to one, even if it dangles, and of a folder that was moved aside."""
    if JOB_NAME.fullmatch(os.path.basename(path)):
        return os.path.isdir(path) or os.path.islink(path)
    return any(os.path.isfile(f"{path}/{name}") for name in _JOB_FILES) and os.path.isdir(f"{path}/{names.JOB_OUTPUT}")


def is_provably_a_job(path: str) -> bool:
    """By what it holds. A user's own folder may have any name, and a file called `finished` or `info` too."""
    name, listed = os.path.basename(path), filesystem.listing(path)
    if is_hidden(path) or "." not in name or not listed:
        return False
    is_set_up = names.JOB_SAVE in listed or {names.JOB_FINISHED_ARCHIVE, names.JOB_INFO} <= listed
    if is_set_up and names.JOB_OUTPUT in listed:
        return True
    if not JOB_NAME.fullmatch(name) or not all(
        _MARKER.fullmatch(one) and os.path.isfile(f"{path}/{one}") for one in listed
    ):
        return False
    return all(one.startswith(f"{names.ENGINE_SUBMIT}.") or not os.path.getsize(f"{path}/{one}") for one in listed)


def is_out_of_place(path: str, work: str | None = None) -> bool:
    """Whether it is a job that someone has copied or renamed by hand, or that belongs to another work directory."""
    name = JOB_NAME.fullmatch(os.path.basename(path))
    if name is None or os.path.islink(path):
        return False
    if not (name["suffix"] is None or _OUR_SUFFIX.match(name["suffix"]) or gs.JOB_USE_TAGS_IN_PATH):
        return True
    folder = JobFolder(path)
    place = os.path.relpath(os.path.join(os.path.dirname(path), name["id"]), work or work_dir_path())
    record = folder.arguments()
    ids = {record.get("id", "")} if record else literals.strings_in_pickle(folder.read(names.JOB_SAVE) or b"")
    ids = {one for one in ids if os.path.basename(one) == name["id"] and not os.path.isabs(one)}
    return bool(ids) and place not in ids and not place.startswith(os.pardir)


def name_of(folder: str) -> str:
    """Of a job's folder in its work directory, which may be another setup's: the id, and any tags."""
    folder, work = os.path.normpath(folder), os.path.normpath(work_dir_path())
    if folder.startswith(f"{work}/"):
        return folder.removeprefix(f"{work}/")
    if (record := JobFolder(folder).arguments()) and "id" in record:
        return os.path.join(os.path.dirname(record["id"]), os.path.basename(folder))
    for top in (os.path.basename(work), "work"):  # the original keeps no id but in the pickle
        if f"/{top}/" in folder:
            return folder.rpartition(f"/{top}/")[2]
    raise UserError(f"The id of {folder} cannot be told from its path. Use a path through its setup's work/.")


def is_set_aside(path: str) -> bool:
    name = JOB_NAME.fullmatch(os.path.basename(path))
    return name is not None and _OUR_SUFFIX.match(name["suffix"] or "") is not None


def leads_into_a_job(link: str) -> bool:
    path, own = os.path.realpath(link), os.path.realpath(os.path.dirname(link))
    while not f"{own}/".startswith(os.path.join(path, "")):  # the whole setup may lie in a job's folder
        if JOB_NAME.fullmatch(os.path.basename(path)) or is_job_folder(path):
            return True
        path = os.path.dirname(path)
    return False


def job_folders(
    top: str,
    enter: Callable[[str], bool],
    also: Callable[[str], bool] = lambda path: False,
) -> Iterator[str]:
    """What may be a job folder below `top`, or cannot be read and so may hide one, and what `also` accepts.

    `enter` decides about every other folder that is not hidden. Each is entered once, whatever links lead to it.
    """
    stack, seen = [top], set()
    while stack:
        parent = stack.pop()
        if (real := os.path.realpath(parent)) in seen:
            continue
        seen.add(real)
        try:
            with os.scandir(parent) as entries:
                paths = sorted(entry.path for entry in entries if entry.is_symlink() or entry.is_dir())
        except (FileNotFoundError, NotADirectoryError):
            continue
        except PermissionError:
            yield parent
            continue
        for path in paths:
            if also(path) or (not is_hidden(path) and is_job_folder(path)):
                yield path
            elif not is_hidden(path) and os.path.isdir(path) and enter(path):
                stack.insert(0 if os.path.islink(path) else len(stack), path)  # a folder's own name comes first


def submitted_ids(folder: str) -> dict[str, set[int]]:
    """By task name: the ids that were ever submitted or started, by us or by the original."""
    listed = filesystem.listing(folder)
    found: dict[str, set[int]] = {}
    for name in listed:
        if name.startswith(f"{names.ENGINE_SUBMIT}."):
            task_name = name.partition(".")[2]
            found[task_name] = set(task_files.submissions_of(folder, task_name, listed))
    started = [name.partition(".")[2] for name in listed if name.startswith(f"{names.PLOGGING_FILE}.")]
    for name in [*started, *filesystem.listing(f"{folder}/{PRIVATE}")]:
        if match := _TASK_AND_ID.fullmatch(name):
            found.setdefault(match[1], set()).add(int(match[2]))
    return found


def logs(folder: str) -> list[str]:
    return [f"{folder}/{name}" for name in sorted(filesystem.listing(folder)) if name.startswith(f"{names.JOB_LOG}.")]


def recorded_aliases(folder: str) -> list[str]:
    return [line.removeprefix("ALIAS: ") for line in _end_of_info(folder) if line.startswith("ALIAS: ")]


def is_launched_run(folder: str) -> bool:
    """Not once `--again` has set it aside."""
    return ".cleared." not in os.path.basename(folder) and LAUNCHED in _end_of_info(folder)


def _end_of_info(folder: str) -> list[str]:
    return filesystem.tail(f"{folder}/{names.JOB_INFO}", 200).splitlines()


def disk_usage(path: str) -> int:
    """In bytes. Links are not followed."""
    total, stack = 0, [path]
    while stack:
        current = stack.pop()
        with contextlib.suppress(OSError):
            total += os.lstat(current).st_blocks * 512
            if not os.path.islink(current):
                stack += [f"{current}/{name}" for name in filesystem.listing(current)]
    return total


def obstacle_to_moving(path: str) -> str | None:
    """What would make that fail."""
    if not os.path.islink(path) and not os.access(path, os.W_OK):
        return describe_unwritable(path)
    return _obstacle_in(os.path.dirname(path), [os.path.basename(path)])


def obstacle_to_deleting(path: str) -> str | None:
    """What would make that stop half-way."""
    stack, device = [] if os.path.islink(path) else [path], os.stat(os.path.dirname(path)).st_dev
    while stack:
        folder = stack.pop()
        if os.lstat(folder).st_dev != device:
            return f"another filesystem is mounted on {os.path.relpath(folder)}"
        with os.scandir(folder) as entries:
            inside = {entry.name: entry.is_dir(follow_symlinks=False) for entry in entries}
        if inside and (obstacle := _obstacle_in(folder, inside)):
            return obstacle
        if fixed := next((name for name in inside if _is_immutable(f"{folder}/{name}")), None):
            return f"{os.path.relpath(folder)}/{fixed} is immutable"
        stack += [f"{folder}/{name}" for name, is_folder in inside.items() if is_folder]
    return obstacle_to_moving(path)


def _is_immutable(path: str) -> bool:
    """As by `chattr +i`: its owner cannot write it, although its mode says so."""
    if os.access(path, os.W_OK, follow_symlinks=False):
        return False
    status = os.lstat(path)
    return status.st_uid == os.geteuid() and bool(status.st_mode & stat.S_IWUSR)


def _obstacle_in(folder: str, inside: Iterable[str]) -> str | None:
    if not os.access(folder, os.W_OK | os.X_OK):
        return describe_unwritable(folder)
    status, user = os.stat(folder), os.geteuid()
    is_sticky = status.st_mode & stat.S_ISVTX and user not in (0, status.st_uid)
    if is_sticky and any(os.lstat(f"{folder}/{name}").st_uid != user for name in inside):
        return f"{os.path.relpath(folder)} has the sticky bit, and holds another user's files"
    return None


def remove(path: str) -> None:
    """Of a link, only the link. A folder is renamed first, or a half-deleted job could pass for a finished one."""
    filesystem.remove_tree(path if os.path.islink(path) else move(path, ".removed"))


def move(path: str, suffix: str) -> str:
    """Returns the new name. Of a link, only the link moves."""
    os.rename(path, target := suffixed_name(path, suffix))
    return target


def suffixed_name(path: str, suffix: str) -> str:
    """It is numbered if it is taken."""
    target, number = path + suffix, 1
    while os.path.lexists(target):
        number += 1
        target = f"{path}{suffix}.{number}"
    return target


def cleared_name(path: str) -> str:
    number = 1
    while os.path.lexists(name := f"{path}.cleared.{number:04d}"):
        number += 1
    return name


def take_over(source: str, folder: JobFolder, transfer: Callable[[str, str], object]) -> None:
    """Has `transfer(source, target)` make the folder, which appears whole or not at all."""
    os.makedirs(os.path.dirname(folder.path), exist_ok=True)
    with filesystem.draft_beside(folder.path) as draft:
        transfer(source, draft)
        if os.path.islink(folder.path):  # it dangles
            os.unlink(folder.path)
        os.rename(draft, folder.path)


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
