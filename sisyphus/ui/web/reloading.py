"""Has `sis web` start afresh behind the same address, after its config has been edited.

Only a new process forgets the old modules and jobs. It is tried first, so that a broken config ends nothing.
"""

import os
import socket
import subprocess
import sys

from sisyphus.base import settings_files
from sisyphus.ui.web.server import Door

_VARIABLE = "_UPHILL_WEB"  # only the user can read a process's variables, unlike its arguments
_TRIAL = "trial"
_MOST_LINES = 20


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
