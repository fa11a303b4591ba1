"""`sis provenance`: what made a file."""

import contextlib
import os
import textwrap
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath

from sisyphus import global_settings as gs
from sisyphus.base.errors import UserError
from sisyphus.base.notices import counted, some
from sisyphus.cli.command import Parser, add_configs, add_job
from sisyphus.cli.context import Context, with_context
from sisyphus.manager.removal import job_folders
from sisyphus.provenance import lineage
from sisyphus.provenance.lineage import Lineage, Made, Run
from sisyphus.store import work_directory
from sisyphus.store.job_folder import JobFolder, folder_of
from sisyphus.store.run_records import Environment, Python
from sisyphus.views.search import job_on_disk

_MOST_SHOWN = 8
_WIDTH = 120


def add_arguments(parser: Parser) -> None:
    parser.describe(
        "sis provenance output/report.txt",
        "It shows the job, its arguments, commands, code, packages, hosts and GPUs, and the same for all its inputs.",
    )
    add_job(parser)
    add_configs(parser)


@with_context
def run(context: Context) -> int:
    name, folder = named_folder(context)
    found = lineage.trace({name: folder})[0].behind(name)
    jobs = [job._replace(notes=[*job.notes, *_doubts(job, found)]) for job in found.jobs.values()]
    context.answer({"job": name, "jobs": jobs, "environments": found.environments}, _lines(jobs, found))
    return 0


def named_folder(context: Context) -> tuple[str, str]:
    """The job's name in its work directory, which may be another setup's, and its folder. The config comes last."""
    word = context.options.job
    job = next(filter(None, map(job_on_disk, (word, f"{gs.ALIAS_DIR}/{word}", f"{gs.OUTPUT_DIR}/{word}"))), None)
    folder = folder_of(job).path if job is not None else _unknown_to_the_config(word)
    folder = folder or folder_of(context.job_with_folder(word)).path
    context.note_unloaded_configs()
    name = work_directory.name_of(folder)
    if not os.path.isdir(folder):
        raise UserError(f"{name} has no folder, so it has not run here. Compute it with `sis manager`, or import it.")
    JobFolder(folder).names()  # which fails with the remedy if it is closed to us
    return name, folder


def job_around(path: str) -> str | None:
    """The folder, in any work directory, of the job that it leads into."""
    real = PurePath(os.path.realpath(path))
    for folder in map(str, (real, *real.parents)):
        with contextlib.suppress(NotADirectoryError, PermissionError):  # a colleague's home may only be passed through
            if work_directory.is_provably_a_job(folder):
                return folder
    return None


def _unknown_to_the_config(word: str) -> str | None:
    """A path into another work directory, or the last part of an id."""
    if os.path.exists(word):
        if folder := job_around(word):
            return folder
        if not os.path.isdir(word) and ("/" in word or "." in word):  # else it may as well be a job's name
            raise UserError(f"No job is known to have made {word}: it lies in no job's folder, and is no link to one.")
    if "/" not in word and work_directory.JOB_NAME.fullmatch(word):
        fitting = [folder for folder in job_folders() if os.path.basename(folder) == word]
        return fitting[0] if len(fitting) == 1 else None
    return None


def _doubts(job: Made, found: Lineage) -> Iterator[str]:
    ended = max((run.ended or time.time() for run in job.runs if run.started), default=None)
    for name in job.input_jobs:
        starts = [run.started for run in found.jobs[name].runs if run.started] if name in found.jobs else []
        if ended and starts and min(starts) > ended:
            yield f"Its input {name} has been computed anew since, so what is shown of that is not what it read."
    for key in job.environment_keys:
        if key not in found.environments:
            yield f"The record {key} is missing from its folder."


