"""`tk`: what configs and recipes use. The console's helpers are loaded on first use."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from sisyphus import global_settings as gs
from sisyphus import graph
from sisyphus.async_workflow import async_context, async_gather, async_run
from sisyphus.base import filesystem, invocation
from sisyphus.base.errors import UserError, UserTypeError, user_line
from sisyphus.block import block, set_root_block, sub_block
from sisyphus.delayed_ops import Delayed
from sisyphus.job import Job
from sisyphus.job_path import AbstractPath, Path, Variable
from sisyphus.loader import config_manager
from sisyphus.store import literals
from sisyphus.store.job_folder import JobFolder
from sisyphus.tools import extract_paths, sh

_ON_FIRST_USE = {
    "sisyphus.ui.console.running": (
        "debug",
        "run",
        "run_job",
        "setup_job_directory",
        "setup_script_mode",
        "start_manager",
        "submit_next_task",
    ),
    "sisyphus.ui.console.querying": (
        *("find_job", "find_jobs", "find_path", "get_job", "inputs_of", "users_of"),
        *("job_info", "print_graph", "read_log", "variables"),
    ),
    "sisyphus.ui.console.showing": ("show",),
    "sisyphus.ui.console.tabulating": ("table",),
    "sisyphus.ui.console.migrating": ("export_graph", "import_work_directory", "migrate_graph"),
    "sisyphus.ui.terminal.removing": ("remove_job_and_descendants",),
    "sisyphus.ui.console.rewriting": ("compare_graph", "reload_module", "reload_recipes", "replace_graph_objects"),
    "sisyphus.ui.web.serving": ("show_jobs_in_webserver",),
}

__all__ = [
    "AbstractPath",
    "BlockedWorkflow",
    "Delayed",
    "Job",
    "Object",
    "Path",
    "RelPath",
    "Variable",
    "async_context",
    "async_gather",
    "async_run",
    "block",
    "bundle_to_str",
    "cached_engine",
    "config_manager",
    "dump",
    "extract_paths",
    "graph",
    "gs",
    "hashed_code",
    "hashed_file",
    "input_path",
    "is_path",
    "load_file",
    "load_job",
    "mktemp",
    "register_callback",
    "register_output",
    "register_report",
    "running_in_manager",
    "running_in_worker",
    "set_root_block",
    "setup_path",
    "sh",
    "sis_graph",
    "sub_block",
    "uncached_path",
    "zipped",
]
__all__.extend(["cleaner", *(name for names in _ON_FIRST_USE.values() for name in names)])

sis_graph = graph.graph

_sis_running_in_worker = False
_sis_running_in_manager = False


def __getattr__(name: str) -> Any:
    if name == "cleaner":
        return importlib.import_module("sisyphus.cleaner")
    for module, names in _ON_FIRST_USE.items():
        if name in names:
            function = globals()[name] = getattr(importlib.import_module(module), name)
            function.__module__ = __name__  # which is what a hash or a pickle of it must say
            return function
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


class Object:
    """Holds any attributes."""


class BlockedWorkflow(UserError):
    """`tk.run` cannot compute what it was asked for."""


# Targets


def register_output(name: str, value: AbstractPath, export_graph: bool = False) -> None:
    """Has the manager compute `value` and link it as output/NAME."""
    if not isinstance(value, AbstractPath):
        raise UserTypeError(
            f"The output {name!r} must be a Path or Variable, not {type(value).__qualname__}. "
            "Register one of a job's outputs, as in job.out."
        )
    sis_graph.add_target(graph.OutputPath(name, value))
    if export_graph:
        dump(value, graph.place(gs.OUTPUT_DIR, gs.ALIAS_AND_OUTPUT_SUBDIR, f".{name}.sis", user_line()))


def register_report(
    name: str, values: Any, template: str | None = None, required: Any = None, update_frequency: float = 300
) -> graph.OutputReport:
    """Has the manager compute the paths in `values`, and keep output/NAME up to date with them."""
    path = os.path.join(gs.ALIAS_AND_OUTPUT_SUBDIR, name.lstrip("/"))
    report = graph.OutputReport(path, values, template, required, update_frequency)
    sis_graph.add_target(report)
    return report


def register_callback(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Has the manager call `f(*args, **kwargs)` once the paths among the arguments are available."""
    sis_graph.add_target(graph.OutputCall(f, args, kwargs))


