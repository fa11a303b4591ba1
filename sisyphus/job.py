"""The base class of all jobs."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeVar

from sisyphus import block, tools
from sisyphus import global_settings as gs
from sisyphus.base import notices
from sisyphus.base.errors import BadValue
from sisyphus.base.units import from_numpy
from sisyphus.job_path import AbstractPath, Path, Variable, add_user
from sisyphus.model import job_creation, job_progress, job_setup
from sisyphus.model.environment import EnvironmentModifier
from sisyphus.model.job_creation import created_jobs
from sisyphus.model.job_progress import tasks_of
from sisyphus.store.job_folder import JobFolder, folder_of
from sisyphus.store.records import Rqmt
from sisyphus.task import Task

__all__ = ["Job", "JobSingleton", "created_jobs", "job_finished"]

_J = TypeVar("_J", bound="Job")
_P = TypeVar("_P", bound=AbstractPath)

_LONGEST_TAG_SUFFIX = 80
_NOT_SAVED = ("_sis_worker_wrapper", "_sis_dropped_kwargs", "_sis_stacktrace", "_sis_is_finished", "_sis_is_set_up")


def job_finished(folder: str) -> bool:
    return JobFolder(folder).is_finished()


@functools.cache
def _as_prefix(folder: str) -> str:
    return os.path.join(folder, "")


class _SuppressedStacktraces:
    """Named by the original's saved jobs."""


class JobSingleton(type):
    """Makes calling a job class return the one object that has the resulting id."""

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        job = job_creation.get_or_create(cls, args, kwargs)  # type: ignore[arg-type]
        job._sis_alias_prefixes.add(gs.ALIAS_AND_OUTPUT_SUBDIR)
        for group in block.open_blocks:
            group.children.append(job)
        return job


