"""What a job's result was made from: the code of each attempt, and fingerprints of what lies outside work/."""

import re
from typing import Any, NamedTuple

from sisyphus.store import filesystem, records
from sisyphus.store.task_files import PRIVATE, TaskFiles

SOURCES = f"{PRIVATE}/sources.json"  # in a job's folder; clean-up leaves it

_NUMBERED = re.compile(r"(claim|code)\.(\d+)")


class AttemptCode(NamedTuple):
    snapshot: str | None
    files: dict[str, str]  # digests of the loaded recipes and the scripts


class TaskSources(NamedTuple):
    """As at the start of a task's latest attempt."""

    files: dict[str, list[Any]]  # outside inputs: size, time of modification, and a digest or None
    versions: dict[str, str]  # of inputs that may be made again under the same name, such as checkpoints
    method: str | None  # "PYTHON:DIGEST"
    edited: list[str]  # code that changed between the task's submission and that attempt


def sources_of(job_folder: str) -> dict[str, TaskSources]:
    """By task. Empty if nothing was recorded."""

    def parse(record: dict[str, Any]) -> dict[str, TaskSources]:
        return {name: records.build(TaskSources, task) for name, task in dict(record["tasks"]).items()}

    return records.read(f"{job_folder}/{SOURCES}", parse) or {}


def write_sources(job_folder: str, task_name: str, sources: TaskSources) -> None:
    """For one writer at a time."""
    earlier = sources_of(job_folder) if filesystem.is_visible(f"{job_folder}/{SOURCES}") else {}
    filesystem.write_atomically(f"{job_folder}/{SOURCES}", records.encode({"tasks": earlier | {task_name: sources}}))


def record_code(files: TaskFiles, code: AttemptCode) -> AttemptCode | None:
    """For the attempt under way. Returns the record before it."""
    matches = filter(None, map(_NUMBERED.fullmatch, filesystem.listing(files.records_folder)))
    found = [(match[1], int(match[2])) for match in matches]
    current, recorded = (max((n for kind, n in found if kind == wanted), default=0) for wanted in ("claim", "code"))
    before = records.read_flat(f"{files.records_folder}/code.{recorded}", AttemptCode) if recorded else None
    filesystem.write_atomically(f"{files.records_folder}/code.{current}", records.encode(code))
    return before
