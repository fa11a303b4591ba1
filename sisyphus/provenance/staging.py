"""Settles which code a job runs, just before one of its tasks is submitted."""

import logging
import os
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

from sisyphus import global_settings as gs
from sisyphus.base import notices
from sisyphus.base.errors import UserError, is_installed, is_standard_library
from sisyphus.identity.local_modules import top_package
from sisyphus.job import Job
from sisyphus.job_path import check_unchanged
from sisyphus.model import frozen_code
from sisyphus.model.traits import traits_of
from sisyphus.provenance import recording, staleness
from sisyphus.provenance.task_sources import git_commit, recipe_folder
from sisyphus.store import snapshots
from sisyphus.store.job_folder import JobFolder, folder_of
from sisyphus.store.snapshots import FrozenCode, content_name

_SOURCES = ".py .pyi .pyx .sh .bash .pl .awk .lua .c .cc .cpp .cu .cuh .h .hpp"
_CONFIGURATION = ".yaml .yml .toml .json .jsonnet .ini .cfg .conf .config .gin .j2 .jinja"
_CODE_SUFFIXES = tuple(f"{_SOURCES} {_CONFIGURATION}".split())
_LARGEST_FILE = 1 << 20
_MOST_IN_A_FOLDER_WITHOUT_PYTHON = 200
_MOST_ENTRIES = 100_000
_TRIES = 3
_SCAN_DUTY = 10  # a scan is reused for this many times as long as it took, so that a sweep needs only one

_contents: dict[str, tuple[tuple[int, ...], str]] = {}
_scans: dict[str, tuple[float, "Scan"]] = {}
_latest: dict[tuple[str, ...], tuple[list["Scan"], str]] = {}  # by roots: the snapshot, and what it was made from
_commits: dict[tuple[str, str], str | None] = {}  # by snapshot and recipe folder


class Scan(NamedTuple):
    files: dict[str, str]  # the code, with the names of its contents
    others: set[str]  # what lies beside it


def scan(root: str) -> Scan:
    began = time.monotonic()
    if root not in _scans or began >= _scans[root][0]:
        found = _Scanner(root).run()
        ended = time.monotonic()
        _scans[root] = ended + _SCAN_DUTY * (ended - began), found
    return _scans[root][1]


def content_of(path: str) -> str:
    status = os.stat(path)
    version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if path not in _contents or _contents[path][0] != version:
        with open(path, "rb") as file:
            _contents[path] = version, content_name(file.read(), bool(status.st_mode & 0o100))
    return _contents[path][1]


def entries(folder: str) -> list[os.DirEntry[str]]:
    """Leaves out what no snapshot mentions: hidden folders such as .git, and what the manager writes."""
    ours = {os.path.normpath(os.path.join(gs.BASE_DIR, name)) for name in (gs.WORK_DIR, gs.ALIAS_DIR, gs.OUTPUT_DIR)}
    with os.scandir(folder) as listed:
        found = [entry for entry in listed if entry.name not in ("__pycache__", ".git") and entry.path not in ours]
    return sorted((one for one in found if not (one.name[0] == "." and os.path.isdir(one))), key=lambda one: one.name)


class _Scanner:
    def __init__(self, root: str) -> None:
        self._root = root
        self._found = Scan({}, set())
        self._left = _MOST_ENTRIES
        self._barred = {os.path.realpath(os.path.join(gs.BASE_DIR, gs.WORK_DIR))}  # and the open folders: links loop

    def run(self) -> Scan:
        if os.path.isdir(self._root):
            self._enter(self._root)
        elif os.path.isfile(self._root):
            self._found.files[self._root] = content_of(self._root)
        if self._left < 0:
            message = "it holds too many files for a snapshot, so some folders are used live. Keep code and data apart."
            notices.warn("snapshot", message, self._root)
        return self._found

    def _enter(self, folder: str) -> bool:
        """Whether it holds code."""
        real = os.path.realpath(folder)
        if real in self._barred or self._left < 0:
            return False
        listed = entries(folder)
        self._left -= len(listed)
        if folder != self._root and _is_no_code_folder([entry.name for entry in listed]):
            return False
        self._barred.add(real)
        others = [entry.path for entry in listed if not self._take(entry)]
        self._barred.remove(real)
        if len(others) < len(listed):
            self._found.others.update(others)
        return len(others) < len(listed)

    def _take(self, entry: os.DirEntry[str]) -> bool:
        try:
            if entry.is_dir():
                return self._enter(entry.path)
            if entry.is_file() and _is_code(entry):
                self._found.files[entry.path] = content_of(entry.path)
                return True
        except OSError:  # unreadable, or just deleted
            pass
        return False


def _is_no_code_folder(names: list[str]) -> bool:
    if "pyvenv.cfg" in names or "conda-meta" in names:
        return True
    return len(names) > _MOST_IN_A_FOLDER_WITHOUT_PYTHON and not any(name.endswith(".py") for name in names)


