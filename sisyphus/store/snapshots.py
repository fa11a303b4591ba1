"""The code that a job runs, as frozen copies under work/.uphill/code/, and the record of what it has run with."""

import contextlib
import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sisyphus import global_settings as gs
from sisyphus.base import filesystem, versioned_json
from sisyphus.base.settings_files import PRIVATE
from sisyphus.store.task_files import TaskFiles

RECORD = f"{PRIVATE}/code.json"  # in a job's folder

_SETUP, _OUTSIDE, _FILES = "setup", "outside", "files"
_EXECUTABLE = ".x"
SOURCES = f"{PRIVATE}/sources.json"  # in a job's folder; clean-up leaves it
_NUMBERED = re.compile(r"(claim|code)\.(\d+)")

Fingerprint = list[Any]  # size, time of modification, a digest or None, and for Python a digest of the code


class EditedMeanwhile(Exception):
    pass


class FrozenCode(NamedTuple):
    """The code that a job's tasks run."""

    snapshot: str  # its folder; a relative name starts from the setup
    scripts: dict[str, str]  # from the name that the job has to the name in the snapshot
    commit: str | None
    time: float
    git: str | None = None  # the key of the environment that has the commits and the diff of that time

    @property
    def folder(self) -> str:
        return os.path.join(gs.BASE_DIR, self.snapshot)

    @property
    def name(self) -> str:
        return os.path.basename(self.snapshot)


def frozen_for(job_folder: str) -> FrozenCode | None:
    path = f"{job_folder}/{RECORD}"
    return versioned_json.read_flat(path, FrozenCode) if filesystem.is_visible(path) else None


def assign(job_folder: str, frozen: FrozenCode) -> None:
    """Of two managers the first wins."""
    filesystem.make_folder(f"{job_folder}/{PRIVATE}")
    path, record = f"{job_folder}/{RECORD}", versioned_json.encode(frozen)
    if not filesystem.publish(path, record, durable=True) and frozen_for(job_folder) is None:
        filesystem.write_atomically(path, record, durable=True)  # over a damaged one


def name_inside(path: str) -> str:
    """Where a snapshot has the copy of an absolute path."""
    path = os.path.normpath(path)
    if f"{path}/".startswith(f"{gs.BASE_DIR}/"):
        return _SETUP + path.removeprefix(gs.BASE_DIR)
    return _OUTSIDE + path


def original_of(copy: str, snapshot: str) -> str:
    """Any other path is returned as it is."""
    for part, root in ((_SETUP, gs.BASE_DIR), (_OUTSIDE, "")):
        if copy.startswith(prefix := f"{snapshot}/{part}/"):
            return f"{root}/{copy.removeprefix(prefix)}"
    return copy


def content_name(data: bytes, executable: bool) -> str:
    return hashlib.sha256(data).hexdigest() + (_EXECUTABLE if executable else "")


def take(files: Mapping[str, str]) -> str:
    """`files` maps absolute paths to their content names. The snapshot appears whole or not at all."""
    manifest = repr(sorted((name_inside(path), content) for path, content in files.items()))
    snapshot = os.path.join(gs.WORK_DIR, PRIVATE, "code", hashlib.sha256(manifest.encode()).hexdigest()[:16])
    folder = os.path.join(gs.BASE_DIR, snapshot)
    if filesystem.is_visible(folder):
        return snapshot
    contents = f"{os.path.dirname(folder)}/{_FILES}"
    with filesystem.draft_beside(folder) as draft:
        copies = {path: f"{draft}/{name_inside(path)}" for path in files}
        for parent in {contents, f"{draft}/{_SETUP}", *map(os.path.dirname, copies.values())}:
            os.makedirs(parent, exist_ok=True)
        known = filesystem.listing(contents)
        for path, content in files.items():
            if content not in known:
                _store(path, f"{contents}/{content}")
            filesystem.link_file(f"{contents}/{content}", copies[path])
        filesystem.rename_unless_taken(draft, folder)
    return snapshot


def _store(path: str, target: str) -> None:
    executable = target.endswith(_EXECUTABLE)
    try:
        with open(path, "rb") as file:
            data = file.read()
    except FileNotFoundError:
        raise EditedMeanwhile(path) from None
    if content_name(data, executable) != os.path.basename(target):
        raise EditedMeanwhile(path)
    filesystem.write_atomically(target, data)
    readable = os.stat(target).st_mode & 0o444  # an edit would reach every snapshot that has it
    os.chmod(target, readable | readable >> 2 if executable else readable)


