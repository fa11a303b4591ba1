"""What a rank's Python runs around the script under `Recovery(standby=True)`. `standbys.py` is the other end.

As a standby, it imports the libraries that it is told, and waits for its turn. As a rank, it runs the script and
tells each library that this imports. A cold rank is a standby whose turn has come at once.

It is run as a file, by any Python from 3.8 on, and needs only the standard library. It stays one file, because a
neighbour could be imported only under a name that the script might use too.
"""

# ruff: noqa: E402
from __future__ import annotations

import sys

_PRESENT = set(sys.modules) - {"__future__"}
_SEARCHES_OWN_FOLDER = not getattr(sys.flags, "safe_path", False)
if __name__ == "__main__" and _SEARCHES_OWN_FOLDER:
    del sys.path[0]  # this file's neighbours are no libraries

import builtins
import contextlib
import functools
import importlib.machinery
import json
import os
import site
import stat
import time
import types

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence
    from importlib.machinery import ModuleSpec
    from typing import Any, NoReturn

    Message = dict[str, Any]
    Changes = dict[str, str | None]  # of variables; None unsets one

_SIGN_OF_LIFE_S = 0.5  # while it imports
_STARTING_S = 10  # a script that has run for longer may have saved, and must not begin again unasked
_GPU_DEVICES = ("/dev/nvidia-uvm", "/dev/kfd")  # which CUDA and ROCm open when they are initialised
_OOM_SCORE = "/proc/self/oom_score_adj"
_STANDARD_LIBRARY = os.path.dirname(os.path.realpath(os.__file__))


def changes(before: dict[str, str], after: dict[str, str]) -> Changes:
    return {name: after.get(name) for name in {*before, *after} if before.get(name) != after.get(name)}


def _apply(changed: Changes) -> None:
    for name, value in changed.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


class _Supervisor:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._descriptor, self._pid, self._inode = descriptor, os.getpid(), os.fstat(descriptor).st_ino
        self._buffer = b""
        self._told_at = 0.0

    @property
    def is_connected(self) -> bool:
        """Not in a child that the script has forked, nor if it has closed all descriptors."""
        with contextlib.suppress(OSError):
            return os.getpid() == self._pid and os.fstat(self._descriptor).st_ino == self._inode
        return False

    def tell(self, **message: Any) -> None:
        self._told_at = time.monotonic()
        data = json.dumps(message).encode() + b"\n"
        with contextlib.suppress(OSError):
            while data and self.is_connected:
                data = data[os.write(self._descriptor, data) :]

    def show_life(self) -> None:
        if time.monotonic() - self._told_at > _SIGN_OF_LIFE_S:
            self.tell()

    def listen(self) -> Any:
        while b"\n" not in self._buffer:
            data = os.read(self._descriptor, 1 << 16)
            if not data:
                os._exit(1)
            self._buffer += data
        line, _, self._buffer = self._buffer.partition(b"\n")
        return json.loads(line)

    def resign(self, reason: str, culprit: str | None = None) -> NoReturn:
        """`culprit` is an import that no later standby should make."""
        self.tell(resigns=reason, culprit=culprit)
        os._exit(1)


class _Program:
    """The script or module, run as Python itself would."""

    def __init__(self, words: list[str]) -> None:
        self._words = words
        self._module = words[1] if words[0] == "-m" else None
        self._command = getattr(sys, "orig_argv", [])[: -len(sys.argv)]
        self._file = os.path.join(os.getcwd(), words[0]) if sys.version_info[1] > 8 else words[0]
        self._main = types.ModuleType("__main__")
        own = sys.modules["__main__"]
        vars(self._main).update(__builtins__=builtins, __loader__=importlib.machinery.BuiltinImporter)
        if "__annotations__" in vars(own):
            self._main.__annotations__ = {}
        if self._module is None:
            loader = importlib.machinery.SourceFileLoader("__main__", self._file)
            vars(self._main).update(__file__=self._file, __cached__=None, __loader__=loader)
        if _SEARCHES_OWN_FOLDER:
            sys.path.insert(0, os.getcwd() if self._module else os.path.dirname(os.path.realpath(self._file)))
        for name in set(sys.modules) - _PRESENT:  # the script may have modules of these names
            del sys.modules[name]
        sys.modules["__main__"] = self._main
        # Uphill's own package runs settings.py.
        self._own_packages = {"__main__", "sisyphus", (self._module or "").partition(".")[0]}

    def set_arguments(self, args: list[str]) -> None:
        sys.argv[:] = [self._words[0], *args]
        if self._command:
            sys.orig_argv[:] = [*self._command, *self._words, *args]

    def owns(self, name: str, file: str | None) -> bool:
        """Whether this module is the user's code, and no installed library."""
        if name.partition(".")[0] in self._own_packages:
            return True
        return file is not None and not _is_installed(file)

    def run(self) -> None:
        try:
            if self._module is not None:
                __import__("runpy")._run_module_as_main(self._module)
            else:
                with open(self._file, "rb") as file:
                    code = compile(file.read(), self._file, "exec", dont_inherit=True)
                exec(code, vars(self._main))
        except BaseException:
            sys.excepthook = functools.partial(_without_own_frames, sys.excepthook)
            raise


