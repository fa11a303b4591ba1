"""Begins, finishes and prunes the checkpoints of sisyphus.training. One process of a training calls these."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from sisyphus.store import _checkpoints, _checksums, _files, _pins, _records
from sisyphus.store._checkpoints import BEGUN, RECOVER_INFO, WHOLE
from sisyphus.store._records import CheckpointLayout

_PERMANENT = "uphill.keep"
_LAYOUT = CheckpointLayout()


def begin(folder: str, step: int, roles: Iterable[str]) -> str:
    """Returns a new folder that does not count yet. Nothing is overwritten in place."""
    path = _checkpoints.step_path(folder, step)
    _files.make_folder(folder)
    for name in filter(_files.is_draft, _files.listing(folder)):
        _files.remove_tree(f"{folder}/{name}")  # what a killed process was about to begin or delete
    if os.path.basename(path) in _files.listing(folder):
        if _is_unfinished(path):
            _files.remove_tree(_hidden(path))
        else:
            _checkpoints.move_aside(folder, [path])
    draft = _files.draft_name(path)
    os.mkdir(draft)
    _files.touch(f"{draft}/{BEGUN}")
    for role in roles:
        os.mkdir(f"{draft}/{role}")
    os.rename(draft, path)
    return path


def finish(path: str, recover_info: Any, sizes: Mapping[str, int], checksums: Mapping[str, list[str]]) -> None:
    """Both have every file of every role, as its writer knows it: this host may not see them all yet."""
    info = _records.encode(recover_info)
    _files.write_atomically(f"{path}/{RECOVER_INFO}", info, durable=True)
    marker = _records.encode(
        {"sizes": {**sizes, RECOVER_INFO: len(info)}, "checksums": {**checksums, RECOVER_INFO: _checksums.of(info)}}
    )
    _files.write_atomically(f"{path}/{WHOLE}", marker, durable=True)


def make_permanent(path: str) -> None:
    _files.touch(f"{path}/{_PERMANENT}")


def prune(folder: str, newest: int, keep: int) -> None:
    """Keeps `keep` up to the step `newest`, the permanent ones, and those that a job needs."""
    older = [(step, path) for step, path in _checkpoints.candidates(folder, _LAYOUT) if step < newest]
    ours = [one for one in older if _checkpoints.is_ours(one[1]) and _PERMANENT not in _files.listing(one[1])]
    recent = [one for one in ours if not _is_unfinished(one[1])][: keep - 1]
    for step, path in ours:
        if (step, path) not in recent and (_is_unfinished(path) or not _is_pinned(folder, step)):
            hidden = _hidden(path)
            if _is_pinned(folder, step) and not _is_unfinished(hidden):  # just now, by one who still saw it
                os.rename(hidden, path)
            else:
                _files.remove_tree(hidden)


def _is_unfinished(path: str) -> bool:
    listed = _files.listing(path)
    return BEGUN in listed and WHOLE not in listed


def _is_pinned(folder: str, step: int) -> bool:
    job_folder = _checkpoints.job_folder_of(folder)
    return job_folder is not None and bool(_pins.pinned(job_folder, [step]))


def _hidden(path: str) -> str:
    """Half deleted under its own name, a checkpoint could pass for a script's own."""
    os.rename(path, draft := _files.draft_name(path))
    return draft