# Paths


class RelPath:
    """Called like Path. A relative name is taken from a package's folder, and hashed without the setup's location."""

    def __init__(self, origin: str, hash_overwrite: str | None = None) -> None:
        self.origin = origin
        self.hash_overwrite = hash_overwrite

    def __call__(self, path: str, *args: Any, **kwargs: Any) -> Path:
        if self.hash_overwrite is not None and len(args) < 3 and "hash_overwrite" not in kwargs:
            kwargs["hash_overwrite"] = os.path.join(self.hash_overwrite, path)
        if not os.path.isabs(path):
            path = os.path.relpath(os.path.join(self.origin, path))
        return Path(path, *args, **kwargs)


def setup_path(package: str) -> RelPath:
    """For files beside a recipe: `setup_path(__package__)("script.sh")`."""
    file = getattr(sys.modules.get(package) or importlib.import_module(package), "__file__", None) if package else None
    if file is None:
        raise UserError(f"setup_path needs a package with an __init__.py, and {package!r} is none. Add that file.")
    return RelPath(os.path.relpath(os.path.dirname(file)), package.replace(".", "/"))


def hashed_file(path: str | os.PathLike[str]) -> Path:
    """A file or folder that is hashed by its content: editing it reruns the jobs that use it, moving it does not."""
    from sisyphus.job_path import hashed_path

    return hashed_path(path)


def hashed_code(script: str | os.PathLike[str]) -> Path:
    """A Python script that is hashed by its code and that of the local modules it imports. Comments do not count."""
    from sisyphus.identity.content import code_digest
    from sisyphus.job_path import hashed_path

    return hashed_path(script, code_digest)


def is_path(path: Any) -> bool:
    return isinstance(path, Path)


def uncached_path(path: Any) -> str:
    return path.get_path() if isinstance(path, Path) else str(path)


def input_path(path: str | Path) -> Path:
    return path if isinstance(path, Path) else Path(path)


# Files


def zipped(filename: str | os.PathLike[str]) -> bool:
    return literals.is_zipped(uncached_path(filename))


def bundle_to_str(bundle: Iterable[Any]) -> str:
    return " ".join(map(str, sorted(bundle) if isinstance(bundle, set | frozenset) else bundle))


@contextlib.contextmanager
def mktemp() -> Iterator[str]:
    """An unused name that starts with TMP_PREFIX. Whatever has that name at the end is removed."""
    name = gs.TMP_PREFIX + os.urandom(8).hex()
    try:
        yield name
    finally:
        filesystem.remove_tree(name)


def dump(obj: Any, filename: str | os.PathLike[str]) -> None:
    path = os.path.abspath(filename)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    filesystem.write_atomically(path, literals.pickled(obj))


def load_file(path: str | os.PathLike[str]) -> Any:
    return literals.read_pickle(os.fspath(path))


def load_job(path: str | os.PathLike[str]) -> Job:
    """Reads a job from its folder, its job.save or its finished.tar.gz."""
    folder, name = os.path.split(os.path.abspath(path))
    if os.path.isfile(path) and name != gs.JOB_FINISHED_ARCHIVE:
        job: Job = load_file(path)
    else:
        job = JobFolder(folder if name == gs.JOB_FINISHED_ARCHIVE else os.fspath(path)).load_job()
    return job


# This process


def running_in_worker() -> bool:
    return invocation.in_worker()


def running_in_manager() -> bool:
    return invocation.in_manager()


def cached_engine() -> Any:
    """The one engine of this process, as settings.py builds it."""
    from sisyphus.engine import process_engine

    return process_engine()
