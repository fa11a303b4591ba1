"""Holds announced submissions until their engine has room, and bundles those that it wants bundled."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from sisyphus import global_settings as gs
from sisyphus.attempts.intents import Batch, announce, withdraw
from sisyphus.attempts.observer import Observer
from sisyphus.attempts.policy import TO_SUBMIT
from sisyphus.backend import Backend, DeferSubmission, Submission
from sisyphus.backend.adapter import NamedReceipt
from sisyphus.engine import EngineBase
from sisyphus.store.job_folder import folder_of
from sisyphus.task import Task, files_of, job_of

_NOT_SENT = object()  # in the place of a receipt
_FIRST_PAUSE_S = 0.1
_PATIENCE_S = 0.05  # for a prompt answer, which then costs no turn of the manager's loop
_HANGING_S = 3  # from then on a call no longer keeps its engine's next one waiting
_MOST_CALLS = 4  # to one engine; if so many hang, so would the next


class Held(Exception):
    """The job was put on hold while its submission waited here."""


class Sent(NamedTuple):
    task: Task
    task_ids: list[int]
    error: Exception | None


_Parts = list[tuple[Batch, list[int]]]  # of batches, for one call


class _Line:
    """The batches for one backend that are placed alike."""

    def __init__(self, backend: Backend, cluster: str | None) -> None:
        self.backend = backend
        self.target = id(backend), cluster  # one that hangs must not hold up the others
        self.batches: deque[Batch] = deque()
        self.has_waited = False
        self.retry_at = 0.0
        self.pause_s = _FIRST_PAUSE_S


class _Call:
    """One call of a backend. If that may hang, it has a thread of its own."""

    def __init__(self, line: _Line, parts: _Parts) -> None:
        self.line, self.parts = line, parts
        self.began = time.monotonic()
        self.is_over = False
        self.receipts: list[Any] = [_NOT_SENT] * len(parts)
        self.error: BaseException | None = None

    def start(self, patience_s: float | None) -> None:
        submissions = [batch.submission(task_ids) for batch, task_ids in self.parts]
        if patience_s is None or not self.line.backend.submits_in_thread:
            self._run(submissions)
            return
        thread = threading.Thread(target=self._run, args=(submissions,), name="submit", daemon=True)
        thread.start()
        thread.join(patience_s)

    def _run(self, submissions: list[Submission]) -> None:
        backend = self.line.backend
        try:
            if len(submissions) > 1:
                self.receipts = backend.submit_bundle(submissions)
            else:
                self.receipts = [backend.submit(submissions[0])]
        except BaseException as error:  # such as a hook's sys.exit(), which the manager's thread must raise
            self.error = error
        self.is_over = True


class Outbox:
    def __init__(self, patience_s: float | None = _PATIENCE_S) -> None:
        """With a patience of None, `send` waits for every answer."""
        self.waiting: set[tuple[str, int]] = set()  # task names and ids
        self._patience_s = patience_s
        self._lines: dict[Hashable, _Line] = {}
        self._calls: list[_Call] = []  # whose answer is yet to be recorded

    def add(self, batch: Batch) -> None:
        key = id(batch.backend), repr(batch.template.resources), batch.bundle_size
        self._lines.setdefault(key, _Line(batch.backend, batch.template.cluster)).batches.append(batch)
        self.waiting.update((batch.task.task_name(), task_id) for task_id in batch.attempts)

    def send(self, more_to_come: bool) -> Iterator[Sent]:
        """One submission from each line whose engine will take one. A bundle waits to be filled if it may be."""
        yield from self._collect()
        for key, line in list(self._lines.items()):
            if line.batches and time.monotonic() >= line.retry_at and self._may_call(line):
                yield from self._send_next(line, more_to_come)
                self._lines[key] = self._lines.pop(key)  # the other lines of its engine come first next time
            line.has_waited = True
            if not line.batches:
                del self._lines[key]

    def withdraw_all(self, why: str) -> None:
        for line in self._lines.values():
            for batch in line.batches:
                withdraw(batch, list(batch.attempts), why)

    def _may_call(self, line: _Line) -> bool:
        began = [call.began for call in self._calls if call.line.target == line.target]
        return not began or (len(began) < _MOST_CALLS and time.monotonic() - max(began) > _HANGING_S)

    def _send_next(self, line: _Line, more_to_come: bool) -> Iterator[Sent]:
        parts = list(itertools.islice(self._unsent(line), 1))
        if not parts:
            return
        try:
            parts = _next_parts(line, self._unsent(line), more_to_come)
            if held := [entry for entry in parts if folder_of(job_of(entry[0].task)).is_held()]:
                parts = held
                raise Held("its job is on hold")
            taken = _overtaken(parts) if line.has_waited else []
            if parts and not taken:
                call = _Call(line, parts)
                call.start(self._patience_s)
                self._calls.append(call)
        except Exception as error:
            yield from self._conclude(line, parts, [_NOT_SENT] * len(parts), error)
        else:
            yield from self._conclude(line, taken, [_NOT_SENT] * len(taken), None)
            yield from self._collect()

    def _unsent(self, line: _Line) -> Iterator[tuple[Batch, list[int]]]:
        under_way = {(id(batch), n) for call in self._calls for batch, task_ids in call.parts for n in task_ids}
        for batch in line.batches:
            if task_ids := sorted(n for n in batch.attempts if (id(batch), n) not in under_way):
                yield batch, task_ids

    def _collect(self) -> Iterator[Sent]:
        for call in [call for call in self._calls if call.is_over]:
            self._calls.remove(call)
            if call.error is not None and not isinstance(call.error, Exception):
                raise call.error
            yield from self._conclude(call.line, call.parts, call.receipts, call.error)

    def _conclude(self, line: _Line, parts: _Parts, receipts: list[Any], error: Exception | None) -> Iterator[Sent]:
        if isinstance(error, DeferSubmission):
            line.batches.rotate(-1)  # the engine may object to this task only
            line.retry_at = time.monotonic() + line.pause_s
            line.pause_s = min(2 * line.pause_s, max(gs.WAIT_PERIOD_BETWEEN_CHECKS, _FIRST_PAUSE_S))
            return
        for (batch, task_ids), receipt in zip(parts, receipts, strict=True):
            line.pause_s = _FIRST_PAUSE_S
            yield self._settle(batch, task_ids, receipt, error)
        for batch in {id(batch): batch for batch, _ in parts if not batch.attempts}.values():
            line.batches.remove(batch)

    def _settle(self, batch: Batch, task_ids: list[int], receipt: Any, error: Exception | None) -> Sent:
        task = batch.task
        try:
            if error is not None:
                withdraw(batch, task_ids, f"the engine did not take it: {error}")
            elif receipt is not _NOT_SENT:
                name, info = receipt if isinstance(receipt, NamedReceipt) else (batch.backend.kind, receipt)
                notes = {"engine_info": info, "engine_name": name, "completed_fraction": batch.completed_fraction}
                entry = batch.template.resources.as_dict() | notes
                folder_of(job_of(task)).record_submission(task.name(), task_ids, entry)
        except Exception as trouble:
            error = error or trouble
        for task_id in task_ids:
            del batch.attempts[task_id]
            self.waiting.discard((task.task_name(), task_id))
        return Sent(task, task_ids, error)


def _next_parts(line: _Line, unsent: Iterator[tuple[Batch, list[int]]], more_to_come: bool) -> _Parts:
    first, ready = next(unsent)
    task_ids, size = list(line.backend.room(first.submission(ready))), first.bundle_size
    if size == 1 or not task_ids:
        return [(first, task_ids)] if task_ids else []
    parts: _Parts = []
    for batch, task_ids in itertools.chain([(first, ready)], unsent):
        parts += [(batch, [task_id]) for task_id in task_ids[: size - len(parts)]]
        if len(parts) == size:
            return parts
    return [] if more_to_come else parts


def _overtaken(parts: _Parts) -> _Parts:
    """The ids that another manager took over while they waited here."""

    def is_over(batch: Batch, task_id: int) -> bool:
        # Not if a worker has claimed it: that may be our own, whose sbatch went unanswered and is yet to be recorded.
        ours = [one for one in files_of(batch.task, task_id).attempts() if one.number == batch.attempts[task_id]]
        return not ours or (ours[0].claim is not None and ours[0].claim.allocation is None)

    return [(batch, over) for batch, task_ids in parts if (over := [n for n in task_ids if is_over(batch, n)])]


def submit_ready_ids(engine: EngineBase, task: Task, set_up: bool = True) -> list[int]:
    """A single submission, outside a manager. Returns the ids that the engine took."""
    statuses = Observer(engine).statuses(task, task.task_ids())
    outbox = Outbox(patience_s=None)
    for batch in announce(engine, task, [n for n, status in statuses.items() if status.state in TO_SUBMIT], set_up):
        outbox.add(batch)
    taken: list[int] = []
    try:
        while sent := list(outbox.send(more_to_come=False)):
            for _, task_ids, error in sent:
                if error is not None:
                    raise error
                taken += task_ids
    finally:
        outbox.withdraw_all("the engine deferred it")
    return taken
