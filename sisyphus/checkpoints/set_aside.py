"""Moves a training's newest checkpoint aside while the one before is tried, and back."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from sisyphus.base import filesystem, versioned_json
from sisyphus.base.settings_files import PRIVATE
from sisyphus.checkpoints import finding
from sisyphus.checkpoints.finding import Checkpoint
from sisyphus.checkpoints.kept_copies import KeptCheckpoints, series_of
from sisyphus.store.records import CheckpointLayout

_RECORD = f"{PRIVATE}/trial.json"


class Trial(NamedTuple):
    step: int  # of the suspect
    before: int
    attempt: int  # with `generation`, the run whose failure began it
    generation: int
    series: str | None = None
    is_open: bool = True
    moved: Mapping[str, str] = {}  # from where to where, in the job's folder
    links: Mapping[str, str] = {}  # where they led before


def read(job_folder: str) -> Trial | None:
    path = f"{job_folder}/{_RECORD}"
    filesystem.refresh(os.path.dirname(path))  # another host may have been the master
    return versioned_json.read_flat(path, Trial) if filesystem.is_visible(path) else None


def begin(job_folder: str, layout: CheckpointLayout, before: Checkpoint, trial: Trial) -> str:
    """Makes `before` the newest. Returns where in the job's folder the others went."""
    folder = finding.root_of(job_folder, layout)
    newer = [(step, path) for step, path in finding.candidates(folder, layout) if step > before.step]
    links = {link: os.readlink(link) for _, path in newer for link in _links_beside(path)}
    aside = KeptCheckpoints(job_folder, layout).withdraw(newer)

    def inside(path: str) -> str:
        return os.path.relpath(path, job_folder)

    moved = {inside(path): inside(f"{aside}/{os.path.relpath(path, folder)}") for _, path in newer}
    earlier = {inside(link): target for link, target in links.items()}
    _write(job_folder, trial._replace(series=series_of(job_folder), moved=moved, links=earlier))
    for link in links:  # such as Lightning's last.ckpt: if that led nowhere, the script would start over
        filesystem.point_link(link, os.path.relpath(before.path, os.path.dirname(link)))
    return inside(aside)


def close(job_folder: str, layout: CheckpointLayout, trial: Trial, undo: bool) -> None:
    for place, aside in trial.moved.items() if undo else ():
        path, source = f"{job_folder}/{place}", f"{job_folder}/{aside}"
        if filesystem.is_visible(source):
            if filesystem.is_visible(path):  # the trial has died while it saved that step
                finding.move_aside(finding.root_of(job_folder, layout), [path])
            os.renames(source, path)
    for link, target in trial.links.items() if undo else ():
        filesystem.point_link(f"{job_folder}/{link}", target)
    _write(job_folder, trial._replace(is_open=False))


def _links_beside(path: str) -> list[str]:
    parent = os.path.dirname(path)
    others = (f"{parent}/{name}" for name in filesystem.listing(parent) - {os.path.basename(path)})
    return [one for one in others if os.path.islink(one) and os.path.realpath(one) == os.path.realpath(path)]


def _write(job_folder: str, trial: Trial) -> None:
    filesystem.write_atomically(f"{job_folder}/{_RECORD}", versioned_json.encode(trial))