def _without_own_frames(hook: Any, kind: Any, error: BaseException, traceback: types.TracebackType | None) -> None:
    while traceback is not None and traceback.tb_frame.f_globals is globals():
        traceback = traceback.tb_next
    hook(kind, error.with_traceback(traceback), traceback)


@functools.lru_cache(maxsize=1)
def _library_folders() -> tuple[str, ...]:
    extensions = [folder for folder in sys.path if os.path.basename(folder) == "lib-dynload"]
    folders = [_STANDARD_LIBRARY, *extensions, *site.getsitepackages(), site.getusersitepackages()]
    return tuple(os.path.realpath(folder) + os.sep for folder in folders)


def _is_installed(file: str) -> bool:
    """Debian's standard library has links that lead out of it, such as its sitecustomize.py."""
    is_standard = os.path.realpath(os.path.dirname(file)) == _STANDARD_LIBRARY
    return is_standard or os.path.realpath(file).startswith(_library_folders())


def _file_of(spec: ModuleSpec | None) -> str | None:
    return spec.origin if spec is not None and getattr(spec, "has_location", False) else None


def _spec_of(module: Any) -> Any:
    """Without waking a lazy module."""
    with contextlib.suppress(AttributeError):
        return object.__getattribute__(module, "__dict__").get("__spec__")
    return None


