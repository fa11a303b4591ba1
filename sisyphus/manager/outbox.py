"""Holds announced submissions until their engine has room, and bundles those that it wants bundled."""

import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from sisyphus import global_settings as gs
from sisyphus.attempts.verdicts import cancel_unclaimed
from sisyphus.engine import Call, DeferSubmission, EngineBase
from sisyphus.model.job_parts import folder_of
from sisyphus.store.records import Cause, Outcome, Rqmt
from sisyphus.task import Task, files_of, job_of, policy_of

_FIRST_PAUSE_S = 0.1
_PATIENCE_S = 0.05  # for a prompt answer, which then costs no turn of the manager's loop
_HANGING_S = 3  # from then on a call no longer keeps its engine's next one waiting
_MOST_CALLS = 4  # to one engine; if so many hang, so would the next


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
    def call(self) -> Call:
        logs = os.path.relpath(folder_of(job_of(self.task)).engine_logs, gs.BASE_DIR)
        return Call(list(self.argv), logs, self.task.task_name(), self.task.name())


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


class _HandOver:
    """One call of an engine. If that may hang, it has a thread of its own."""

    def __init__(self, line: _Line, parcel: Parcel) -> None:
        self.line, self.parcel = line, parcel
        self.began = time.monotonic()
        self.is_over = False
        self.receipts: list[Any] = [None] * len(parcel)
        self.error: BaseException | None = None

    def start(self, patience_s: float | None) -> None:
        members = [(batch.call, list(task_ids)) for batch, task_ids in self.parcel]
        if patience_s is None or not self.line.engine._sis_submits_in_thread:
            self._run(members)
            return
        thread = threading.Thread(target=self._run, args=(members,), name="submit", daemon=True)
        thread.start()
        thread.join(patience_s)

    def _run(self, members: list[tuple[Call, list[int]]]) -> None:
        engine, rqmt = self.line.engine, dict(self.line.rqmt)
        try:
            if len(members) > 1:
                self.receipts = engine._sis_submit_bundle([(call, task_ids[0]) for call, task_ids in members], rqmt)
            else:
                call, task_ids = members[0]
                self.receipts = [engine.submit_call(call.argv, call.logpath, rqmt, call.name, call.task_name, task_ids)]
        except BaseException as error:  # such as a hook's sys.exit(), which the manager's thread must raise
            self.error = error
        self.is_over = True


