"""Records what a task runs with: its code by git, its Python and packages, and its commands.

The task's own process does it, since only that knows what it has loaded after a wait in the queue. Asking git takes
longer than a trivial task, so such tasks share an answer for a moment, while none of the files near their code changes.
A script has yet to load its code, so git is asked while it starts.
"""

import contextlib
import functools
import itertools
import json
import os
import re
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from sisyphus import __version__
from sisyphus import global_settings as gs
from sisyphus.base import filesystem, masking
from sisyphus.base.errors import is_installed
from sisyphus.base.process import host_name
from sisyphus.base.settings_files import PRIVATE
from sisyphus.identity import content
from sisyphus.job import Job
from sisyphus.model import frozen_code
from sisyphus.model.task_context import TaskContext
from sisyphus.model.traits import traits_of
from sisyphus.provenance.imports import PYTHON_NAME
from sisyphus.provenance.repositories import git_state, root_of
from sisyphus.store import run_records
from sisyphus.store.job_folder import folder_of
from sisyphus.store.run_records import Environment, Git, Journal, Python, Ran
from sisyphus.store.task_files import TaskFiles

_SHARED_FOR_S = 1
_MOST_NEIGHBOURS_WATCHED = 100
_TIMEOUT_S = 10
_DISTRIBUTION = re.compile(r"([^-]+)(?:-([^-]+))?.*\.(?:dist|egg)-info")
_DESCRIBE_YOURSELF = "import json, sys; print(json.dumps([sys.executable, sys.version.split()[0], sys.path]))"

_frozen: dict[tuple[str, ...], Git] = {}
_asking: list[threading.Thread] = []


def begin(job: Job, files: TaskFiles, context: TaskContext) -> None:
    """In the task's process, once the job is loaded, and before the environment is cleaned."""
    Journal.current = None
    masking.passed_names.update(job._sis_environment.passed)
    if context.node_rank != 0:
        return
    with contextlib.suppress(OSError):  # the task may succeed all the same
        frozen, scripts = frozen_code.active, traits_of(job).scripts()
        if frozen is None and not scripts:
            git, python = _recent_or_new(job, files.job_folder)
        else:
            git, python = frozen and frozen.git, run_records.keep(_own_python(), files.job_folder)
        method = f"{type(job).__module__}.{type(job).__qualname__}.{files.task_name}"
        name = f"{run_records.RAN}.{os.path.basename(context.board).partition('.')[2]}"
        ran = Ran(__version__, method, frozen and frozen.name, git, [python])
        Journal.current = Journal(f"{files.records_folder}/{name}", files.job_folder, ran)
        if frozen is None and scripts:
            _meanwhile(Journal.current, _git_question(job, _code_of(job)))


@contextlib.contextmanager
def completed() -> Iterator[None]:
    """Around the task, which may end before the answers have come."""
    try:
        yield
    finally:
        while _asking:
            _asking.pop().join()


def _meanwhile(journal: Journal, ask: Callable[[], Environment]) -> None:
    def note() -> None:
        with contextlib.suppress(OSError, ValueError, IndexError, subprocess.SubprocessError):  # its run will say why
            journal.note(ask())

    _asking.append(threading.Thread(target=note, name="provenance"))
    _asking[-1].start()


def note_processes(commands: Sequence[tuple[Sequence[str], Mapping[str, str]]], python: str | None) -> None:
    """Those that a library job starts, each with its variables. `python` is that of its rqmt, for the scripts."""
    if (journal := Journal.current) is None:
        return
    others = {
        argv[0]: env for argv, env in commands if argv[0] == python or PYTHON_NAME.fullmatch(os.path.basename(argv[0]))
    }
    others.pop(sys.executable, None)
    journal.add(shlex.join(masking.masked_command(argv)) for argv, _ in commands)
    for executable, env in others.items():
        _meanwhile(journal, functools.partial(_other_python, executable, env))


def freeze(job: Job, snapshot: str) -> str:
    """In the manager, as it gives a job a snapshot. Returns the key of the code as it is now."""
    code = _code_of(job)
    key = (snapshot, *code)
    if key not in _frozen:
        _frozen[key] = _git_question(job, code)()
    filesystem.make_folder(f"{folder_of(job).path}/{PRIVATE}")
    return run_records.keep(_frozen[key], folder_of(job).path)


