"""Cheap signs of change in what a job's id does not cover. A worker records them, and a manager compares."""

import functools
import hashlib
import os
import stat
import sys
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.job import Job
from sisyphus.model.traits import EarlyPath

LARGEST_DIGESTED = 1 << 20

_ARGUMENT = "argument "
_PYTHON = ".".join(map(str, (*sys.version_info[:3], sys.flags.optimize)))  # bytecode differs between them


def name_of(path: str) -> str:
    """Relative if it lies in the setup, which may move."""
    return path.removeprefix(f"{gs.BASE_DIR}/")


def status_of(path: str) -> tuple[int, int] | None:
    """A file's size and time of modification. None for a folder, or what is not there."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return (status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None


def digest_of(path: str) -> str | None:
    try:
        with open(path, "rb") as file:
            data = file.read(LARGEST_DIGESTED + 1)
    except OSError:
        return None
    return digest(data) if len(data) <= LARGEST_DIGESTED else None


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def versions_of(job: Job) -> dict[str, str]:
    early = [path for path in list(job._sis_inputs) if isinstance(path, EarlyPath)]
    inputs = {what: version for path in early for what, version in path.versions().items() if version is not None}
    hidden = job._sis_hidden_state.items()
    return inputs | {_ARGUMENT + route: f"{fingerprint}@{job._sis_origin}" for route, (fingerprint, *_) in hidden}


def changed_versions(job: Job, recorded: Mapping[str, str]) -> Iterator[str]:
    """Each completes "it is finished, but"."""
    for name, version in versions_of(job).items():
        if not name.startswith(_ARGUMENT) and recorded.get(name, version) != version:
            yield f"it used earlier {name}"
    for route, (fingerprint, what, remedy) in job._sis_hidden_state.items():
        earlier, _, origin = recorded.get(_ARGUMENT + route, "").partition("@")
        if method_differs(earlier or None, fingerprint):
            yield (
                f"argument {route} at {job._sis_origin} differs from the one that it ran with, from {origin}: "
                f"the id does not cover {what}. {remedy.removesuffix('.')}"
            )
            return


@functools.cache
def method_of(kind: type, name: str) -> str | None:
    """Of a task's own code, without comments and layout. None for a library job, whose results stay valid."""
    function: Any = getattr(kind, name, None)
    function = getattr(function, "__wrapped__", function)
    code = getattr(function, "__code__", None)
    if not isinstance(code, CodeType) or str(function.__module__).partition(".")[0] == "sisyphus":
        return None
    return f"{_PYTHON}:{digest(repr(_essence(code, function.__doc__)).encode())}"


def method_differs(recorded: str | None, present: str | None) -> bool:
    """For fingerprints of the form "VERSIONS:DIGEST", which compare only under the same versions."""
    if recorded is None or present is None:
        return False
    return recorded != present and recorded.partition(":")[0] == present.partition(":")[0]


def _essence(value: Any, docstring: str | None = None) -> Any:
    if isinstance(value, CodeType):
        constants = value.co_consts[1:] if docstring else value.co_consts
        return value.co_code, value.co_names, [_essence(one) for one in constants]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value