class Outbox:
    def __init__(self, patience_s: float | None = _PATIENCE_S) -> None:
        """With a patience of None, `send` waits for every answer."""
        self.waiting: set[tuple[str, int]] = set()  # task names and ids
        self._patience_s = patience_s
        self._lines: dict[tuple[int, str], _Line] = {}
        self._calls: list[_HandOver] = []  # whose answer is yet to be recorded

    def add(self, batch: Batch) -> None:
        self._lines.setdefault((id(batch.engine), repr(batch.rqmt)), _Line(batch.engine, batch.rqmt)).batches.append(
            batch
        )
        self.waiting.update((batch.task.task_name(), task_id) for task_id in batch.attempts)

    def send(self, more_to_come: bool) -> Iterator[Sent]:
        """One submission from each line whose engine will take one. A bundle waits to be filled if it may be."""
        yield from self._collect()
        for key, line in list(self._lines.items()):
            if line.batches and time.monotonic() >= line.retry_at and self._may_call(line.engine):
                yield from self._send_next(line, more_to_come)
                self._lines[key] = self._lines.pop(key)  # the other lines of its engine come first next time
            line.has_waited = True
            if not line.batches:
                del self._lines[key]

    def withdraw_all(self, why: str) -> None:
        for line in self._lines.values():
            for batch in line.batches:
                withdraw(batch, list(batch.attempts), why)

    def _may_call(self, engine: EngineBase) -> bool:
        began = [call.began for call in self._calls if call.line.engine is engine]
        return not began or (len(began) < _MOST_CALLS and time.monotonic() - max(began) > _HANGING_S)

    def _send_next(self, line: _Line, more_to_come: bool) -> Iterator[Sent]:
        parcel = list(itertools.islice(self._unsent(line), 1))
        if not parcel:
            return
        try:
            parcel = _next_parcel(line, self._unsent(line), more_to_come)
            if held := [entry for entry in parcel if folder_of(job_of(entry[0].task)).is_held()]:
                parcel = held
                raise Held("its job is on hold")
            taken = _overtaken(parcel) if line.has_waited else []
            if parcel and not taken:
                call = _HandOver(line, parcel)
                call.start(self._patience_s)
                self._calls.append(call)
        except Exception as error:
            yield from self._conclude(line, parcel, [None] * len(parcel), error)
        else:
            yield from self._conclude(line, taken, [None] * len(taken), None)
            yield from self._collect()

    def _unsent(self, line: _Line) -> Iterator[tuple[Batch, list[int]]]:
        under_way = {(id(batch), n) for call in self._calls for batch, task_ids in call.parcel for n in task_ids}
        for batch in line.batches:
            if task_ids := sorted(n for n in batch.attempts if (id(batch), n) not in under_way):
                yield batch, task_ids

    def _collect(self) -> Iterator[Sent]:
        for call in [call for call in self._calls if call.is_over]:
            self._calls.remove(call)
            if call.error is not None and not isinstance(call.error, Exception):
                raise call.error
            yield from self._conclude(call.line, call.parcel, call.receipts, call.error)

    def _conclude(self, line: _Line, parcel: Parcel, receipts: list[Any], error: Exception | None) -> Iterator[Sent]:
        if isinstance(error, DeferSubmission):
            line.batches.rotate(-1)  # the engine may object to this task only
            line.retry_at = time.monotonic() + line.pause_s
            line.pause_s = min(2 * line.pause_s, max(gs.WAIT_PERIOD_BETWEEN_CHECKS, _FIRST_PAUSE_S))
            return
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
                folder_of(job_of(task)).record_submission(task.name(), task_ids, batch.rqmt | notes)
        except Exception as trouble:
            error = error or trouble
        for task_id in task_ids:
            del batch.attempts[task_id]
            self.waiting.discard((task.task_name(), task_id))
        return Sent(task, task_ids, error)


def _next_parcel(line: _Line, unsent: Iterator[tuple[Batch, list[int]]], more_to_come: bool) -> Parcel:
    first, ready = next(unsent)
    task_ids = line.engine._sis_room_for(line.rqmt, list(ready))
    size = line.engine._sis_bundle_size(line.rqmt)
    if size == 1 or not task_ids:
        return [(first, task_ids)] if task_ids else []
    parcel: Parcel = []
    for batch, task_ids in itertools.chain([(first, ready)], unsent):
        parcel += [(batch, [task_id]) for task_id in task_ids[: size - len(parcel)]]
        if len(parcel) == size:
            return parcel
    return [] if more_to_come else parcel


def _overtaken(parcel: Parcel) -> Parcel:
    """The ids that another manager took over while they waited here."""

    def is_over(batch: Batch, task_id: int) -> bool:
        # Not if a worker has claimed it: that may be our own, whose sbatch went unanswered and is yet to be recorded.
        ours = [one for one in files_of(batch.task, task_id).attempts() if one.number == batch.attempts[task_id]]
        return not ours or (ours[0].claim is not None and ours[0].claim.allocation is None)

    return [(batch, over) for batch, task_ids in parcel if (over := [n for n in task_ids if is_over(batch, n)])]


def withdraw(batch: Batch, task_ids: list[int], why: str) -> None:
    for task_id in task_ids:
        files, outcome = files_of(batch.task, task_id), Outcome(Cause.WITHDRAWN, why)
        cancel_unclaimed(files, batch.attempts[task_id], policy_of(batch.task), files.history(), outcome)