def _recent_or_new(job: Job, job_folder: str) -> tuple[str | None, str]:
    """The keys of the code and of this Python, both attached to the job."""
    code = _code_of(job)
    shared, subject = run_records.shared_folder(), repr([gs.BASE_DIR, sys.executable, sys.path, code, len(sys.modules)])
    path, recent = f"{shared}/recent.{host_name()}.{os.getuid()}", dict[str, Any]()
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        with open(path, "rb") as file:
            recent = {name: one for name, one in json.load(file).items() if 0 <= time.time() - one[0] < _SHARED_FOR_S}
        _, versions, git, python = recent[subject]
        if versions == _versions(versions):
            run_records.attach(git, shared, job_folder)
            run_records.attach(python, shared, job_folder)
            return git, python
    heads = [f"{root}/.git/logs/HEAD" for root in set(map(root_of, [gs.BASE_DIR, *code])) if root]
    installed = [folder for folder in sys.path if is_installed(folder)]
    versions = _versions([*code, *_neighbours(code)[:_MOST_NEIGHBOURS_WATCHED], *heads, *installed])
    git = run_records.keep(_git_question(job, code)(), job_folder)
    python = run_records.keep(_own_python(), job_folder)
    with contextlib.suppress(OSError):
        recent[subject] = [time.time(), versions, git, python]
        filesystem.write_atomically(path, json.dumps(recent).encode())
    return git, python


def _versions(paths: Iterable[str]) -> dict[str, list[int] | None]:
    found: dict[str, list[int] | None] = {}
    for path in paths:
        try:
            status = os.stat(path)
            found[path] = [status.st_size, status.st_ctime_ns]
        except OSError:
            found[path] = None
    return found


def _code_of(job: Job) -> list[str]:
    files = {*frozen_code.class_files(type(job)).values(), *traits_of(job).scripts()}
    return sorted(os.path.abspath(file) for file in files if not is_installed(file))


def _neighbours(code: Iterable[str]) -> list[str]:
    """The loaded recipes, and what lies where this code is likely to import from. Git may not know them yet."""
    roots = [os.path.normpath(os.path.join(gs.BASE_DIR, entry)) for entry in gs.IMPORT_PATHS]
    starts = tuple(f"{root}/" for root in roots)
    loaded = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    found = [file for file in loaded if isinstance(file, str) and file.startswith(starts) and not is_installed(file)]
    for folder in dict.fromkeys([*map(os.path.dirname, code), gs.BASE_DIR, *roots]):
        with contextlib.suppress(OSError):
            found += sorted(f"{folder}/{name}" for name in os.listdir(folder) if name.endswith(".py"))
    return list(dict.fromkeys(found))


def _git_question(job: Job, code: Collection[str]) -> Callable[[], Git]:
    """Another thread may put it, while the task changes its variables and modules."""
    variables = job._sis_environment
    given = (variables.set_vars | variables.set_vars_verbatim).items()
    literals = [value for name, value in given if isinstance(value, str) and masking.looks_secret(name)]
    secrets, env = [*literals, *masking.secret_values()], dict(os.environ)
    files, scripts = [*code, *_neighbours(code)], traits_of(job).scripts()
    return lambda: git_state([*files, *_imported_by(scripts)], secrets, env)


def _imported_by(scripts: Iterable[str]) -> Iterator[str]:
    """From their own folders, or from the top of the setup, which scripts in a subfolder often put on their path."""
    for script, home in itertools.product(scripts, (None, gs.BASE_DIR)):
        with contextlib.suppress(OSError, SyntaxError):  # it may be in another language
            yield from content.code_files(script, home)


def _own_python() -> Python:
    return Python(sys.executable, sys.version.split()[0], _packages(sys.path))


def _other_python(executable: str, env: Mapping[str, str]) -> Python:
    command = [executable, "-c", _DESCRIBE_YOURSELF]
    done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_S)
    executable, version, path = json.loads(done.stdout.splitlines()[-1])
    return Python(executable, version, _packages(path))


def _packages(path: Sequence[str]) -> dict[str, str]:
    """By the names of their metadata folders. importlib.metadata would open each, which takes 100 times as long."""
    found: dict[str, str] = {}
    for folder in filter(os.path.isabs, path):
        with contextlib.suppress(OSError):
            for match in filter(None, map(_DISTRIBUTION.fullmatch, sorted(os.listdir(folder)))):
                name = re.sub(r"[_.]+", "-", match[1]).lower()
                found[name] = found.get(name) or match[2] or ""
    return dict(sorted(found.items()))
