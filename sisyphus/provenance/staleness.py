"""Whether what a finished job was made from has changed. A worker records fingerprints, and a manager compares."""

import contextlib
import functools
import hashlib
import os
import stat
import sys
from collections.abc import Hashable, Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

from sisyphus import global_settings as gs
from sisyphus.base.import_hook.sitecustomize import absolute, is_local
from sisyphus.identity import code_form, content, digest_cache
from sisyphus.job import Job
from sisyphus.job_path import AbstractPath, Path
from sisyphus.model.traits import EarlyPath, Traits, is_training, traits_of
from sisyphus.provenance import definitions, imports
from sisyphus.provenance.imports import Source
from sisyphus.store import snapshots, training_notes
from sisyphus.store.job_folder import JobFolder, folder_of
from sisyphus.store.snapshots import Fingerprint, TaskSources

LARGEST_DIGESTED = imports.LARGEST_READ
_ARGUMENT = "argument "
_CUT_SHORT = "cut short "
_PYTHON = ".".join(map(str, (*sys.version_info[:3], sys.flags.optimize)))  # bytecode differs between them

# Of a module: what a job's class uses, and the names that the job holds, without the methods of its other tasks.
_Part = tuple[type, tuple[str, ...], tuple[str, ...]]


def why_stale(job: Job) -> list[str]:
    """Each reason completes "it is finished, but". For many jobs, use one StalenessCheck."""
    return StalenessCheck().why_stale(job)


class StalenessCheck:
    """Things as they are now. Each outside file is looked at once."""

    def __init__(self) -> None:
        self._status = functools.cache(status_of)
        self._fingerprint = functools.cache(_present_fingerprint)
        self._methods = functools.cache(_methods_of)
        self._signatures: dict[Hashable, str] = {}

    def why_stale(self, job: Job) -> list[str]:
        folder = folder_of(job)
        reasons = self.changes(job, snapshots.sources_of(folder.path))
        is_finished = reasons and (job._sis_is_finished or folder.is_finished())
        return reasons if is_finished else []

    def changes(self, job: Job, recorded: Mapping[str, TaskSources]) -> list[str]:
        return list(dict.fromkeys(one for task in recorded.items() for one in self._changes(job, *task)))

    def signature(self, job: Job, modules: tuple[str, ...]) -> str:
        """As long as it stays the same, so does the answer. It needs nothing from the job's folder.

        `modules` are the `module_names` of its record.
        """
        is_plain = type(traits_of(job)).scripts is Traits.scripts and all(map(_is_plain_output, list(job._sis_inputs)))
        is_plain = is_plain and not job._sis_hidden_state
        outside, versions = ((), {}) if is_plain else (_outside_names(job), versions_of(job))
        kind = type(job)
        key = kind, frozenset(outside), frozenset(versions.items()), modules
        if key not in self._signatures:  # the jobs of a sweep have one
            files = [(name, self._status(os.path.join(gs.BASE_DIR, name))) for name in (*sorted(key[1]), *modules)]
            own = own_file(kind)
            state = files, sorted(key[2]), self._methods(kind), own and self._status(own)
            self._signatures[key] = digest(repr(state).encode())
        return self._signatures[key]

    def is_vouched_for(self, job: Job, checked: Mapping[str, str]) -> bool:
        """Whether a manager has found it not stale, with all as it is now. `checked` is what that has noted."""
        signature, _, list_key = checked.get(job._sis_id(), "").partition(" ")
        return signature == self.signature(job, _names_in(checked.get(list_key, "")))

    def _changes(self, job: Job, task_name: str, recorded: TaskSources) -> Iterator[str]:
        inputs = [(name, recorded.files[name]) for name in sorted(recorded.files.keys() & _outside_names(job))]
        for name, fingerprint in (*inputs, *sorted(recorded.modules.items())):
            if self._differs(os.path.join(gs.BASE_DIR, name), fingerprint):
                yield f"{name} has changed since it ran"
        yield from changed_versions(job, recorded.versions)
        kind = type(job)
        own, part = own_file(kind), (kind, tuple(recorded.held), tuple(recorded.other_tasks))
        if method_differs(recorded.method, method_of(kind, task_name)):
            yield f"{kind.__name__}.{task_name}() has changed since it ran"
        elif recorded.definition and own and self._differs(own, recorded.definition, part):
            yield f"{kind.__name__}, or what it uses in {name_of(own)}, has changed since it ran"

    def _differs(self, path: str, recorded: Fingerprint, part: _Part | None = None) -> bool:
        size, modified, digest, *code = recorded[:4]
        status = self._status(path)
        if status is None or status == (size, modified):  # inputs that were deleted after use change no result
            return False
        if digest is None or (status[0] != size and not code):
            return True
        present = self._fingerprint(path, part)
        return bool(present) and present[2] != digest and (not code or present[3:] != code)


