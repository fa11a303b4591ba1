"""What made a job and its inputs, from their folders alone. Nothing is unpickled or imported."""

import os
import re
from collections import deque
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sisyphus import global_constants as names
from sisyphus import global_settings as gs
from sisyphus.base import filesystem, versioned_json
from sisyphus.base.process import user_name
from sisyphus.base.settings_files import PRIVATE
from sisyphus.base.versioned_json import build
from sisyphus.store import argument_records, run_records, work_directory
from sisyphus.store.argument_records import Tree
from sisyphus.store.job_folder import JobFolder
from sisyphus.store.job_records import JobRecords, LogFile
from sisyphus.store.run_records import Environment
from sisyphus.store.task_files import Attempt

IMPORTED = f"{PRIVATE}/imported.json"

_OUTPUT_OF_A_JOB = re.compile(rf"(.*/\w+\.[0-9A-Za-z]{{12}})(\.[^/]*)?/{names.JOB_OUTPUT}(?:/(.*))?")
_COMMIT_IN_A_BANNER = re.compile(r"^==== .*, recipes at ([0-9a-f]{12}[^,]*), attempt (\d+),", re.MULTILINE)
_LOG_SEARCHED = 1 << 20
_BY_THE_ORIGINAL = (
    "The original Sisyphus ran it, which records no command, git commit, Python, packages or GPUs, "
    "and only the last host of each task."
)
_BY_AN_EARLIER_RELEASE = (
    "The command, the uncommitted diff, Python and the packages are not recorded for {}: "
    "an earlier release of Uphill ran it, or it failed before its task began."
)


class Input(NamedTuple):
    job: str | None
    path: str  # below that job's output/, if there is one


class Run(NamedTuple):
    """One generation of one attempt. What is not recorded is None or empty."""

    task: str
    task_id: int
    attempt: int | None = None
    started: float | None = None  # of the attempt
    ended: float | None = None
    outcome: str | None = None
    user: str | None = None
    engine: str | None = None
    allocation: str | None = None
    hosts: Sequence[str] = ()
    gpus: Mapping[str, str] = {}  # by host, as in CUDA_VISIBLE_DEVICES
    gpu_models: Sequence[str] = ()
    uphill: str | None = None
    method: str | None = None
    commands: Sequence[str] = ()
    snapshot: str | None = None
    git: str | None = None
    pythons: Sequence[str] = ()
    commit_in_log: str | None = None  # all that an earlier release has noted of git


class Made(NamedTuple):
    id: str  # the name of its folder in the work directory
    finished: bool = False
    aliases: Sequence[str] = ()
    arguments: Mapping[str, Any] = {}
    inputs: Sequence[Input] = ()
    runs: Sequence[Run] = ()
    notes: Sequence[str] = ()  # on what is not known

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "Made":
        inputs, runs = [build(Input, one) for one in data["inputs"]], [build(Run, one) for one in data["runs"]]
        return build(cls, data | {"inputs": inputs, "runs": runs, "arguments": dict(data["arguments"])})

    @property
    def input_jobs(self) -> list[str]:
        return list(dict.fromkeys(one.job for one in self.inputs if one.job is not None))

    @property
    def environment_keys(self) -> list[str]:
        return list(dict.fromkeys(key for run in self.runs for key in (run.git, *run.pythons) if key is not None))


class Lineage(NamedTuple):
    jobs: dict[str, Made]
    environments: dict[str, Environment]

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "Lineage":
        jobs = {name: Made.parse(one) for name, one in data["jobs"].items()}
        return cls(jobs, {key: run_records.parse_environment(one) for key, one in data["environments"].items()})

    def behind(self, name: str, without: Container[str] = ()) -> "Lineage":
        """That job, and then all that it is made of, the nearest first."""
        jobs, queue = {name: self.jobs[name]}, deque([name])
        while queue:
            for other in jobs[queue.popleft()].input_jobs:
                if other in self.jobs and other not in jobs and other not in without:
                    jobs[other] = self.jobs[other]
                    queue.append(other)
        keys = (key for job in jobs.values() for key in job.environment_keys)
        return Lineage(jobs, {key: self.environments[key] for key in keys if key in self.environments})


