"""Applies the settings: their files and SIS_* variables to `gs`, and IMPORT_PATHS to Python's imports."""

import contextlib
import functools
import os
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from sisyphus import global_settings as gs
from sisyphus.base.errors import UserError, describe_exception
from sisyphus.base.invocation import PACKAGE_FOLDER, started_as_sis, started_as_worker
from sisyphus.base.old_names import current_file
from sisyphus.base.process import change_environment, environment_changes
from sisyphus.base.units import from_numpy

PRIVATE = ".uphill"  # the folder of our own records, in the work directory and in each job
FILES_VARIABLE = "SIS_GLOBAL_SETTINGS_FILE"
SECRET_VARIABLE = "SIS_NOTIFY"
_DEFAULT_FILE = "settings.py"
DEFAULT_LIMITS_HOOK = gs.check_engine_limits  # taken before any settings file has run

began_at_ns = time.time_ns()
earlier_modules = frozenset(sys.modules)  # than any that the settings import
missing_files: list[str] = []  # reported by the commands only, so that a mere import stays quiet
sources: dict[str, bytes] = {}  # of the files, as they were when they ran
frozen_folder: Callable[[str], str] | None = None  # set in a task that runs a snapshot


class ProcessState(NamedTuple):
    """How a process stands before its settings run. They may change any of it, and must not do so twice."""

    cwd: str
    env: dict[str, str]
    path: list[str]
    argv: list[str]

    @classmethod
    def now(cls) -> "ProcessState":
        return cls(os.getcwd(), dict(os.environ), list(sys.path), list(sys.argv))

    def restore(self) -> None:
        os.chdir(self.cwd)
        change_environment(environment_changes(dict(os.environ), self.env))
        sys.path[:], sys.argv[:] = self.path, self.argv


start: ProcessState | None = None  # until the settings are loaded


def load_at_import() -> None:
    if started_as_worker():
        return  # it first forks the process for its task
    try:
        load()
    except Exception as error:
        if not started_as_sis():
            raise
        sys.exit(str(failure(error)))


def failure(error: Exception) -> UserError:
    return UserError(f"The settings could not be loaded:\n{_without_urls(describe_exception(error))}")


def _without_urls(text: str) -> str:
    """Those of NOTIFY hold secrets. Which they are is unknown until the settings have run."""
    return re.sub(r"(?<=\w://)[^\s\"']+", "...", text)


def without_secrets(variables: Mapping[str, str]) -> dict[str, str]:
    """For variables that are written down. A worker that gets them leaves notifications to the next manager."""
    return {name: "[]" if name == SECRET_VARIABLE else value for name, value in variables.items()}


def sets_variable(name: str) -> bool:
    """Whether the settings have put it into the environment, as they then do in each worker."""
    return start is not None and name in os.environ and os.environ[name] != start.env.get(name)


def call_of_main(module: str) -> list[str]:
    """It finds this copy of the package with no help from the host's variables, and runs no settings.py."""
    code = (
        f"import os, sys; os.environ.update({FILES_VARIABLE}=str()); sys.path[0] = sys.argv.pop(1); "
        f"from {module} import main; main()"
    )
    return [sys.executable, "-c", code, os.path.dirname(PACKAGE_FOLDER)]


def load() -> None:
    global start
    start = ProcessState.now()
    vars(gs)["sisyphus"] = sys.modules["sisyphus"]  # settings files may use the name without importing it
    for name in filter(None, os.environ.get(FILES_VARIABLE, _DEFAULT_FILE).split(":")):
        _apply_file(current_file(name))
    for key in os.environ:
        if key.startswith("SIS_"):
            _apply_variable(key.removeprefix("SIS_"), os.environ[key])
    if gs.NOTIFY or SECRET_VARIABLE in os.environ:  # recipes log these records
        gs.GLOBAL_SETTINGS_FILE_CONTENT = _without_urls(gs.GLOBAL_SETTINGS_FILE_CONTENT)
        gs.ENVIRONMENT_SETTINGS = without_secrets(gs.ENVIRONMENT_SETTINGS)


def compile_ahead() -> None:
    """Without running it. A file that is edited later is compiled again."""
    with contextlib.suppress(OSError, SyntaxError, ValueError), open(_DEFAULT_FILE, "rb") as file:
        _compiled(file.read(), os.path.abspath(_DEFAULT_FILE))


@functools.cache
def _compiled(source: bytes, path: str) -> CodeType:
    return compile(source, path, "exec", dont_inherit=True)


def _apply_file(name: str) -> None:
    if name not in sources:
        try:
            with open(name, "rb", buffering=0) as file:
                sources[name] = file.read()
        except FileNotFoundError:
            missing_files.append(name)
            return
    source = sources[name]
    exec(_compiled(source, os.path.abspath(name)), vars(gs))
    if "numpy" in sys.modules:
        vars(gs).update({key: from_numpy(value) for key, value in vars(gs).items() if key.isupper()})
    gs.GLOBAL_SETTINGS_FILE_CONTENT += f"##### Settings file: {name} #####\n{source.decode(errors='replace')}\n"


def _apply_variable(name: str, text: str) -> None:
    value = text.split(":") if name == "IMPORT_PATHS" else literal_or_text(text)
    setattr(gs, name, value)
    gs.ENVIRONMENT_SETTINGS[f"SIS_{name}"] = text
    gs.GLOBAL_SETTINGS_FILE_CONTENT += f"{name} = {value!r}\n"


def literal_or_text(text: str) -> Any:
    import ast

    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text


def folders_for(name: str) -> list[str]:
    """The folders in which IMPORT_PATHS lets the top-level module `name` be found."""
    folders = []
    for entry in gs.IMPORT_PATHS:
        folder, only = os.path.split(entry)
        if only in ("", name):
            # A task runs in its job's folder, yet may still import a recipe.
            folders += [os.path.normpath(os.path.join(root, folder)) for root in (gs.BASE_DIR, os.getcwd())]
    return list(dict.fromkeys(map(frozen_folder or str, folders)))


class _RecipeFinder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, folders_for(name), target) if path is None else None


def install_recipe_finder() -> None:
    sys.meta_path.append(_RecipeFinder())


def work_dir_path() -> str:
    """Absolute, with links unresolved. Recipes may change WORK_DIR, so it is read at each call."""
    return os.path.join(gs.BASE_DIR, gs.WORK_DIR)


def private_folder(name: str) -> str:
    """In the work directory, for what belongs to no job."""
    return os.path.join(work_dir_path(), PRIVATE, name)
