"""`sis stop --accept`: the user's wish to take a training as finished at its newest checkpoint.

For a running one the wish stands in the stop marker, on the line before the signal. So nothing starts it again, and a
later `sis stop` or `sis retry` takes the wish back.
"""

import contextlib
import enum
import time

from sisyphus.base import filesystem
from sisyphus.base.notices import note
from sisyphus.checkpoints.kept_copies import KeptCheckpoints
from sisyphus.store.job_folder import JobFolder
from sisyphus.store.records import Cause, Outcome, Policy
from sisyphus.store.task_files import STOPPED, TaskFiles
from sisyphus.store.training_notes import CutShort, set_cut_short


class Wish(str, enum.Enum):
    BY_SIGNAL = "Accept it once it has ended."
    WITHIN_GRACE = "Accept it, and end it if it takes longer than its grace period."
    OVERDUE = "Accept it, although it has not stopped within its grace period."


def wish_of(files: TaskFiles) -> Wish | None:
    line = filesystem.tail(files.path(STOPPED), 2).partition("\n")[0] if files.is_stopped() else ""
    return next((wish for wish in Wish if wish.value == line), None)


def make_wish(files: TaskFiles, wish: Wish, signal_name: str) -> None:
    files.mark_stopped(f"{wish.value}\n{signal_name}")


def withdraw_wish(files: TaskFiles, number: int) -> None:
    """Attempt `number` is left as it was before: stopped only if the user had said so."""
    lines = filesystem.tail(files.path(STOPPED), 0).splitlines()
    while lines[1:] and lines[-2] in list(Wish):
        del lines[-2:]
    if lines:
        files.mark_stopped(lines[-1])
    else:
        filesystem.remove(f"{files.records_folder}/{STOPPED}.{number}")
        filesystem.remove(files.path(STOPPED))
    note(files.log, "It has no whole checkpoint, so it cannot be accepted as finished.")


def as_wished(files: TaskFiles, number: int, policy: Policy, outcome: Outcome, step: int | None) -> Outcome:
    """Just before the verdict on attempt `number`. `step` is that of the newest whole checkpoint."""
    if outcome.cause is Cause.SUCCEEDED or policy.checkpoints is None:
        return outcome
    filesystem.refresh(files.job_folder)
    if wish_of(files) is None:
        return outcome
    if step is None:
        withdraw_wish(files, number)
        return outcome
    return accepted(files, policy, step)


def accepted(files: TaskFiles, policy: Policy, step: int) -> Outcome:
    """Does what the task would have done last. The verdict must follow."""
    assert policy.checkpoints is not None
    set_cut_short(files.job_folder, CutShort(step, time.time()))
    JobFolder(files.job_folder).record_output_sizes(None)
    kept = KeptCheckpoints(files.job_folder, policy.checkpoints)
    kept.refresh()
    with contextlib.suppress(OSError):  # as at any end, no reason to lose the training
        kept.catch_up()
        kept.finish()
    note(files.log, f"The user has accepted it as finished at step {step}.")
    return Outcome(Cause.SUCCEEDED)
