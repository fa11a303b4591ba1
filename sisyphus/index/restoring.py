"""Turns an index into jobs, paths and tasks that the views take like any other.

They have no code of the user's. Whatever was not saved of them raises NeedsConfig, so none gives a wrong answer.
"""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, overload

from sisyphus.base import notices
from sisyphus.base.errors import is_our_source
from sisyphus.graph import OutputPath, OutputReport, OutputTarget, SISGraph
from sisyphus.index.index_file import Index
from sisyphus.job import Job
from sisyphus.job_path import AbstractPath, Path, Variable
from sisyphus.model.environment import EnvironmentModifier
from sisyphus.model.traits import EarlyPath, Traits, traits_of
from sisyphus.provenance.staleness import ClassCode
from sisyphus.store.records import Policy
from sisyphus.task import Task
from sisyphus.views.outline import NeedsConfig, Outline, Restored

Answers = dict[str, Any]  # by the name of the hook. One that gave none is absent
PathRecord = int | list[Any]  # its number among the unusual ones, or else its creator's number and its name


class ClassRecord(NamedTuple):
    name: str
    overridden: list[str]  # the methods of Job that it has its own version of
    is_training: bool
    code: list[Any]  # a ClassCode


class KindRecord(NamedTuple):
    """What many jobs have in common."""

    class_number: int
    prefixes: list[str]  # of its aliases
    is_held: bool
    passed: list[str]  # the names of variables
    answers: Answers


class JobRecord(NamedTuple):
    origin: str
    inputs: list[PathRecord]
    aliases: Sequence[str] = ()
    vis_name: str | None = None
    tags: Sequence[str] = ()
    hidden_state: dict[str, Any] | None = None
    scripts: Sequence[str] = ()


def restore(index: Index) -> tuple[SISGraph, Outline]:
    saved, jobs = index.graph, _Jobs(index)
    files, folders, aliases = ({int(n): v for n, v in saved[name].items()} for name in ("files", "folders", "aliases"))
    special, trainings, likeness = set(saved["special"]), set(saved["trainings"]), list(saved["kind_of"])
    for number in saved["unlike"]:
        likeness[number] = 0
    outline = Outline(jobs, saved["ids"], saved["sources"], files, special, trainings, folders, aliases, likeness)
    return _Graph([_TARGETS[kind](jobs, *rest) for kind, *rest in saved["targets"]]), outline


def _lacking(what: str) -> Callable[..., NoReturn]:
    def lack(*_: Any, **__: Any) -> NoReturn:
        raise NeedsConfig(what)

    return lack


def _answer(answers: Answers, hook: str, subject: object) -> Any:
    if hook not in answers:
        raise NeedsConfig(f"{hook} of {subject}")
    return answers[hook]


class _Jobs(Sequence[Job]):
    """Each is made when it is first asked for."""

    def __init__(self, index: Index) -> None:
        self.saved, self.lines = index.graph, index.jobs
        self._made: dict[int, Job] = {}
        self._kind = functools.cache(lambda number: KindRecord(*self.saved["kinds"][number - 1]))
        self._class = functools.cache(lambda number: _class_for(ClassRecord(*self.saved["classes"][number])))
        self._unusual = functools.cache(lambda number: _unusual_path(self, **self.saved["paths"][number]))

    def __len__(self) -> int:
        return len(self.saved["ids"])

    @overload
    def __getitem__(self, number: int) -> Job: ...
    @overload
    def __getitem__(self, number: slice) -> NoReturn: ...
    def __getitem__(self, number: Any) -> Job:
        if number not in self._made:
            kind = self._kind(self.saved["kind_of"][number])
            job = self._made[number] = object.__new__(self._class(kind.class_number))
            job._sis_id_cache, job._sis_alias_prefixes = self.saved["ids"][number], set(kind.prefixes)
            job._sis_hold_job, job._all, job._number, job._kind = kind.is_held, self, number, kind
        return self._made[number]

    def path(self, record: PathRecord) -> AbstractPath:
        if isinstance(record, int):
            return self._unusual(record)
        path = object.__new__(Path)
        path.__setstate__({"creator": None if record[0] is None else self[record[0]], "path": record[1]})
        return path


