"""Files and values that jobs take and make."""

from __future__ import annotations

import contextlib
import copy
import gzip
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from sisyphus import global_settings as gs
from sisyphus.base import invocation, notices
from sisyphus.base.errors import BadValue, UserError
from sisyphus.delayed_ops import DelayedBase, DelayedTrueDiv
from sisyphus.hash import self_encoding, sis_hash_helper
from sisyphus.identity import content
from sisyphus.identity.object_state import SCALARS
from sisyphus.model import frozen_code
from sisyphus.store import literals
from sisyphus.store.argument_records import BY_CONTENT

if TYPE_CHECKING:
    from sisyphus.job import Job


__all__ = ["AbstractPath", "NoBackup", "Path", "Variable", "VariableNotSet"]


class NoBackup:
    """The default `backup` of a Variable: reading it before it is set raises."""


class VariableNotSet(UserError):
    pass


class AbstractPath(DelayedBase):
    """What Path and Variable share: a file, and the job that creates it, if any."""

    _sis_path = True
    path_type = "AbstractPath"
    cacheing_enabled = False

    # Old pickles can put a path in a set before it has attributes of its own.
    path = ""
    creator: Job | None = None

    def __init__(
        self,
        path: str,
        creator: Job | None = None,
        cached: bool = False,
        hash_overwrite: str | tuple[Any, Any] | None = None,
        tags: Iterable[str] | None = None,
        available: Callable[[Any], bool] | None = None,
    ) -> None:
        if not isinstance(path, str):
            raise BadValue(f"A path is given as a str, not as {type(path).__qualname__}. Wrap the value in str().")
        if gs.WARNING_ABSPATH and creator is None and hash_overwrite is None and path.startswith(gs.BASE_DIR + "/"):
            notices.warn(
                "absolute path",
                f"{path} is hashed by its absolute name, so ids change when the setup moves. "
                "Give it relative to the setup, or pass hash_overwrite.",
            )
        self.creator = creator
        self.path = path
        self.cached = cached
        self.hash_overwrite = hash_overwrite
        self._tags = tags
        self._available = available

    @property
    def hash_overwrite(self) -> Any:
        return self._hash_overwrite

    @hash_overwrite.setter
    def hash_overwrite(self, value: Any) -> None:
        if isinstance(value, str):
            value = (None, value)
        if value is not None and not (isinstance(value, tuple) and len(value) == 2):
            raise BadValue(f"hash_overwrite must be a str or a pair (job, name), not {value!r}.")
        self._hash_overwrite: tuple[Any, Any] | None = value

    @property
    def tags(self) -> Any:
        if self._tags is not None:
            return self._tags
        return set() if self.creator is None else self.creator.tags

    @tags.setter
    def tags(self, value: Iterable[str] | None) -> None:
        self._tags = value

    @property
    def users(self) -> set[Job]:
        """The jobs that have this very object as an input."""
        users = vars(self).get("users", set())
        self.users = users = set(users) if isinstance(users, tuple) else users
        return users

    @users.setter
    def users(self, jobs: set[Job]) -> None:
        vars(self)["users"] = jobs

    def keep_value(self, value: int) -> None:
        if self.creator is not None:
            self.creator.keep_value(value)

    # Location

    def rel_path(self) -> str:
        return self.path if self.creator is None else f"{self.creator._sis_path(gs.JOB_OUTPUT)}/{self.path}"

    def get_path(self) -> str:
        path = self.rel_path()
        path = path if path.startswith("/") else f"{gs.BASE_DIR}/{path}"
        return frozen_code.scripts.get(path, path)

    def get_cached_path(self) -> str:
        path = self.get_path()
        return gs.file_caching(path) if self.cached and Path.cacheing_enabled else path

    def available(self, debug_info: Any = None) -> bool:
        if self._available is not None:
            return bool(self._available(self))
        if self.creator is not None:
            return bool(self.creator.path_available(self))
        return os.path.exists(self.get_path())

    def is_set(self) -> bool:
        return self.available()

    def get(self) -> Any:
        self._check_reader()
        return self.get_path()

    def _check_reader(self) -> None:
        if gs.DELAYED_CHECK_FOR_WORKER and not invocation.in_worker():
            raise BadValue(f"{self.rel_path()} is read outside a task, which DELAYED_CHECK_FOR_WORKER forbids.")

    # Identity

    def _identity(self) -> tuple[Any, Any]:
        origin, name = self._hash_overwrite or (self.creator, self.path)
        if hasattr(origin, "_sis_id"):
            job_id = origin._sis_id()  # type: ignore[union-attr]
            origin = f"{job_id}{'' if job_id.endswith('/') else '/'}{gs.JOB_OUTPUT}"
        return origin, name

    def _sis_hash(self) -> bytes:
        return b"(Path, %b)" % sis_hash_helper(self._identity())

    def _sis_record(self) -> dict[str, Any]:
        origin, name = self._identity()
        job = None if self.creator is None else self.creator._sis_id()
        origin = None if origin is None else str(origin)
        return {"type": "Path", "origin": origin, "name": str(name), "job": job, "file": self.path}

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self) or not isinstance(other, AbstractPath) or not vars(self):
            return self is other
        return self.path == other.path and self.creator == other.creator

    def __hash__(self) -> int:
        return hash((self.creator, self.path))

    def __lt__(self, other: AbstractPath) -> bool:
        return sort_key(self) < sort_key(_comparable(other))

    def __gt__(self, other: AbstractPath) -> bool:
        return sort_key(self) > sort_key(_comparable(other))

    # Copies

    def _attributes(self) -> dict[str, Any]:
        state = vars(self).copy()
        state.pop("users", None)
        return state

    def __sis_state__(self) -> dict[str, Any]:
        return self._attributes()

    def __getstate__(self) -> dict[str, Any]:
        """Cuts the path loose from its creator, or a saved job would hold all its ancestors."""
        state = self._attributes()
        if not gs.INCLUDE_CREATOR_STATE:
            state.update(creator=None, path=self.get_path())
            if self._hash_overwrite is not None:
                state["_hash_overwrite"] = self._identity()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"cached": False, "_hash_overwrite": None, "_tags": None, "_available": None}, **state)
        if "hash_overwrite" in state:  # its name in the oldest pickles
            self.hash_overwrite = vars(self).pop("hash_overwrite")

    def __deepcopy__(self, memo: dict[int, Any]) -> AbstractPath:
        twin = memo[id(self)] = object.__new__(type(self))
        state = self._attributes()
        for name, value in state.items():
            if value is None or type(value) in SCALARS or name == "creator":
                continue
            if type(value) is not tuple or not SCALARS.issuperset(map(type, value)):
                state[name] = copy.deepcopy(value, memo)
        object.__setattr__(twin, "__dict__", state)
        return twin


