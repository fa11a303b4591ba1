"""Makes an index of the loaded graph. restoring.py is its inverse."""

import contextlib
import functools
import json
import logging
import math
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.base import masking
from sisyphus.base.errors import is_local_source, source_line
from sisyphus.base.versioned_json import plain
from sisyphus.engine import EngineBase
from sisyphus.graph import OutputPath, OutputReport, OutputTarget, graph, subfolder_of
from sisyphus.index.dependencies import circumstances
from sisyphus.index.index_file import Index, encode, line_of
from sisyphus.index.recorder import Recorder
from sisyphus.index.rehearsal import NoAnswer, Rehearsal
from sisyphus.index.restoring import Answers, ClassRecord, JobRecord, KindRecord, PathRecord
from sisyphus.job import Job
from sisyphus.job_path import AbstractPath, Path, Variable, availability_hook
from sisyphus.model.job_progress import bound_tasks
from sisyphus.model.traits import EarlyPath, Traits, is_training, traits_of
from sisyphus.provenance.staleness import code_of
from sisyphus.store.argument_records import without_secrets
from sisyphus.task import Task
from sisyphus.views.outline import is_plain, overrides
from sisyphus.views.plan import chosen_variables
from sisyphus.views.snapshot import Overview
from sisyphus.views.survey import markers

_BYTES_OF_ARGUMENTS = 1 << 18  # recording them all would take as long as the load
_SHORTEST_SECRET = 4  # a shorter value is found in any text
_WORDS_OF_JSON = ("true", "false", "null")  # and these in any index
_METHODS = {name for name, value in vars(Job).items() if callable(value) and not name.startswith("__")} | {"__repr__"}
_METHODS -= {"tasks", "update", "_sis_update_possible", "_sis_id", "get_aliases"}  # what they give is saved
_OF_A_TASK = ("_start", "_resume", "_rqmt", "_parallel", "mini_task", "tries", "continuable", "_origin")


class CannotDescribe(Exception):
    """The text completes "the config"."""


def describe(recorder: Recorder, all_arguments: bool) -> bytes:
    if recorder.obstacle is not None:
        raise CannotDescribe(recorder.obstacle)
    _note_the_clock(recorder)
    describer = _Describer(recorder)
    room = math.inf if all_arguments else _BYTES_OF_ARGUMENTS
    comparable = describer.comparable(room)  # before any tasks() changes a job
    saved, lines = describer.graph()
    saved["comparable"] = dict(zip(comparable, range(len(lines), len(lines) + len(comparable)), strict=True))
    index = Index(recorder.dependencies(), recorder.warnings, saved, [*lines, *comparable.values()])
    if recorder.obstacle is not None:
        raise CannotDescribe(recorder.obstacle)
    data = encode(index)
    if (name := _secret_in(data)) is not None:
        raise CannotDescribe(f"has the value of {name} in a name or a warning")
    return data


def _note_the_clock(recorder: Recorder) -> None:
    """Mostly the config only times itself, so that costs no load."""
    if file := next(filter(is_local_source, recorder.clock_readers), None):
        where, now = source_line(file, recorder.clock_readers[file]), time.strftime("%H:%M")
        text = f"{where} uses the clock. This answer takes the graph from {now}; --reload builds it anew."
        recorder.warnings.append((logging.INFO, text))


def _secret_in(data: bytes) -> str | None:
    """The name of a variable that looks secret, and whose value is in this JSON."""
    return next((name for value, name in _secrets().items() if value in data), None)


@functools.cache
def _secrets() -> dict[bytes, str]:
    variables = (*circumstances().variables.items(), *os.environ.copy().items())
    secret = ((name, value) for name, value in variables if masking.looks_secret(name) or name in masking.passed_names)
    telling = (
        (name, value) for name, value in secret if len(value) >= _SHORTEST_SECRET and value not in _WORDS_OF_JSON
    )
    return {line_of(value)[1:-1]: name for name, value in telling}