class Imported(NamedTuple):
    """What an imported job brought along. The environments are attached to its folder."""

    source: str  # a file, or the job's folder there
    jobs: dict[str, Made]  # itself, and those of its inputs that did not come with it


def imported(folder: str) -> Imported | None:
    def parse(data: dict[str, Any]) -> Imported:
        return Imported(data["source"], {name: Made.parse(one) for name, one in data["jobs"].items()})

    return versioned_json.read(f"{folder}/{IMPORTED}", parse)


def trace(jobs: Mapping[str, str]) -> tuple[Lineage, dict[str, str]]:
    """Of these folders, by name, and of all behind them. Also returns the folders of those that have one."""
    found, folders = Lineage({}, {}), dict(jobs)
    queue, seen = deque(jobs), set(jobs)
    while queue:
        name = queue.popleft()
        if name not in found.jobs:  # else an imported job has told of it, and knows better than a namesake from here
            try:
                told = _read(name, folders[name], found.environments) if name in folders else {}
            except PermissionError as error:
                told = {name: Made(name, notes=[f"{error.filename} cannot be read: {error.strerror}."])}
            found.jobs[name] = told.pop(name, Made(name, notes=["Its folder is gone, and with it its records."]))
            for other in told.keys() - jobs.keys():
                found.jobs.setdefault(other, told[other])
        for other in found.jobs[name].input_jobs:
            if other not in seen:
                seen.add(other)
                queue.append(other)
                places = (f"{top}/{other}" for top in _work_directories(name, folders.get(name)))
                if folder := next(filter(os.path.isdir, places), None):
                    folders[other] = folder
    return found, folders


def _work_directories(name: str, folder: str | None) -> list[str]:
    """Where a job's inputs may be. Those of a linked job lie with its owner."""
    places = () if folder is None else (os.path.realpath(folder), folder)
    tops = [place.removesuffix(f"/{name}") for place in places if place.endswith(f"/{name}")]
    return [*tops, os.path.join(gs.BASE_DIR, gs.WORK_DIR)]


def _read(name: str, folder: str, environments: dict[str, Environment]) -> dict[str, Made]:
    runs, brought = list(_runs(JobRecords(folder))), imported(folder)
    job = JobFolder(folder)
    if brought is not None and name in brought.jobs:
        before = brought.jobs[name]
        told = brought.jobs | {name: before._replace(finished=job.is_finished(), runs=[*before.runs, *runs])}
    else:
        info, record = argument_records.info_of(job) or "", job.arguments()
        trees = masked_arguments(record["arguments"] if record else argument_records.from_info(info))
        arguments = {argument: argument_records.value_of(tree) for argument, tree in trees.items()}
        aliases, inputs = work_directory.recorded_aliases(folder), list(_inputs(folder, info))
        told = {name: Made(name, job.is_finished(), aliases, arguments, inputs, runs, list(_gaps(runs)))}
    for key in {key for one in told.values() for key in one.environment_keys} - environments.keys():
        if (environment := run_records.environment_of(folder, key)) is not None:
            environments[key] = environment
    return told


def _gaps(runs: list[Run]) -> Iterator[str]:
    if not runs:
        yield "No run of it is recorded."
    if any(run.attempt is None for run in runs):
        yield _BY_THE_ORIGINAL
    if bare := [run for run in runs if run.attempt is not None and run.method is None]:
        which = "it" if len(bare) == len(runs) else f"{len(bare)} of its {len(runs)} runs"
        yield _BY_AN_EARLIER_RELEASE.format(which)
    if any(run.method and not run.snapshot and run.git is None for run in runs):
        yield "The commit is missing for a run that has just started, or that was ended before git had answered."
    if any(run.snapshot and run.git is None for run in runs):
        yield "Its snapshot was taken by an earlier release of Uphill, which recorded no uncommitted diff."


