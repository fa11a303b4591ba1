"""From what a recipe asks for to what is submitted, and what only some engines can do."""

from __future__ import annotations

import copy
import json
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, NamedTuple

from sisyphus import global_settings as gs
from sisyphus.backend import containers
from sisyphus.base import units
from sisyphus.base.errors import BadValue, UserError
from sisyphus.store.literals import SUBMISSION_NOTES
from sisyphus.store.records import Rqmt, plain
from sisyphus.store.task_files import History
from sisyphus.task import files_of, origin_of, rqmt_hook_of, typed_rqmt

if TYPE_CHECKING:
    from sisyphus.engine import EngineBase
    from sisyphus.task import Task


class Requirements(NamedTuple):
    asked: Rqmt  # the engine's defaults, overlaid by the task
    raised: Rqmt  # after what earlier attempts ran out of
    final: Rqmt  # after check_engine_limits


def requirements(engine: EngineBase, task: Task, task_id: int, history: History, update: bool) -> Requirements:
    defaults = engine._sis_route(typed_rqmt(task))[1].get_default_rqmt(task)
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
    last_used = engine._sis_last_used(task, history)
    engine_info = last_used.get_task_termination_info(task, task_id, history.submissions[-1])
    return files_of(task, task_id).usage() | (engine_info or {})


# Each completes "the engine cannot ...".
CAPABILITIES = {
    "nodes": "run a task on several nodes",
    "spare_nodes": "keep spare nodes waiting",
    "multi_node_slots": "give a task the scheduler's slots on several hosts",
    "srun": "start ranks with srun",
    "nodelist": "keep a task to named hosts",
    "exclude": "keep a task off named hosts",
    "begin": "hold a task back until a time",
    "deadline": "give up a task that cannot end by a time",
    "requeue": "queue a task again while no manager runs",
    "chain": "queue a chain of dependent jobs",
    "container_image": "start an image in the form of Slurm's --container-image",
}


def objection(engine_name: str, offered: Collection[str], rqmt: Rqmt, needs: Collection[str]) -> str | None:
    """`needs` is what the task insists on. An engine may pass over other requirements that it does not know."""
    counted = {
        "nodes": units.node_count(rqmt) > 1,
        "spare_nodes": units.spare_count(rqmt) > 0,
        "multi_node_slots": int(rqmt.get("multi_node_slots") or 1) > 1,
        "container_image": any(map(containers.needs_slurm, containers.images_in(rqmt))),
    }
    for name, ability in CAPABILITIES.items():
        if name not in offered and (counted.get(name) or name in needs):
            need = f"{name}={rqmt[name]}" if rqmt.get(name) else name
            return f"it needs {need}, but {engine_name} cannot {ability}. Send it to an engine that can, or do without."
    return None
