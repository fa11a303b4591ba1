"""Finds the training that a new one could go on from, and says how."""

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from sisyphus import global_settings as gs
from sisyphus.base.masking import looks_secret
from sisyphus.checkpoints import finding
from sisyphus.global_constants import STATE_PAUSED
from sisyphus.job import Job, created_jobs
from sisyphus.manager.liveness import stand_in
from sisyphus.model.traits import is_training
from sisyphus.store.argument_records import ABSENT, value_of
from sisyphus.views.comparison import Change, Comparer, JobArguments, siblings, words_of
from sisyphus.views.search import Names
from sisyphus.views.snapshot import Overview
from sisyphus.views.states import passing_over_denial
from sisyphus.views.trainings import attempts_at_training

_MOST_COMPARED = 100
_OPTION = re.compile(r"args\[(\D.*)\]")
_LENGTH = re.compile(r"((max|num|n|total|train|training)_)*(steps?|epochs?|iters?|iterations|updates)")
_OF_THE_OPTIMIZER = re.compile(
    r"(^|_)(lr|learning_rate|wd|weight_decay|momentum|betas?\d?|eps|epsilon|warmup|sched\w*|optim\w*)($|_)"
)
_ONLY_THE_MODEL = 'init_roles=["model"]'


class Continuation(NamedTuple):
    """The fields are keys of `sis plan --json`."""

    job: str
    name: str
    other: str
    other_name: str
    argument: str
    before: str
    after: str
    checkpoint: str
    step: int
    advice: str


def continuations(
    overview: Overview, names: Names, jobs: Iterable[Job], command: Callable[..., str]
) -> Iterator[Continuation]:
    """`command` makes a command line of the words after `sis`."""
    comparer = Comparer()
    candidates: dict[type, dict[str, finding.Checkpoint]] = {}
    for job in jobs:
        if not (is_training(job) and "init_from" in job._sis_kwargs):
            continue
        with passing_over_denial(job._sis_id()):
            if overview.is_finished(job) or overview.is_closed(job) or job._sis_setup():
                continue
            if type(job) not in candidates:
                candidates[type(job)] = dict(_with_checkpoints(job))
            for other, checkpoint in candidates[type(job)].items():
                if (change := _only_change(comparer, job, other)) is not None:
                    yield _continuation(overview, names, job, change, other, checkpoint, command)
                    break


def _with_checkpoints(job: Job) -> Iterator[tuple[str, finding.Checkpoint]]:
    """First those that the config no longer builds, then the latest."""
    for other in sorted(siblings(job)[:_MOST_COMPARED], key=lambda other: other in created_jobs):
        with passing_over_denial(other):
            folder = JobArguments(other).folder.path
            intents = [one.intent for one in attempts_at_training(stand_in(folder)) if one.intent]
            layout = intents[-1].policy.checkpoints if intents else None
            if layout is not None and (checkpoint := finding.newest_whole(folder, layout)) is not None:
                yield other, checkpoint


def _only_change(comparer: Comparer, job: Job, other: str) -> Change | None:
    """Another seed, or another start, is meant to be a run of its own."""
    changes = [one for one in comparer.changes(job._sis_id(), other) if one.hashed]
    changes = [one for one in changes if (one.before, one.after) != (ABSENT, "None")]  # a parameter of a later release
    if len(changes) != 1 or changes[0].argument is None:
        return None
    words = words_of(" ".join([*changes[0].through, changes[0].argument]))
    if looks_secret(changes[0].argument.rstrip('"]')):  # the advice would show its values
        return None
    return None if words[0] in ("init_from", "init_roles") or words[-1].endswith("seed") else changes[0]


def _continuation(
    overview: Overview,
    names: Names,
    job: Job,
    change: Change,
    other: str,
    checkpoint: finding.Checkpoint,
    command: Callable[..., str],
) -> Continuation:
    old, short_id = created_jobs.get(other), other.rpartition("/")[2]
    is_built = old is not None and old in overview
    is_finished = JobArguments(other).folder.is_finished()
    path = os.path.relpath(checkpoint.path, gs.BASE_DIR)
    route = " > ".join([*change.through, change.argument or ""])
    if (longer := _longer_run(route, change)) is not None:
        advice = f"To train that one further in place, go back to its arguments and put {longer} after them."
        if is_finished:
            advice += f" Then: {command('retry', '--reopen', short_id)}"
    else:
        # last_checkpoint would have an unfinished one run to its end first.
        of_the_job = "old.last_checkpoint" if is_finished else f"old.checkpoint({checkpoint.step})"
        source = of_the_job if is_built else json.dumps(path)
        advice = f"To go on from that one, add init_from={source}"
        if _OF_THE_OPTIMIZER.search("_".join(words_of(route))):
            advice += f", {_ONLY_THE_MODEL}. Without init_roles, the restored optimizer would keep the old value."
        else:
            advice += f". If the optimizer or its scheduler holds that value, add {_ONLY_THE_MODEL} too."
        if old is not None and is_built and overview.status(old).state == STATE_PAUSED:
            advice += f" That one is paused, and would then train to its end. To avoid that, give {json.dumps(path)}."
    other_name = names.short(old) if old is not None and is_built else short_id
    before, after = change.before or "", change.after or ""
    return Continuation(
        job._sis_id(), names.short(job), other, other_name, route, before, after, path, checkpoint.step, advice
    )


def _longer_run(route: str, change: Change) -> str | None:
    """The old value has to stay, for the id. A parser takes the last value of an option."""
    option = _OPTION.fullmatch(route)
    if option is None or not _LENGTH.fullmatch(words_of(route)[-1]):
        return None
    try:
        before, after = float(value_of(change.before)), float(value_of(change.after))
    except (TypeError, ValueError):
        return None
    if not before < after < math.inf:
        return None
    value = value_of(change.after)
    is_flag = option[1].startswith("-")
    return f'Unhashed("{option[1]}", {value})' if is_flag else f'Unhashed("{option[1]}={value}")'
