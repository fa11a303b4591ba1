"""Holds announced submissions until their engine has room, and bundles those that it wants bundled."""

import os
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from sisyphus import global_settings as gs
from sisyphus.engine import DeferSubmission, EngineBase, _Call
from sisyphus.store._records import Cause, Outcome, Rqmt
from sisyphus.task import Task
from sisyphus.worker._verdicts import cancel_unclaimed

_FIRST_PAUSE_S = 0.1


class Held(Exception):
    """The job was put on hold while its submission waited here."""


class Batch(NamedTuple):
    """Ids of one task with equal requirements, whose intents are written."""

    task: Task
    engine: EngineBase
    argv: list[str]
    rqmt: Rqmt
    completed_fraction: float | None
    attempts: dict[int, int]  # by task id

    @property
    def call(self) -> _Call:
        logs = os.path.relpath(self.task._job._sis_folder().engine_logs, gs.BASE_DIR)
        return _Call(list(self.argv), logs, self.task.task_name(), self.task.name())


class Sent(NamedTuple):
    task: Task
    task_ids: list[int]
    error: Exception | None


Parcel = list[tuple[Batch, list[int]]]


class _Line:
    """The batches for one engine and one set of requirements."""

    def __init__(self, engine: EngineBase, rqmt: Rqmt) -> None:
        self.engine = engine
        self.rqmt = rqmt
        self.batches: deque[Batch] = deque()
        self.has_waited = False
        self.retry_at = 0.0
        self.pause_s = _FIRST_PAUSE_S


class Outbox:
    def __init__(self) -> None:
        self.waiting: set[tuple[str, int]] = set()  # task names and ids
        self._lines: dict[tuple[int, str], _Line] = {}

    def add(self, batch: Batch) -> None:
        self._lines.setdefault((id(batch.engine), repr(batch.rqmt)), _Line(batch.engine, batch.rqmt)).batches.append(
            batch
        )
        self.waiting.update((batch.task.task_name(), task_id) for task_id in batch.attempts)

    def send(self, more_to_come: bool) -> Iterator[Sent]:
        """One submission from each line whose engine will take one. A bundle waits to be filled if it may be."""
        for key, line in list(self._lines.items()):
            if time.monotonic() >= line.retry_at:
                yield from self._send_next(line, more_to_come)
            line.has_waited = True
            if not line.batches:
                del self._lines[key]

    def withdraw_all(self, why: str) -> None:
        for line in self._lines.values():
            for batch in line.batches:
                withdraw(batch, list(batch.attempts), why)

    def _send_next(self, line: _Line, more_to_come: bool) -> Iterator[Sent]:
        parcel, error = [(line.batches[0], list(line.batches[0].attempts))], None
        try:
            parcel = _next_parcel(line, more_to_come)
            if held := [entry for entry in parcel if entry[0].task._job._sis_folder().is_held()]:
                parcel = held
                raise Held("its job is on hold")
            if line.has_waited and (taken := _overtaken(parcel)):
                parcel, receipts = taken, [None] * len(taken)
            else:
                receipts = _hand_over(line, parcel) if parcel else []
        except DeferSubmission:
            line.batches.rotate(-1)  # the engine may object to this task only
            line.retry_at = time.monotonic() + line.pause_s
            line.pause_s = min(2 * line.pause_s, max(gs.WAIT_PERIOD_BETWEEN_CHECKS, _FIRST_PAUSE_S))
            return
        except Exception as refusal:
            receipts, error = [None] * len(parcel), refusal
        for (batch, task_ids), receipt in zip(parcel, receipts, strict=True):
            line.pause_s = _FIRST_PAUSE_S
            yield self._settle(batch, task_ids, receipt, error)
        for batch in {id(batch): batch for batch, _ in parcel if not batch.attempts}.values():
            line.batches.remove(batch)

    def _settle(self, batch: Batch, task_ids: list[int], receipt: Any, error: Exception | None) -> Sent:
        task = batch.task
        try:
            if error is not None:
                withdraw(batch, task_ids, f"the engine did not take it: {error}")
            elif receipt is not None:
                name, info = receipt
                notes = {"engine_info": info, "engine_name": name, "completed_fraction": batch.completed_fraction}
                task._job._sis_folder().record_submission(task.name(), task_ids, batch.rqmt | notes)
        except Exception as trouble:
            error = error or trouble
        for task_id in task_ids:
            del batch.attempts[task_id]
            self.waiting.discard((task.task_name(), task_id))
        return Sent(task, task_ids, error)


def _next_parcel(line: _Line, more_to_come: bool) -> Parcel:
    first = line.batches[0]
    task_ids = line.engine._sis_room_for(line.rqmt, sorted(first.attempts))
    size = line.engine._sis_bundle_size(line.rqmt)
    if size == 1 or not task_ids:
        return [(first, task_ids)] if task_ids else []
    parcel: Parcel = []
    for batch in line.batches:
        parcel += [(batch, [task_id]) for task_id in sorted(batch.attempts)[: size - len(parcel)]]
        if len(parcel) == size:
            return parcel
    return [] if more_to_come else parcel


def _overtaken(parcel: Parcel) -> Parcel:
    """The ids that another manager took over while they waited here."""

    def is_over(batch: Batch, task_id: int) -> bool:
        # Not if a worker has claimed it: that may be our own, whose sbatch went unanswered and is yet to be recorded.
        ours = [one for one in batch.task._files(task_id).attempts() if one.number == batch.attempts[task_id]]
        return not ours or (ours[0].claim is not None and ours[0].claim.allocation is None)

    return [(batch, over) for batch, task_ids in parcel if (over := [n for n in task_ids if is_over(batch, n)])]


def _hand_over(line: _Line, parcel: Parcel) -> list[Any]:
    if len(parcel) > 1:
        return line.engine._sis_submit_bundle(
            [(batch.call, task_ids[0]) for batch, task_ids in parcel], dict(line.rqmt)
        )
    batch, task_ids = parcel[0]
    call = batch.call
    return [
        line.engine.submit_call(call.argv, call.logpath, dict(line.rqmt), call.name, call.task_name, list(task_ids))
    ]


def withdraw(batch: Batch, task_ids: list[int], why: str) -> None:
    for task_id in task_ids:
        files, outcome = batch.task._files(task_id), Outcome(Cause.WITHDRAWN, why)
        cancel_unclaimed(files, batch.attempts[task_id], batch.task._policy(), files.history(), outcome)