class _Describer:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        with recorder.paused():
            _secrets()
        self._rehearsal = Rehearsal(recorder)
        try:
            self._overview = self._rehearsal.answer(lambda: Overview(graph, EngineBase()))
        except NoAnswer as error:
            raise CannotDescribe(f"has a dynamic job that {error}") from None
        if self._overview.gaps:
            raise CannotDescribe("has a dynamic job that fails")
        recorder.warnings += self._rehearsal.warnings()
        self._outline = self._overview.outline
        with recorder.paused():
            self._finished = markers(self._outline)[1] - self._outline.special
        self._classes: dict[tuple[type, tuple[str, ...]], int] = {}
        self._kinds: dict[bytes, int] = {}  # numbered from 1
        self._unusual: dict[int, int] = {}  # the numbers of paths, by their id()
        self._paths: list[tuple[AbstractPath, dict[str, Any]]] = []
        self._usable_environments: set[int] = set()

    def graph(self) -> tuple[dict[str, Any], list[bytes]]:
        outline = self._outline
        lines = [line_of(self._job(number, job)) for number, job in enumerate(outline.jobs)]
        targets = list(map(self._target, self._overview.targets))
        unlike = outline.special.union(outline.files, (n for n, job in enumerate(outline.jobs) if not _is_usual(job)))
        kind_of = [self._kind(number, job) for number, job in enumerate(outline.jobs)]
        classes = [
            ClassRecord(kind.__name__, list(own), _trains(kind), list(code_of(kind))) for kind, own in self._classes
        ]
        columns = {name: getattr(outline, name) for name in ("ids", "sources", "files", "folders", "aliases")}
        return columns | {
            "special": sorted(outline.special),
            "trainings": sorted(outline.trainings),
            "unlike": sorted(unlike),
            "kind_of": kind_of,
            "kinds": list(map(json.loads, self._kinds)),
            "classes": classes,
            "paths": [record for _, record in self._paths],
            "targets": targets,
        }, lines

    def _answers(self, **hooks: Callable[[], Any]) -> Answers:
        answers = {}
        for name, hook in hooks.items():
            with contextlib.suppress(NoAnswer):
                answers[name] = self._rehearsal.answer(hook)
        return answers

    # Jobs

    def _job(self, number: int, job: Job) -> tuple[Any, ...]:
        inputs, aliases = list(map(self._path, job._sis_inputs)), sorted(map(str, job.get_aliases() or ()))
        has_scripts = number in self._outline.files or type(traits_of(job)).scripts is not Traits.scripts
        scripts, vis_name = traits_of(job).scripts() if has_scripts else [], job._sis_vis_name
        tags = sorted(job._sis_tags) if gs.JOB_USE_TAGS_IN_PATH else []
        hidden = dict(job._sis_hidden_state)
        record = JobRecord(job._sis_origin, inputs, aliases, str(vis_name) if vis_name else None, tags, hidden, scripts)
        return record if any(record[2:]) else record[:2]

    def _kind(self, number: int, job: Job) -> int:
        own = _overridden(type(job))
        if not _METHODS.isdisjoint(vars(job)):
            own = tuple(sorted({*own, *_METHODS.intersection(vars(job))}))
        traits, answers = traits_of(job), Answers()
        if type(traits).chosen is Traits.chosen:
            answers["chosen"] = None
        else:
            answers |= self._answers(chosen=lambda: self._numbers_of(traits.chosen()))
        if type(traits).why_unwritten is Traits.why_unwritten:
            answers["why_unwritten"] = None
        if "_sis_finished" in own:
            answers |= self._answers(_sis_finished=lambda: bool(job._sis_finished()))
        if number not in self._finished:  # if it is cleared, the config is loaded once
            answers |= self._tasks(job)
        class_number = self._classes.setdefault((type(job), own), len(self._classes))
        passed = sorted(job._sis_environment.passed)
        record = KindRecord(class_number, sorted(job._sis_alias_prefixes), bool(job._sis_hold_job), passed, answers)
        return self._kinds.setdefault(line_of(record), len(self._kinds) + 1)

    def _numbers_of(self, jobs: list[Job] | None) -> list[int] | None:
        return None if jobs is None else [self._outline.numbers[job._sis_id()] for job in jobs]

    def _tasks(self, job: Job) -> Answers:
        try:
            tasks = self._rehearsal.answer(lambda: job._sis_task_cache or bound_tasks(job))
        except NoAnswer:
            return {}
        if None in (records := list(map(_task_record, tasks))):
            return {}
        answers = {"tasks": [records, self._rehearsal.notices]}
        is_ordinary = type(traits_of(job)) is Traits and id(job._sis_environment) in self._usable_environments
        if is_ordinary and (job._sis_worker_wrapper or gs.worker_wrapper).__code__.co_filename == gs.__file__:
            return answers | {"submission": None}
        return answers | self._answers(submission=lambda: self._try_submission(job, tasks))

    def _try_submission(self, job: Job, tasks: list[Task]) -> None:
        """The job's own part of it. Commands and variables may hold secrets, so none is kept."""
        for task in tasks:
            task.get_worker_call()
        chosen_variables(job, {})
        self._usable_environments.add(id(job._sis_environment))
        traits_of(job).program()
        traits_of(job).groups()

    def comparable(self, room: float) -> dict[int, bytes]:
        """What `sis table` shows of a job. First of those that are likely to be compared."""
        outline, lines = self._outline, {}
        numbers = sorted(range(len(outline.ids)), key=lambda n: (n not in outline.trainings, n not in outline.aliases))
        for number in numbers:
            if room <= 0:
                break
            with contextlib.suppress(NoAnswer):
                line = line_of(self._rehearsal.answer(functools.partial(_comparable, outline.jobs[number])))
                room -= len(line)
                if _secret_in(line) is None:
                    lines[number] = line
        return lines

    # Paths and targets

    def _path(self, path: AbstractPath) -> PathRecord:
        creator = None if path.creator is None else self._outline.numbers[path.creator._sis_id()]
        job = None if creator is None else self._outline.jobs[creator]
        if type(path) in (Path, Variable) and path.creator is job and is_plain(path):
            return [creator, path.path]
        if job and path.creator and overrides(path.creator, "path_available") != overrides(job, "path_available"):
            raise CannotDescribe(f"has a stand-in for {job} that releases outputs by other rules")
        if id(path) not in self._unusual:
            self._unusual[id(path)] = len(self._paths)
            self._paths.append((path, record := {"creator": creator, "path": path.path}))
            record |= self._unusual_path(path)
        return self._unusual[id(path)]

    def _unusual_path(self, path: AbstractPath) -> dict[str, Any]:
        record: dict[str, Any] = {"has_hook": availability_hook(path) is not None}
        answers = {} if is_plain(path) else self._answers(available=lambda: bool(path.available()))
        if isinstance(path, EarlyPath):
            record |= {"kind": "early", "horizon": path.horizon, "accepts_failure": path.accepts_failure}
            if path.creator is not None and not self._answers(finished=path.creator._sis_finished):  # the path asks it
                raise CannotDescribe(f"cannot tell whether {path.creator} is finished")
            answers |= self._answers(
                why_missing=path.why_missing, versions=path.versions, outlasts_reopening=path.outlasts_reopening
            )
            answers["gathered"] = list(map(self._path, path.gathered()))
        else:
            record["kind"] = "other" if type(path).available is AbstractPath.available else "own test"
        return record | {"answers": answers | self._answers(get_path=path.get_path, rel_path=path.rel_path)}

    def _target(self, target: OutputTarget) -> list[Any]:
        name, paths = os.fspath(target.name), list(map(self._path, target.required_full_list))
        if not isinstance(target, OutputPath):
            return ["report" if isinstance(target, OutputReport) else "other", name, paths]
        if target.required_full_list != [target._sis_path]:
            raise CannotDescribe(f"has the output {name}, which is more than a path")
        return ["output", name, paths, subfolder_of(target)]


