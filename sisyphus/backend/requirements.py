"""From what a recipe asks for, through the user's hooks, to what is submitted."""

import copy
import json
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from sisyphus import global_settings as gs
from sisyphus.backend import Backend, containers, interpreters
from sisyphus.backend.adapter import backend_of
from sisyphus.backend.values import CAPABILITIES, Placement, Refused, Request, Resources, Submission
from sisyphus.base import notices, settings_files, units
from sisyphus.base.errors import BadValue, UserError
from sisyphus.base.versioned_json import plain
from sisyphus.engine import EngineBase, class_name_of, last_used, route, with_engine_key
from sisyphus.model import environment
from sisyphus.store import faulty_hosts
from sisyphus.store.job_folder import folder_of
from sisyphus.store.literals import SUBMISSION_NOTES
from sisyphus.store.records import Rqmt
from sisyphus.store.task_files import History
from sisyphus.task import Task, files_of, id_count, job_of, needs_of, origin_of, policy_of, rqmt_hook_of, typed_rqmt


class CannotPlace(UserError):
    """The backend cannot say here and now whether it takes a task, as when its cluster is out of reach."""


class Planned(NamedTuple):
    """What is to be submitted for one task id, and where."""

    key: str | None  # the engine's name in a selector
    backend: Backend
    asked: Rqmt
    raised: Rqmt
    placement: Placement

    @property
    def resources(self) -> Resources:
        return self.placement.resources

    @property
    def workers(self) -> int:
        return (self.placement.nodes or self.resources.nodes) + self.resources.spare_nodes

    def submission(self, task: Task, task_ids: Sequence[int], call: list[str]) -> Submission:
        argv = containers.worker_call(with_engine_key(call, self.key), task, self.resources)
        logs = os.path.relpath(folder_of(job_of(task)).engine_logs, gs.BASE_DIR)
        return Submission(
            name=task.task_name(),
            task_name=task.name(),
            task_ids=task_ids,
            argv=argv,
            log_folder=logs,
            resources=self.resources,
            cluster=self.placement.cluster,
            warning_s=_warning_s(task),
            mounts=containers.worker_mounts(task, self.resources),
        )


def plan_submission(selector: EngineBase, task: Task, task_id: int, history: History) -> Planned:
    """The engine that the recipe names gives the defaults. The one that the hooks name gets the task."""
    named = route(selector, typed_rqmt(task))[1]
    asked, raised, final = requirements(selector, task, task_id, history, update=True)
    if type(named).get_rqmt is not EngineBase.get_rqmt:
        final = named.get_rqmt(task, task_id)
    try:
        key, engine = route(selector, final)
        backend = backend_of(engine)
        has_gateway = bool(getattr(engine, "gateway", None))
        resources = Resources(interpreters.checked(containers.checked(final, has_gateway), task, has_gateway))
        _check_passed_variables(task, class_name_of(engine), backend)
        if policy_of(task).recovery is not None and (faulty := faulty_hosts.current()):
            resources = Resources(resources, avoid=faulty)
        if resources.is_elastic and "min_nodes" in backend.capabilities:  # to any other it may be a site's own key
            resources |= {"min_nodes": max(resources.min_nodes, _smallest_size(task, task_id))}
        _check_capabilities(class_name_of(engine), backend.capabilities, resources, needs_of(task))
        planned = Planned(key, backend, asked, raised, backend.place(_request(task, resources, asked, history.started)))
        if planned.workers > 1:
            units.port_range(gs.MASTER_PORT_RANGE)
        return planned
    except (Refused, BadValue) as refusal:
        raise UserError(f"{origin_of(task)}: task {task.name()!r} is refused: {refusal}") from None
    except UserError as error:
        raise CannotPlace(str(error)) from None


def _check_passed_variables(task: Task, engine_name: str, backend: Backend) -> None:
    for name in sorted(job_of(task)._sis_environment.passed):
        if backend.carries_environment and name not in os.environ:
            raise Refused(f"it passes on {name}, which is not set. Export it, and start the manager again.")
        if not backend.carries_environment and not settings_files.sets_variable(name):
            message = (
                f"{engine_name} cannot carry {name} to a task without writing it down, so the task fails unless "
                f"its host has that variable. {environment.remedy_for_unset(name)}"
            )
            notices.warn(f"uncarried {name} {engine_name}", message, where="")


def _smallest_size(task: Task, task_id: int) -> int:
    sizes = files_of(task, task_id).usable_among(policy_of(task).sizes)
    if not sizes:
        raise Refused("it has min_nodes in its rqmt, but only a TrainingJob can shrink and grow. Remove that.")
    return sizes[0]


def why_refused(engine: EngineBase, task: Task, rqmt: Mapping[str, Any]) -> str | None:
    """For a job that tries out what to ask for. `engine` is no selector, and no hook runs."""
    resources = Resources(rqmt)
    try:
        backend_of(engine).place(_request(task, resources, resources, has_started=False))
    except Refused as refusal:
        return str(refusal)
    return None


