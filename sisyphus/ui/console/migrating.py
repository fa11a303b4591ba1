"""Takes over finished jobs from another work directory, or from their former ids."""

import ast
import functools
import itertools
import logging
import os
import shlex
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.base import notices
from sisyphus.base.errors import UserError
from sisyphus.base.parameters import check_mode, one_or_many
from sisyphus.base.settings_files import work_dir_path
from sisyphus.graph import OutputPath, added_targets, graph, name_below_output
from sisyphus.job import Job
from sisyphus.job_path import AbstractPath
from sisyphus.manager.removal import job_folders, live_roots
from sisyphus.store import link_notes, work_directory
from sisyphus.store.job_folder import JobFolder, folder_of
from sisyphus.store.reach import Reach
from sisyphus.tools import hardlink_or_copy

_Route = list[str | int]
_Transfer = Callable[[str, JobFolder], None]


def _by(make: Callable[[str, str], object]) -> _Transfer:
    return lambda source, folder: work_directory.take_over(os.path.realpath(source), folder, make)


def _move_and_link(source: str, folder: JobFolder) -> None:
    work_directory.relocate(source, folder)
    os.symlink(folder.path, source)


_IMPORTS: dict[str, _Transfer | None] = {
    "dryrun": None,
    "copy": _by(work_directory.copy),
    "symlink": _by(os.symlink),
    "hardlink": _by(hardlink_or_copy),
}
_MIGRATIONS: dict[str, _Transfer | None] = {
    "dryrun": None,
    "link": _by(os.symlink),
    "copy": _by(work_directory.copy),
    "move": work_directory.relocate,
    "move_and_link": _move_and_link,
    "hardlink_or_copy": _by(hardlink_or_copy),
    "hardlink_or_link": _by(functools.partial(hardlink_or_copy, use_symlink_instead_of_copy=True)),
}


def import_work_directory(directories: Any, mode: str = "dryrun", use_alias: bool = False) -> None:
    """Gives jobs without a folder the finished one with the same id in another work directory.

    Modes: "dryrun", "copy", "symlink", "hardlink". With `use_alias`, the directories are alias folders.
    """
    check_mode(mode, _IMPORTS)
    tops = [_existing(directory) for directory in one_or_many(directories)]
    seen: set[Job] = set()
    count = 0
    while new := sorted(set(graph.jobs()) - seen):  # what was imported may let an update() add jobs
        seen.update(new)
        for job in new:
            names = _alias_names(job) if use_alias else [os.path.relpath(job._sis_path(), gs.WORK_DIR)]
            count += any(_take(os.path.join(top, name), job, mode, _IMPORTS) for top in tops for name in names)
    _conclude(count, mode)


def _alias_names(job: Job) -> list[str]:
    aliases = sorted(job._sis_aliases or ())
    return [os.path.join(folder, alias) for folder in (*sorted(job._sis_alias_prefixes), "") for alias in aliases]


def _existing(directory: str | os.PathLike[str]) -> str:
    if not os.path.isdir(directory):
        logging.warning("There is no folder %s, so nothing is taken from it.", directory)
    return os.path.abspath(directory)


def _take(source: str, job: Job, mode: str, transfers: dict[str, _Transfer | None]) -> bool:
    folder = folder_of(job)
    if not JobFolder(source).is_finished():
        return False
    is_new = not folder.exists()
    if transfer := transfers[mode]:
        if is_new:
            transfer(source, folder)
        _tell_owner(source, folder)  # also of a link that was made by hand, or before its setup was moved
    if is_new:
        print(f"{mode}: {source} -> {job._sis_path()}")
    return is_new


def _tell_owner(source: str, folder: JobFolder) -> None:
    real = os.path.realpath(source)
    if real.startswith(f"{os.path.realpath(work_dir_path())}/") or (link := _link_into(real, folder.path)) is None:
        return
    try:
        link_notes.leave(link, real)
    except OSError as error:
        parent = os.path.dirname(real)
        message = (
            f"no note of your links can be left here ({error.strerror}), so its owner's `sis gc` may delete the jobs "
            f"that they lead to. Ask for `chmod g+w {shlex.quote(parent)}` and link again, or use `sis import` instead."
        )
        notices.warn("no note", message, parent)
    if not folder.is_finished() and os.path.islink(folder.path) and not os.path.exists(real):
        os.unlink(folder.path)
        raise UserError(f"{real} was removed just as it was linked. Run this again to link the other jobs.")


