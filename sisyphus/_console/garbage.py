"""The job folders that no config uses."""

import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from sisyphus import cleaner
from sisyphus import global_settings as gs
from sisyphus._command import default_command
from sisyphus._console.removing import absolute, reasons_to_keep
from sisyphus._errors import UserError
from sisyphus.graph import OutputCall, OutputTarget, graph
from sisyphus.store import _work_directory
from sisyphus.store._job_folder import JobFolder


class Unused(NamedTuple):
    folder: str
    bytes: int
    finished: bool
    link: bool  # only the link would go
    aliases: list[str]
    outputs: list[str]  # the links under output/ that lead into it


def append_used(file: str, configs: Sequence[str], lister: str, log_level: int) -> None:
    """Each config gets a process of its own, because one may change settings that the next must not see."""
    code = f"from {__name__} import call_ready_callbacks\ncall_ready_callbacks()\n"
    code += f"tk.cleaner.save_used_paths({file!r}, tk.cleaner.{lister}())"
    command = [*default_command(), "--log_level", str(log_level), "console", "--script", "-c", code]
    for config in [[name] for name in configs] or [[]]:
        if subprocess.run([*command, *config], stdin=subprocess.DEVNULL, stdout=sys.stderr).returncode:
            raise UserError(
                f"Nothing was removed, because {config[0] if config else 'the default config'} could not be loaded "
                "and so its jobs are unknown. Fix the error shown above."
            )


def call_ready_callbacks() -> None:
    """As each run of the manager does. Nothing else tells which jobs they add."""
    graph.update_nodes()
    while ready := [one for one in graph._additions if _is_ready_callback(one)]:
        for callback in ready:
            graph.targets.remove(callback)
            graph.add_target(OutputTarget(callback.name, callback.required_full_list))
            callback._reached()
        graph.update_nodes()


def _is_ready_callback(target: OutputTarget) -> bool:
    return isinstance(target, OutputCall) and target in graph.targets and not target.required


def find_unused(configs: Sequence[str], log_level: int) -> tuple[list[Unused], dict[str, str]]:
    """What can go, the largest last; and why the other unused folders must stay."""
    folders = _unused_folders(configs, log_level)
    kept = reasons_to_keep(folders)
    outputs = _outputs_by_job() if folders else {}
    unused = [_described(folder, outputs) for folder in folders if folder not in kept]
    return sorted(unused, key=lambda one: one.bytes), kept


def still_unused(listed: Sequence[Unused], configs: Sequence[str], log_level: int) -> list[Unused]:
    """Since the graph was read, a config may have been edited, and a manager may have added and computed jobs."""
    folders = set(_unused_folders(configs, log_level))
    return [
        one for one in listed if one.folder in folders and JobFolder(absolute(one.folder)).is_finished() == one.finished
    ]


def _unused_folders(configs: Sequence[str], log_level: int) -> list[str]:
    with tempfile.NamedTemporaryFile(prefix="sis_gc_") as used:
        for config in [[name] for name in configs] or [[]]:
            size = os.path.getsize(used.name)
            append_used(used.name, config, "list_all_graph_directories", log_level)
            if os.path.getsize(used.name) == size:
                raise UserError(
                    f"Nothing was removed, because {config[0] if config else 'the default config'} has no job. "
                    "Name the function that registers its outputs, as in config.asr.main."
                )
        return sorted(cleaner.search_for_unused(used.name, verbose=False))


def _described(folder: str, outputs: dict[str, list[str]]) -> Unused:
    path = absolute(folder)
    return Unused(
        folder,
        _work_directory.disk_usage(path),
        JobFolder(path).is_finished(),
        os.path.islink(path),
        _work_directory.recorded_aliases(path),
        sorted(outputs.get(os.path.realpath(path), ())),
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
