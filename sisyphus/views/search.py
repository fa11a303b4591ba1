"""From what a user types to jobs, and from a job to what a user can type."""

import ast
import contextlib
import fnmatch
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from typing import NamedTuple

from sisyphus import global_settings as gs
from sisyphus.base import settings_files
from sisyphus.base.errors import UserError
from sisyphus.base.settings_files import work_dir_path
from sisyphus.graph import OutputPath
from sisyphus.job import Job
from sisyphus.manager.liveness import stand_in
from sisyphus.store import work_directory
from sisyphus.store.job_folder import folder_of
from sisyphus.views.outline import forms_of
from sisyphus.views.snapshot import Entry, Overview, aliases, is_output, output_name
from sisyphus.views.states import creators_of

_MOST_LISTED = 10
_MOST_LINKS_FOLLOWED = 40
_ONLY_IN_A_REGEX = re.compile(r"[|^$+({\\]|\.\*")
_HASH = re.compile(r"\.[0-9A-Za-z]{12}$")


class UnknownJob(UserError):
    """The name fits no job, or several."""


class Names:
    """A job is named by its id, a unique part of it, an alias, an output, or a path that leads into its folder."""

    def __init__(self, overview: Overview) -> None:
        self._overview = overview
        self._outline = outline = overview.outline
        self._last_parts = [job_id.rpartition("/")[2] for job_id in outline.ids]
        self._last_part_counts = Counter(self._last_parts)
        self._linked: defaultdict[str, set[int]] = defaultdict(set)  # the jobs' numbers, by alias or output
        self._outputs: defaultdict[str, list[str]] = defaultdict(list)
        self._outside_outputs: dict[str, str] = {}
        for number, forms in outline.aliases.items():
            self._add(number, gs.ALIAS_DIR, forms)
        for target in filter(is_output, overview.targets):
            creators = creators_of(target.required_full_list)
            for job in creators:
                self._add(outline.numbers[job._sis_id()], gs.OUTPUT_DIR, forms_of(job, os.fspath(target.name)))
                if isinstance(target, OutputPath):
                    self._outputs[job._sis_id()].append(output_name(target))
            if not creators and target.required_full_list:
                self._outside_outputs[output_name(target)] = target.required_full_list[0].get_path()

    def _add(self, number: int, folder: str, forms: Iterable[str]) -> None:
        for form in forms:
            self._linked[form].add(number)
            self._linked[f"{folder}/{form}"].add(number)

    def _exactly(self, name: str) -> list[Job]:
        numbers = {*self._linked.get(name, ()), self._outline.numbers.get(name, -1)} - {-1}
        if name in self._last_part_counts:
            numbers.update(number for number, part in enumerate(self._last_parts) if part == name)
        return [self._outline.jobs[number] for number in sorted(numbers)]

    def is_known(self, name: str) -> bool:
        """Whether it is a whole id, an alias or an output."""
        return name in self._linked or name in self._outline.numbers or name in self._last_part_counts

    def outputs(self, job: Job) -> list[str]:
        return sorted(set(self._outputs.get(job._sis_id(), ())))

    def short(self, job: Job) -> str:
        """The most telling name that leads back to this job."""
        if (number := self._outline.numbers.get(job._sis_id())) is None:
            return job._sis_id()
        names = [*aliases(job), self._last_parts[number]]
        return next((name for name in names if self._leads_only_to(name, number)), job._sis_id())

    def short_by_id(self, job_id: str) -> str:
        """What is no job's id stays as it is."""
        number = self._outline.numbers.get(job_id)
        return job_id if number is None else self.short(self._outline.jobs[number])

    def _leads_only_to(self, name: str, number: int) -> bool:
        others = {*self._linked.get(name, ()), self._outline.numbers.get(name, number)} - {number}
        is_shared = self._last_part_counts[name] > (self._last_parts[number] == name)
        return not (name.startswith("-") or others or is_shared)

    def job(self, name: str, also_on_disk: bool = False) -> Job:
        """`also_on_disk` admits a folder that the config does not build. It gives a job that has only an id."""
        found = self._exactly(name) or self._exactly(name.rstrip("/"))
        on_disk = None if found else job_on_disk(name)
        if on_disk is not None:
            found = _in_folder_of(self._overview, on_disk)
        elif not found and name in self._outside_outputs:
            raise UnknownJob(f"No job makes the output {name}: it is the file {self._outside_outputs[name]}.")
        elif not found and name:
            found = [self._outline.jobs[number] for number, job_id in enumerate(self._outline.ids) if name in job_id]
        if len(found) == 1:
            return found[0]
        if found:
            raise UnknownJob(f"{name!r} fits {len(found)} jobs. Name one of them:\n{self._listed(found)}")
        if on_disk is None and (link := _former_link(name)) is not None:
            return self.job(link, also_on_disk)
        on_disk = on_disk or self._former_job(name)
        if on_disk is not None and also_on_disk:
            return on_disk
        if on_disk is not None and work_directory.is_launched_run(folder_of(on_disk).path):
            raise UnknownJob(
                f"{name} was started by `sis launch`, so it is in no config. "
                "`sis logs` and `sis stop` take it, and launching it again continues it."
            )
        if on_disk is not None:
            raise UnknownJob(f"{on_disk._sis_id()} has a folder, but this config does not build it. Name its config.")
        if (elsewhere := _leads_elsewhere(name)) is not None:
            raise UnknownJob(
                f"{name} leads to {elsewhere}, which is not in this setup's work directory. Links do that after a "
                "setup was copied. Name the job's config, or its folder here."
            )
        subject = "No job or config" if name.endswith(".py") else "No job"
        raise UnknownJob(f"{subject} is named {name!r}. {self._near_matches(name)}")

    def _former_job(self, name: str) -> Job | None:
        """Looks beside the config's own jobs, where those of its earlier versions lie."""
        parents = {os.path.dirname(folder_of(job).path) for job in self._overview.jobs} if name else ()
        folders: list[str] = []
        for parent in parents:
            with contextlib.suppress(PermissionError):
                folders += work_directory.job_folders(parent, enter=lambda _: False)
        jobs = [job for job in map(stand_in, folders) if name in job._sis_id() and ".cleared." not in job._sis_id()]
        if len(jobs) > 1:
            listed = self._listed(jobs)
            raise UnknownJob(f"{name!r} fits no job of this config, and {len(jobs)} others. Name one:\n{listed}")
        return jobs[0] if jobs else None

    def _near_matches(self, name: str) -> str:
        import difflib

        words: defaultdict[str, list[int]] = defaultdict(list)
        linked = (
            one for one in self._linked.items() if not one[0].startswith((f"{gs.ALIAS_DIR}/", f"{gs.OUTPUT_DIR}/"))
        )
        own = (
            (known, {n})
            for n, pair in enumerate(zip(self._outline.ids, self._last_parts, strict=True))
            for known in pair
        )
        for known, numbers in (*own, *linked):
            words[known.rpartition("/")[2].partition(".")[0].lower()] += sorted(numbers)
            words[known.lower()] += sorted(numbers)
        close = [word for word in words if name.lower() in word]
        close = sorted(close, key=len) or difflib.get_close_matches(name.lower(), words, n=_MOST_LISTED, cutoff=0.7)
        jobs = {number: self._outline.jobs[number] for word in close for number in words[word]}
        if not jobs or not name:
            return "`sis find REGEX` searches ids, aliases and outputs. The config is the last argument."
        return f"Near matches:\n{self._listed(jobs.values())}"

    def _listed(self, jobs: Iterable[Job]) -> str:
        jobs, lines = list(jobs), []
        for job in jobs[:_MOST_LISTED]:
            names = [*(f"alias {alias}" for alias in aliases(job)), *(f"output {one}" for one in self.outputs(job))]
            lines.append(f"  {job._sis_id()}" + (f" ({', '.join(names[:3])})" if names else ""))
        if len(jobs) > _MOST_LISTED:
            lines.append(f"  and {len(jobs) - _MOST_LISTED} more")
        return "\n".join(lines)


