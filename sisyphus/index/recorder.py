"""Notes what a config asks of the world while it loads.

It wraps the functions through which Python asks. An audit hook would miss every `stat`, could never be removed, and
would be called for each `id()`, which is a good part of building a graph.
"""

import builtins
import contextlib
import io
import itertools
import logging
import os
import pathlib
import pkgutil
import platform
import socket
import stat
import sys
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, ItemsView, Iterator, Sequence
from importlib.machinery import SourceFileLoader
from types import FrameType
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.base import settings_files
from sisyphus.base.errors import is_installed, is_local_source, is_our_source, is_standard_library
from sisyphus.hash import sis_hash_helper
from sisyphus.index.dependencies import (
    EVERY_NAME,
    HOST,
    Dependencies,
    Findings,
    Question,
    circumstances,
    probe,
    values_in,
)

_TICK_NS = 3 * 10**9  # a file this young may be edited again without getting another time
_LARGEST_DIGESTED = 1 << 24
_KERNELS_FOLDERS = ("/proc/", "/sys/", "/dev/")
_MODES = {os.O_EXCL: "x", os.O_TRUNC: "w", os.O_WRONLY: "a"}
_ASK_ONLY_FOR_THE_KIND = {"exists", "lexists", "isdir", "isfile", "islink", "is_dir", "is_file", "is_symlink"}
_ASK_ONLY_FOR_THE_KIND |= {"realpath", "_joinrealpath", "resolve", "samefile", "_lexists"}
_ASK_ABOUT_THE_INSTALLATION = ("ctypes.util", "platform", "uuid")  # by running programs, as libraries are imported
_BEYOND_SIGHT = {
    "ran another program": ["os.system", "os.fork", "os.posix_spawn", "os.posix_spawnp", "_posixsubprocess.fork_exec"],
    "read from the terminal": ["builtins.input"],
    "opened a database": ["_sqlite3.connect"],
}
_CLOCKS = ("time", "time_ns", "localtime", "gmtime", "asctime", "ctime", "strftime")  # a datetime prints by the last
# Their effect is in the graph, once that is built.
_SETTINGS_FOR_BUILDING = (
    *("ALIAS_AND_OUTPUT_SUBDIR", "AUTO_SET_JOB_INIT_ATTRIBUTES", "SIS_HASH", "IMPORT_PATHS", "JOB_ADD_STACKTRACE"),
    *("CLEANUP_ENVIRONMENT", "DEFAULT_ENVIRONMENT_", "WARNING_ABSPATH", "WARNING_NO_FUNCTION_CALLED"),
)
_VARIABLES_OF_ENGINES = ("PATH", "SLURM_", "SQUEUE_", "SGE_", "RAY_", "CUDA_VISIBLE", "HIP_VISIBLE", "ROCR_VISIBLE")


class _Watched:
    """Stands for a built-in function. A job that gets it as an argument has the same id and is saved the same way."""

    def __init__(self, function: Callable[..., Any], note: Callable[..., None], recorder: "Recorder") -> None:
        self.__wrapped__, self.__module__, self.__doc__ = function, function.__module__, function.__doc__
        self._note, self._recorder = note, recorder

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._recorder.take_note(self._note, args, kwargs)
        return self.__wrapped__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __eq__(self, other: object) -> bool:  # as in `os.stat in os.supports_fd`
        return self is other or self.__wrapped__ == other

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.__wrapped__

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{self.__module__}:{self.__name__}",)

    def _sis_hash(self) -> bytes:
        return sis_hash_helper(self.__wrapped__)


