"""Finds and prints jobs, walks the graph, and reads what jobs have left."""

import contextlib
import fnmatch
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from sisyphus.base import filesystem
from sisyphus.base.errors import BadValue, UserError
from sisyphus.base.notices import printable, silenced
from sisyphus.base.parameters import one_or_many
from sisyphus.engine import process_engine
from sisyphus.graph import OutputTarget, graph, walk
from sisyphus.identity.path_search import find_paths
from sisyphus.job import Job
from sisyphus.job_path import AbstractPath, Variable
from sisyphus.model.job_setup import argument_text
from sisyphus.store.job_folder import folder_of
from sisyphus.store.job_records import JobRecords
from sisyphus.views import job_logs
from sisyphus.views.search import Names, jobs_matching
from sisyphus.views.snapshot import BY_URGENCY, Overview, aliases, with_descendants
from sisyphus.views.states import StateReader, creators_of, path_state
from sisyphus.views.trainings import cut_short_at, cut_short_text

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
            if isinstance(value, str):
                with contextlib.suppress(ValueError):
                    yield name, float(value)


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


_Vertex = Job | AbstractPath


def find_job(pattern: str) -> list[Job]:
    """Prints and returns the jobs that have `pattern` in their folder, an alias or their display name."""
    jobs = graph.find(pattern, mode="job")
    print("Jobs found:" if jobs else f"No job matches {pattern!r}.")
    for index, job in enumerate(jobs):
        print(f"{index}: {job}")
    return jobs


def find_path(pattern: str) -> list[AbstractPath]:
    """The inputs of jobs that have `pattern` in their path."""
    return graph.find(pattern, mode="path")


def job_info(job: Job) -> None:
    """Prints a job's id, arguments, inputs, outputs and folders."""
    print(f"Job id: {job.job_id()}\nArguments:")
    with silenced():
        for name, value in job._sis_kwargs.items():
            print(f"  {name} : {argument_text(value)}")
    attributes = {
        path: name for name, value in vars(job).items() if not name.startswith("_sis_") for path in find_paths(value)
    }
    print("Inputs:")
    for path in sorted(job._sis_inputs):
        creator = "" if path.creator is None else f"{path.creator.job_id()} "
        print(f"  {attributes.get(path, '-')} : {creator}{path.path}")
    print("Outputs:")
    for path in sorted(job._sis_outputs.values()):
        print(f"  {attributes.get(path, '-')} : {path.path}")
    print(f"Job dir: {job._sis_path(abspath=True)}\nWork dir: {job.work_path()}")


def print_graph(targets: Any = None, required_inputs: Any = None) -> None:
    """Prints the tree of inputs behind jobs or paths, by default behind all outputs, with each job's state.

    With `required_inputs`, only the branches that lead to one of those paths or jobs are shown.
    """
    roots = _nodes(sorted(graph.targets, key=lambda target: target.name) if targets is None else targets)
    wanted = None if required_inputs is None else _leading_to(_nodes(required_inputs), roots)
    expanded: set[Job] = set()
    for root in roots:
        if wanted is None or root in wanted:
            print("\n".join(_tree(root, wanted, expanded)), end="\n\n")


def _nodes(given: Any) -> list[_Vertex]:
    nodes: list[_Vertex] = []
    for one in one_or_many(list(given.values()) if isinstance(given, dict) else given):
        if not isinstance(one, OutputTarget | Job | AbstractPath):
            raise BadValue(f"{one!r} is not a part of the graph. Give jobs, paths or targets.")
        nodes += one.required_full_list if isinstance(one, OutputTarget) else [one]
    return nodes


def _job_of(node: _Vertex) -> Job | None:
    return node if isinstance(node, Job) else node.creator


def _leading_to(required: Iterable[_Vertex], roots: list[_Vertex]) -> set[_Vertex]:
    ends = set(required)
    jobs = list(walk(graph, filter(None, map(_job_of, roots))))
    users = with_descendants((job for job in jobs if job in ends or ends & job._sis_inputs), jobs)
    nodes = [*roots, *(path for job in users for path in job._sis_inputs)]
    return ends | {node for node in nodes if _job_of(node) in users}


def _tree(root: _Vertex, wanted: set[_Vertex] | None, expanded: set[Job]) -> Iterator[str]:
    """A job's inputs are shown once, because shared ones would make the tree grow exponentially."""
    stack, reader = [(root, "", "")], StateReader(None)
    while stack:
        node, branch, indent = stack.pop()
        job = _job_of(node)
        name = node._sis_path() if isinstance(node, Job) else node.rel_path()
        if job is not None and not reader.is_finished(job):
            reader.update(job)
        state = reader.state(job) if job is not None else path_state(node)  # type: ignore[arg-type]
        if job is not None and reader.is_finished(job) and (remark := cut_short_text(cut_short_at(job))):
            state += f", {remark}"
        inputs = [] if job is None else [path for path in sorted(job._sis_inputs) if wanted is None or path in wanted]
        yield f"{branch}{name} {state}" + (" ..." if inputs and job in expanded else "")
        if job is not None and job not in expanded:
            expanded.add(job)
            stack += [(path, f"{indent}'- ", f"{indent}   ") for path in inputs[-1:]]
            stack += [(path, f"{indent}|- ", f"{indent}|  ") for path in reversed(inputs[:-1])]
