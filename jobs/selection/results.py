"""What on_checkpoint returns: it builds jobs as checkpoints appear, and collects their results."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
from collections.abc import Callable, Iterable, Mapping
from types import CellType, FunctionType, MappingProxyType, MethodType
from typing import TYPE_CHECKING, Any

from sisyphus import global_settings as gs
from sisyphus.base.errors import UserError, UserTypeError, describe_exception, user_line
from sisyphus.graph import OutputTarget, SISGraph, added_targets, graph
from sisyphus.hash import short_hash
from sisyphus.identity.object_state import Unhashable, is_filled
from sisyphus.job import Job
from sisyphus.job_path import AbstractPath, Path, sort_key
from sisyphus.jobs.selection.checkpoint_path import (
    CheckpointPath,
    holder_name,
    is_same_checkpoint,
    retention_of,
    series_of,
)
from sisyphus.model.traits import EarlyPath
from sisyphus.store.job_folder import folder_of

if TYPE_CHECKING:
    from sisyphus.jobs.selection.checkpointed import CheckpointedJob


class Builder:
    def __init__(self, function: Callable[..., Any], name: str | None) -> None:
        _check(function, name)
        self.origin = user_line()
        self.name = name or getattr(_innermost(function), "__name__", type(function).__name__)
        self.fault = ""  # why it has no digest to build a job's id from
        self._function = _frozen(function)
        self._subfolder = gs.ALIAS_AND_OUTPUT_SUBDIR
        try:
            self._bound: str | None = short_hash(_identity(function))
        except (Unhashable, RecursionError) as error:
            self._bound = None
            self.fault = "" if name else f"a value that {self.name} uses cannot be hashed: {error}"
        self.digest = short_hash(name) if name else self._bound or self.name

    def __call__(self, *arguments: Any) -> Any:
        before, gs.ALIAS_AND_OUTPUT_SUBDIR = gs.ALIAS_AND_OUTPUT_SUBDIR, self._subfolder
        try:
            return self._function(*arguments)
        finally:
            gs.ALIAS_AND_OUTPUT_SUBDIR = before

    def builds_as(self, other: Builder) -> bool:
        ours, theirs = (getattr(_innermost(one._function), "__code__", None) for one in (self, other))
        return ours is theirs and self._bound is not None and self._bound == other._bound


def _check(function: Any, name: Any) -> None:
    form = "on_checkpoint takes a function of a step and a checkpoint, as in: def evaluate(step, checkpoint)."
    if not callable(function) or isinstance(function, type):
        raise UserTypeError(f"{form} It got {function!r}.")
    try:
        with contextlib.suppress(ValueError):  # a built-in has no signature
            inspect.signature(function).bind(0, None)
    except TypeError as error:
        raise UserTypeError(f"{form} This one cannot be called so: {error}.") from None
    if not isinstance(name, str | None):
        raise UserTypeError(f"on_checkpoint got name={name!r}. Give a string.")


def _innermost(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def _identity(function: Any) -> Any:
    """Its name, and the values that it was given or has captured. These enter job ids."""
    if isinstance(function, functools.partial):
        return _identity(function.func), function.args, function.keywords
    if isinstance(function, MethodType):
        return _identity(function.__func__), function.__self__
    if not isinstance(function, FunctionType):
        return function
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    captured = {name: cell.cell_contents for name, cell in cells if is_filled(cell)}
    return function.__module__, function.__qualname__, captured, function.__defaults__, function.__kwdefaults__


def _frozen(function: Any) -> Any:
    """Or each function that a loop defines would see the loop's last values."""
    if isinstance(function, functools.partial):
        return functools.partial(_frozen(function.func), *function.args, **function.keywords)
    if not isinstance(function, FunctionType) or not function.__closure__:
        return function
    cells = tuple(CellType(cell.cell_contents) if is_filled(cell) else cell for cell in function.__closure__)
    twin = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


class _StepTarget(OutputTarget):
    def __init__(self, name: str, result: Any, collection: CheckpointResults) -> None:
        super().__init__(name, result)
        self._collection = collection

    def _completed_paths(self) -> Iterable[AbstractPath]:
        self._collection._unreached.discard(self)
        return () if self._collection._unreached else (self._collection,)