def _request(task: Task, resources: Resources, asked: Mapping[str, Any], has_started: bool) -> Request:
    return Request(
        resources,
        own=task.rqmt(),
        asked=asked,
        has_started=has_started,
        is_resumable=task.resumeable(),
        warning_s=_warning_s(task),
        id_count=id_count(task),
        images=containers.scheduler_images(resources),
        passed_variables=sorted(job_of(task)._sis_environment.passed),
        needs=sorted(needs_of(task)),
        job=str(job_of(task)),
        task_name=task.name(),
        origin=origin_of(task),
    )


def _warning_s(task: Task) -> float | None:
    rules = policy_of(task).recovery
    return None if rules is None else rules.warning


def _check_capabilities(
    engine_name: str, offered: Collection[str], resources: Resources, needs: Collection[str]
) -> None:
    """`needs` is what the task insists on. An engine may pass over other requirements that it does not know."""
    counted = {
        "nodes": resources.nodes > 1,
        "spare_nodes": resources.spare_nodes > 0,
        "multi_node_slots": resources.multi_node_slots > 1,
        "container_image": bool(containers.scheduler_images(resources)),
    }
    for name, ability in CAPABILITIES.items():
        if name not in offered and (counted.get(name) or name in needs):
            need = f"{name}={value}" if (value := resources.get(name)) else name
            raise Refused(
                f"it needs {need}, but {engine_name} cannot {ability}. Send it to an engine that can, or do without."
            )


# The user's hooks, which take and return dicts


class Requirements(NamedTuple):
    asked: Rqmt  # the engine's defaults, overlaid by the task
    raised: Rqmt  # after what earlier attempts ran out of
    final: Rqmt  # after check_engine_limits


def requirements(engine: EngineBase, task: Task, task_id: int, history: History, update: bool) -> Requirements:
    defaults = route(engine, typed_rqmt(task))[1].get_default_rqmt(task)
    asked = units.normalised(copy.deepcopy({**defaults, **task.rqmt()}))
    _check_recordable(task, asked)
    raised = _after_history(engine, task, task_id, history, asked, update) if history.submissions else asked
    final = gs.check_engine_limits(copy.deepcopy(raised), task)
    if not isinstance(final, dict):
        raise BadValue(f"check_engine_limits returned {final!r}. End it with: return current_rqmt")
    return Requirements(asked, raised, units.normalised(final))


def _check_recordable(task: Task, rqmt: Rqmt) -> None:
    for key, value in rqmt.items():
        try:
            plain(value)
        except RecursionError:
            raise UserError(
                f"{origin_of(task)}: rqmt[{key!r}] contains itself, or is nested too deeply. Give a plain value."
            ) from None


def _after_history(engine: EngineBase, task: Task, task_id: int, history: History, asked: Rqmt, update: bool) -> Rqmt:
    """Keys that the user has not touched keep their raised values. An edit wins, and is not raised."""
    intent = history.last_intent
    if intent is not None:
        asked_before, last = intent.asked, intent.raised
    else:
        asked_before, last = history.submissions[0], history.submissions[-1]
    edited = {key: value for key, value in asked.items() if not _same(value, asked_before.get(key))}
    kept = {key: value for key, value in last.items() if key not in SUBMISSION_NOTES}
    rqmt = {key: kept[key] if key in kept and not _same(value, kept[key]) else value for key, value in asked.items()}
    if intent is not None:
        rqmt |= {key: value for key, value in kept.items() if key not in asked_before}  # added by the update hook
    rqmt |= edited
    usage = _last_usage(engine, task, task_id, history) if update else {}
    if usage:
        hook = rqmt_hook_of(task)
        rqmt = units.normalised(hook(last_rqmt=copy.deepcopy(rqmt), last_usage=usage))
        # Without an intent, a value may differ from the first submission only because check_engine_limits changed it.
        rqmt |= {key: value for key, value in edited.items() if intent is not None or _covers(value, last.get(key))}
    return rqmt


def _covers(value: Any, last: Any) -> bool:
    return not (isinstance(value, int | float) and isinstance(last, int | float)) or value > last


def _same(value: Any, stored: Any) -> bool:
    """Stored values have been through JSON or repr."""
    return bool(value == stored) or json.dumps(value, default=str) == json.dumps(stored, default=str)


def _stopped_as_planned_after_progress(history: History) -> bool:
    verdicts = [
        attempt.verdict for attempt in history.attempts if attempt.verdict and attempt.verdict.outcome.cause.ran
    ]
    steps = [None, *(verdict.checkpoint for verdict in verdicts)]
    return bool(verdicts) and verdicts[-1].outcome.planned and steps[-1] not in (None, steps[-2])


def _last_usage(engine: EngineBase, task: Task, task_id: int, history: History) -> dict[str, Any]:
    verdict = history.last.verdict if history.last is not None else None
    if verdict is not None and not verdict.outcome.cause.ran:
        return {}  # the usage file is older, and its lesson is already in the last request
    if _stopped_as_planned_after_progress(history):
        return {}
    engine_info = last_used(engine, task, history).get_task_termination_info(task, task_id, history.submissions[-1])
    return files_of(task, task_id).usage() | (engine_info or {})
