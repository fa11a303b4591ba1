"""Finds jobs, outputs and config functions by a pattern."""

import ast
import fnmatch
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from sisyphus import global_settings as gs
from sisyphus.base import recipe_finder
from sisyphus.base.errors import UserError
from sisyphus.job import Job
from sisyphus.views.naming import Names, aliases
from sisyphus.views.overview import Overview

_ONLY_IN_A_REGEX = re.compile(r"[|^$+({\\]|\.\*")
_HASH = re.compile(r"\.[0-9A-Za-z]{12}$")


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
    def names_of(job: Job) -> list[str]:
        shown = [job._sis_id(), type(job).__name__, job.get_vis_name(), *aliases(job), *names.outputs(job)]
        return [str(name) for name in shown if name]

    return [job for job in overview.jobs if any(map(fits, names_of(job)))]


def jobs_matching(overview: Overview, names: Names, pattern: str) -> list[Job]:
    """As a shell pattern that covers a whole name; if that finds nothing, as a regular expression."""
    jobs = _jobs_covered(overview, names, pattern)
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
    for root in (os.getcwd(), *recipe_finder.folders_for(gs.CONFIG_PREFIX)):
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
