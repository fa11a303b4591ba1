"""Finds the code below a folder, and tells it from data."""

import os
import time
from typing import NamedTuple

from sisyphus import _notices
from sisyphus import global_settings as gs
from sisyphus.store._snapshots import content_name

_SOURCES = ".py .pyi .pyx .sh .bash .pl .awk .lua .c .cc .cpp .cu .cuh .h .hpp"
_CONFIGURATION = ".yaml .yml .toml .json .jsonnet .ini .cfg .conf .config .gin .j2 .jinja"
_CODE_SUFFIXES = tuple(f"{_SOURCES} {_CONFIGURATION}".split())
_LARGEST_FILE = 1 << 20
_MOST_IN_A_FOLDER_WITHOUT_PYTHON = 200
_MOST_ENTRIES = 100_000
_SCAN_DUTY = 10  # a scan is reused for this many times as long as it took, so that a sweep needs only one

_contents: dict[str, tuple[tuple[int, ...], str]] = {}
_scans: dict[str, tuple[float, "Scan"]] = {}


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


def forget_scans() -> None:
    _scans.clear()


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
            _notices.warn("snapshot", message, self._root)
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