def _inputs(folder: str, info: str) -> Iterator[Input]:
    """`info` has absolute paths, as of the place where the job ran. The links in input/ tell where an id begins."""
    linked = filesystem.listing(f"{folder}/{names.JOB_INPUT}")
    work_names = (os.path.basename(os.path.normpath(gs.WORK_DIR)), "work")
    for path in (line.removeprefix("INPUT: ") for line in info.split("\n") if line.startswith("INPUT: ")):
        match = _OUTPUT_OF_A_JOB.fullmatch(path)
        parts = match[1].split("/") if match else []
        starts = [n for n in range(1, len(parts)) if "_".join(parts[n:]) in linked]
        starts = starts or [n for n in range(len(parts) - 1, 0, -1) if parts[n - 1] in work_names]
        if match and starts and is_job_name(name := "/".join(parts[starts[0] :]) + (match[2] or "")):
            yield Input(name, match[3] or "")
        else:
            yield Input(None, path)


def is_job_name(name: str) -> bool:
    """Whether a job could lie there, in a work directory: not outside of it, not hidden, and not inside another."""
    *packages, last = parts = name.split("/")
    is_plain = all(part and part[0] != "." and part.isprintable() for part in parts)
    return is_plain and "." in last and not any("." in package for package in packages)


def split_name(path: str) -> tuple[str, str]:
    """Of a path from the work directory: the job's name, which ends at the first part with a dot, and the rest."""
    before, dot, after = path.partition(".")
    ending, _, inside = after.partition("/")
    return before + dot + ending, inside


def _runs(records: JobRecords) -> Iterator[Run]:
    for task, task_id in records.task_ids():
        usage, attempts = records.usage(task, task_id), records.attempts(task, task_id)
        if not attempts and ("host" in usage or records.has_finished(task, task_id)):
            yield Run(task, task_id, hosts=[str(usage["host"])] if "host" in usage else [])
        for attempt in attempts:
            models = usage.get("gpu_models", []) if usage.get("attempt") == attempt.number else []
            yield from _generations(records, Run(task, task_id, attempt.number, gpu_models=models), attempt)


def _generations(records: JobRecords, run: Run, attempt: Attempt) -> Iterator[Run]:
    claim, verdict = attempt.claim, attempt.verdict
    if claim is None or claim.allocation is None or (verdict is not None and not verdict.outcome.cause.ran):
        return
    uid, place = claim.process.uid, (run.task, run.task_id, attempt.number)
    run = run._replace(
        started=claim.time,
        ended=verdict and verdict.time,
        outcome=verdict and verdict.outcome.cause.value,
        user=None if uid is None else user_name(uid),
        engine=claim.engine,
        allocation=claim.allocation,
    )
    if claim.has_registry:
        records.await_registry(run.task, run.task_id)
    rosters = {one.number: one.roster for one in records.generations(*place) if one.roster.hosts}
    restarts = {restart.generation: restart.outcome.cause.value for restart in attempt.restarts}
    recorded = records.ran(*place)
    for generation in sorted({*rosters, *recorded}) or [0]:
        nodes = [(claim.process.host, claim.gpus)]
        if generation in rosters:
            entries = (records.node(*place, node_id) for node_id in rosters[generation].ids)
            nodes = list(zip(rosters[generation].hosts, (one.gpus if one else "" for one in entries), strict=False))
        gpus: dict[str, str] = {}
        for host, numbers in filter(all, nodes):
            gpus[host] = f"{gpus[host]},{numbers}" if host in gpus else numbers
        own = recorded[generation]._asdict() if generation in recorded else {"commit_in_log": _logged(records, run)}
        hosts = [host for host, _ in nodes]
        yield run._replace(hosts=hosts, gpus=gpus, outcome=restarts.get(generation, run.outcome), **own)


def _logged(records: JobRecords, run: Run) -> str | None:
    """Under a scheduler, the banner of each attempt names the commit of the recipes."""
    log = LogFile(f"{names.JOB_LOG}.{run.task}.{run.task_id}", run.task, run.task_id, None, 0)
    if run.engine == "local" or not records.size(log):
        return None
    with records.open(log) as file:
        banners = _COMMIT_IN_A_BANNER.findall(file.read(_LOG_SEARCHED).decode(errors="replace"))
    return next((commit for commit, attempt in banners if int(attempt) == run.attempt), None)


def masked_arguments(trees: Mapping[str, Tree]) -> dict[str, Tree]:
    return {name: argument_records.without_secrets(tree, name) for name, tree in trees.items()}
