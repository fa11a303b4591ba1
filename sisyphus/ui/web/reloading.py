"""Tells when a loaded config has been edited, and has `sis web` start afresh behind the same address.

Only a new process forgets the old modules and jobs. It is tried first, so that a broken config ends nothing.
"""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Iterable
from typing import TypeGuard

from sisyphus import global_settings as gs
from sisyphus.base import settings_files
from sisyphus.base.errors import is_local_source
from sisyphus.identity import content
from sisyphus.job import Job
from sisyphus.job_path import hashed_content
from sisyphus.ui.web.server import Door

_VARIABLE = "_UPHILL_WEB"  # only the user can read a process's variables, unlike its arguments
_TRIAL = "trial"
_MOST_LINES = 20


class LoadedFiles:
    """What the graph was made from: the settings, the user's modules, and the files that are hashed by content."""

    def __init__(self, jobs: Iterable[Job]) -> None:
        modules = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
        hashed = {hashed_content(path) for job in jobs for path in job._sis_inputs}
        files = {*filter(_is_users, modules), *settings_files.sources}
        for path, digest in filter(None, hashed):
            files.add(path)
            with contextlib.suppress(OSError, SyntaxError):  # it has been edited already
                files.update(content.files_behind(path, digest))
        self._versions = {path: _version(path) for path in (os.path.join(gs.BASE_DIR, file) for file in files)}

    def edited(self) -> dict[str, tuple[int, int] | None]:
        """Their present versions, by name."""
        found = {file: _version(file) for file in sorted(self._versions)}
        return {file.removeprefix(f"{gs.BASE_DIR}/"): one for file, one in found.items() if one != self._versions[file]}


def _is_users(file: object) -> TypeGuard[str]:
    return isinstance(file, str) and is_local_source(file)


def _version(file: str) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = os.stat(file)
        return status.st_mtime_ns, status.st_size
    return None


def is_trial() -> bool:
    return os.environ.get(_VARIABLE) == _TRIAL


def is_restart() -> bool:
    """Or the trial of one."""
    return _VARIABLE in os.environ


def inherited_door() -> Door | None:
    descriptor, _, token = os.environ.pop(_VARIABLE, "").partition(" ")
    if not token:
        return None
    listener = socket.socket(fileno=int(descriptor))
    listener.set_inheritable(False)
    return Door(listener, token)


def start_afresh(door: Door) -> str:
    """Returns only if the config cannot be loaded, with the reason."""
    start = settings_files.start
    assert start is not None
    command = [sys.executable, *sys.orig_argv[1:]]
    trial = subprocess.run(
        command, cwd=start.cwd, env=start.env | {_VARIABLE: _TRIAL}, stdin=subprocess.DEVNULL, capture_output=True
    )
    if trial.returncode:
        lines = trial.stderr.decode(errors="replace").splitlines()[-_MOST_LINES:]
        return "\n".join(lines) or f"It exited with status {trial.returncode}."
    door.listener.set_inheritable(True)
    os.chdir(start.cwd)
    os.execve(sys.executable, command, start.env | {_VARIABLE: f"{door.listener.fileno()} {door.token}"})
