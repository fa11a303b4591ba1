"""rqmt["python"]: finds and checks another environment's interpreter, and gives a task that environment."""

import functools
import glob
import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.backend import containers
from sisyphus.base.errors import BadValue, CannotStart, excerpt
from sisyphus.base.invocation import BRIDGE_SCRIPT
from sisyphus.base.process import host_name
from sisyphus.base.settings_files import work_dir_path
from sisyphus.delayed_ops import DelayedBase
from sisyphus.store.records import Rqmt
from sisyphus.task import Task, job_of

_OLDEST = (3, 10)
_PATIENCE_S = 60  # an environment on a busy file server starts slowly
_QUESTION = "import sys; print('Python %d.%d' % sys.version_info[:2])"
_MARKS = {"VIRTUAL_ENV": "pyvenv.cfg", "CONDA_PREFIX": "conda-meta"}  # the variable, and what such a prefix holds
_REMEDY = "Give the path of an environment, or of its bin/python."


def named_in(rqmt: Mapping[str, Any]) -> str | None:
    """A relative path starts from the setup's folder. A bare name stays as it is."""
    python = rqmt.get("python")
    if not python:
        return None
    name = str(python) if isinstance(python, str | os.PathLike | DelayedBase) else ""
    if not name or re.search(r"[\n\r\0]", name):
        raise BadValue(f"python={python!r} is not an interpreter. {_REMEDY}")
    path = os.path.normpath(os.path.join(gs.BASE_DIR, os.path.expanduser(name)))
    if os.sep not in name and not os.path.exists(f"{path}/bin/python"):
        return name
    return f"{path}/bin/python" if os.path.isdir(path) else path  # links stay: a venv is known by its link's place


def checked(rqmt: Rqmt, task: Task, has_gateway: bool) -> Rqmt:
    """Before submission: the request with its interpreter settled, and tried if this machine can."""
    python = named_in(rqmt)
    if python is None:
        return rqmt
    is_elsewhere = has_gateway or containers.images_in(rqmt)
    is_yet_to_be_made = python.startswith(work_dir_path()) and not job_of(task)._sis_all_path_available()
    if is_elsewhere or is_yet_to_be_made:
        return rqmt | {"python": python}
    found = shutil.which(python)
    if found is None:
        state = "cannot be executed" if os.path.exists(python) else "does not exist"
        raise BadValue(f"its Python {python} {state} on {host_name()}. {_REMEDY}")
    if flaw := _flaw_of(found, os.lstat(found).st_mtime_ns):
        raise BadValue(f"its Python {found} {flaw}")
    return rqmt | {"python": os.path.abspath(found)}


@functools.cache
def _flaw_of(python: str, _modified: int) -> str:
    """It is asked once, unless it is replaced."""
    try:
        answer = subprocess.run(
            [python, "-c", _QUESTION],
            env=without_our_packages(os.environ),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE_S,
        )
    except OSError as error:
        return f"cannot be started: {error.strerror}. {_REMEDY}"
    except subprocess.TimeoutExpired:
        return f"gave no answer within {_PATIENCE_S} s. See that it starts, and then start the manager again."
    version = re.search(r"^Python (\d+)\.(\d+)$", answer.stdout, re.MULTILINE)
    if version is None:
        return f"does not answer as Python does, but with {excerpt(answer.stderr.strip())}. {_REMEDY}"
    if tuple(map(int, version.groups())) < _OLDEST:
        return f"is {version[0]}, which is too old. Use an environment with Python 3.10 or later."
    return ""


def task_command(python: str, workers_argv: Sequence[str]) -> list[str]:
    return [python, BRIDGE_SCRIPT, *workers_argv[workers_argv.index(gs.CMD_WORKER) :]]


def without_our_packages(inherited: Mapping[str, str]) -> dict[str, str]:
    """What is installed for Uphill's Python may be compiled for it. Folders of plain code stay on the path."""
    env = {name: value for name, value in inherited.items() if name not in ("PYTHONHOME", "PYTHONPATH", *_MARKS)}
    folders = [one for one in inherited.get("PYTHONPATH", "").split(os.pathsep) if one and not _has_packages(one)]
    return env | {"PYTHONPATH": os.pathsep.join(folders)} if folders else env


def _has_packages(folder: str) -> bool:
    return bool(glob.glob("*.dist-info", root_dir=folder))


def activated(env: Mapping[str, str], python: str) -> dict[str, str]:
    """Its programs come first on PATH, and every Python that the task starts can import Uphill."""
    found = shutil.which(python)
    if found is None:
        raise CannotStart(f"The task's Python {python} is missing on {host_name()}. Install it under that path.")
    programs = os.path.dirname(found)
    prefix = os.path.dirname(programs)
    own = {name: prefix for name, mark in _MARKS.items() if os.path.exists(f"{prefix}/{mark}")}
    for name, first in (("PATH", programs), ("PYTHONPATH", os.path.dirname(BRIDGE_SCRIPT))):
        own[name] = os.pathsep.join(filter(None, [first, env.get(name)]))
    return {**env, **own}
