"""Whether a checkpoint's files are as they were saved: checksums by block, and the signs of a kill in mid-save."""

import functools
import json
import os
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO, NamedTuple

from sisyphus.base import filesystem
from sisyphus.base.errors import UserError

_BLOCK = 64 * 1024**2  # part of the format
_READ_AT_ONCE = 1024**2  # it is hashed while it is still in the processor's cache
_THREADS = 4
_ZIP = b"PK\x03\x04"  # what torch.save writes
_NEVER_EMPTY = (".ckpt", ".pt", ".pth", ".bin", ".npz", ".distcp", ".safetensors", ".json")
_LONGEST_JSON = 64 * 1024**2


class FileBlock(NamedTuple):
    file: str  # inside the checkpoint
    offset: int
    size: int
    checksum: str


class Hasher:
    """Takes a file's content in pieces of any size."""

    def __init__(self) -> None:
        self._hashes: list[Any] = []
        self._room = 0  # in the last block

    def update(self, data: bytes | memoryview) -> None:
        rest = memoryview(data).cast("B")
        while rest:
            if not self._room:
                self._hashes.append(_new_hash())
                self._room = _BLOCK
            piece, rest = rest[: self._room], rest[self._room :]
            self._hashes[-1].update(piece)
            self._room -= len(piece)

    def checksums(self) -> list[str]:
        return [one.hexdigest() for one in self._hashes]


def of(data: bytes) -> list[str]:
    hasher = Hasher()
    hasher.update(data)
    return hasher.checksums()


def blocks(file: str, size: int, checksums: Iterable[str]) -> list[FileBlock]:
    """Raises ValueError if they are too few or too many."""
    pairs = zip(range(0, size, _BLOCK), checksums, strict=True)
    return [FileBlock(file, offset, min(_BLOCK, size - offset), checksum) for offset, checksum in pairs]


def damage(checkpoint: str, to_check: Sequence[FileBlock]) -> str:
    """Names the first file whose content has changed, if any. One that cannot be read is an error, and no damage."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_THREADS) as pool:
        for block, checksum in zip(to_check, pool.map(lambda one: _read(checkpoint, one), to_check), strict=True):
            if checksum != block.checksum:
                pool.shutdown(cancel_futures=True)
                return f"{block.file} does not match its checksum"
    return ""


def _read(checkpoint: str, block: FileBlock) -> str:
    path, hashed, left = f"{checkpoint}/{block.file}", _new_hash(), block.size
    buffer = memoryview(bytearray(min(_READ_AT_ONCE, left)))
    try:
        if os.path.getsize(path) < block.offset + block.size:
            filesystem.forget_size(path)
        with open(path, "rb", buffering=0) as file:
            file.seek(block.offset)
            while count := file.readinto(buffer[:left]):
                hashed.update(buffer[:count])
                left -= count
    except OSError as error:
        raise UserError(
            f"{path} could not be read: {error.strerror}. That says nothing about its content, so it stays. "
            "Check its permissions and the filesystem."
        ) from error
    return str(hashed.hexdigest())


def _new_hash() -> Any:
    import xxhash  # only a process that saves or loads needs it

    return xxhash.xxh3_64()


def is_truncated(path: str) -> bool:
    """False where the format does not tell."""
    status = os.stat(path)
    return _is_truncated(path, status.st_size, status.st_mtime_ns)


@functools.lru_cache(maxsize=65536)  # managers and supervisors ask again and again
def _is_truncated(path: str, size: int, _modified: int) -> bool:
    if size == 0:
        return path.endswith(_NEVER_EMPTY)
    with open(path, "rb") as file:
        if path.endswith(".json"):
            return size <= _LONGEST_JSON and _is_cut_json(file.read())
        if path.endswith(".safetensors"):
            return size < _safetensors_size(file)
        if _ZIP.startswith(file.read(len(_ZIP))) and (size >= len(_ZIP) or path.endswith(_NEVER_EMPTY)):
            import zipfile

            return not zipfile.is_zipfile(file)
    return False


def _is_cut_json(data: bytes) -> bool:
    try:
        json.loads(data)
    except ValueError as error:
        return not str(error).startswith("Extra data")  # one object per line, which some also call .json
    return False


def _safetensors_size(file: BinaryIO) -> float:
    """The size that the header promises."""
    length = int.from_bytes(file.read(8), "little")
    try:
        header = json.loads(file.read(min(length, _LONGEST_JSON)))
        ends: list[int] = [entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"]
        return 8 + length + max(ends, default=0)
    except (ValueError, LookupError, TypeError, AttributeError):
        return float("inf")