def job_on_disk(name: str) -> Job | None:
    """The job whose whole id this is, or into whose folder this path leads. It needs no config."""
    work = os.path.normpath(work_dir_path())
    tops = (work, os.path.realpath(work))
    is_path = "/" in name or os.path.islink(os.path.join(gs.BASE_DIR, name))
    for start in (work, gs.BASE_DIR) if is_path else ():
        path = PurePath(os.path.normpath(os.path.join(start, name)))
        # One link at a time, because a job's folder may itself be a link to elsewhere.
        for _ in range(_MOST_LINKS_FOLLOWED):
            way = [*reversed(path.parents), path]
            if inside := next(filter(None, (_job_on_the_way(way, top) for top in tops)), None):
                return stand_in(os.path.join(work, inside))
            if (link := next(filter(os.path.islink, way), None)) is None:
                break
            path = PurePath(os.path.normpath(link.parent / os.readlink(link) / path.relative_to(link)))
    return None


def jobs_at(overview: Overview, path: str) -> list[Job]:
    """The config's job into whose folder this path leads, if there is one."""
    on_disk = job_on_disk(path)
    return [] if on_disk is None else _in_folder_of(overview, on_disk)


def _in_folder_of(overview: Overview, on_disk: Job) -> list[Job]:
    return [job for job in overview.jobs if job._sis_path() == on_disk._sis_path()]


def place_to_load(path: str) -> str:
    """For tk.load_job, which unpickles any file that it is given."""
    job = None if os.path.basename(path).startswith(gs.JOB_SAVE) else job_on_disk(os.path.abspath(path))
    return path if job is None else folder_of(job).path


