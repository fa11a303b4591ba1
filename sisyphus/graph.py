"""The graph: the targets that configs register, and the jobs behind them."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.base import notices
from sisyphus.base.errors import UserError, UserTypeError, user_line
from sisyphus.hash import short_hash
from sisyphus.identity.object_state import Unhashable
from sisyphus.identity.path_search import PathSearch, find_paths
from sisyphus.job import Job
from sisyphus.job_path import AbstractPath, Path, creators_of
from sisyphus.model.traits import traits_of

__all__ = ["OutputCall", "OutputPath", "OutputReport", "OutputTarget", "SISGraph", "graph"]


class OutputTarget:
    """Something that the manager works towards. It is reached when all paths in `inputs` are available."""

    def __init__(self, name: str, inputs: Any) -> None:
        self.name = name
        self.required_full_list: list[AbstractPath] = sorted(find_paths(inputs))
        self._origin = user_line()

    @property
    def required(self) -> set[AbstractPath]:
        """The paths that are still missing."""
        return {path for path in self.required_full_list if not path.available()}

    def _key(self) -> Any:
        """Targets with equal keys are one."""
        return id(self)

    def _reached(self) -> None:
        """Called by the manager, once."""

    def _completed_paths(self) -> Iterable[AbstractPath]:
        """Called after that. The manager looks at these at once, instead of at its next poll."""
        return ()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"


class OutputPath(OutputTarget):
    """A path that gets a link under output/."""

    def __init__(self, output_path: str, sis_path: AbstractPath) -> None:
        if not isinstance(output_path, str | os.PathLike):
            raise UserTypeError(
                f"The name of an output must be a str, not {output_path!r}. It names a link in output/."
            )
        super().__init__(output_path, sis_path)
        self._sis_path = sis_path
        self._subfolder = gs.ALIAS_AND_OUTPUT_SUBDIR

    def _key(self) -> Any:
        return self.name, self._sis_path


class OutputCall(OutputTarget):
    """A function that is called once the paths among its arguments are available."""

    def __init__(
        self, f: Callable[..., Any], argv: Iterable[Any], kwargs: dict[str, Any], required: Any = None
    ) -> None:
        super().__init__(f"callback {getattr(f, '__name__', f)}", (argv, kwargs) if required is None else required)
        self._call = (f, argv, kwargs)

    def _key(self) -> Any:
        """Like a job, a callback may be registered again and again, as by update(), and runs once."""
        function, args, kwargs = self._call
        try:
            return id(function), short_hash((args, kwargs))
        except (Unhashable, RecursionError):
            return id(self)

    def _reached(self) -> None:
        function, args, kwargs = self._call
        if inspect.iscoroutine(result := function(*args, **kwargs)):
            result.close()
            raise UserError(f"{self._origin}: the {self.name} is async, and so never runs. Define it with a plain def.")


class OutputReport(OutputTarget):
    """A text file under output/ that is rewritten from time to time, whether its values are ready or not."""

    def __init__(
        self,
        output_path: str,
        report_values: Any,
        report_template: str | None = None,
        required: Any = None,
        update_frequency: float = 300,
    ) -> None:
        super().__init__(output_path, report_values if required is None else required)
        self._values = report_values
        self._template = report_template
        self._update_frequency = update_frequency

    def _key(self) -> Any:
        return self.name, tuple(self.required_full_list)

    def update_values(self, report_values: Any) -> None:
        """From now on the report shows these values, and needs the paths in them."""
        registered = self in graph._targets
        if registered:
            graph._by_key.pop(self._key(), None)
        self._values = report_values
        self.required_full_list = sorted(find_paths(report_values))
        if registered:
            graph._additions.append(self)


class SISGraph:
    def __init__(self) -> None:
        self._targets: set[OutputTarget] = set()
        self._additions: list[OutputTarget] = []
        self._by_key: dict[Any, OutputTarget] = {}
        self._outputs_by_link: dict[str, OutputPath] = {}

    @property
    def targets(self) -> set[OutputTarget]:
        return self._targets

    @property
    def targets_dict(self) -> dict[str, OutputTarget]:
        """Of two targets with one name, the first."""
        by_name: dict[str, OutputTarget] = {}
        for target in self._additions:
            if target in self._targets:
                by_name.setdefault(target.name, target)
        return by_name

    @property
    def active_targets(self) -> set[OutputTarget]:
        return {target for target in self._targets if target.required}

    def add_target(self, target: OutputTarget) -> None:
        first = self._by_key.setdefault(target._key(), target)
        if first in self._targets:
            return
        self._targets.add(first)
        self._additions.append(first)
        if isinstance(first, OutputPath):
            self._check_name(first)

    def _check_name(self, output: OutputPath) -> None:
        link = os.path.normpath(name_below_output(output))
        other = self._outputs_by_link.setdefault(link, output)
        if other._sis_path != output._sis_path:
            notices.warn(
                "output name",
                f"the output {link!r} is registered for {output._sis_path.rel_path()}, but {other._origin} "
                f"registered it for {other._sis_path.rel_path()}. Both are computed; only the first is linked. "
                "Give each its own name.",
            )

    def jobs(self, *, update_graph: bool = True) -> list[Job]:
        """All jobs that some target needs. `update_graph` lets dynamic jobs add their inputs first."""
        return list(walk(self, update=update_graph))

    def jobs_sorted(self, *, update_graph: bool = True) -> Iterator[Job]:
        """All jobs, each after its inputs."""
        return inputs_first(sorted(self.jobs(update_graph=update_graph)))

    def update_nodes(self) -> None:
        self.jobs()

    def job_by_id(self, sis_id: str) -> Job | None:
        return next((job for job in walk(self) if job._sis_id() == sis_id), None)

    def find(self, pattern: str, mode: str = "all") -> list[Any]:
        """Jobs by a part of their folder, alias or display name (mode "job"), and input paths ("path")."""
        jobs = sorted(self.jobs())
        found: list[Any] = []
        if mode in ("all", "job"):
            found += [job for job in jobs if any(pattern in name for name in _names(job))]
        if mode in ("all", "path"):
            found += sorted({path for job in jobs for path in job._sis_inputs if pattern in path.get_path()})
        return found

    def for_all_nodes(
        self,
        f: Callable[[Job], Any],
        nodes: Iterable[Job] | None = None,
        bottom_up: bool = False,
        *,
        update_graph: bool = True,
    ) -> set[str]:
        """Calls `f` once per job and returns their ids. Top-down, a false result other than None skips the inputs."""
        if bottom_up:
            jobs = list(inputs_first(walk(self, nodes, update_graph)))
            for job in jobs:
                f(job)
        else:
            jobs = list(walk(self, nodes, update_graph, enter=lambda job: (result := f(job)) is None or bool(result)))
        return {job._sis_id() for job in jobs}

    def get_jobs_by_status(
        self, nodes: Iterable[Job] | None = None, engine: Any = None, skip_finished: bool = False
    ) -> dict[str, set[Any]]:
        from sisyphus.views.states import jobs_by_state

        return jobs_by_state(self, nodes, engine, skip_finished)


def walk(
    graph: SISGraph, roots: Iterable[Job] | None = None, update: bool = True, enter: Callable[[Job], bool] | None = None
) -> Iterator[Job]:
    """Each job once, top-down, including those behind targets that an update() registers meanwhile."""
    seen: set[Job] = set()
    stack = _creators(list(graph._targets)) if roots is None else list(roots)
    known_targets = len(graph._additions)
    while stack:
        job = stack.pop()
        if job in seen:
            continue
        seen.add(job)
        if update and job._sis_update_possible():
            job._sis_runnable()
        if update:
            traits_of(job).grow()
        yield job
        if enter is None or enter(job):
            stack += creators_of(job)
        if roots is None and known_targets < len(graph._additions):
            stack += _creators(graph._additions[known_targets:])
            known_targets = len(graph._additions)


def _creators(targets: list[OutputTarget]) -> list[Job]:
    return [path.creator for target in targets for path in target.required_full_list if path.creator is not None]


def _names(job: Job) -> list[str]:
    return [job._sis_path(), job.get_vis_name() or "", *(job.get_aliases() or ())]


def inputs_first(jobs: Iterable[Job]) -> Iterator[Job]:
    seen = set()
    stack = [(job, False) for job in reversed(list(jobs))]
    while stack:
        job, inputs_done = stack.pop()
        if inputs_done:
            yield job
        elif job not in seen:
            seen.add(job)
            stack.append((job, True))
            stack += [(creator, False) for creator in sorted(creators_of(job), reverse=True)]


graph = SISGraph()


def place(top: str, subfolder: str, name: str, origin: str) -> str:
    """Below `top`, a leading slash and a surplus `..` are dropped. Either comes of joining with an empty prefix."""
    inner = os.path.normpath(os.path.join(subfolder, name))
    if inner.startswith(("/", "..")):
        asked = os.path.join(top, inner)
        inner = os.path.relpath(asked, top)
        if inner.partition("/")[0] == "..":
            inner = os.path.normpath(f"/{subfolder}/{os.fspath(name)}").lstrip("/")
            message = f"{asked!r} lies outside {top}/, so it becomes {os.path.join(top, inner)!r}. Change the name."
            notices.warn("name that leads out", message, origin)
    return os.path.join(top, "" if inner == "." else inner)


# What the core needs of graphs and targets, beyond their public members.


def added_targets(graph: SISGraph) -> Sequence[OutputTarget]:
    """In order. It only grows, so a manager can take up what is new."""
    return graph._additions


def line_of(target: OutputTarget) -> str:
    """The file and line that registered it."""
    return target._origin


def reach(target: OutputTarget) -> None:
    target._reached()


def paths_completed_by(target: OutputTarget) -> Iterable[AbstractPath]:
    return target._completed_paths()


def subfolder_of(output: OutputPath) -> str:
    return output._subfolder


def name_below_output(output: OutputPath) -> str:
    return os.path.join(output._subfolder, output.name)


def is_written_by_function(report: OutputReport) -> bool:
    return report._template is None and callable(report._values)


def update_frequency_of(report: OutputReport) -> float:
    return report._update_frequency


def links_of(output: OutputPath) -> list[str]:
    creator = output._sis_path.creator
    subfolders = [""] if creator is None else sorted(creator._sis_alias_prefixes)
    return [place(gs.OUTPUT_DIR, subfolder, output.name, output._origin) for subfolder in subfolders]


def text_of(report: OutputReport) -> str:
    with notices.silenced():
        if report._template is not None:
            return report._template.format(**report._values)
        if callable(report._values):
            return str(report._values())
        import pprint

        return pprint.pformat(report._values, width=140) + "\n"


def graph_for(obj: Any) -> SISGraph:
    """A graph of its own, whose one target is the paths and jobs in `obj`."""
    search = PathSearch().add([obj])
    ends = [Path(".", job, available=_creator_is_finished) for job in search.jobs]  # a job may have no output
    private = SISGraph()
    private.add_target(OutputTarget("tk.run", [*search.paths, *ends]))
    return private


def _creator_is_finished(path: AbstractPath) -> bool:
    return path.creator is not None and path.creator._sis_finished()