def _lines(jobs: list[Made], found: Lineage) -> Iterator[str]:
    for job in jobs:
        aliases = f" (alias {', '.join(job.aliases)})" if job.aliases else ""
        yield f"{job.id}{aliases}{'' if job.finished or not job.runs else ', not finished'}"
        yield from _field("arguments", (f"{name} = {value}" for name, value in job.arguments.items()))
        yield from _field(
            "inputs", (f"{one.job}/{gs.JOB_OUTPUT}/{one.path}" if one.job else one.path for one in job.inputs)
        )
        for task in dict.fromkeys(run.task for run in sorted(job.runs, key=lambda run: run.started or 0)):
            yield from _task(task, [run for run in job.runs if run.task == task], found)
        yield from _field("note", job.notes)
        yield ""
    for key, environment in found.environments.items():
        yield from _details(key, environment)


def _task(name: str, runs: list[Run], found: Lineage) -> Iterator[str]:
    starts, ends = [run.started for run in runs if run.started], [run.ended for run in runs if run.ended]
    ids = len({run.task_id for run in runs})
    facts = [
        f"{_date(min(starts))}{f' to {_date(max(ends))}' if ends else ''}" if starts else "",
        counted(ids, "id") if ids > 1 else "",
        counted(len(runs), "run") if len(runs) > ids else "",
        *(f"by {user}" for user in _distinct(run.user for run in runs)),
        *(f"engine {engine}" for engine in _distinct(run.engine for run in runs)),
        *(f"Uphill {release}" for release in _distinct(run.uphill for run in runs)),
    ]
    yield from _field("task", [", ".join(filter(None, [name, *facts]))])
    commands = _distinct(one for run in runs for one in (run.method and f"{run.method}()", *run.commands))
    more = [f"and {len(commands) - _MOST_SHOWN} more, which --json shows"] if len(commands) > _MOST_SHOWN else []
    yield from _field("command", [*commands[:_MOST_SHOWN], *more])
    yield from _field("hosts", [some(_distinct(host for run in runs for host in run.hosts), _MOST_SHOWN)])
    gpus = _distinct(f"{numbers} on {host}" for run in runs for host, numbers in run.gpus.items())
    yield from _field("GPUs", [some(gpus, _MOST_SHOWN), *_distinct(one for run in runs for one in run.gpu_models)])
    yield from _field("snapshot", _distinct(run.snapshot for run in runs))
    yield from _field("git", (f"{commit}, as its log says" for commit in _distinct(run.commit_in_log for run in runs)))
    for label, keys in (("git", [run.git for run in runs]), ("Python", [key for run in runs for key in run.pythons])):
        known = (key for key in _distinct(keys) if key in found.environments)
        yield from _field(label, (line for key in known for line in _summary(key, found.environments[key])))


def _summary(key: str, environment: Environment) -> Iterator[str]:
    if isinstance(environment, Python):
        packages = counted(len(environment.packages), "package")
        yield f"{environment.version} at {environment.executable}, with {packages} [{key}]"
        return
    if not environment.repositories:
        yield "its code was in no repository"
    for one in environment.repositories:
        state = f"with uncommitted changes [{key}]" if one.diff or one.left_out else "clean"
        state = f"{'its changes are ' if one.commit else ''}not recorded: {one.error}" if one.error else state
        yield f"{one.commit or 'no commit'} in {_place(one.folder)}, {state}"


def _details(key: str, environment: Environment) -> Iterator[str]:
    """A diff is not indented, so that `git apply` takes it."""
    if isinstance(environment, Python):
        yield f"[{key}] The packages of {environment.executable}"
        packages = " ".join(f"{name}=={version}" if version else name for name, version in environment.packages.items())
        yield from textwrap.wrap(packages, _WIDTH, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)
        yield ""
        return
    for one in environment.repositories:
        if one.diff or one.left_out:
            yield f"[{key}] The uncommitted changes in {_place(one.folder)}"
            yield from (f"Changed, but not recorded: {file}" for file in one.left_out)
            yield from one.diff.split("\n")


def _place(folder: str) -> str:
    return "the setup" if folder == "." else folder


def _field(label: str, values: Iterable[str]) -> Iterator[str]:
    lines = (line for value in values if value for line in value.split("\n"))
    return (f"  {'' if number else label:<10} {line}" for number, line in enumerate(lines))


def _distinct(values: Iterable[str | None]) -> Sequence[str]:
    return list(dict.fromkeys(filter(None, values)))


def _date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
