"""Frees space in the work directory. Known to configs and the console as `tk.cleaner`.

A dict of `job_dirs` maps each folder in use to its job's keep value, or to one of the negative codes below.
"""

import logging
import os
import sys
from collections.abc import Iterable, Mapping, Sequence

from sisyphus import global_settings as gs
from sisyphus.base.errors import UserError
from sisyphus.graph import OutputCall, OutputTarget, added_targets, graph, reach
from sisyphus.job import Job
from sisyphus.job_path import creators_of
from sisyphus.loader import config_manager, loading
from sisyphus.manager.removal import check_configs_are_loaded, job_folders, live_roots, named_roots
from sisyphus.store import removals, work_directory
from sisyphus.store.job_folder import folder_of
from sisyphus.store.reach import Reach, place
from sisyphus.ui.terminal.removing import absolute, matches, remove_folders

__all__ = [
    "cleanup_jobs",
    "cleanup_keep_value",
    "cleanup_unused",
    "extract_keep_values_from_graph",
    "find_too_low_keep_value",
    "list_all_graph_directories",
    "load_remove_list",
    "load_used_paths",
    "remove_directories",
    "save_remove_list",
    "save_used_paths",
    "search_for_unused",
]

_PARENT = -4
_UNFINISHED = -3
_NEEDED = -2
_NO_VALUE = -1

_File = str | os.PathLike[str]
_JobDirs = Mapping[str, int] | _File
_Filter = Sequence[str] | None


def cleanup_jobs() -> None:
    """Deletes the work/ folders of the graph's finished jobs, and packs their logs."""
    jobs = graph.jobs()
    roots = [_used(map(Job._sis_path, jobs)), named_roots(jobs), live_roots(job_folders())]
    for job in jobs:
        folder = folder_of(job)
        try:
            if job._sis_finished() and not folder.is_finished() and not os.path.islink(folder.path):
                folder.mark_finished()
            if reasons := _reasons_not_to_clean(job, roots):
                logging.warning("%s is not cleaned up: %s.", job, reasons[0])
            else:
                job._sis_cleanup()
        except OSError as error:
            logging.warning("%s was not cleaned up: %s. Its results are not affected.", job, error)


def _reasons_not_to_clean(job: Job, roots: list[Reach]) -> list[str]:
    from sisyphus.store import archive

    places = archive.removed_by_clean_up(folder_of(job).path) if job._sis_cleanable() else []
    return [why for path in places for reach in roots if (why := reach.why(path))]


def cleanup_unused(
    load_from: _File = "",
    job_dirs: Mapping[str, int] | None = None,
    mode: str = "remove",
    filter_unused: _Filter = None,
    filter_printed: _Filter = None,
) -> None:
    """Removes the job folders that the loaded graph does not use, after listing them and asking.

    `job_dirs`, or a file written by save_used_paths, replaces the graph. `mode` is "remove", "move" or "dryrun".
    The filters are lists of substrings: only folders that hold one are removed, or listed.
    """
    used = job_dirs if job_dirs is not None else load_from or list_all_graph_directories()
    unused = search_for_unused(used, filter_unused=filter_unused)
    remove_directories(unused, "Unused directories:", mode=mode, filter_printed=filter_printed)


def cleanup_keep_value(
    min_keep_value: int,
    load_from: _File = "",
    mode: str = "remove",
    filter_removed_jobs: _Filter = None,
    filter_printed: _Filter = None,
) -> None:
    """Removes finished jobs with a lower keep value, unless a target or an unfinished job needs them."""
    found = find_too_low_keep_value(load_from or extract_keep_values_from_graph(), min_keep_value, filter_removed_jobs)
    remove_directories(
        found, f"Jobs with a keep value below {min_keep_value}:", mode=mode, filter_printed=filter_printed
    )


# What is in use


