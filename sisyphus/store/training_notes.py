"""What a user should know about a training's result. Both records outlast the job's clean-up."""

from typing import NamedTuple

from sisyphus.base import filesystem, versioned_json
from sisyphus.base.settings_files import PRIVATE

_CUT_SHORT, _WARNINGS = "cut_short.json", "warnings.json"


class CutShort(NamedTuple):
    """The user has accepted a training as finished before its end."""

    step: int
    time: float


def cut_short(job_folder: str) -> CutShort | None:
    """It says something only of a job that is finished."""
    path = f"{job_folder}/{PRIVATE}/{_CUT_SHORT}"
    return versioned_json.read_flat(path, CutShort) if filesystem.is_visible(path) else None


def set_cut_short(job_folder: str, record: CutShort | None) -> None:
    path = f"{job_folder}/{PRIVATE}/{_CUT_SHORT}"
    if record is None:
        filesystem.remove(path)
    else:
        filesystem.write_atomically(path, versioned_json.encode(record), durable=True)


def warnings(job_folder: str) -> list[str]:
    """From its script, for the manager's log and `sis why`. The oldest first."""
    path = f"{job_folder}/{PRIVATE}/{_WARNINGS}"
    found = versioned_json.read(path, lambda data: list(map(str, data["texts"]))) if filesystem.is_visible(path) else []
    return found or []


def add_warning(job_folder: str, text: str) -> None:
    """Only rank 0 calls it."""
    if text not in (before := warnings(job_folder)):
        record = versioned_json.encode({"texts": [*before, text]})
        filesystem.write_atomically(f"{job_folder}/{PRIVATE}/{_WARNINGS}", record)