class CheckpointResults(EarlyPath):
    """Available when the training is finished, and with it all that was built for its checkpoints.

    Saved jobs name this class and module. In them it has no creator, and holds the results and checkpoints.
    """

    creator: CheckpointedJob | None
    _saved_versions: Mapping[str, str | None] = MappingProxyType({})

    def __init__(self, training: CheckpointedJob, builder: Builder, twins: list[CheckpointResults]) -> None:
        """`twins` are the training's earlier collections with the same digest."""
        suffix = f".{len(twins)}" if twins else ""
        super().__init__(f"on_checkpoint/{builder.digest}{suffix}", training)
        self.name = builder.name
        self._builder = builder
        self._fault = builder.fault
        if twins and not builder.fault:
            self._fault = f"nothing but its code tells it from the function at {twins[0]._builder.origin}."
        self._results: dict[int, Any] = {}
        self._checkpoints: dict[int, CheckpointPath] = {}
        self._targets: dict[int, OutputTarget] = {}
        self._unreached: set[OutputTarget] = set()
        self._failures: dict[int, Exception] = {}
        self._steps: set[int] = set()  # that the training has had since its last fresh start
        self._has_all_steps = False
        self._handed_over: set[int] = set()
        self._is_holding = False
        self._is_refreshed = False  # since the training finished
        self._graphs = [graph]
        self._own_target = OutputTarget(f"on_checkpoint {self.name}", self)
        graph.add_target(self._own_target)

    def get(self) -> dict[int, Any]:
        """By step, in order: what the function has returned so far, unless that was None."""
        return {step: self._results[step] for step in sorted(self._steps) if self._results.get(step) is not None}

    def checkpoint(self, step: int) -> Path:
        if step not in self._checkpoints:
            raise UserError(f"{self!r} has no step {step!r}. It has: {', '.join(map(str, self.get())) or 'none'}.")
        return self._checkpoints[step]

    def available(self, debug_info: Any = None) -> bool:
        if self.creator is None:
            return True
        self._grow(self.creator)
        if not self._has_all_steps or self._failures:
            return False
        return not any(self._targets[step].required for step in self._steps & self._targets.keys())

    def get_path(self) -> str:
        return self.path if self.creator is None else self.creator._sis_path(gs.JOB_OUTPUT, abspath=True)

    def copy(self) -> Path:
        raise UserError(f"{self!r} is no folder. Give it to SelectBestJob, or to a job that calls its get().")

    def __repr__(self) -> str:
        return f"<Results of {self.name} by checkpoint>"

    def _identity(self) -> tuple[Any, Any]:
        if self._fault:
            raise Unhashable(
                f"the function that {self._builder.origin} gives to on_checkpoint has no identity: {self._fault} "
                'Give it one, as in on_checkpoint(fn, name="dev").'
            )
        return super()._identity()

    def __sis_state__(self) -> dict[str, Any]:
        return {"name": self.name}

    def __deepcopy__(self, memo: dict[int, Any]) -> CheckpointResults:
        return self

    def __getstate__(self) -> dict[str, Any]:
        results = self.get()
        state = {"_results": results, "_steps": set(results), "_checkpoints": {n: self.checkpoint(n) for n in results}}
        return state | {
            "creator": None,
            "path": self.get_path(),
            "name": self.name,
            "_fault": "",
            "_saved_versions": self.versions(),
        }

    def versions(self) -> dict[str, str | None]:
        if self.creator is None:
            return dict(self._saved_versions)
        results = None
        if self._has_all_steps and not self._failures:
            paths = [path for step in self.get() for path in self._targets[step].required_full_list]
            results = short_hash([sort_key(path) for path in paths])
        key = short_hash((self.creator._sis_id(), self.path), 4)  # a job may take several of one name
        what = f"results of {self.name} ({key}), which builds other jobs now"
        return series_of(self.creator._sis_path()) | {what: results}

    # Building

    def _grow(self, training: CheckpointedJob) -> None:
        if self._has_all_steps:
            return
        finished = training._sis_finished()
        self._steps = retention_of(training).kept.ever_whole()
        for step in sorted(self._steps - self._checkpoints.keys()):
            self._build(training, step)
        self._has_all_steps = finished and (self._is_refreshed or not self._is_holding)

    def _build(self, training: CheckpointedJob, step: int) -> None:
        checkpoint = self._checkpoints[step] = CheckpointPath(training, step)
        known = len(added_targets(graph))
        try:
            result = self._builder(step, checkpoint)
            target = _StepTarget(f"{self.name} at step {step}", result, self)
        except Exception as error:
            self._failures[step] = error
            logging.error(
                "%s failed for checkpoint %d of %s:\n%s", self.name, step, training, describe_exception(error)
            )
            return
        registered = added_targets(graph)[known:]
        if not checkpoint.available() and _waits_for(checkpoint, [target, *registered]):
            logging.warning("%s skips checkpoint %d of %s, which was pruned earlier.", self.name, step, training)
            graph.targets.difference_update(registered)
            return
        self._results[step], self._targets[step] = result, target
        self._unreached.add(target)
        for one in self._graphs:
            one.add_target(target)

    # Keeping. Every step is pinned until the jobs that were built for it have pins of their own.

    def _pin_name(self, holder: Job | OutputTarget) -> str:
        return f"{holder_name(holder)} ({self.path})"

    def hold_for(self, holder: Job | OutputTarget, graph: SISGraph) -> None:
        assert self.creator is not None
        if graph not in self._graphs:
            self._graphs.append(graph)
            for target in self._targets.values():
                graph.add_target(target)
        if holder is not self._own_target:
            retention_of(self.creator).pin(self._pin_name(holder))
        elif not folder_of(self.creator).is_finished():
            self._is_holding = True
            retention_of(self.creator).pin(self._pin_name(holder))

    def release_for(self, holder: Job | OutputTarget) -> None:
        assert self.creator is not None
        self._is_holding &= holder is not self._own_target
        retention_of(self.creator).unpin(self._pin_name(holder))

    def secure(self) -> None:
        if self.creator is None or self._has_all_steps:
            return
        retention = retention_of(self.creator)
        if not self.creator._sis_finished():
            for step in retention.kept.ever_whole() - self._checkpoints.keys():
                retention.secure(step)
        elif self._is_holding:
            retention.kept.refresh()  # a cached listing may lack the last ones
            self._is_refreshed = True

    def gathered(self) -> list[AbstractPath]:
        return [path for target in self._targets.copy().values() for path in target.required_full_list]

    def _hand_over(self, training: CheckpointedJob) -> None:
        for step in self._checkpoints.keys() - self._handed_over - self._failures.keys() if self._is_holding else ():
            self._handed_over.add(step)
            retention_of(training).unpin(self._pin_name(self._own_target), step)

    def why_missing(self) -> str | None:
        if not self._failures:
            return None
        return (
            f"{self._builder.origin}: {self.name} failed for checkpoint {min(self._failures)} of {self.creator}. "
            "Fix the cause shown above, then start the manager again."
        )


