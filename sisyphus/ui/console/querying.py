"""Finds jobs, walks the graph, and reads what jobs have left."""

import contextlib
import fnmatch
import itertools
from collections.abc import Iterator
from typing import Any

from sisyphus.base.errors import BadValue, UserError
from sisyphus.engine import process_engine
from sisyphus.graph import graph, walk
from sisyphus.job import Job
from sisyphus.job_path import AbstractPath, Variable
from sisyphus.model.job_parts import folder_of
from sisyphus.store import filesystem
from sisyphus.store.job_records import JobRecords
from sisyphus.ui.console.parameters import one_or_many
from sisyphus.ui.terminal.text import printable
from sisyphus.views import job_logs
from sisyphus.views.naming import Names, aliases
from sisyphus.views.overview import Overview, creators_of
from sisyphus.views.search import jobs_matching
from sisyphus.views.status import BY_URGENCY

Subject = Job | AbstractPath | str


def _look() -> Overview:
    engine = process_engine()
    engine.reset_cache()
    return Overview(graph, engine)


def get_job(name: Subject) -> Job:
    """The job with this id, unique part of an id, alias or output name; or the one that makes this path."""
    if isinstance(name, str):
        return Names(_look()).job(name)
    job = name.creator if isinstance(name, AbstractPath) else name
    if not isinstance(job, Job):
        raise BadValue(f"{name!r} is neither a job nor the output of one. Look for one with tk.find_jobs().")
    return job


def find_jobs(
    pattern: str | None = None, /, *, cls: Any = None, alias: str | None = None, state: Any = None, **arguments: Any
) -> list[Job]:
    """The jobs that meet every condition, each after its inputs.

    `pattern` and `alias` are shell patterns. `cls` is a class or its name, and `state` a state; both may be lists.
    Other keywords name arguments at any depth, or options such as --learning-rate, with a value or a lambda to test it.
    """
    states = [] if state is None else one_or_many(state)
    if unknown := [one for one in states if one not in BY_URGENCY]:
        raise BadValue(f"There is no state {unknown[0]!r}. Give one of: {', '.join(BY_URGENCY)}.")
    overview = _look()
    jobs = overview.jobs if pattern is None else jobs_matching(overview, Names(overview), pattern)
    if cls is not None:
        kinds = set(one_or_many(cls))
        jobs = [job for job in jobs if any(base in kinds or base.__name__ in kinds for base in type(job).__mro__)]
    if alias is not None:
        jobs = [job for job in jobs if fnmatch.filter([*aliases(job), *(job.get_aliases() or ())], alias)]
    for name, wanted in arguments.items():
        jobs = [job for job in jobs if any(_fits(value, wanted) for key, value in _named_values(job) if key == name)]
    return [job for job in jobs if not states or overview.state(job) in states]


def _named_values(job: Job) -> Iterator[tuple[Any, Any]]:
    stack: list[Any] = [{**job._sis_kwargs, **job._sis_dropped_kwargs}]
    seen = {}  # holding them keeps their ids unique
    while stack:
        value = stack.pop()
        if id(value) in seen or isinstance(value, Job | AbstractPath) or callable(value):
            continue
        seen[id(value)] = value
        if isinstance(value, list | tuple | set | frozenset):
            yield from _options(list(value))
            stack += value
        else:
            named = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            yield from named.items()
            stack += named.values()


def _options(words: list[Any]) -> Iterator[tuple[str, Any]]:
    """Of a command line: --batch-size=8 and "--batch-size", 8 both give batch_size, as text and as a number."""
    for word, following in itertools.pairwise([*words, None]):
        if isinstance(word, str) and word.startswith("--"):
            name, equals, text = word[2:].partition("=")
            name, value = name.replace("-", "_"), text if equals else following
            yield name, value
            with contextlib.suppress(ValueError):
                yield from [(name, float(value))] if isinstance(value, str) else ()


def _fits(value: Any, wanted: Any) -> bool:
    if value is wanted:
        return True
    with contextlib.suppress(TypeError, ValueError):  # another job may use the name for a value of another type
        return bool(wanted(value) if getattr(wanted, "__name__", "") == "<lambda>" else value == wanted)
    return False


def inputs_of(job: Subject, recursive: bool = False) -> list[Job]:
    """The jobs that make this job's inputs; with `recursive`, also theirs."""
    start = get_job(job)
    if recursive:
        return sorted(one for one in walk(graph, [start]) if one != start)
    return creators_of(start._sis_inputs)


def users_of(job: Subject, recursive: bool = False) -> list[Job]:
    """The jobs that take an output of this job, or this very path; with `recursive`, also their users."""
    overview = _look()
    if isinstance(job, AbstractPath):
        users = [one for one in overview.jobs if job in one._sis_inputs]
    else:
        users = overview.users(get_job(job))
    return overview.reachable(users, overview.users) if recursive else users


class _Log(str):
    """The console shows it as lines."""

    def __repr__(self) -> str:
        return printable(self)


def read_log(
    job: Subject,
    lines: int | None = 50,
    task_name: str | None = None,
    task_id: int | None = None,
    rank: int | None = None,
) -> str:
    """The last `lines` of the log that `sis logs` would choose, or all for None. It works after clean-up too."""
    found = get_job(job)
    records = JobRecords(folder_of(found).path)
    try:
        log = job_logs.choose(records, task_name, task_id, rank)
    except job_logs.NoSuchLog as error:
        raise UserError(f"{found._sis_id()} {error}.") from None
    return _Log(
        "\n".join(job_logs.lines(job_logs.read(records, log)) if lines is None else job_logs.tail(records, log, lines))
    )


def variables(job: Subject) -> dict[str, Any]:
    """The values of the job's output variables that are set."""
    outputs = (path for path in get_job(job)._sis_outputs.values() if isinstance(path, Variable))
    return {path.path: path.get() for path in outputs if filesystem.exists(path.get_path()) and path.is_set()}
