"""`sis gc`: the job folders that no config uses."""

import contextlib
import logging
import os
import pathlib
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sisyphus import cleaner
from sisyphus import global_settings as gs
from sisyphus.base.errors import UserError
from sisyphus.base.invocation import default_command
from sisyphus.base.notices import counted, readable_size, some
from sisyphus.base.process import user_name
from sisyphus.cli.command import Parser, add_configs
from sisyphus.cli.context import Context, columns, with_context
from sisyphus.manager.removal import Removal, shown
from sisyphus.store import removals, work_directory
from sisyphus.store.job_folder import JobFolder
from sisyphus.ui.terminal import removing
from sisyphus.ui.terminal.removing import absolute
from sisyphus.ui.text import ask


class _Unused(NamedTuple):
    folder: str
    bytes: int
    finished: bool
    link: bool  # only the link would go
    aliases: list[str]
    outputs: list[str]  # the links under output/ that lead into it
    owner: str | None  # if it is another user
    left_over: bool  # from a removal that was cut short


def add_arguments(parser: Parser) -> None:
    parser.describe(
        "sis gc config/asr.py config/lm.py",
        "Name every config whose jobs you want to keep. Queued and running jobs and their inputs always stay.",
    )
    parser.add_argument("--yes", action="store_true", help="delete without asking")
    add_configs(parser)


@with_context
def run(context: Context) -> int:
    options, configs = context.options, context.configs
    unused, kept = _find_unused(configs, options.log_level)
    size = sum(one.bytes for one in unused)
    if not options.json:
        context.print(_listing(unused, kept, size, ", ".join(configs) or "the default config"))
    agreed = bool(unused) and (options.yes or (not options.json and ask("Delete them? [y/N] ") == "y"))
    doomed = _still_unused(unused, configs, options.log_level) if agreed else unused
    for folder in sorted({one.folder for one in unused} - {one.folder for one in doomed}):
        kept[folder] = "it has come into use since it was listed"
        logging.warning("%s is kept: %s.", folder, kept[folder])
    paths = [absolute(one.folder) for one in doomed if agreed]
    done = removing.carry_out(Removal(), paths)
    deleted = {one.folder for one in doomed if absolute(one.folder) in done.gone}
    kept |= {shown(folder): reason for folder, reason in (done.kept | done.failed).items()}
    freed = sum(one.bytes for one in unused if one.folder in deleted)
    result = f"Deleted {counted(len(deleted), 'folder')}, {readable_size(freed)}." if agreed else "Nothing was deleted."
    reasons = [{"folder": folder, "reason": reason} for folder, reason in kept.items()]
    data = {"unused": unused, "bytes": size, "kept": reasons, "deleted": sorted(deleted)}
    context.answer(data, [result] if unused else [])
    removing.check_failures(done)
    return 0


def _listing(unused: list[_Unused], kept: dict[str, str], size: int, configs: str) -> Iterator[str]:
    yield from columns((readable_size(one.bytes), one.folder, _notes(one)) for one in unused)
    yield from (f"{folder} is kept: {reason}." for folder, reason in kept.items())
    if not unused:
        yield f"Nothing can go: every {'other ' if kept else ''}job folder is used by {configs}."
        return
    yield f"Not used by {configs}: {counted(len(unused), 'folder')}, {readable_size(size)}."
    if linked := sum(bool(one.outputs) for one in unused):
        yield f"Links in output/ lead into {linked} of them. If another config made those, name it too."
    if owners := sorted({one.owner for one in unused if one.owner}):
        yield f"Some belong to {some(owners)}. Name their configs too, or ask them first."


def _notes(one: _Unused) -> str:
    notes = {
        "left by a removal that was cut short": one.left_over,
        "unfinished": not one.finished and not one.left_over,
        f"belongs to {one.owner}": one.owner,
        "only the link": one.link,
        f"alias {some(one.aliases)}": one.aliases,
        f"output {some(one.outputs)}": one.outputs,
    }
    return "; ".join(note for note, applies in notes.items() if applies)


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


def _find_unused(configs: Sequence[str], log_level: int) -> tuple[list[_Unused], dict[str, str]]:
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


def _still_unused(listed: Sequence[_Unused], configs: Sequence[str], log_level: int) -> list[_Unused]:
    """Since the graph was read, a config may have been edited, and a manager may have added and computed jobs."""
    folders = set(_unused_folders(configs, log_level))
    return [
        one for one in listed if one.folder in folders and JobFolder(absolute(one.folder)).is_finished() == one.finished
    ]


def _unused_folders(configs: Sequence[str], log_level: int) -> list[str]:
    with tempfile.NamedTemporaryFile(prefix="sis_gc_") as used:
        append_used(used.name, configs, "list_all_graph_directories", log_level)
        return sorted(cleaner.search_for_unused(used.name, verbose=False))


def _described(folder: str, outputs: dict[str, list[str]]) -> _Unused:
    path = absolute(folder)
    uid = os.lstat(path).st_uid
    return _Unused(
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
