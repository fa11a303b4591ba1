"""What a task ran with. Equal code and equal Pythons are stored once, and each job has hard links to its own."""

import contextlib
import hashlib
import os
import re
import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from sisyphus.base import filesystem, masking, versioned_json
from sisyphus.base.settings_files import PRIVATE, private_folder
from sisyphus.base.versioned_json import build

KEY = re.compile(r"(git|python)-[0-9a-f]{16}")
RAN = "ran"  # the record of generation G of attempt K is ran.K.G

_MOST_COMMANDS = 50
_LONGEST_COMMAND = 20_000


class Repository(NamedTuple):
    folder: str  # a relative name starts from the setup
    commit: str | None
    diff: str = ""  # of the files against that commit, with secrets masked
    left_out: Sequence[str] = ()  # changed files that are not in the diff, each with the reason
    error: str | None = None  # why git could not tell


class Git(NamedTuple):
    repositories: Sequence[Repository]


class Python(NamedTuple):
    executable: str
    version: str
    packages: dict[str, str]


Environment = Git | Python


def parse_environment(data: dict[str, Any]) -> Environment:
    if "repositories" in data:
        return Git([build(Repository, one) for one in data["repositories"]])
    return build(Python, data | {"packages": dict(data["packages"])})


class Ran(NamedTuple):
    """Written by a task's process on its first node."""

    uphill: str  # the release
    method: str
    snapshot: str | None
    git: str | None  # the keys of environments
    pythons: Sequence[str]  # that of the task's process, then those of its scripts
    commands: Sequence[str] = ()

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "Ran":
        return build(cls, data)


def shared_folder() -> str:
    return private_folder("environments")


def store(environment: Environment, folder: str) -> str:
    """Returns its key."""
    data = versioned_json.encode(environment)
    key = f"{type(environment).__name__.lower()}-{hashlib.sha256(data).hexdigest()[:16]}"
    if not os.access(path := f"{folder}/{key}.json", os.R_OK) or os.path.getsize(path) != len(data):
        filesystem.make_folder(folder)
        filesystem.write_atomically(path, data)
    return key


def attach(key: str, folder: str, job_folder: str) -> None:
    """The job then tells its story wherever it is copied to, and `folder` may be deleted."""
    with contextlib.suppress(FileExistsError):
        filesystem.link_file(f"{folder}/{key}.json", f"{job_folder}/{PRIVATE}/{key}.json")


def keep(environment: Environment, job_folder: str) -> str:
    """Returns its key."""
    try:
        key = store(environment, shared_folder())
        attach(key, shared_folder(), job_folder)
    except PermissionError:  # a colleague's umask has closed the shared folder
        key = store(environment, f"{job_folder}/{PRIVATE}")
    return key


def environment_of(job_folder: str, key: str) -> Environment | None:
    return versioned_json.read(f"{job_folder}/{PRIVATE}/{key}.json", parse_environment) if KEY.fullmatch(key) else None


class Journal:
    """Keeps the record of the task that runs in this process up to date."""

    current: "Journal | None" = None

    def __init__(self, path: str, job_folder: str, ran: Ran) -> None:
        self._job_folder, self._lock = job_folder, threading.Lock()
        self._path, self._ran = path, ran
        self._pid = os.getpid()
        self._write()

    def add(self, commands: Iterable[str]) -> None:
        if len(self._ran.commands) > _MOST_COMMANDS or os.getpid() != self._pid:
            return
        secrets = masking.secret_values()
        new = [masking.masked_source(command, secrets)[:_LONGEST_COMMAND] for command in commands]
        with self._lock:
            known = list(dict.fromkeys([*self._ran.commands, *new]))
            if len(known) > _MOST_COMMANDS:
                known[_MOST_COMMANDS:] = ["# Further commands are only in the log."]
            if known != self._ran.commands:
                self._ran = self._ran._replace(commands=known)
                self._write()

    def note(self, environment: Environment) -> None:
        key = keep(environment, self._job_folder)
        with self._lock:
            if isinstance(environment, Git):
                self._ran = self._ran._replace(git=key)
            elif key not in self._ran.pythons:
                self._ran = self._ran._replace(pythons=[*self._ran.pythons, key])
            self._write()

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # the task may succeed all the same
            filesystem.write_atomically(self._path, versioned_json.encode(self._ran))