class Recorder(logging.Handler):
    """Each file is looked at before the config reads it, so an edit in between shows as a change."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.obstacle: str | None = None  # completes "the config"
        self.warnings: list[tuple[int, str]] = []  # each with its level
        self.clock_readers: dict[str, int] = {}  # files outside the standard library, each with a line
        self._files: dict[Question, Any] = {}
        self._variables: set[str] = set()
        self._written: set[str] = set()
        self._own_folders: tuple[str, ...] = (settings_files.private_folder("digests/"),)
        self._not_found: set[str] = set()  # modules
        self._is_on = False
        self._busy: set[int] = set()  # threads that are taking a note
        self._before = circumstances()
        self._functions = {name: value for name, value in vars(gs).items() if callable(value)}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        for name in settings_files.sources:
            self._ask("version", os.path.join(gs.BASE_DIR, name))
        with contextlib.ExitStack() as undo:
            for owner, name, replacement in list(self._replacements()):
                undo.callback(_put_back, owner, name, replacement, vars(owner).get(name))
                setattr(owner, name, replacement)
            sys.meta_path.append(self)
            undo.callback(self._leave_meta_path)
            logging.getLogger().addHandler(self)
            undo.callback(logging.getLogger().removeHandler, self)
            self._is_on = True
            undo.callback(setattr, self, "_is_on", False)
            yield

    def _leave_meta_path(self) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._is_on = False
        try:
            yield
        finally:
            self._is_on = True

    def dependencies(self) -> Dependencies:
        """At the end. It may find an obstacle."""
        self._is_on = False
        self._check_settings_and_variables()
        self._note_modules()
        return Dependencies.of(self._files, self._variables)

    def users_files(self) -> Findings:
        """For a process that lives on after the load: the files that it has read, and that someone may edit."""
        self._note_modules()
        work = os.path.join(settings_files.work_dir_path(), "")
        found = []
        for (kind, path, *_), answer in list(self._files.items()):
            is_generated = path.startswith(work) or self._is_own_work(path)
            if kind == "version" and is_local_source(path) and not is_generated and not os.path.isdir(path):
                # A config may replace its own data, and must not be loaded again and again for that.
                found.append(((kind, path), answer if path.endswith(".py") else probe((kind, path))))
        return found

    def take_note(self, note: Callable[..., None], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if not self._is_on or (thread := threading.get_ident()) in self._busy:
            return
        self._busy.add(thread)
        try:
            with contextlib.suppress(TypeError, ValueError, OSError):  # the call itself will say so
                note(*args, **kwargs)
        finally:
            self._busy.remove(thread)

    # What is wrapped

    def _replacements(self) -> Iterator[tuple[Any, str, Any]]:
        notes: dict[Any, Callable[..., Any]] = {
            builtins.open: self._open,
            io.open_code: self._open,
            os.open: self._open_descriptor,
            os.stat: self._stat,
            os.lstat: self._stat,
            os.readlink: self._readlink,
            os.access: self._access,
            os.listdir: self._list,
            os.scandir: self._scan,
            os.mkdir: self._make_folder,
            os.uname: self._ask_for_host,
            socket.gethostname: self._ask_for_host,
            platform.node: self._ask_for_host,  # it may remember
            **{getattr(time, name): self._look_at_clock for name in _CLOCKS},
        }
        for what, names in _BEYOND_SIGHT.items():
            for name in names:
                with contextlib.suppress(ImportError):  # Python may be built without SQLite
                    notes[pkgutil.resolve_name(name)] = self._giving_up(what)
        watched = {id(function): _Watched(function, note, self) for function, note in notes.items()}
        modules = (module for name, module in list(sys.modules.items()) if name not in ("posix", "_io"))  # importlib's
        for owner in (*modules, getattr(pathlib, "_NormalAccessor", None)):  # Python 3.10 has the latter
            for name, value in list(getattr(owner, "__dict__", {}).items()):
                if id(value) in watched:
                    yield owner, name, watched[id(value)]
        methods: list[tuple[Any, str, Callable[..., None]]] = [
            (SourceFileLoader, "path_stats", lambda _, path: self._open(path)),
            (type(os.environ), "__getitem__", self._read_variable),
            (type(os.environ), "__iter__", self._list_variables),
            (warnings, "_showwarnmsg_impl", self._python_warning),
        ]
        methods += [(socket.socket, name, self._giving_up("used the network")) for name in ("connect", "connect_ex")]
        for owner, name, note in methods:
            yield owner, name, self._noting(getattr(owner, name), note)

    def _noting(self, method: Callable[..., Any], note: Callable[..., None]) -> Callable[..., Any]:
        def noting(*args: Any, **kwargs: Any) -> Any:
            self.take_note(note, args, kwargs)
            return method(*args, **kwargs)

        return noting

    def _giving_up(self, what: str) -> Callable[..., None]:
        def note(*_: Any, **__: Any) -> None:
            if not any(frame.f_globals.get("__name__") in _ASK_ABOUT_THE_INSTALLATION for frame in _callers()):
                self.obstacle = what

        return note

    def _read_variable(self, _: object, name: str | bytes) -> None:
        is_listed = next(_callers()).f_code is ItemsView.__iter__.__code__
        if not (is_listed and _is_importing_a_library()):
            self._variables.add(os.fsdecode(name))

    def _list_variables(self, _: object) -> None:
        """tqdm, which torch imports, searches all for its own. No two shells would share an index if that counted."""
        if not _is_importing_a_library():
            self._variables.add(EVERY_NAME)

    def _ask_for_host(self) -> None:
        self._variables.add(HOST)

    def _look_at_clock(self, *_: Any) -> None:
        caller = next(_callers())
        if not is_standard_library(caller.f_code.co_filename):
            self.clock_readers.setdefault(caller.f_code.co_filename, caller.f_lineno)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """As the last finder, it hears of the imports that fail."""
        self._not_found.add(name)

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(Exception):  # the handler that prints it has complained
            self.warnings.append((record.levelno, self.format(record)))

    def _python_warning(self, message: warnings.WarningMessage) -> None:
        text = f"{message.filename}:{message.lineno}: {message.category.__name__}: {message.message}"
        self.warnings.append((logging.WARNING, text))

    # Files

    def _open(self, file: Any, mode: str = "r", *_: Any, **__: Any) -> None:
        if (path := self._path(file)) is None or os.path.isdir(path):  # tempfile opens its folder
            return
        if "w" in mode or ("x" in mode and not os.path.lexists(path)):
            self._written.add(path)
        elif "r" in mode or "+" in mode:
            self._note_file(path)

    def _open_descriptor(self, path: Any, flags: int, *_: Any, dir_fd: int | None = None, **__: Any) -> None:
        if (name := self._path(path, dir_fd)) is not None:
            self._open(name, next((mode for flag, mode in _MODES.items() if flags & flag), "r"))

    def _note_file(self, path: str) -> None:
        if ("version", path) in self._files or isinstance(version := self._ask("version", path), str):
            return
        size, _, changed_at, _ = version
        if stat.S_ISFIFO(os.stat(path).st_mode):
            self.obstacle = f"read from the pipe {path}"
        elif time.time_ns() - changed_at < _TICK_NS and size <= _LARGEST_DIGESTED:
            self._ask("content", path)

    def _stat(self, path: Any, *, dir_fd: int | None = None, **_: Any) -> None:
        if (name := self._path(path, dir_fd)) is not None:
            self._ask("kind", name)
            codes = (frame.f_code for frame in itertools.islice(_callers(), 2))
            if _ASK_ONLY_FOR_THE_KIND.isdisjoint(
                code.co_name for code in codes if is_standard_library(code.co_filename)
            ):
                self._ask("version", name)

    def _readlink(self, path: Any, *, dir_fd: int | None = None) -> None:
        if (name := self._path(path, dir_fd)) is not None:
            self._ask("kind", name)

    def _access(self, path: Any, mode: int, *, dir_fd: int | None = None, **_: Any) -> None:
        if (name := self._path(path, dir_fd)) is not None:
            self._ask("access", name, int(mode))

    def _list(self, path: Any = None) -> str | None:
        folder = self._path(".", path) if isinstance(path, int) else self._path(path or ".")
        if folder is not None:
            self._ask("listing", folder)
        return folder

    def _scan(self, path: Any = None) -> None:
        """Its entries tell their sizes and times unseen. The standard library does not ask them."""
        if (folder := self._list(path)) is not None and _is_foreign(next(_callers())):
            for name in os.listdir(folder):
                self._ask("version", os.path.join(folder, name))

    def _make_folder(self, path: Any, *_: Any, **__: Any) -> None:
        if next(_callers()).f_globals.get("__name__") == "tempfile":
            self._own_folders += (os.path.join(os.path.abspath(os.fsdecode(path)), ""),)

    def _is_own_work(self, path: str) -> bool:
        return path in self._written or f"{path}/".startswith(self._own_folders)

    def _path(self, given: Any, dir_fd: int | None = None) -> str | None:
        """None if it is no dependency."""
        if isinstance(given, int):
            return None
        start = os.getcwd() if dir_fd is None else os.readlink(f"/proc/self/fd/{dir_fd}")
        path = os.path.join(start, os.fsdecode(given))
        if path.startswith(_KERNELS_FOLDERS) and not path.startswith("/dev/shm/"):
            asker = next((frame for frame in _callers() if not is_standard_library(frame.f_code.co_filename)), None)
            if path != os.devnull and asker and is_local_source(asker.f_code.co_filename):
                self.obstacle = f"read {path}"
            return None
        return None if self._is_own_work(path) else path

    def _ask(self, *question: Any) -> Any:
        if question not in self._files:
            self._files[question] = probe(question)
        return self._files[question]

    # At the end

    def _note_modules(self) -> None:
        """Those that no source loader has read meanwhile, and where else each import might find its module."""
        modules = {name: getattr(module, "__dict__", {}) for name, module in list(sys.modules.items())}
        searched: defaultdict[str, set[str]] = defaultdict(set)
        for name in (*modules, *self._not_found):
            package, _, own = name.rpartition(".")
            file = modules.get(name, {}).get("__file__")
            if name.partition(".")[0] in sys.stdlib_module_names or name == "__main__":
                continue
            file = os.path.abspath(file) if isinstance(file, str) else None
            if file is not None and ("version", file) not in self._files and not self._is_own_work(file):
                version = self._ask("version", file)
                if not isinstance(version, str) and version[2] > settings_files.began_at_ns:
                    self.obstacle = f"was loaded while {file} changed"
            if package != "sisyphus" and not package.startswith("sisyphus."):
                places = modules.get(package, {}).get("__path__", ()) if package else _places_for(own)
                for folder in places:
                    searched[os.path.abspath(folder)].add(own)
        for folder, names in searched.items():
            if self._is_own_work(folder):
                continue
            if os.path.isfile(folder):  # a zip file
                self._note_file(folder)
            elif not isinstance(found := self._ask("modules", folder, *sorted(names)), str):
                self._check_none_came_late(folder, found, names & {one.rpartition(".")[2] for one in self._not_found})

    def _check_none_came_late(self, folder: str, found: list[str], missed: set[str]) -> None:
        for file in (os.path.join(folder, entry) for entry in found if entry.partition(".")[0] in missed):
            if os.lstat(file).st_ctime_ns > settings_files.began_at_ns:
                self.obstacle = f"was loaded while {file} changed"

    def _check_settings_and_variables(self) -> None:
        """A command that does not load the config would look at the jobs with other values."""
        for name, _ in self._before.settings.items() ^ values_in(gs).items():
            if name in self._functions and self._functions[name] is vars(gs).get(name):
                continue  # a call may have filled its cache
            is_used = name in self._before.settings or _is_named_in_settings(name)
            if is_used and not name.startswith((*_SETTINGS_FOR_BUILDING, "_")):
                self.obstacle = f"changed the setting {name}"
        for name, _ in self._before.variables.items() ^ os.environ.items():
            if _is_named_in_settings(name) or name.startswith(_VARIABLES_OF_ENGINES):
                self.obstacle = f"changed the variable {name}, which the engine may use"


def _is_named_in_settings(name: str) -> bool:
    return any(os.fsencode(name) in source for source in settings_files.sources.values())


def _places_for(top_level: str) -> list[str]:
    return [*sys.path, *settings_files.folders_for(top_level)]


def _put_back(owner: Any, name: str, replacement: Any, original: Any) -> None:
    """Unless the config has put something of its own there."""
    if vars(owner).get(name) is not replacement:
        return
    if original is None:
        delattr(owner, name)
    else:
        setattr(owner, name, original)


def _callers() -> Iterator[FrameType]:
    """From the one that has called a wrapped function outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals is not globals():
            yield frame
        frame = frame.f_back


def _is_importing_a_library() -> bool:
    body = next((frame.f_code for frame in _callers() if frame.f_code.co_name == "<module>"), None)
    return body is not None and is_installed(body.co_filename)


def _is_foreign(frame: FrameType) -> bool:
    return not (is_our_source(frame.f_code.co_filename) or is_standard_library(frame.f_code.co_filename))
