"""Recognises the files that a kill in mid-save leaves, for the formats in which frameworks write checkpoints."""

import functools
import json
import os
from typing import BinaryIO

_ZIP = b"PK\x03\x04"  # what torch.save writes
_NEVER_EMPTY = (".ckpt", ".pt", ".pth", ".bin", ".npz", ".distcp", ".safetensors", ".json")
_LONGEST_JSON = 64 * 1024**2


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