def add_user(path: AbstractPath, job: Job) -> None:
    if "users" in vars(path):
        path.users.add(job)
    else:
        vars(path)["users"] = (job,)  # most never get a second, and a set is four times the size


def availability_hook(path: AbstractPath) -> Callable[[Any], bool] | None:
    """What the user gave as `available`."""
    return path._available


def sort_key(path: AbstractPath) -> str:
    return f"{None if path.creator is None else path.creator._sis_id()} {path.path}"


def _comparable(other: Any) -> AbstractPath:
    if not isinstance(other, AbstractPath):
        raise BadValue(f"A path can be ordered only against another path, not against {type(other).__qualname__}.")
    return other


class Path(AbstractPath):
    """A file or folder. Given to a job, it makes that job wait until it is available."""

    path_type = "Path"

    def __str__(self) -> str:
        return self.get_cached_path()

    def __fspath__(self) -> str:
        return self.get_cached_path()

    def __repr__(self) -> str:
        return repr(str(self)) if gs.LEGACY_PATH_CONVERSION else f"<Path {self.get_path()}>"

    def copy(self) -> Path:
        twin = object.__new__(Path)
        vars(twin).update(self._attributes())
        return twin

    def copy_append(self, suffix: str) -> Path:
        twin = self.copy()
        twin.path += suffix
        if self._hash_overwrite is not None:
            origin, name = self._hash_overwrite
            twin.hash_overwrite = (origin, name + suffix)
        return twin

    def join_right(self, other: str) -> Path:
        return self.copy_append("/" + other)

    def __truediv__(self, other: Any) -> DelayedTrueDiv:
        """Ids that hold such a division must stay as they are, so it cannot become a join."""
        notices.warn(
            "path division", f"A tk.Path is not joined by /, so its job will fail. Use .join_right({other!r})."
        )
        return super().__truediv__(other)

    def size(self) -> int:
        return os.path.getsize(self.get_path())

    def is_zipped(self) -> bool | None:
        return literals.is_zipped(self.get_path()) if self.available() else None

    def lines(self) -> int:
        with (gzip.open if self.is_zipped() else open)(self.get_path(), "rb") as file:
            return sum(1 for _ in file)

    def estimate_text_size(self) -> int:
        return int(self.size() * 3.5) if self.is_zipped() else self.size()