class _Finder:
    """First in `sys.meta_path`, it sees each import."""

    def __init__(self, supervisor: _Supervisor, program: _Program) -> None:
        self._supervisor, self._program = supervisor, program

    def _found_by_others(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        behind = sys.meta_path[sys.meta_path.index(self) + 1 :]  # type: ignore[arg-type]
        specs = (finder.find_spec(name, path) for finder in behind if hasattr(finder, "find_spec"))
        return next((spec for spec in specs if spec is not None), None)

    @staticmethod
    def _will_load() -> bool:
        """For `find_spec`, which is also asked whether a module exists."""
        return sys._getframe(3).f_code.co_name == "_find_and_load_unlocked"


class _Imported:
    """What one import, with all that it drew in, did in the standby."""

    def __init__(self, order: Message) -> None:
        self.order = order  # as the rank has told it
        self.name: str = order["name"]
        self.modules: dict[str, Any] = {}
        self.read: set[str] = set()
        self.written: Changes = {}
        self.path_before: list[str] = []  # what it has added to sys.path
        self.path_after: list[str] = []

    def extend_path(self) -> None:
        sys.path[:0] = [folder for folder in self.path_before if folder not in sys.path]
        sys.path.extend([folder for folder in self.path_after if folder not in sys.path])

    def has_native_code(self) -> bool:
        """That reads variables unseen."""
        files = filter(None, (_file_of(_spec_of(module)) for module in self.modules.values()))
        return any(file.endswith(".so") and "lib-dynload" not in file for file in files)


class _Standby(_Finder):
    def __init__(self, supervisor: _Supervisor, program: _Program) -> None:
        super().__init__(supervisor, program)
        self.imports: list[_Imported] = []
        self._env, self._path, self._cwd = dict(os.environ), list(sys.path), os.getcwd()
        self._versions: dict[str, Any] = {}  # by file or folder
        self._began = time.time()

    def await_turn(self) -> Any:
        while "log" not in (message := self._supervisor.listen()):
            self._program.set_arguments(message["args"])
            self._import(_Imported(message["next"]))
            self._supervisor.tell(is_idle=True)
        return message

    def _import(self, one: _Imported) -> None:
        """With the variables, sys.path and folder that the script had set by then."""
        if not self.imports:
            self._versions = {folder: _version(folder) for folder in _library_folders()}
        _apply(changes(dict(os.environ), self._env))
        _apply(one.order["env"])
        sys.path[:] = one.order["path"]
        for earlier in self.imports:
            _apply({name: value for name, value in earlier.written.items() if name not in one.order["env"]})
            earlier.extend_path()
        self.imports.append(one)
        modules, env, path = set(sys.modules), dict(os.environ), list(sys.path)
        sys.meta_path.insert(0, self)
        try:
            os.chdir(one.order["cwd"])
            with _noting_reads(one.read):
                __import__(one.name)
        except BaseException as error:
            self._supervisor.resign(f"importing {one.name} failed there with {error!r:.200}", one.name)
        sys.meta_path.remove(self)
        if _has_touched_gpu():
            self._supervisor.resign(f"importing {one.name} initialises the GPU", one.name)
        one.modules = {name: module for name, module in dict(sys.modules).items() if name not in modules}
        one.written = changes(env, dict(os.environ))
        first_old = next((index for index, folder in enumerate(sys.path) if folder in path), 0)
        one.path_before, one.path_after = sys.path[:first_old], [f for f in sys.path[first_old:] if f not in path]
        for file in filter(None, (_file_of(_spec_of(module)) for module in one.modules.values())):
            self._versions.setdefault(file, _version(file))

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        self._supervisor.show_life()
        spec, current = self._found_by_others(name, path), self.imports[-1]
        file = _file_of(spec)
        if spec is not None and self._will_load() and self._program.owns(name, file) and not self._is_generated(file):
            self._supervisor.resign(f"importing {current.name} runs {file or name}, which is your code", current.name)
        return spec

    def _is_generated(self, file: str | None) -> bool:
        """By a library, just now, in a folder of its own."""
        folder = os.path.dirname(file or "")
        is_new_folder = folder in sys.path and folder not in self.imports[-1].order["path"]
        return file is not None and is_new_folder and os.path.getmtime(file) >= self._began

    def take_turn(self, turn: Message) -> None:
        """Leaves all as a new Python would find it, or resigns."""
        for one in self.imports:
            if stale := sorted(one.read.intersection(turn["env"]).difference(one.order["env"])):
                is_lasting = stale[0] not in turn["of_place"]
                reason = f"{one.name} reads {stale[0]} when it is imported, and that has changed"
                self._supervisor.resign(reason, one.name if is_lasting else None)
        for file, version in self._versions.items():
            self._supervisor.show_life()
            if _version(file) != version:
                self._supervisor.resign(f"{file} has changed")
        _apply(changes(dict(os.environ), self._env))
        _apply(turn["env"])
        sys.path[:] = self._path
        sys.path_importer_cache.clear()
        os.chdir(self._cwd)


def _version(path: str) -> Any:
    with contextlib.suppress(OSError):
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            return set(os.listdir(path)) - {"__pycache__"}
        return status.st_mtime_ns, status.st_size, status.st_ino
    return None


@contextlib.contextmanager
def _noting_reads(names: set[str]) -> Iterator[None]:
    """Of variables by name. To copy or search them all, as tqdm does, is to read none."""
    kind: Any = type(os.environ)
    get, iterate, sweeps = kind.__getitem__, kind.__iter__, set()

    def asker() -> tuple[types.CodeType, int]:
        frame = sys._getframe(2)
        while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
            frame = frame.f_back
        return frame.f_code, frame.f_lasti

    def noting_get(environ: Any, name: Any) -> Any:
        if isinstance(name, (str, bytes)) and asker() not in sweeps:
            names.add(os.fsdecode(name))
        return get(environ, name)

    def noting_iterate(environ: Any) -> Any:
        sweeps.add(asker())
        return iterate(environ)

    kind.__getitem__, kind.__iter__ = noting_get, noting_iterate
    try:
        yield
    finally:
        kind.__getitem__, kind.__iter__ = get, iterate


def _open_files() -> set[str]:
    found = set()
    with contextlib.suppress(OSError):
        for descriptor in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                found.add(os.readlink(f"/proc/self/fd/{descriptor}"))
    return found


def _has_touched_gpu() -> bool:
    cuda = sys.modules.get("torch.cuda")
    return (cuda is not None and cuda.is_initialized()) or not _open_files().isdisjoint(_GPU_DEVICES)


@contextlib.contextmanager
def _first_to_be_killed() -> Iterator[None]:
    """If memory runs out."""
    before = None
    with contextlib.suppress(OSError), open(_OOM_SCORE, "r+b", buffering=0) as score:
        before = score.read()
        score.write(b"1000")
    yield
    with contextlib.suppress(OSError), open(_OOM_SCORE, "wb", buffering=0) as score:
        score.write(before or b"0")


class _Rank(_Finder):
    """Tells the script's imports. It holds each package of the standby's back until the script asks for it.

    Only then can it know whether the script has prepared that import as its predecessor did.
    """

    def __init__(self, supervisor: _Supervisor, program: _Program, imports: list[_Imported], has_moved: bool) -> None:
        super().__init__(supervisor, program)
        self._held = list(imports)
        self._holder_of = {name: one for one in imports for name in one.modules}
        self._released: dict[str, Any] = {}
        self._has_moved = has_moved
        self._set_by_libraries: set[str] = set()
        self._env, self._open_files, self._began = dict(os.environ), _open_files(), time.monotonic()
        for name in self._holder_of:
            sys.modules.pop(name, None)
        self._release([])

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if name in self._holder_of and self._will_load():
            return importlib.machinery.ModuleSpec(name, self)  # type: ignore[arg-type]
        if self._is_inside_import():  # not for any search: a step may try a missing module each time
            self._supervisor.show_life()
        elif self._will_load():
            spec = self._found_by_others(name, path)
            is_code = spec is not None and spec.origin not in (None, "namespace")
            if is_code and not self._program.owns(name, _file_of(spec)):
                with contextlib.suppress(OSError):  # the script may have removed its folder
                    self._supervisor.tell(imported={"name": name, **self._circumstances()})
        return None

    def _circumstances(self) -> Message:
        path = [folder for folder in sys.path if isinstance(folder, str)]
        return {"env": changes(self._env, dict(os.environ)), "path": path, "cwd": os.getcwd()}

    def _is_inside_import(self) -> bool:
        """Of a library, which will draw this one in again."""
        frame: Any = sys._getframe(2)
        while frame is not None:
            spec = frame.f_globals.get("__spec__") if frame.f_code.co_name == "<module>" else None
            if spec is not None and not self._program.owns(frame.f_globals["__name__"], _file_of(spec)):
                return True
            frame = frame.f_back
        return False

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes an empty one, and then takes what `exec_module` has left in `sys.modules`."""

    def exec_module(self, module: types.ModuleType) -> None:
        holder = self._holder_of.get(module.__name__)
        if holder is None:  # another thread has just had it released
            sys.modules[module.__name__] = self._released[module.__name__]
            return
        if self._supervisor.is_connected and (difference := self._difference(holder)):
            self._give_way(difference, None if self._has_moved else holder.name)
        self._release(self._held[: self._held.index(holder) + 1])

    def _difference(self, one: _Imported) -> str | None:
        then, now = one.order["env"], changes(self._env, dict(os.environ))
        differing = {name for name in {*then, *now} if then.get(name, 0) != now.get(name, 0)} - self._set_by_libraries
        # Later on, frameworks keep ports and pids there.
        suspects = differing if one.has_native_code() and self._may_begin_again() else differing & one.read
        if suspects:
            return f"the script has set {min(suspects)} differently than last time before it imports {one.name}"
        for name, module in one.modules.items():
            spec = _spec_of(module)
            if "." not in name and _file_of(spec) is not None and spec.name == name:
                file = _file_of(importlib.machinery.PathFinder.find_spec(name))
                if file is not None and file != spec.origin and self._program.owns(name, file):
                    return f"{file} now takes the place of {spec.origin}"
        return None

    def _may_begin_again(self) -> bool:
        """Not once it has a peer or a child."""
        has_company = any(file.startswith(("socket:", "pipe:")) for file in _open_files() - self._open_files)
        return not has_company and time.monotonic() - self._began < _STARTING_S

    def _give_way(self, reason: str, culprit: str | None) -> None:
        if self._may_begin_again():
            self._supervisor.resign(reason, culprit)
        self._supervisor.tell(too_late=reason, culprit=culprit)

    def release_all(self) -> None:
        self._release(list(self._held))

    def _release(self, imports: list[_Imported]) -> None:
        """Further parts of a package go with it, since `from package import part` finds them without asking."""
        for one in list(self._held):
            if one in imports or one.name.partition(".")[0] not in self._holder_of:
                self._released.update(one.modules)
                for name, module in one.modules.items():
                    sys.modules[name] = module
                    self._holder_of.pop(name, None)
                with contextlib.suppress(ValueError):
                    self._held.remove(one)
                _apply(one.written)
                self._set_by_libraries.update(one.written)
                one.extend_path()


def _become_rank(supervisor: _Supervisor, program: _Program) -> _Rank:
    _library_folders()  # before the script changes sys.path
    standby = _Standby(supervisor, program)
    with _first_to_be_killed():
        turn = standby.await_turn()
    standby.take_turn(turn)
    program.set_arguments(turn["args"])
    log = os.open(turn["log"], os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    # These run in any Python, before this file has a say.
    hooks = (_spec_of(sys.modules.get(name)) for name in ("sitecustomize", "usercustomize"))
    own_hook = next((spec.origin for spec in hooks if spec and program.owns(spec.name, _file_of(spec))), None)
    supervisor.tell(runs=[one.order for one in standby.imports], own_hook=own_hook)
    supervisor.listen()  # the log's first lines are the supervisor's
    rank = _Rank(supervisor, program, standby.imports, has_moved=bool(turn["of_place"]))
    sys.meta_path.insert(0, rank)
    return rank


if __name__ == "__main__":
    _own_module = sys.modules["__main__"]  # which the script's replaces
    _supervisor, _program = _Supervisor(int(sys.argv[1])), _Program(sys.argv[2:])
    _rank = _become_rank(_supervisor, _program)
    try:
        _program.run()
    finally:
        _rank.release_all()  # an exit handler's import is no reason to begin again