@functools.cache
def _overridden(kind: type[Job]) -> tuple[str, ...]:
    return tuple(sorted(name for name in _METHODS if getattr(getattr(kind, name), "__module__", "") != Job.__module__))


def _trains(kind: type[Job]) -> bool:
    return is_training(object.__new__(kind))


def _is_usual(job: Job) -> bool:
    """Whether nothing but its class can make it stale."""
    has_own_scripts = type(traits_of(job)).scripts is not Traits.scripts
    takes_a_training = any(path.creator is not None and is_training(path.creator) for path in job._sis_inputs)
    return not (has_own_scripts or takes_a_training or job._sis_hidden_state)


def _task_record(task: Task) -> dict[str, Any] | None:
    """None for one that would not come back as it is."""
    state = vars(task)
    record = {name: state[name] for name in _OF_A_TASK}
    if type(task) is not Task or not all(map(_is_json, record.values())) or _may_hold_a_secret(state["_rqmt"]):
        return None
    others = {"_needs": list(state.get("_needs", ())), "_own_policy": plain(state.get("_own_policy"))}
    return record | others | {"_update_rqmt": state["_update_rqmt"] is not None}


def _is_json(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    return all(map(_is_json, value)) if type(value) is list else type(value) in (str, int, float, bool, type(None))


def _may_hold_a_secret(rqmt: dict[str, Any]) -> bool:
    words = [word for key, value in rqmt.items() if not isinstance(value, int | float) for word in _words(key, value)]
    return bool(words) and (masking.masked_command(words) != words or _secret_in(line_of(words)) is not None)


def _words(key: str, value: Any) -> Iterator[str]:
    """As on a command line."""
    if isinstance(value, dict):
        yield from (word for item in value.items() for word in _words(*item))
    else:
        yield f"--{key}"
        yield from " ".join(map(str, value if isinstance(value, list) else [value])).split()


def _comparable(job: Job) -> dict[str, Any]:
    traits = traits_of(job)
    arguments = {name: without_secrets(tree, name) for name, tree in traits.arguments().items()}
    variables = traits.result_variables()
    if any(type(one) is not Variable or one.pickle for one in variables):  # reading it may need the user's classes
        return {"arguments": arguments}
    return {"arguments": arguments, "variables": [one.path for one in variables]}