# Jobs


class _Job(Restored, Job):
    _all: _Jobs
    _number: int
    _kind: KindRecord

    @functools.cached_property
    def _record(self) -> JobRecord:
        return JobRecord(*json.loads(self._all.lines[self._number]))

    @functools.cached_property
    def _comparable(self) -> dict[str, Any]:
        """What `sis table` shows."""
        if (line := self._all.saved["comparable"].get(str(self._number))) is None:
            raise NeedsConfig(f"the arguments of {self._sis_id()}")
        return dict(json.loads(self._all.lines[line]))

    def __getattr__(self, name: str) -> Any:
        raise NeedsConfig(f"{name} of {self._sis_id()}")


def _tasks(job: _Job) -> list[Task]:
    records, warnings = _answer(job._kind.answers, "tasks", job._sis_id())
    for warning in warnings:
        notices.warn(*warning)
    return [_Task(job, record) for record in records]


def _environment(job: _Job) -> EnvironmentModifier:
    """Without values, which may be secret."""
    environment = EnvironmentModifier(False, set(), {})
    vars(environment)["passed"] = frozenset(job._kind.passed)
    return environment


def _wrapper(job: _Job) -> Callable[..., Any]:
    """A reading command asks only whether a submission can be made. That was tried, and the command was not saved."""
    _answer(job._kind.answers, "submission", job._sis_id())
    return lambda job, task_name, call: call


_ATTRIBUTES: dict[str, Callable[[_Job], Any]] = {
    "_sis_inputs": lambda job: set(map(job._all.path, job._record.inputs)),
    "_sis_origin": lambda job: job._record.origin,
    "_sis_aliases": lambda job: set(job._record.aliases) or None,
    "_sis_vis_name": lambda job: job._record.vis_name,
    "_sis_tags": lambda job: job._record.tags,
    "_sis_hidden_state": lambda job: job._record.hidden_state or {},
    "_sis_task_cache": _tasks,
    "_sis_environment": _environment,
    "_sis_worker_wrapper": _wrapper,
}
_AS_IN_ANY_JOB = ("_sis_id_cache", "_sis_hold_job", "_sis_is_finished", "_sis_is_set_up")
_ANSWERED: dict[str, Callable[..., Any]] = {
    "_sis_finished": lambda job: _answer(job._kind.answers, "_sis_finished", job._sis_id()),
    "path_available": lambda job, path: _answer(getattr(path, "answers", {}), "available", path.rel_path()),
}