def list_all_graph_directories() -> dict[str, int]:
    """The folders of all jobs in the graph, and the folders above them."""
    jobs = _all_jobs()
    return _with_parents(dict.fromkeys([*(job._sis_path() for job in jobs), *_folders_read_by_name(jobs)], _NEEDED))


def extract_keep_values_from_graph() -> dict[str, int]:
    """Like list_all_graph_directories, with the keep values of the jobs that nothing waits for."""
    jobs = _all_jobs()
    unfinished = {job for job in jobs if not job._sis_finished()}
    needed = {path.creator for target in graph.targets for path in target.required_full_list}
    needed.update(creator for job in unfinished for creator in creators_of(job))

    def code(job: Job) -> int:
        value = _NO_VALUE if job._sis_keep_value is None else job._sis_keep_value
        return _UNFINISHED if job in unfinished else _NEEDED if job in needed else value

    read_by_name = dict.fromkeys(_folders_read_by_name(jobs), _NEEDED)
    return _with_parents({job._sis_path(): code(job) for job in jobs} | read_by_name)


def _all_jobs() -> list[Job]:
    check_configs_are_loaded()
    _reach_ready_targets()
    if loading.async_configs is not None and loading.async_configs.has_tasks and config_manager.current_config is None:
        raise UserError(
            "An async config is still waiting for results, so the jobs that it has yet to add are unknown. "
            "Let a manager run it to its end first."
        )
    if any(isinstance(target, OutputCall) for target in graph.targets):
        logging.warning("Some callbacks are still waiting. The jobs that they will add do not count as in use.")
    return graph.jobs()


def _reach_ready_targets() -> None:
    """Calls callbacks, as each run of the manager does. Nothing else tells which jobs they add."""
    graph.update_nodes()
    while ready := [one for one in added_targets(graph) if _is_ready_callback(one)]:
        for callback in ready:
            graph.targets.remove(callback)
            graph.add_target(OutputTarget(callback.name, callback.required_full_list))
            reach(callback)
        graph.update_nodes()


def _is_ready_callback(target: OutputTarget) -> bool:
    return isinstance(target, OutputCall) and target in graph.targets and not target.required


def _folders_read_by_name(jobs: list[Job]) -> list[str]:
    """Job folders that paths without a creator lead into."""
    reach = named_roots(jobs)
    folders = work_directory.job_folders(absolute(gs.WORK_DIR), enter=lambda folder: True)
    return [_named_like(gs.WORK_DIR, folder) for folder in folders if reach.why(folder)]


def _named_like(top: str, folder: str) -> str:
    return os.path.join(top, os.path.relpath(folder, absolute(top)))


def _with_parents(codes: dict[str, int]) -> dict[str, int]:
    for folder in list(codes):
        while (folder := os.path.dirname(folder)) and folder not in codes:
            codes[folder] = _PARENT
    return codes


def save_used_paths(outfile: _File | None = None, job_dirs: Mapping[str, int] | None = None) -> None:
    """Appends to the file, so that several configs can count as in use. Without a file it prints."""
    codes = list_all_graph_directories() if job_dirs is None else job_dirs
    text = "".join(f"{folder} {code}\n" for folder, code in codes.items())
    if outfile is None:
        sys.stdout.write(text)
    else:
        with open(outfile, "a", encoding="utf-8") as file:
            file.write(text)


def load_used_paths(infile: _File) -> dict[str, int]:
    """Of several lines for one folder, that which protects it most counts."""
    codes: dict[str, int] = {}
    for line in _lines(infile):
        folder, _, code = line.rpartition(" ")
        if not folder or not code.removeprefix("-").isdecimal():
            raise UserError(f"{infile} has the line {line!r}. Give a file that save_used_paths() wrote.")
        codes[folder] = max(codes.get(folder, int(code)), int(code), key=_keep_value)
    return codes


def _keep_value(code: int) -> float:
    return code if code >= 0 else gs.JOB_DEFAULT_KEEP_VALUE if code == _NO_VALUE else float("inf")


