"""Makes a task's process use the snapshot that was taken for its job. docs/reference/snapshots.md has the rules."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

from sisyphus import global_settings as gs
from sisyphus.base import settings_files
from sisyphus.store import snapshots
from sisyphus.store.job_folder import folder_of
from sisyphus.store.snapshots import FrozenCode

if TYPE_CHECKING:
    from sisyphus.job import Job

SCRIPT_SUFFIXES = (".py", ".sh")

active: FrozenCode | None = None
scripts: dict[str, str] = {}  # paths among the job's inputs resolve to these copies by themselves


def staged(path: str) -> str:
    """Inside a task that has a snapshot, the frozen copy of a file or folder. Else, or if relative, `path` itself."""
    if active is None or not os.path.isabs(path):
        return path
    copy = f"{active.folder}/{snapshots.name_inside(path)}"
    is_frozen = os.path.exists(copy) and os.path.realpath(copy).startswith(os.path.realpath(active.folder) + "/")
    return scripts.get(path) or (copy if is_frozen else path)


def original(path: str) -> str:
    if active is None:
        return path
    # Python resolves the links in a script's path, and work/ often is one.
    return snapshots.original_of(snapshots.original_of(path, active.folder), os.path.realpath(active.folder))


def activate(frozen: FrozenCode) -> None:
    global active
    active = frozen
    scripts.update(
        {os.path.join(gs.BASE_DIR, name): f"{frozen.folder}/{copy}" for name, copy in frozen.scripts.items()}
    )
    settings_files.frozen_folder = staged
    folders = [(staged(folder := os.path.abspath(entry)), folder, entry) for entry in sys.path]
    sys.path[:] = [one for copy, folder, entry in folders for one in ([entry] if copy == folder else [copy, entry])]
    # settings.py may have imported a recipe, and the rest of its package would then come from the live folder.
    for name, module in list(sys.modules.items()):
        if (top := name.partition(".")[0]) in ("sisyphus", "__main__") or top in sys.stdlib_module_names:
            continue
        attributes = getattr(module, "__dict__", {})
        places = [attributes["__file__"]] if attributes.get("__file__") else attributes.get("__path__") or ()
        if any(isinstance(place, str) and staged(place) != place for place in places):
            del sys.modules[name]


def class_files(kind: type) -> dict[str, str]:
    """By module: the source files of a job's class and its bases, apart from ours."""
    names = [base.__module__ for base in kind.__mro__ if base.__module__.partition(".")[0] != "sisyphus"]
    return {name: file for name in names if (file := getattr(sys.modules.get(name), "__file__", None))}


def has_outgrown_its_snapshot(job: Job) -> bool:
    """Whether the job's class was edited since. The frozen class may not understand a job that the new one saves."""
    frozen = snapshots.frozen_for(folder_of(job).path)
    if frozen is None:
        return False
    pairs = [(file, f"{frozen.folder}/{snapshots.name_inside(file)}") for file in class_files(type(job)).values()]
    return any(_content(copy) not in (None, _content(file)) for file, copy in pairs)


def _content(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return None
