"""Finds and prints jobs."""

from collections.abc import Iterable, Iterator
from typing import Any

from sisyphus.base.errors import BadValue
from sisyphus.base.notices import silenced
from sisyphus.global_constants import STATE_INACCESSIBLE, STATE_WAITING
from sisyphus.graph import OutputTarget, graph, walk
from sisyphus.identity.path_search import find_paths
from sisyphus.job import Job
from sisyphus.job_path import AbstractPath
from sisyphus.model.job_parts import folder_of
from sisyphus.model.job_setup import argument_text
from sisyphus.ui.console.parameters import one_or_many
from sisyphus.views.descendants import with_descendants
from sisyphus.views.states import job_state, path_state

_Node = Job | AbstractPath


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
    attributes = {path: name for name, value in vars(job).items() if name[:5] != "_sis_" for path in find_paths(value)}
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


def _nodes(given: Any) -> list[_Node]:
    nodes: list[_Node] = []
    for one in one_or_many(list(given.values()) if isinstance(given, dict) else given):
        if not isinstance(one, OutputTarget | Job | AbstractPath):
            raise BadValue(f"{one!r} is not a part of the graph. Give jobs, paths or targets.")
        nodes += one.required_full_list if isinstance(one, OutputTarget) else [one]
    return nodes


def _job_of(node: _Node) -> Job | None:
    return node if isinstance(node, Job) else node.creator


def _leading_to(required: Iterable[_Node], roots: list[_Node]) -> set[_Node]:
    ends = set(required)
    jobs = list(walk(graph, filter(None, map(_job_of, roots))))
    users = with_descendants((job for job in jobs if job in ends or ends & job._sis_inputs), jobs)
    nodes = [*roots, *(path for job in users for path in job._sis_inputs)]
    return ends | {node for node in nodes if _job_of(node) in users}


def _state(job: Job) -> str:
    try:
        return job_state(job, None)
    except PermissionError as error:  # its own folder is closed to us, or that of an input
        return STATE_INACCESSIBLE if f"{error.filename}/".startswith(f"{folder_of(job).path}/") else STATE_WAITING


def _tree(root: _Node, wanted: set[_Node] | None, expanded: set[Job]) -> Iterator[str]:
    """A job's inputs are shown once, because shared ones would make the tree grow exponentially."""
    stack = [(root, "", "")]
    while stack:
        node, branch, indent = stack.pop()
        job = _job_of(node)
        name = node._sis_path() if isinstance(node, Job) else node.rel_path()
        state = _state(job) if job is not None else path_state(node)  # type: ignore[arg-type]
        inputs = [] if job is None else [path for path in sorted(job._sis_inputs) if wanted is None or path in wanted]
        yield f"{branch}{name} {state}" + " ..." * (bool(inputs) and job in expanded)
        if job is not None and job not in expanded:
            expanded.add(job)
            stack += [(path, f"{indent}'- ", f"{indent}   ") for path in inputs[-1:]]
            stack += [(path, f"{indent}|- ", f"{indent}|  ") for path in reversed(inputs[:-1])]