@functools.cache
def _names_in(text: str) -> tuple[str, ...]:
    return tuple(text.split("\0")) if text else ()


def module_names(recorded: Mapping[str, TaskSources]) -> tuple[str, ...]:
    return tuple(sorted({name for task in recorded.values() for name in task.modules}))


def own_file(kind: type) -> str | None:
    """Of the module that defines a job, unless that is installed."""
    if hasattr(kind, "_sis_code"):
        return code_of(kind).file
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return absolute(file) if isinstance(file, str) and is_local(kind.__module__, file) else None


def fingerprint_of(path: str, source: Source, part: _Part | None = None) -> Fingerprint:
    """Of a Python file, it has a digest of the code too, or of a part of that."""
    if source.content is None:
        return [source.size, source.modified, None]
    fingerprint = [source.size, source.modified, digest(source.content)]
    if path.endswith(".py"):
        with contextlib.suppress(SyntaxError):
            fingerprint.append(_code_digest(path, source.content, part)[:16])
    return fingerprint


def _code_digest(path: str, source: bytes, part: _Part | None) -> str:
    if part is None:
        return content.summary(source, path)[0]
    names = code_of(part[0]).classes, *part[1:]

    def compute() -> str:
        return definitions.digest_of(code_form.parse(source, path), *names)

    return str(digest_cache.derived(f"definition of {names}", source, compute))


def _present_fingerprint(path: str, part: _Part | None) -> Fingerprint:
    """Empty if it cannot be read."""
    try:
        return fingerprint_of(path, imports.read(path), part)
    except OSError:
        return []


def _is_plain_output(path: AbstractPath) -> bool:
    return type(path) is Path and path.creator is not None and not is_training(path.creator)


def _outside_names(job: Job) -> set[str]:
    paths = [path.get_path() for path in list(job._sis_inputs) if path.creator is None]
    return set(map(name_of, [*paths, *traits_of(job).scripts()]))


def _methods_of(kind: type) -> str:
    """Any of them may be a task."""
    return digest(repr(list(code_of(kind).methods.values())).encode())


class ClassCode(NamedTuple):
    """All that staleness asks of a job's class, as plain data."""

    methods: dict[str, str | None]  # the fingerprints, by name
    file: str | None
    classes: list[str]  # in that file


@functools.cache
def code_of(kind: type) -> ClassCode:
    if (saved := getattr(kind, "_sis_code", None)) is not None:  # it comes from the index
        return saved  # type: ignore[no-any-return]
    names = sorted({name for base in kind.__mro__ if base not in (Job, object) for name in vars(base)})
    return ClassCode({name: method_of(kind, name) for name in names}, own_file(kind), definitions.classes_of(kind))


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
    trainings = {folder for path in list(job._sis_inputs) if (folder := _training_that_may_change(path))}
    inputs |= {_CUT_SHORT + name_of(folder): end for folder in trainings if (end := _early_end(folder))}
    hidden = job._sis_hidden_state.items()
    return inputs | {_ARGUMENT + route: f"{fingerprint}@{job._sis_origin}" for route, (fingerprint, *_) in hidden}


def _training_that_may_change(path: AbstractPath) -> str | None:
    """Its folder. In a saved job, where paths have no creator, it may be that of any job."""
    if isinstance(path, EarlyPath) and path.outlasts_reopening():
        return None
    if path.creator is not None:
        return folder_of(path.creator).path if is_training(path.creator) else None
    found = JobFolder.containing(f"{path.get_path()}/")  # it may be output/ itself
    return None if found is None else found[0].path


def _early_end(folder: str) -> str | None:
    record = training_notes.cut_short(folder)
    return None if record is None else str(record.step)


def changed_versions(job: Job, recorded: Mapping[str, str]) -> Iterator[str]:
    """Each completes "it is finished, but"."""
    for name, version in versions_of(job).items():
        if not name.startswith((_ARGUMENT, _CUT_SHORT)) and recorded.get(name, version) != version:
            yield f"it used earlier {name}"
    for name, step in recorded.items():
        folder = os.path.join(gs.BASE_DIR, name.removeprefix(_CUT_SHORT))
        if name.startswith(_CUT_SHORT) and os.path.isdir(folder) and _early_end(folder) != step:
            yield f"it used {os.path.basename(folder)} as cut short at step {step}, which has since been continued"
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
    if hasattr(kind, "_sis_code"):
        return code_of(kind).methods.get(name)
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
