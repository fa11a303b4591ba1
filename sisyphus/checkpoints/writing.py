"""Begins, finishes and prunes the checkpoints of sisyphus.training. One process of a training calls these."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from sisyphus.base import filesystem, versioned_json
from sisyphus.checkpoints import finding, kept_copies, wholeness
from sisyphus.checkpoints.finding import BEGUN, RECOVER_INFO, WHOLE
from sisyphus.store.records import CheckpointLayout

_PERMANENT = "uphill.keep"
_LAYOUT = CheckpointLayout()


def begin(folder: str, step: int, roles: Iterable[str]) -> str:
    """Returns a new folder that does not count yet. Nothing is overwritten in place."""
    path = finding.step_path(folder, step)
    filesystem.make_folder(folder)
    for name in filter(filesystem.is_draft, filesystem.listing(folder)):
        filesystem.remove_tree(f"{folder}/{name}")  # what a killed process was about to begin or delete
    if os.path.basename(path) in filesystem.listing(folder):
        if _is_unfinished(path):
            filesystem.remove_tree(_hidden(path))
        else:
            finding.move_aside(folder, [path])
    draft = filesystem.draft_name(path)
    os.mkdir(draft)
    filesystem.touch(f"{draft}/{BEGUN}")
    for role in roles:
        os.mkdir(f"{draft}/{role}")
    os.rename(draft, path)
    return path


def finish(path: str, recover_info: Any, sizes: Mapping[str, int], checksums: Mapping[str, list[str]]) -> None:
    """Both have every file of every role, as its writer knows it: this host may not see them all yet."""
    info = versioned_json.encode(recover_info)
    filesystem.write_atomically(f"{path}/{RECOVER_INFO}", info, durable=True)
    marker = versioned_json.encode(
        {"sizes": {**sizes, RECOVER_INFO: len(info)}, "checksums": {**checksums, RECOVER_INFO: wholeness.of(info)}}
    )
    filesystem.write_atomically(f"{path}/{WHOLE}", marker, durable=True)


def make_permanent(path: str) -> None:
    filesystem.touch(f"{path}/{_PERMANENT}")


def prune(folder: str, newest: int, keep: int) -> None:
    """Keeps `keep` up to the step `newest`, the permanent ones, and those that a job needs."""
    older = [(step, path) for step, path in finding.candidates(folder, _LAYOUT) if step < newest]
    ours = [one for one in older if finding.is_ours(one[1]) and _PERMANENT not in filesystem.listing(one[1])]
    recent = [one for one in ours if not _is_unfinished(one[1])][: keep - 1]
    for step, path in ours:
        if (step, path) not in recent and (_is_unfinished(path) or not _is_pinned(folder, step)):
            hidden = _hidden(path)
            if _is_pinned(folder, step) and not _is_unfinished(hidden):  # just now, by one who still saw it
                os.rename(hidden, path)
            else:
                filesystem.remove_tree(hidden)


def _is_unfinished(path: str) -> bool:
    listed = filesystem.listing(path)
    return BEGUN in listed and WHOLE not in listed


def _is_pinned(folder: str, step: int) -> bool:
    job_folder = finding.job_folder_of(folder)
    return job_folder is not None and bool(kept_copies.pinned(job_folder, [step]))


def _hidden(path: str) -> str:
    """Half deleted under its own name, a checkpoint could pass for a script's own."""
    os.rename(path, draft := filesystem.draft_name(path))
    return draft