def _job_on_the_way(way: list[PurePath], top: str) -> PurePath | None:
    """Relative to `top`. What lies behind a link in a job's input/ is not that job's."""
    below = (step for step in way if step.parent.is_relative_to(top))
    folder = next((step for step in below if work_directory.is_job_folder(str(step))), None)
    if folder is None or any(step.parent == folder / gs.JOB_INPUT and os.path.islink(step) for step in way):
        return None
    return folder.relative_to(top)


def _leads_elsewhere(name: str) -> str | None:
    links = (os.path.join(top, name) for top in ("", gs.ALIAS_DIR, gs.OUTPUT_DIR))
    targets = (os.path.realpath(link) for link in links if os.path.islink(link))
    own = os.path.join(os.path.realpath(work_dir_path()), "")
    return next((one for one in targets if not one.startswith(own) and work_directory.leads_into_a_job(one)), None)


def _former_link(name: str) -> str | None:
    """An alias or an output that the config no longer has."""
    links = (os.path.join(top, name) for top in (gs.ALIAS_DIR, gs.OUTPUT_DIR))
    return next(filter(job_on_disk, links), None)


class ConfigFunction(NamedTuple):
    name: str  # as `sis manager` takes it
    file: str
    line: int


def compiled(regex: str) -> re.Pattern[str]:
    try:
        return re.compile(regex)
    except re.error as error:
        raise UserError(f"{regex!r} is not a regular expression: {error}. Write .* for any text.") from None


def jobs_named(overview: Overview, names: Names, fits: Callable[[str], object]) -> list[Job]:
    entries = overview.entries.values()
    return [one.job for one in entries if any(map(fits, [*_names_of(one), *names.outputs(one.job)]))]


def jobs_matching(overview: Overview, names: Names, pattern: str) -> list[Job]:
    """As a shell pattern that covers a whole name; else as a path; else as a regular expression."""
    jobs = _jobs_covered(overview, names, pattern) or jobs_at(overview, pattern)
    try:
        return jobs or jobs_named(overview, names, re.compile(pattern).search)
    except re.error:
        return []


def jobs_to_steer(overview: Overview, names: Names, pattern: str) -> list[Job]:
    """Like `jobs_matching`, but a mistyped name or shell pattern is no regular expression: x* would match every job."""
    jobs = _jobs_covered(overview, names, pattern)
    if jobs or not _ONLY_IN_A_REGEX.search(pattern):
        return jobs
    try:
        regex = re.compile(pattern)
    except re.error:
        return []
    # Nor must a few letters that happen to be in a hash select a job.
    return jobs_named(overview, names, lambda name: regex.search(_HASH.sub("", name)) or _spells_a_hash(regex, name))


def _spells_a_hash(regex: re.Pattern[str], name: str) -> bool:
    found = _HASH.search(name)
    return found is not None and found[0][1:] in regex.pattern and regex.search(name) is not None


def _jobs_covered(overview: Overview, names: Names, pattern: str) -> list[Job]:
    jobs = jobs_named(overview, names, lambda name: fnmatch.fnmatchcase(name, pattern))
    return jobs or [job for job in overview.jobs if fnmatch.filter(_paths_of(job, names), pattern)]


def _paths_of(job: Job, names: Names) -> list[str]:
    links = [f"{gs.ALIAS_DIR}/{alias}" for alias in aliases(job)]
    return [job._sis_path(), *links, *(f"{gs.OUTPUT_DIR}/{output}" for output in names.outputs(job))]


def config_functions(named: Iterable[str]) -> Iterator[ConfigFunction]:
    """In the default config, the config package and the named files. They are parsed, and not run."""
    files = [gs.CONFIG_FILE_DEFAULT, *(name for name in named if name.endswith(".py"))]
    roots = dict.fromkeys(map(os.path.abspath, files), os.getcwd())
    for root in (os.getcwd(), *settings_files.folders_for(gs.CONFIG_PREFIX)):
        roots |= dict.fromkeys(_python_files(os.path.join(root, gs.CONFIG_PREFIX)), root)
    for file, root in sorted(roots.items()):
        module = os.path.relpath(file, root).removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        for function in _functions_in(file):
            yield ConfigFunction(f"{module}.{function.name}", os.path.relpath(file), function.lineno)


def _python_files(top: str) -> Iterator[str]:
    seen = set()
    for folder, below, files in os.walk(top, followlinks=True):
        is_new = os.path.realpath(folder) not in seen
        seen.add(os.path.realpath(folder))
        below[:] = sorted(name for name in below if name.isidentifier() and is_new)
        yield from (f"{folder}/{name}" for name in files if name.endswith(".py") and is_new)


def _functions_in(file: str) -> list[ast.FunctionDef | ast.AsyncFunctionDef]:
    try:
        with open(file, "rb") as source:
            body = ast.parse(source.read()).body
    except (OSError, SyntaxError, ValueError):
        return []
    functions = [node for node in body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    return [function for function in functions if not function.name.startswith("_")]


def _names_of(entry: Entry) -> list[str]:
    return [entry.id, entry.kind, *entry.names]