class Job(metaclass=JobSingleton):
    """A computation, identified by its class and arguments. Subclasses define `__init__`, `tasks` and their methods."""

    __sis_hash_exclude__: Mapping[str, Any] = {}
    __sis_hash_overwrite__: Sequence[tuple[str, Any, Any]] = []
    __sis_version__: Any = None

    # These names are those of the original's saved jobs. Defaults live on the class, to keep a job small.
    _sis_id_cache = ""
    _sis_kwargs: dict[str, Any]
    _sis_inputs: set[AbstractPath]
    _sis_outputs: dict[str, AbstractPath]
    _sis_alias_prefixes: set[str]
    _sis_environment: EnvironmentModifier
    _sis_output_dirs: Collection[Path] = ()
    _sis_tags: Collection[str] = ()
    _sis_aliases: set[str] | None = None
    _sis_vis_name: str | None = None
    _sis_keep_value: int | None = None
    _sis_hold_job = False
    _sis_quiet = False
    _sis_task_rqmt_overwrite: Mapping[str, tuple[Rqmt, bool]] = MappingProxyType({})
    _sis_task_cache: list[Task] | None = None
    _sis_stacktrace: Sequence[Any] = ()
    _sis_worker_wrapper: Callable[..., Any] | None = None
    _sis_dropped_kwargs: Mapping[str, Any] = MappingProxyType({})  # those that hash() deleted
    _sis_hidden_state: Mapping[str, tuple[str, str, str]] = MappingProxyType({})  # see identity/hidden_state.py
    _sis_origin = ""  # the file and line of the first construction
    _sis_is_finished = False
    _sis_is_set_up = False

    # There is no __init__ here: it would hide that of a mix-in listed after Job, and with it the hashed arguments.

    # What subclasses override

    @classmethod
    def hash(cls, parsed_args: dict[str, Any]) -> str:
        """The last part of the id, from the constructor's arguments by name."""
        excluded = cls.__sis_hash_exclude__
        hashed = {name: value for name, value in parsed_args.items() if name not in excluded or excluded[name] != value}
        for name, old, new in cls.__sis_hash_overwrite__:
            if name in hashed and hashed[name] == old:
                hashed[name] = new
        return tools.sis_hash(hashed if cls.__sis_version__ is None else (hashed, cls.__sis_version__))

    def tasks(self) -> Iterator[Task]:
        """The steps of this job, which run one after another."""
        yield Task("run")

    def update(self) -> None:
        """Called whenever all inputs exist. It may read them, create jobs and add inputs."""

    def path_available(self, path: AbstractPath) -> bool:
        """Override it to release single outputs before the job is finished."""
        return self._sis_finished()

    def info(self) -> str | None:
        """Text for the status line of the running job."""
        return None

    def completed_fraction(self) -> float | None:
        """From 0 to 1. Progress between two submissions restarts the count of retries."""
        return None

    # Inputs and outputs

    def output_path(self, filename: str, directory: bool = False, cached: bool = False) -> Path:
        path = Path(filename, self, cached)
        first = self._sis_outputs.setdefault(path.get_path(), path)
        if first is not path:
            notices.warn("repeated output", f"{type(self).__name__} declares the output {filename!r} twice.")
        if "../.." in filename and os.path.normpath(filename).startswith("../.."):
            message = f"the output {filename!r} lies outside the job's folder, where other jobs may overwrite it."
            notices.warn("output outside", f"{type(self).__name__}: {message}")
        if directory:
            vars(self).setdefault("_sis_output_dirs", set()).add(first)
        return first  # type: ignore[return-value]

    def output_var(self, filename: str, pickle: bool = False, backup: Any = None) -> Variable:
        variable = Variable(filename, self, pickle=pickle, backup=backup)
        if self._sis_outputs.setdefault(variable.get_path(), variable) is not variable:
            raise BadValue(f"{type(self).__name__} declares the output {filename!r} twice. Give each its own name.")
        return variable

    def add_input(self, path: _P) -> _P:
        if not isinstance(path, AbstractPath):
            raise BadValue(f"add_input takes a Path or Variable, not {type(path).__qualname__}.")
        self._sis_inputs.add(path)
        add_user(path, self)
        return path

    # Names

    def job_id(self) -> str:
        return self._sis_id()

    def work_path(self) -> str:
        return self._sis_path(gs.JOB_WORK_DIR)

    @property
    def tags(self) -> set[str]:
        return set(self._sis_tags)

    def add_alias(self: _J, alias: str) -> _J:
        self._sis_aliases = {alias, *(self._sis_aliases or ())}
        return self

    def get_aliases(self) -> set[str] | None:
        return self._sis_aliases

    def get_one_alias(self) -> str | None:
        return min(self._sis_aliases) if self._sis_aliases else None

    def set_vis_name(self: _J, vis_name: str) -> _J:
        self._sis_vis_name = vis_name
        return self

    def get_vis_name(self) -> str | None:
        return self._sis_vis_name

    def __repr__(self) -> str:
        alias = self.get_one_alias()
        if alias is None:
            return f"Job<{self._sis_path()}>"
        return f"Job<{os.path.join(gs.ALIAS_DIR, min(self._sis_alias_prefixes, default=''), alias)} {self._sis_path()}>"

    # How it runs

    def hold(self) -> None:
        """Lets the inputs be computed, but submits nothing."""
        self._sis_hold_job = True

    def set_env(self, key: str, value: Any, *, verbatim: bool = True) -> None:
        self._sis_environment = self._sis_environment.with_variable(key, value, verbatim)

    def pass_env(self, key: str) -> None:
        """Gives its tasks a variable by name, such as a token. The value is written nowhere."""
        self._sis_environment = self._sis_environment.passing(key)

    def set_rqmt(self: _J, task_name: str, rqmt: Rqmt) -> _J:
        self._sis_task_rqmt_overwrite = {**self._sis_task_rqmt_overwrite, task_name: (dict(rqmt), True)}
        return self

    def update_rqmt(self: _J, task_name: str, rqmt: Rqmt) -> _J:
        self._sis_task_rqmt_overwrite = {**self._sis_task_rqmt_overwrite, task_name: (dict(rqmt), False)}
        return self

    def set_keep_value(self: _J, value: int) -> _J:
        if not 0 <= value < 100:
            raise BadValue(f"The keep value {value!r} is out of range. Give a number from 0 to 99.")
        self._sis_keep_value = from_numpy(value)
        return self

    def keep_value(self, value: int | None = None) -> int | None:
        if value is not None:
            self.set_keep_value(value)
        return self._sis_keep_value

    # Helpers for subclasses

    def sh(self, command: str, *args: Any, **kwargs: Any) -> str | None:
        """Runs a shell command in which {name} stands for the job's attribute of that name."""
        return tools.sh(command, *args, **{"sis_quiet": self._sis_quiet, "sis_replace": vars(self), **kwargs})

    def set_attrs(self, attrs: Mapping[str, Any]) -> None:
        for name, value in attrs.items():
            if name == "self":
                continue
            if hasattr(self, name):
                notices.warn("set_attrs", f"set_attrs leaves the existing {type(self).__name__}.{name} as it is.")
            else:
                setattr(self, name, value)

    def set_default(self, name: str, value: Any) -> None:
        if getattr(self, name, None) is None:
            setattr(self, name, self.add_input(value) if isinstance(value, AbstractPath) else value)

    # Identity and copies

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is type(self) and self._sis_id_cache == other._sis_id_cache)

    def __hash__(self) -> int:
        return hash(self._sis_id_cache)

    def __lt__(self, other: Job) -> bool:
        return self._sis_id() < other._sis_id()

    def __gt__(self, other: Job) -> bool:
        return self._sis_id() > other._sis_id()

    def __copy__(self: _J) -> _J:
        return self

    def __deepcopy__(self: _J, memo: dict[int, Any]) -> _J:
        return self

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        """Reached only by unpickling, with the id as its argument."""
        job = object.__new__(cls)
        if not args:
            return job
        job._sis_id_cache = args[0]
        return created_jobs.setdefault(args[0], job)

    def __getnewargs__(self) -> tuple[str]:
        return (self._sis_id(),)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in _NOT_SAVED}
        return job_setup.expected_by_the_original() | state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_sis_inputs" in vars(self):
            return  # the registered object: its paths must keep their creators
        vars(self).update(state, _sis_is_finished=False)
        if state.get("_sis_alias"):  # the single alias of old files
            self.add_alias(state["_sis_alias"])

    # Private to us, but used by recipes written for the original

    def _sis_id(self) -> str:
        return self._sis_id_cache

    def _sis_hash(self) -> bytes:
        return self._sis_id().encode()

    @classmethod
    def _sis_hash_static(cls, parsed_args: dict[str, Any]) -> str:
        return job_creation.checked_hash(cls, cls.hash(parsed_args))

    def _sis_path(self, path_type: str | None = None, task_id: int | None = None, abspath: bool = False) -> str:
        path = _as_prefix(gs.WORK_DIR) + self._sis_id_cache
        if gs.JOB_USE_TAGS_IN_PATH:
            path += "".join(f".{tag}" for tag in sorted(self._sis_tags))[:_LONGEST_TAG_SUFFIX]
        if path_type is not None:
            path = f"{path}/{path_type}"
        if task_id is not None:
            path = f"{path}.{task_id}"
        return os.path.join(gs.BASE_DIR, path) if abspath else path

    def _sis_finished(self) -> bool:
        return self._sis_is_finished or job_progress.is_finished(self)

    def _sis_all_path_available(self) -> bool:
        return all(path.available() for path in list(self._sis_inputs))

    def _sis_runnable(self) -> bool:
        while self._sis_all_path_available():
            if not self._sis_update_inputs():
                return True
        return False

    def _sis_update_inputs(self) -> set[AbstractPath]:
        """Calls update() once and returns the inputs that it added."""
        if not self._sis_update_possible():
            return set()
        before = set(self._sis_inputs)
        self.update()
        return self._sis_inputs - before

    def _sis_update_possible(self) -> bool:
        return type(self).update is not Job.update

    def _sis_setup(self) -> bool:
        return folder_of(self).exists()

    def _sis_setup_directory(self, force: bool = False) -> None:
        if force or not self._sis_is_set_up or not self._sis_setup():
            job_setup.set_up(self)
            self._sis_is_set_up = True

    def _sis_tasks(self) -> list[Task]:
        if self._sis_task_cache is None and not self._sis_runnable():
            raise BadValue(f"The tasks of {self} cannot be listed before all of its inputs exist.")
        return tasks_of(self)

    def _sis_cleanable(self) -> bool:
        from sisyphus.store.archive import is_cleanable

        return is_cleanable(folder_of(self).path)

    def _sis_cleanup(self) -> None:
        from sisyphus.store.archive import clean_up

        if self._sis_cleanable():
            clean_up(folder_of(self).path)

    # Private to us alone

    def _sis_record(self) -> dict[str, Any]:
        return {"type": "Job", "id": self._sis_id()}
