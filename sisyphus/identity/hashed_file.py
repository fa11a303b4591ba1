"""Paths that are hashed by the content of their file."""

import hashlib
import os
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.base.errors import UserError
from sisyphus.job_path import AbstractPath, Path
from sisyphus.store.argument_records import BY_CONTENT

_content_digests: dict[tuple[Any, ...], str] = {}


class FileEdited(UserError):
    pass


def hashed_path(path: str | os.PathLike[str]) -> Path:
    if isinstance(path, AbstractPath) and path.creator is not None:
        raise UserError(f"{path.rel_path()} is made by a job, whose id already stands for it. Pass it on as it is.")
    name = path.path if isinstance(path, AbstractPath) else os.fspath(path)
    try:
        return Path(name, hash_overwrite=(BY_CONTENT, _content_digest(os.path.join(gs.BASE_DIR, name))))
    except OSError as error:
        raise UserError(
            f"The file {name} cannot be hashed by its content: {error.strerror}. "
            f"Give an existing, readable file; a relative name starts from {gs.BASE_DIR}."
        ) from None


def check_unchanged(path: AbstractPath) -> None:
    """A result must never be stored under the id of a content from which it was not computed."""
    origin, digest = path.hash_overwrite or (None, None)
    if isinstance(origin, str) and origin == BY_CONTENT and _content_digest(path.get_path()) != digest:
        raise FileEdited(
            f"{path.get_path()} was edited after the config was loaded, and this job's id stands for the old content. "
            "Start the manager again: with the file restored it continues this job, and otherwise it makes a new one."
        )


def _content_digest(file: str) -> str:
    status = os.stat(file)
    version = (file, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if version not in _content_digests:
        digest = hashlib.sha256()
        with open(file, "rb") as content:
            while block := content.read(1 << 20):
                digest.update(block)
        _content_digests[version] = f"sha256:{digest.hexdigest()}"
    return _content_digests[version]