def _codes(job_dirs: _JobDirs) -> Mapping[str, int]:
    return job_dirs if isinstance(job_dirs, Mapping) else load_used_paths(job_dirs)


# What can go


def search_for_unused(
    job_dirs: _JobDirs, current: str | None = None, verbose: bool = True, filter_unused: _Filter = None
) -> set[str]:
    """The job folders under `current`, by default WORK_DIR, that are not in `job_dirs`. Other files are left out."""
    codes = _codes(job_dirs)
    if not codes:
        raise UserError("No job is in use, so all would be removed. Load a config that registers the outputs to keep.")
    parents = {place(folder) for folder, code in codes.items() if code == _PARENT}
    used = _used(folder for folder, code in codes.items() if code != _PARENT)
    listed = {place(folder) for folder, code in codes.items() if code != _PARENT}

    def enter(folder: str) -> bool:
        return place(folder) not in listed and (place(folder) in parents or not os.path.islink(folder))

    top = gs.WORK_DIR if current is None else current
    found = [one for one in work_directory.job_folders(absolute(top), enter, removals.is_left_over) if _is_ours(one)]
    kept = used.keeps(found)
    unused = [folder for folder in found if folder not in kept and place(folder) not in parents]
    if verbose:
        logging.info("%d of %d job folders in %s are unused.", len(unused), len(found), top)
    names = (_named_like(top, folder) for folder in unused)
    return {name for name in names if matches(name, filter_unused)}


def _is_ours(folder: str) -> bool:
    try:
        return removals.is_bin(folder) or work_directory.is_provably_a_job(folder)
    except OSError:
        return True  # whoever is to remove it will name it with the cause


def _used(folders: Iterable[str]) -> Reach:
    """A job in use may be a link to the folder of its former id, and its outputs may be links into any other."""
    reach = Reach()
    for folder in folders:
        if os.path.lexists(absolute(folder)):
            reach.add_job(folder, f"a link in {folder} leads into it")
    return reach


def find_too_low_keep_value(job_dirs: _JobDirs, min_keep_value: int, filter_removed_jobs: _Filter = None) -> set[str]:
    """The folders in `job_dirs` that nothing needs and whose keep value is below the minimum."""
    codes = _codes(job_dirs)
    low = {folder for folder, code in codes.items() if _keep_value(code) < min_keep_value}
    low = {folder for folder in low if matches(folder, filter_removed_jobs)}
    used = _used(folder for folder, code in codes.items() if folder not in low and code != _PARENT)
    kept = used.keeps([absolute(folder) for folder in low])
    return {folder for folder in low if absolute(folder) not in kept}


def save_remove_list(to_remove: Iterable[str], outfile: _File) -> None:
    """Writes one folder per line."""
    with open(outfile, "w", encoding="utf-8") as file:
        file.writelines(f"{folder}\n" for folder in sorted(to_remove))


def load_remove_list(infile: _File) -> set[str]:
    """Reads one folder per line."""
    return set(_lines(infile))


def _lines(name: _File) -> list[str]:
    try:
        with open(name, encoding="utf-8") as file:
            return [line.strip() for line in file if line.strip()]
    except OSError as error:
        raise UserError(f"The list {name} cannot be read: {error.strerror}. Check its name.") from None


def remove_directories(
    dirs: Iterable[str] | _File,
    message: str,
    move_postfix: str = ".cleanup",
    mode: str = "remove",
    force: bool = False,
    filter_printed: _Filter = None,
) -> None:
    """Lists the folders, or those that a file names, and removes them if the user agrees or `force` is set.

    Only job folders go, and none that a queued or running job needs. Of a link only the link goes.
    """
    folders = load_remove_list(dirs) if isinstance(dirs, str | os.PathLike) else dirs
    remove_folders(folders, message, move_postfix, mode, force, filter_printed)