def _is_code(entry: os.DirEntry[str]) -> bool:
    if entry.name.endswith(".py"):
        return True
    if entry.name.endswith(_CODE_SUFFIXES):
        return entry.stat().st_size <= _LARGEST_FILE
    return "." not in entry.name and bool(entry.stat().st_mode & 0o100) and entry.stat().st_size <= _LARGEST_FILE


def prepare_code(job: Job) -> None:
    frozen = snapshots.frozen_for(folder_of(job).path)
    new = _freeze(job) if frozen is None and gs.STAGE_CODE else None
    for path in job._sis_inputs:
        if path.creator is None and (frozen is None or staleness.name_of(path.get_path()) not in frozen.scripts):
            check_unchanged(path)
    if new is not None:
        snapshots.assign(folder_of(job).path, new)
    elif frozen is not None and _is_behind(job, frozen) and notices.is_new(f"behind {job._sis_id()} {frozen.name}"):
        logging.warning("%s does not see your edits. %s", job, describe_frozen(frozen))


def describe_frozen(frozen: FrozenCode) -> str:
    return (
        f"It runs the code as it was on {time.strftime('%Y-%m-%d at %H:%M', time.localtime(frozen.time))}. "
        f"For the present code, clear it, or delete {snapshots.RECORD} in its folder before it is submitted."
    )


def _is_behind(job: Job, frozen: FrozenCode) -> bool:
    pairs = ((os.path.join(gs.BASE_DIR, name), f"{frozen.folder}/{copy}") for name, copy in frozen.scripts.items())
    edited = any(staleness.digest_of(live) != staleness.digest_of(copy) for live, copy in pairs)
    return edited or frozen_code.has_outgrown_its_snapshot(job)


def _freeze(job: Job) -> FrozenCode:
    named = {path: os.path.realpath(path) if os.path.islink(path) else path for path in traits_of(job).scripts()}
    scripts = {path: os.path.normpath(real) for path, real in named.items() if _may_change(real)}
    roots = dict.fromkeys([*_recipe_roots(job), *map(_project_of, scripts.values()), *scripts.values()])
    snapshot = _snapshot_of(tuple(roots))
    key = snapshot, recipe_folder(folder_of(job).path)
    if key not in _commits:
        _commits[key] = git_commit(key[1])
    names = {staleness.name_of(path): snapshots.name_inside(real) for path, real in scripts.items()}
    return FrozenCode(snapshot, names, _commits[key], time.time(), recording.freeze(job, snapshot))


def _snapshot_of(roots: tuple[str, ...]) -> str:
    for _ in range(_TRIES):
        scans = [*map(scan, roots), Scan({}, {entry.path for entry in entries(gs.BASE_DIR)})]
        earlier, snapshot = _latest.get(roots, ([], ""))
        if earlier == scans and os.path.isdir(os.path.join(gs.BASE_DIR, snapshot)):
            return snapshot
        try:
            snapshot = snapshots.take({path: content for one in scans for path, content in one.files.items()})
        except snapshots.EditedMeanwhile as error:
            _scans.clear()
            edited = str(error)
            continue
        for path in (path for one in scans for path in one.others):
            snapshots.refer_to(snapshot, path)
        _latest[roots] = scans, snapshot
        return snapshot
    raise UserError(f"No snapshot can be taken, because {edited} keeps changing. Move it away from the code.")


def _may_change(file: str) -> bool:
    """Installed software and jobs' results stay where they are."""
    is_software = is_installed(file) or is_standard_library(file) or file.startswith(f"{sys.prefix}/bin/")
    return not is_software and os.path.isfile(file) and JobFolder.containing(file) is None


def _recipe_roots(job: Job) -> Iterator[str]:
    for entry in gs.IMPORT_PATHS:
        root = os.path.normpath(os.path.join(gs.BASE_DIR, entry))
        yield from [root] if entry.endswith("/") else [root, f"{root}.py"]
    for module, file in frozen_code.class_files(type(job)).items():  # a lab may put its recipes on sys.path instead
        if _may_change(file):
            stem = file.removesuffix("/__init__.py")
            yield os.path.abspath(stem.rsplit("/", module.count("."))[0])


def _project_of(script: str) -> str:
    """What the script may import from: its top folder in the setup, else its git repository, package or folder."""
    if script.startswith(f"{gs.BASE_DIR}/"):
        top, *rest = staleness.name_of(script).split("/")
        return f"{gs.BASE_DIR}/{top}" if rest else gs.BASE_DIR
    folder = os.path.dirname(script)
    while folder not in ("/", os.path.expanduser("~")):
        if os.path.exists(f"{folder}/.git"):
            return folder
        folder = os.path.dirname(folder)
    return top_package(os.path.dirname(script)) or os.path.dirname(script)
