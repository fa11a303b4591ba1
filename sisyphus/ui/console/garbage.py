"""The job folders that no config uses."""

import contextlib
import os
import pathlib
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from sisyphus import cleaner
from sisyphus import global_settings as gs
from sisyphus.base.errors import UserError
from sisyphus.base.invocation import default_command
from sisyphus.base.process import user_name
from sisyphus.manager.removal import Removal
from sisyphus.manager.roots import shown
from sisyphus.store import removals, work_directory
from sisyphus.store.job_folder import JobFolder
from sisyphus.ui.console.removing import absolute


class Unused(NamedTuple):
    folder: str
    bytes: int
    finished: bool
    link: bool  # only the link would go
    aliases: list[str]
    outputs: list[str]  # the links under output/ that lead into it
    owner: str | None  # if it is another user
    left_over: bool  # from a removal that was cut short


def append_used(file: str, configs: Sequence[str], lister: str, log_level: int) -> None:
    """Each config gets a process of its own, because one may change settings that the next must not see.

    The file grows only if all have loaded, or a later command could take a part of the list for the whole.
    """
    lines = []
    for config in [[name] for name in configs] or [[]]:
        with tempfile.TemporaryDirectory(prefix="sis_gc_") as folder:
            used, name = pathlib.Path(folder, "used"), config[0] if config else "the default config"
            code = f"tk.cleaner.save_used_paths({str(used)!r}, tk.cleaner.{lister}())"
            command = [*default_command(), "--log_level", str(log_level), "console", "--script", "-c", code, *config]
            if _run(command) or not used.exists():
                raise UserError(
                    f"Nothing was removed, because {name} did not load to its end, and so its jobs are unknown. "
                    "Fix the error shown above, or name only configs that load."
                )
            lines.append(used.read_bytes())
        if not lines[-1]:
            raise UserError(
                f"No job is in use, because {name} has no job, so nothing was removed. "
                "Name the function that registers its outputs, as in config.asr.main."
            )
    with open(file, "ab") as out:
        out.writelines(lines)


def _run(command: list[str]) -> int:
    """Its output passes through us, since it would fail on a stream that has been closed."""
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    ) as process:
        for line in process.stdout or ():
            with contextlib.suppress(OSError):
                print(line, end="", file=sys.stderr, flush=True)
    return process.returncode


def find_unused(configs: Sequence[str], log_level: int) -> tuple[list[Unused], dict[str, str]]:
    """What can go, the largest last; and why the other unused folders must stay."""
    folders = _unused_folders(configs, log_level)
    kept = Removal().reasons_to_keep([absolute(folder) for folder in folders])
    outputs = _outputs_by_job() if folders else {}
    unused = []
    for folder in folders:
        if absolute(folder) not in kept:
            with contextlib.suppress(FileNotFoundError):  # someone else has just removed it
                unused.append(_described(folder, outputs))
    return sorted(unused, key=lambda one: one.bytes), {shown(folder): reason for folder, reason in kept.items()}


def still_unused(listed: Sequence[Unused], configs: Sequence[str], log_level: int) -> list[Unused]:
    """Since the graph was read, a config may have been edited, and a manager may have added and computed jobs."""
    folders = set(_unused_folders(configs, log_level))
    return [
        one for one in listed if one.folder in folders and JobFolder(absolute(one.folder)).is_finished() == one.finished
    ]


def _unused_folders(configs: Sequence[str], log_level: int) -> list[str]:
    with tempfile.NamedTemporaryFile(prefix="sis_gc_") as used:
        append_used(used.name, configs, "list_all_graph_directories", log_level)
        return sorted(cleaner.search_for_unused(used.name, verbose=False))


def _described(folder: str, outputs: dict[str, list[str]]) -> Unused:
    path = absolute(folder)
    uid = os.lstat(path).st_uid
    return Unused(
        folder,
        work_directory.disk_usage(path),
        JobFolder(path).is_finished(),
        os.path.islink(path),
        work_directory.recorded_aliases(path),
        sorted(outputs.get(os.path.realpath(path), ())),
        None if uid == os.getuid() else user_name(uid),
        removals.is_bin(path),
    )


def _outputs_by_job() -> dict[str, list[str]]:
    """Such a link hints at a config that the user forgot to name."""
    top = absolute(gs.OUTPUT_DIR)
    found = defaultdict(list)
    for parent, folders, files in os.walk(top):
        for link in filter(os.path.islink, (os.path.join(parent, name) for name in (*folders, *files))):
            if made_by := JobFolder.containing(os.path.realpath(link)):
                found[made_by[0].path].append(os.path.relpath(link, top))
    return found
