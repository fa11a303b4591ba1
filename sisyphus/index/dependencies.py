"""What a load depended on, and whether all of that is still as it was."""

import contextlib
import functools
import gc
import hashlib
import logging
import os
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from sisyphus import global_settings as gs
from sisyphus.base import filesystem, settings_files
from sisyphus.base.errors import is_installed, is_local_source

EVERY_NAME = "="  # among the variables that were read, it stands for the list of their names
HOST = "=host"

_DEEPEST_OBJECT = 5  # or a library's object would lead to all of the library's state
_CONTAINERS = (dict, list, tuple, set, frozenset)

Question = tuple[Any, ...]  # the name of a probe, then its arguments
Findings = Sequence[tuple[Question, Any]]  # each question with its answer
_Seen = dict[tuple[int, int], tuple[object, str]]  # by id and depth; a value is kept so that its id stays its own


def _version(path: str) -> list[int]:
    status = os.stat(path)
    # uv and conda make hard links to an installed file, which touches it whenever another environment is made.
    changed_at = status.st_mtime_ns if is_installed(path) else status.st_ctime_ns
    return [status.st_size, status.st_mtime_ns, changed_at, status.st_ino]


def _content(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _kind(path: str) -> list[Any]:
    target = os.readlink(path) if os.path.islink(path) else None
    return [target, os.path.exists(path) and stat.S_IFMT(os.stat(path).st_mode)]


def _listing(folder: str) -> str:
    with os.scandir(folder) as entries:
        shown = (entry for entry in entries if not filesystem.is_draft(entry.name) and entry.name != "__pycache__")
        return _digest(sorted((entry.name, entry.is_dir()) for entry in shown))


def _modules(folder: str, *names: str) -> list[str]:
    """What an import of one of these names would find in it."""
    wanted = set(names)
    found = (entry for entry in os.listdir(folder) if entry.partition(".")[0] in wanted)
    return sorted(entry for entry in found if "." not in entry or entry.endswith((".py", ".pyc", ".so")))


_PROBES: dict[str, Callable[..., Any]] = {
    "version": _version,
    "content": _content,
    "kind": _kind,
    "listing": _listing,
    "modules": _modules,
    "access": os.access,
}


def probe(question: Question) -> Any:
    """The answer is plain data."""
    try:
        return _PROBES[question[0]](*question[1:])
    except OSError as error:
        return f"error {error.errno}"


def changes(findings: Findings) -> Iterator[tuple[str, Any]]:
    """Each path about which a question has another answer now, with that answer."""
    return ((question[1], now) for question, answer in findings if (now := probe(question)) != answer)


class Dependencies(NamedTuple):
    files: Findings
    variables: list[str]  # the names of those that were read
    salt: str
    digest: str  # of their values and the circumstances together, so that no value can be guessed on its own

    @classmethod
    def of(cls, files: Mapping[Question, Any], variables: Iterable[str]) -> "Dependencies":
        names, salt = sorted(variables), os.urandom(16).hex()
        return cls(list(files.items()), names, salt, circumstances().digest(names, salt))

    def change(self) -> str | None:
        """The first thing that is no longer as it was."""
        if circumstances().digest(self.variables, self.salt) != self.digest:
            return "a setting, an environment variable, the interpreter or the date"
        return next((path for path, _ in changes(self.files)), None)


class Circumstances(NamedTuple):
    """What a config finds when it starts. Every command runs the settings, so their outcome is what counts."""

    variables: dict[str, str]
    settings: dict[str, str]
    others: list[object]

    def digest(self, names: Iterable[str], salt: str) -> str:
        values = self.variables | {EVERY_NAME: " ".join(sorted(self.variables)), HOST: os.uname().nodename}
        return _digest([salt, [values.get(name) for name in names], self.settings, self.others])


@functools.cache
def circumstances() -> Circumstances:
    """As they are at the first call, which must precede the config and the engine."""
    helpers = {name: values_in(module) for name, module in sorted(sys.modules.items()) if _is_helper(name, module)}
    interpreter = [sys.executable, sys.version, sys.flags.optimize, list(sys.path)]
    shows_warnings = logging.getLogger().isEnabledFor(logging.WARNING)  # or a load has none to save
    today = time.strftime("%F")  # datetime.now() cannot be watched
    others = [dict(settings_files.sources), helpers, interpreter, shows_warnings, today]
    return Circumstances(dict(os.environ), values_in(gs), others)


def _is_helper(name: str, module: object) -> bool:
    """Whether it is the user's, and the settings have imported it."""
    file = getattr(module, "__dict__", {}).get("__file__")
    if name in settings_files.earlier_modules or not isinstance(file, str):
        return False
    return is_local_source(file)


def _is_users(cls: type) -> bool:
    return cls.__module__ == gs.__name__ or _is_helper(cls.__module__, sys.modules.get(cls.__module__))


def values_in(module: ModuleType) -> dict[str, str]:
    seen: _Seen = {}
    return {name: _text(value, seen) for name, value in _attributes(module)}


def _attributes(owner: ModuleType | type) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in sorted(vars(owner).items()) if not name.startswith("__")]


def _text(value: Any, seen: _Seen, depth: int = 0) -> str:
    """The same in each process that has an equal value."""
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, str | bytes | int | float | None):
        return repr(value)
    if (key := (id(value), depth)) not in seen:
        seen[key] = value, "itself"
        label, parts = _taken_apart(value)
        depth += not isinstance(value, _CONTAINERS)
        texts = [_text(part, seen, depth) for part in parts] if depth <= _DEEPEST_OBJECT else []
        seen[key] = value, _digest([label, sorted(texts) if isinstance(value, set | frozenset) else texts])
    return seen[key][1]


def _taken_apart(value: Any) -> tuple[str, Iterable[Any]]:
    """A label, and the values that it holds."""
    if isinstance(value, _CONTAINERS):
        return "", value.items() if isinstance(value, dict) else value
    if isinstance(value, FunctionType):
        return value.__name__, (
            value.__code__,
            value.__defaults__,
            value.__kwdefaults__,
            value.__closure__,
            vars(value),
        )
    if isinstance(value, CodeType):  # the settings may have run a file with exec()
        return "code", (value.co_code, value.co_consts, value.co_names)
    if isinstance(value, type):
        return value.__name__, (value.__bases__, _attributes(value)) if _is_users(value) else ()
    with contextlib.suppress(Exception):  # a lazy value may refuse to be shown
        if not _is_users(type(value)) and " at 0x" not in (shown := repr(value)):
            return shown, ()
    return type(value).__name__, gc.get_referents(value)  # also slots, a partial's arguments and what a cache holds


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