def _link_into(job: str, folder: str) -> str | None:
    """The folder itself, or one of its files, which are links where no hard link could be made."""
    inside = (os.path.join(parent, name) for parent, _, files in os.walk(folder) for name in files)
    links = filter(os.path.islink, itertools.chain([folder], () if os.path.islink(folder) else inside))
    return next((link for link in links if f"{os.path.realpath(link)}/".startswith(f"{job}/")), None)


def _conclude(count: int, mode: str) -> None:
    print(f"Finished jobs that {'another mode would take' if mode == 'dryrun' else 'were taken'} over: {count}")


def export_graph(output_file: str | os.PathLike[str] | None = None) -> None:
    """Writes each job's id and the way to it from an output, for migrate_graph. Without a file it prints."""
    lines = (f"{job.job_id()} {route!r}\n" for job, route in _routes())
    if output_file is None:
        sys.stdout.writelines(lines)
    else:
        with open(output_file, "w", encoding="utf-8") as file:
            file.writelines(lines)


def _outputs() -> dict[str, AbstractPath]:
    """By name. Where subfolders share one, that of the link tells them apart."""
    outputs = [target for target in added_targets(graph) if isinstance(target, OutputPath) and target in graph.targets]
    by_link = {name_below_output(target): target._sis_path for target in outputs}
    by_name: dict[str, list[OutputPath]] = {}
    for target in outputs:
        by_name.setdefault(target.name, []).append(target)
    return {name: same[0]._sis_path for name, same in by_name.items() if len(same) == 1} | by_link


def _routes() -> Iterator[tuple[Job, _Route]]:
    graph.update_nodes()
    queue: deque[tuple[Any, _Route]] = deque((path, [name]) for name, path in _outputs().items())
    seen = set()
    while queue:
        value, route = queue.popleft()
        if id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, Job):
                yield value, route
            steps = _steps(value).items()
            queue += [(part, [*route, step]) for step, part in steps if not isinstance(part, str | int | float | None)]


def _steps(value: Any) -> dict[str | int, Any]:
    """The parts of a value that have a name which a file can hold."""
    if isinstance(value, AbstractPath):
        return {"creator": value.creator}
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, type | type(sys)):
        return {}
    parts = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    public = {key: part for key, part in parts.items() if type(key) in (str, int) and not str(key).startswith("_sis_")}
    return public | {"_sis_kwargs": value._sis_kwargs} if isinstance(value, Job) else public


def migrate_graph(
    input_file: str | os.PathLike[str] | None = None, work_source: str | None = None, mode: str = "dryrun"
) -> None:
    """Gives the finished jobs of an exported graph the ids of the jobs that are now in their places.

    Modes: "dryrun", "link", "copy", "move", "move_and_link", "hardlink_or_copy", "hardlink_or_link".
    """
    check_mode(mode, _MIGRATIONS)
    if input_file is None:
        entries = _parsed(sys.stdin)
    else:
        with open(input_file, encoding="utf-8") as file:
            entries = _parsed(file)
    top = _existing(work_dir_path() if work_source is None else work_source)
    in_use = {folder_of(job).path for job in graph.jobs()}
    live = live_roots(job_folders()) if mode in ("move", "move_and_link") else Reach()
    outputs, count = _outputs(), 0
    for old_id, route in entries:
        job, source = _follow(outputs, route), os.path.join(top, old_id)
        if not isinstance(job, Job):
            logging.warning("%s is not migrated: the graph has no job at %r.", old_id, route)
        elif mode == "move" and source in in_use and source != folder_of(job).path:
            logging.warning("%s is not moved, because the graph still uses it. Link or copy it.", old_id)
        elif source != folder_of(job).path and (reason := live.why(source)):
            logging.warning("%s is not moved: %s. Link or copy it.", old_id, reason)
        else:
            count += _take(source, job, mode, _MIGRATIONS)
    _conclude(count, mode)


def _parsed(lines: Iterable[str]) -> list[tuple[str, _Route]]:
    entries = []
    for line in filter(str.strip, lines):
        old_id, _, text = line.partition(" ")
        try:
            entries.append((old_id, list(ast.literal_eval(text))))
        except (ValueError, SyntaxError, TypeError):
            raise UserError(f"{line.strip()!r} is not an id and a route. Give what export_graph() wrote.") from None
    return entries


def _follow(outputs: dict[str, AbstractPath], route: _Route) -> Any:
    value: Any = outputs.get(str(route[0])) if route else None
    for step in route[1:]:
        value = _steps(value).get(step)
    return value
