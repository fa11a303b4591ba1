"""The digests of files, folders and scripts. Job ids hold them: docs/reference/hashing.md defines them."""

import errno
import functools
import hashlib
import logging
import os
import stat
import time
from collections.abc import Iterator, Mapping
from typing import Any

from sisyphus.base import notices
from sisyphus.base.settings_files import work_dir_path
from sisyphus.identity import code_form, digest_cache, local_modules
from sisyphus.identity.local_modules import Imports

FILE, FOLDER, CODE = "sha256:", "folder:", "code:"  # how a digest begins

_LEAST_CACHED = 1 << 20  # bytes, in all
_LEAST_ANNOUNCED = 1 << 30
_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000  # of a filesystem's clock, at most

_Entries = dict[str, list[Any]]  # by name: inode, size, the two times of change, and the digest
_known: dict[str, _Entries] = {}
_saved: dict[str, _Entries] = {}


def split(name: str) -> tuple[str, str]:
    """A path's digest, and what join_right has appended to it."""
    end = name.find(":") + 1 + 2 * hashlib.sha256().digest_size
    return name[:end], name[end:]


def _listed(digests: Mapping[str, str]) -> str:
    lines = sorted(os.fsencode(name) + b"\0" + digest.encode() + b"\n" for name, digest in digests.items())
    return hashlib.sha256(b"".join(lines)).hexdigest()


# Code


def code_digest(script: str) -> str:
    files = code_files(script)
    script = os.path.realpath(script)
    names = {file: "" if file == script else os.path.relpath(file, os.path.dirname(script)) for file in files}
    return CODE + _listed({names[file]: digest for file, digest in files.items()})


def code_files(script: str, home: str | None = None) -> dict[str, str]:
    """The script and its local modules, each with the digest of its form. `home` stands in for its folder."""

    @functools.cache
    def summary_of(file: str) -> tuple[str, Imports]:
        with open(file, "rb") as source:
            return summary(source.read(), file)

    script = os.path.realpath(script)
    modules = local_modules.reached_from(script, home or os.path.dirname(script), lambda file: summary_of(file)[1])
    return {file: summary_of(file)[0] for file in (script, *modules)}


def summary(source: bytes, file: str) -> tuple[str, Imports]:
    """The digest of its canonical form, and what it imports."""

    def compute() -> tuple[str, Imports]:
        tree = code_form.parse(source, file)
        return hashlib.sha256(code_form.form_of(tree)).hexdigest(), local_modules.imports_in(tree)

    digest, imports = digest_cache.derived("form", source, compute)
    return digest, Imports(*imports)


# Data


def data_digest(path: str) -> str:
    if os.path.isdir(path):
        if not (files := dict(_files_in(path, "", frozenset()))):  # as a mount point is, before its disk is there
            raise OSError(errno.ENODATA, "It holds no file, or only hidden ones", path)
        return FOLDER + _listed(_digests(path, files))
    return FILE + _digests(path, {"": path})[""]


def _files_in(folder: str, prefix: str, around: frozenset[str]) -> Iterator[tuple[str, str]]:
    """The name and path of each."""
    real = os.path.realpath(folder)
    if real in around:
        raise OSError(errno.ELOOP, "It is a link to a folder that holds it", folder)
    if f"{os.path.realpath(work_dir_path())}/".startswith(os.path.join(real, "")):
        raise OSError(errno.EINVAL, "It holds the work directory, which changes with every job", folder)
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if not entry.name.startswith(".") and entry.name != "__pycache__"]
    for entry in entries:
        if entry.is_dir():
            yield from _files_in(entry.path, f"{prefix}{entry.name}/", around | {real})
        else:
            yield prefix + entry.name, entry.path


def _digests(root: str, files: Mapping[str, str]) -> dict[str, str]:
    """Reads only the files that have changed since any process did."""
    key = b"data\0" + os.fsencode(os.path.realpath(root))
    if root not in _known:
        stored = digest_cache.read(key)
        _known[root] = _saved[root] = stored if isinstance(stored, dict) else {}
    digests, entries, bytes_read = {}, {}, 0
    for name, path in files.items():
        # Opening makes NFS ask the server, where a stat() may give what was true a minute ago.
        with open(path, "rb", buffering=0, opener=_open_without_waiting) as file:
            began, version = time.time_ns(), _version(file.fileno(), path)
            entry = _known[root].get(name, [])
            if entry[:-1] == version:
                digests[name], entries[name] = entry[-1], entry
                continue
            bytes_read += version[1]
            if bytes_read >= _LEAST_ANNOUNCED and notices.is_new(f"hashing {root}"):
                logging.info("Reading %s to hash it.", notices.printable(root))
            digest = hashlib.sha256()
            while block := file.read(1 << 20):
                digest.update(block)
            digests[name] = digest.hexdigest()
            if _is_settled(version[-1], began) and _version(file.fileno(), path) == version:
                entries[name] = [*version, digests[name]]
    _known[root] = entries
    is_worth_saving = entries != _saved[root] and sum(entry[1] for entry in entries.values()) >= _LEAST_CACHED
    if is_worth_saving and digest_cache.write(key, entries):
        _saved[root] = entries
    return digests


def _open_without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)  # it may be a pipe


def _version(descriptor: int, path: str) -> list[int]:
    """No program can set the last of these back."""
    status = os.fstat(descriptor)
    if stat.S_ISFIFO(status.st_mode):
        raise OSError(errno.EINVAL, "It is a pipe", path)
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _is_settled(changed_ns: int, now_ns: int) -> bool:
    """A second write within the same tick would leave the file's times as they are."""
    tick_ns = _TICK_NS if changed_ns % 1_000_000_000 else _COARSE_TICK_NS
    return abs(now_ns - changed_ns) > tick_ns