class Collections:
    """Those of one training."""

    def __init__(self, training: CheckpointedJob) -> None:
        self._training = training
        self._all: list[CheckpointResults] = []

    def get_or_add(self, builder: Builder) -> CheckpointResults:
        twins = [one for one in self._all if one._builder.digest == builder.digest]
        collection = next((one for one in twins if one._builder.builds_as(builder)), None)
        if collection is None:
            self._all.append(collection := CheckpointResults(self._training, builder, twins))
        return collection

    def grow(self) -> None:
        for collection in self._all:
            collection._grow(self._training)
            for error in collection._failures.values():
                raise error  # its jobs are unknown, and must not pass for unused

    def hand_over(self) -> None:
        for collection in self._all:
            collection._hand_over(self._training)

    def pins_were_rewritten(self) -> None:
        for collection in self._all:
            collection._handed_over.clear()


def _waits_for(checkpoint: CheckpointPath, targets: list[OutputTarget]) -> bool:
    stack = [path for target in targets for path in target.required_full_list]
    seen: set[Job | None] = {None, checkpoint.creator}
    while stack:
        path = stack.pop()
        if is_same_checkpoint(path, checkpoint):
            return True
        if path.creator not in seen and path.creator is not None and not path.creator._sis_finished():
            stack += path.creator._sis_inputs
        seen.add(path.creator)
    return False