class _Attribute:
    """Hides a default of Job. It is worked out once."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, job: _Job, owner: type) -> Any:
        if self._name not in _ATTRIBUTES:
            return job.__getattr__(self._name)
        value = vars(job)[self._name] = _ATTRIBUTES[self._name](job)
        return value


_DEFAULTS = {name for name, value in vars(Job).items() if name.startswith("_sis_") and not hasattr(value, "__get__")}
for _name in _DEFAULTS.union(_ATTRIBUTES).difference(_AS_IN_ANY_JOB):
    setattr(_Job, _name, _Attribute(_name))


class _Training(_Job):
    pass


def _class_for(record: ClassRecord) -> type[_Job]:
    own = {name: _ANSWERED.get(name) or _lacking(f"{record.name}.{name}()") for name in (*record.overridden, "tasks")}
    base = _Training if record.is_training else _Job
    return type(record.name, (base,), own | {"_sis_code": ClassCode(*record.code)})


class _Traits(Traits):
    job: _Job

    def scripts(self) -> list[str]:
        return list(self.job._record.scripts)

    def arguments(self) -> dict[str, Any]:
        return dict(self.job._comparable["arguments"])

    def result_variables(self) -> list[Variable]:
        names = _answer(self.job._comparable, "variables", self.job._sis_id())
        return [Variable(name, self.job) for name in names]

    def chosen(self) -> list[Job] | None:
        numbers = _answer(self.job._kind.answers, "chosen", self.job._sis_id())
        return None if numbers is None else [self.job._all[number] for number in numbers]

    def why_unwritten(self, output: str) -> str | None:
        return _answer(self.job._kind.answers, "why_unwritten", self.job._sis_id())  # type: ignore[no-any-return]

    # As with the wrapper, it is known only that these raise nothing.
    program = Traits.program
    variables = Traits.variables
    accumulation = Traits.accumulation
    groups = Traits.groups


for _name, _value in vars(Traits).items():
    if callable(_value) and not _name.startswith("_") and _name not in vars(_Traits):
        setattr(_Traits, _name, _lacking(f"the trait {_name}"))


class _TrainingTraits(_Traits):
    is_training = True


traits_of.register(_Job, _Traits)
traits_of.register(_Training, _TrainingTraits)


class _Task(Task):
    def __init__(self, job: Job, record: dict[str, Any]) -> None:
        vars(self).update(record, _job=job)
        self._own_policy = record["_own_policy"] and Policy.parse(record["_own_policy"])
        self._update_rqmt = _lacking(f"update_rqmt of {job._sis_id()}") if record["_update_rqmt"] else None

    @property
    def _job(self) -> Job:  # type: ignore[override]
        """The user's settings and engines get tasks, and must not take this job for the real one."""
        if not is_our_source(sys._getframe(1).f_code.co_filename):
            raise NeedsConfig("a job for the settings to look at")
        return vars(self)["_job"]  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        raise NeedsConfig(f"{name} of a task")


# Paths


class _Path(Path):
    """With what its hooks have answered."""

    answers: Answers

    def _answer(self, hook: str) -> Any:
        return _answer(self.answers, hook, self.path)

    def get_path(self) -> str:
        return str(self._answer("get_path"))

    def rel_path(self) -> str:
        return str(self._answer("rel_path"))


class _PathWithOwnTest(_Path):
    def available(self, debug_info: Any = None) -> bool:
        return bool(self._answer("available"))


class _EarlyPath(_PathWithOwnTest, EarlyPath):
    jobs: _Jobs

    def gathered(self) -> Sequence[AbstractPath]:
        return list(map(self.jobs.path, self._answer("gathered")))

    def outlasts_reopening(self) -> bool:
        return bool(self._answer("outlasts_reopening"))

    def versions(self) -> dict[str, str | None]:
        return dict(self._answer("versions"))

    def why_missing(self) -> str | None:
        return self._answer("why_missing")  # type: ignore[no-any-return]


def _unusual_path(jobs: _Jobs, kind: str, creator: int | None, has_hook: bool, **state: Any) -> AbstractPath:
    path = object.__new__({"early": _EarlyPath, "own test": _PathWithOwnTest, "other": _Path}[kind])
    hook = (lambda _: path._answer("available")) if has_hook else None
    path.__setstate__(state | {"creator": None if creator is None else jobs[creator], "_available": hook, "jobs": jobs})
    return path


# Targets


class _Target(OutputTarget):
    def __init__(self, jobs: _Jobs, name: str, paths: list[PathRecord]) -> None:
        self.name, self.required_full_list = name, list(map(jobs.path, paths))


class _Report(_Target, OutputReport):
    pass


class _Output(_Target, OutputPath):
    def __init__(self, jobs: _Jobs, name: str, paths: list[PathRecord], subfolder: str) -> None:
        super().__init__(jobs, name, paths)
        self._sis_path, self._subfolder = self.required_full_list[0], subfolder


_TARGETS: dict[str, Callable[..., OutputTarget]] = {"output": _Output, "report": _Report, "other": _Target}


class _Graph(SISGraph):
    def __init__(self, targets: list[OutputTarget]) -> None:
        super().__init__()
        self._targets, self._additions = set(targets), targets
