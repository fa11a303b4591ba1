"""Finds a training's whole checkpoints by their files alone, so that no manager or supervisor needs torch."""

import re
from typing import NamedTuple

from sisyphus import global_constants as names
from sisyphus.store import _files
from sisyphus.store._records import CheckpointLayout

OUT, CHECKPOINTS = "out", "checkpoints"  # a training's folders under output/

_STEP = re.compile(r"step-(\d+)")


class Checkpoint(NamedTuple):
    step: int
    path: str
    flaw: str = ""  # why it is not whole


def checkpoints(job_folder: str, layout: CheckpointLayout) -> list[Checkpoint]:
    """Whole or not, the newest first."""
    folder = f"{job_folder}/{names.JOB_OUTPUT}/{CHECKPOINTS}"
    matches = filter(None, map(_STEP.fullmatch, _files.listing(folder)))
    return sorted((Checkpoint(int(match[1]), f"{folder}/{match[0]}") for match in matches), reverse=True)


def newest_whole(job_folder: str, layout: CheckpointLayout) -> Checkpoint | None:
    return next((one for one in checkpoints(job_folder, layout) if not one.flaw), None)