class Variable(AbstractPath):
    """A Python value that one job stores and others read."""

    path_type = "Variable"

    def __init__(self, path: str, creator: Job | None = None, pickle: bool = False, backup: Any = NoBackup) -> None:
        super().__init__(path, creator)
        self.pickle = pickle
        self.backup = backup

    def is_set(self) -> bool:
        return os.path.isfile(self.get_path())

    def set(self, value: Any) -> None:
        literals.write_variable(self.get_path(), value, self.pickle, delayed=DelayedBase)

    def get(self) -> Any:
        self._check_reader()
        if self.is_set():
            return literals.read_variable(self.get_path(), self.pickle)
        cause = "its file does not exist" if self.creator is None else f"{self.creator._sis_id()} has not set it yet"
        remedy = "Pass the variable itself to a job, or read it in update() or a callback."
        if self.backup is not NoBackup:
            if not invocation.in_worker():
                message = f"Variable {self.path!r} gives its backup {self.backup!r}, because {cause}. {remedy}"
                notices.warn("unset variable", message)
            return self.backup
        if gs.RAISE_VARIABLE_NOT_SET_EXCEPTION:
            raise VariableNotSet(f"Variable {self.path!r} has no value, because {cause}. {remedy}")
        return f"<UNFINISHED VARIABLE: {self.get_path()}>"

    def __repr__(self) -> str:
        if gs.LEGACY_VARIABLE_CONVERSION:
            return repr(self.get())
        value = f" {literals.read_variable(self.get_path(), self.pickle)}" if self.is_set() else ""
        return f"<Variable {self.rel_path()}{value}>"


self_encoding.update((Path, Variable))


class FileEdited(UserError):
    pass


def hashed_path(path: str | os.PathLike[str], digest_of: Callable[[str], str] = content.data_digest) -> Path:
    if isinstance(path, AbstractPath) and path.creator is not None:
        raise UserError(f"{path.rel_path()} is made by a job, whose id already stands for it. Pass it on as it is.")
    name = path.path if isinstance(path, AbstractPath) else os.fspath(path)
    file = os.path.join(gs.BASE_DIR, name)
    try:
        return Path(name, hash_overwrite=(BY_CONTENT, digest_of(file)))
    except OSError as error:
        part = "" if error.filename in (None, file) else f"{error.filename}: "
        raise UserError(
            f"The file {name} cannot be hashed by its content: {part}{error.strerror}. "
            f"Give an existing, readable file; a relative name starts from {gs.BASE_DIR}."
        ) from None
    except SyntaxError as error:
        raise UserError(
            f"The script {name} cannot be hashed by its code: {error.filename}:{error.lineno}: {error.msg}. "
            "Correct that. For another language, or a newer Python than this one, use tk.hashed_file."
        ) from None


def hashed_content(path: AbstractPath) -> tuple[str, str] | None:
    """For a path that is hashed by content, or lies in a folder that is: that file or folder, and its digest."""
    origin, name = path.hash_overwrite or (None, "")
    if not isinstance(origin, str) or origin != BY_CONTENT:
        return None
    digest, appended = content.split(name)
    return os.path.join(gs.BASE_DIR, path.path).removesuffix(appended) if appended else path.get_path(), digest


def check_unchanged(path: AbstractPath) -> None:
    """A result must never be stored under the id of a content from which it was not computed."""
    hashed = hashed_content(path)
    if hashed is None:
        return
    file, digest = hashed
    is_code = digest.startswith(content.CODE)
    with contextlib.suppress(SyntaxError):
        if digest == (content.code_digest(file) if is_code else content.data_digest(file)):
            return
    subject = f"{file}, or a module that it imports," if is_code else file
    raise FileEdited(
        f"{subject} was edited after the config was loaded, and this job's id stands for the old content. "
        "Start the manager again: with the file restored it continues this job, and otherwise it makes a new one."
    )


def creators_of(job: Job) -> Iterable[Job]:
    return (path.creator for path in job._sis_inputs if path.creator is not None)
