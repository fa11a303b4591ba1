"""Makes a backend of any EngineBase, so that the core talks to nothing else."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from sisyphus import global_settings as gs
from sisyphus.backend import Backend, NodeEnvironment
from sisyphus.backend.handles import TaskHandle, handle_of
from sisyphus.backend.values import Answer, Handle, Placement, QueueState, Request, Submission
from sisyphus.base import notices
from sisyphus.base.errors import UserError
from sisyphus.engine import BackendEngine, EngineBase, kind_of, last_used, members, own_backend, passing_through
from sisyphus.store.records import Claim
from sisyphus.store.task_files import History, TaskFiles
from sisyphus.task import Task

_LISTING_LAG_S = 5
_LISTED = (gs.STATE_QUEUE, gs.STATE_RUNNING, gs.STATE_QUEUE_ERROR)

_adapters: dict[int, "Adapter"] = {}  # by the id of the engine, which each keeps alive


class NamedReceipt(NamedTuple):
    """An EngineBase chooses its name in the submit log."""

    engine_name: str
    receipt: Any


class Adapter(Backend):
    """Submits and polls through the original's methods. If the engine has a backend, that does all the rest."""

    capabilities = frozenset({"multi_node_slots"})  # which a site's own engine may well know
    cancel_signal = None

    def __init__(self, engine: EngineBase) -> None:
        self.kind = kind_of(engine)
        self._engine = engine
        self._own = own_backend(engine)
        if self._own is not None:
            rest = (name for name in vars(Backend) if not name.startswith("_") and name not in ("submit", "poll"))
            vars(self).update({name: getattr(self._own, name) for name in rest})

    def place(self, request: Request) -> Placement:
        if (slots := request.resources.multi_node_slots) > 1:
            message = (
                f"task {request.task_name!r} has multi_node_slots={slots}, but on {self.kind} only one worker runs "
                "it, and any others leave. Let the task start its processes on the other hosts itself, "
                "or derive the engine from SlurmEngine, which runs one worker on each."
            )
            notices.warn("one worker", message, request.origin)
        return Placement(request.resources)

    def submit(self, submission: Submission) -> NamedReceipt:
        call = list(submission.argv), submission.log_folder, dict(submission.resources)
        with passing_through(submission):
            answer = self._engine.submit_call(*call, submission.name, submission.task_name, list(submission.task_ids))
        return NamedReceipt(*(answer or (self.kind, None)))

    def poll(self, handle: Handle) -> Answer:
        own = Answer(QueueState.CANNOT_TELL) if self._own is None else self._own.poll(handle)
        task = handle.task if isinstance(handle, TaskHandle) else None
        if handle.allocation is not None or task is None:  # the original's method knows only tasks
            return own
        if self._own is None and handle.missing_s is not None:
            if handle.missing_s < _LISTING_LAG_S:
                return Answer(QueueState.NO_ANSWER)
            self._engine.reset_cache()
        with passing_through(dataclasses.replace(handle, missing_s=None)):
            state = self._engine.task_state(task, handle.task_id)
        if state in _LISTED:
            return Answer(QueueState(state), own.reason if own.is_listed else "")
        if self._own is not None and not own.is_listed:
            return own
        if self._own is None and handle.colleague is not None:  # one written for the original lists its caller's jobs
            why = f"it was submitted by {handle.colleague}, whose jobs {self.kind} may not list"
            return Answer(QueueState.CANNOT_TELL, why)
        return Answer(QueueState.UNLISTED)

    def cancel(self, handles: Sequence[Handle]) -> None:
        raise UserError(f"{self.kind} cannot cancel tasks. Cancel {handles[0].name} with the scheduler's own command.")


def backend_of(engine: EngineBase) -> Backend:
    """Of an engine that is no selector."""
    own = own_backend(engine)
    if own is not None and not (_overrides(engine, "submit_call") or _overrides(engine, "task_state")):
        return own
    if id(engine) not in _adapters:
        _adapters[id(engine)] = Adapter(engine)
    return _adapters[id(engine)]


def _overrides(engine: EngineBase, method: str) -> bool:
    return getattr(getattr(engine, method), "__func__", None) is not getattr(BackendEngine, method)


def backends_of(engine: EngineBase) -> list[Backend]:
    """Each once, however many names a selector has for it."""
    return [backend_of(member) for member in {id(member): member for member in members(engine).values()}.values()]


def locate(
    engine: EngineBase, task: Task, files: TaskFiles, history: History, claim: Claim | None = None
) -> tuple[Backend, TaskHandle]:
    """Whom to ask about a task id, and how."""
    backend = backend_of(last_used(engine, task, history))
    return backend, handle_of(backend.kind, task, files, history, claim)


def active_node() -> NodeEnvironment:
    """In a worker."""
    return backend_of(gs.active_engine).node()