def refer_to(snapshot: str, path: str) -> None:
    """Lets frozen code find what lies beside it and was left out. These links are no part of a snapshot's identity."""
    with contextlib.suppress(FileExistsError, FileNotFoundError, PermissionError):
        os.symlink(path, f"{os.path.join(gs.BASE_DIR, snapshot)}/{name_inside(path)}")


class AttemptCode(NamedTuple):
    snapshot: str | None
    files: dict[str, str]  # digests of the loaded recipes and the scripts


class TaskSources(NamedTuple):
    """What a task's latest attempt has used."""

    files: dict[str, Fingerprint]  # outside inputs
    versions: dict[str, str]  # of inputs that may be made again under the same name, such as checkpoints
    method: str | None  # "PYTHON:DIGEST"
    edited: list[str]  # code that changed between the task's submission and that attempt
    modules: Mapping[str, Fingerprint] = {}  # the local ones that it has imported, apart from the job's own
    definition: Fingerprint | None = None  # the job's own, with the digest of only the code that the job uses
    held: Sequence[str] = ()  # the functions and classes of that module among the job's attributes
    has_peers: bool = False  # other ids or nodes, which may have recorded further modules
    other_tasks: Sequence[str] = ()  # whose methods `definition` leaves to their own records


def sources_of(job_folder: str) -> dict[str, TaskSources]:
    """By task. Empty if nothing was recorded."""
    tasks = _first_sources(job_folder)
    for name, task in tasks.items():
        if task.has_peers:
            tasks[name] = task._replace(modules={**_further_modules(job_folder, name), **task.modules})
    return tasks


def _first_sources(job_folder: str) -> dict[str, TaskSources]:
    """What node 0 of each task's first id has recorded."""

    def parse(record: dict[str, Any]) -> dict[str, TaskSources]:
        return {name: versioned_json.build(TaskSources, task) for name, task in dict(record["tasks"]).items()}

    return versioned_json.read(f"{job_folder}/{SOURCES}", parse) or {}


def _further_modules(job_folder: str, task_name: str) -> dict[str, Fingerprint]:
    folder = f"{job_folder}/{PRIVATE}"
    modules: dict[str, Fingerprint] = {}
    for name in sorted(filesystem.listing(folder)):
        if name.startswith(f"modules.{task_name}."):
            modules.update(versioned_json.read(f"{folder}/{name}", lambda record: dict(record["modules"])) or {})
    return modules


def write_further_modules(files: TaskFiles, node_rank: int, modules: Mapping[str, Fingerprint]) -> None:
    """Each id and node has a file of its own, but only if it has news, so that a large array leaves few."""
    folder, task = files.job_folder, files.task_name
    first = _first_sources(folder).get(task) if filesystem.is_visible(f"{folder}/{SOURCES}") else None
    further = {name: one for name, one in modules.items() if first is None or name not in first.modules}
    if further and not further.items() <= _further_modules(folder, task).items():
        path = f"{folder}/{PRIVATE}/modules.{task}.{files.task_id}.{node_rank}.json"
        filesystem.write_atomically(path, versioned_json.encode({"modules": further}))


def write_sources(job_folder: str, task_name: str, sources: TaskSources) -> None:
    """For one writer at a time."""
    earlier = _first_sources(job_folder) if filesystem.is_visible(f"{job_folder}/{SOURCES}") else {}
    filesystem.write_atomically(
        f"{job_folder}/{SOURCES}", versioned_json.encode({"tasks": earlier | {task_name: sources}})
    )


def record_code(files: TaskFiles, code: AttemptCode) -> AttemptCode | None:
    """For the attempt under way. Returns the record before it."""
    matches = filter(None, map(_NUMBERED.fullmatch, filesystem.listing(files.records_folder)))
    found = [(match[1], int(match[2])) for match in matches]
    current, recorded = (max((n for kind, n in found if kind == wanted), default=0) for wanted in ("claim", "code"))
    before = versioned_json.read_flat(f"{files.records_folder}/code.{recorded}", AttemptCode) if recorded else None
    filesystem.write_atomically(f"{files.records_folder}/code.{current}", versioned_json.encode(code))
    return before
