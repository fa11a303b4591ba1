"""Reads, in an engine's output, whether a worker that never started would fail the same way again."""

import re

from sisyphus.base import filesystem
from sisyphus.base.notices import printable
from sisyphus.store.records import Cause, Outcome
from sisyphus.store.task_files import History, TaskFiles

_LAST_LINES = 10
_LONGEST = 300
_NO_MODULE = re.compile(r".*No module named .*")
_NO_PROGRAM = re.compile(
    r"(?:Could not start |env: |.*(?:execve\(\)|exec: |can't open file|bad interpreter|: line \d+: |sh: \d+: ))"
    r".*(?:No such file|not found|Permission denied).*"
)
_REMEDY = (
    "SIS_COMMAND and worker_wrapper must start a Python that has Uphill. To run a task under another one, "
    'give rqmt={"python": ...}'
)


def outcome_of_false_start(files: TaskFiles, number: int, history: History, ending: str) -> Outcome:
    """A missing program may be the fault of one node, so it is lasting only the second time."""
    text = _last_output(files, number)
    if lines := _NO_MODULE.findall(text):
        remedy = f". {_REMEDY}" if "sisyphus" in lines[-1] else ""
        return Outcome(Cause.NEVER_STARTED, f"its worker cannot start: {lines[-1][:_LONGEST]}{remedy}", lasting=True)
    if lines := _NO_PROGRAM.findall(text):
        detail = f"its worker cannot start: {lines[-1][:_LONGEST]}"
        before = next((one.verdict for one in reversed(history.attempts) if one.verdict), None)
        is_again = before is not None and before.marker is None and before.outcome.detail == detail
        return Outcome(Cause.NEVER_STARTED, detail, lasting=is_again)
    return Outcome(Cause.NEVER_STARTED, ending)


def _last_output(files: TaskFiles, number: int) -> str:
    """Nothing, if the newest is an earlier attempt's."""
    output = files.engine_output()
    if output is None or filesystem.age_s(output) > filesystem.age_s(f"{files.records_folder}/intent.{number}") + 1:
        return ""
    return printable(filesystem.tail(output, _LAST_LINES))
