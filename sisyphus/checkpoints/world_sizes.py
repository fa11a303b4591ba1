"""How many ranks have written each of a script's own checkpoints, if that was not always the full number."""

from sisyphus import global_constants as names
from sisyphus.base import filesystem, versioned_json

_NAME = "checkpoints.ranks.json"  # under output/, where it outlasts the job's clean-up


def record(job_folder: str, after_step: int, world_size: int, full_size: int) -> None:
    """Before ranks start from the checkpoint `after_step`, or from -1. It overrules what was said of later steps."""
    filesystem.refresh(f"{job_folder}/{names.JOB_OUTPUT}")
    before = _changes(job_folder)
    changes = [change for change in before if change[0] < after_step]
    if world_size != (changes[-1][1] if changes else full_size):
        changes.append((after_step, world_size))
    if changes != before:
        filesystem.write_atomically(_path(job_folder), versioned_json.encode({"after": changes}), durable=True)


def at(job_folder: str, step: int, full_size: int) -> int:
    return next((size for after_step, size in reversed(_changes(job_folder)) if after_step < step), full_size)


def _changes(job_folder: str) -> list[tuple[int, int]]:
    if not filesystem.is_visible(_path(job_folder)):
        return []
    found = versioned_json.read(
        _path(job_folder), lambda data: [(int(step), int(size)) for step, size in data["after"]]
    )
    return found or []


def _path(job_folder: str) -> str:
    return f"{job_folder}/{names.JOB_OUTPUT}/{_NAME}"
