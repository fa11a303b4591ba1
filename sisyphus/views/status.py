"""What is going on, by job and by output. The fields of these records are the keys of `sis status --json`."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sisyphus import global_constants as s
from sisyphus import global_settings as gs
from sisyphus.attempts.foreign import OWN_USAGE_KEY
from sisyphus.base.errors import describe_denial
from sisyphus.base.notices import counted
from sisyphus.job import Job
from sisyphus.manager.scheduler import JobStatus
from sisyphus.model.traits import EarlyPath
from sisyphus.store import metrics_file
from sisyphus.store.gang_files import RegistryFiles, Roster
from sisyphus.store.job_folder import folder_of
from sisyphus.store.task_files import Attempt, TaskFiles
from sisyphus.views.attempts import amount
from sisyphus.views.blocking import Blocked, Blocking, Culprit, blocking_of
from sisyphus.views.search import Names
from sisyphus.views.snapshot import BY_URGENCY, Overview, aliases, is_output, is_stuck, output_name, urgency
from sisyphus.views.states import with_hooks
from sisyphus.views.trainings import cut_short_at, paused_at

_MOST_IDS_READ = 200
_IDLE_HOURS_TOLERATED = 5 / 60


class JobRow(NamedTuple):
    id: str
    name: str
    state: str
    aliases: list[str]
    outputs: list[str]
    folder: str
    task: str | None = None
    task_ids: dict[str, int] | None = None  # how many are in each state
    reason: str | None = None
    hosts: Sequence[str] = ()
    started: float | None = None
    progress: float | None = None
    step: float | None = None
    total_steps: float | None = None
    info: str | None = None
    gpus_idle_hours: float | None = None  # only if that is long enough to be suspect
    metrics: dict[str, float] | None = None  # the latest
    stale: Sequence[str] = ()
    nodes: int | None = None  # on which an elastic task is running
    full_size: int | None = None
    paused_at: int | None = None  # the step
    cut_short_at: int | None = None
    blocks: Blocked | None = None  # if it needs the user
    blocked_by: str | None = None  # if it waits for such a job, or for a missing input: the id or path


class OutputRow(NamedTuple):
    name: str
    state: str  # of the most urgent thing that it waits for
    job: str | None
    waits_for: str | None  # that thing: a job's id, or a missing input's path


class Summary(NamedTuple):
    counts: dict[str, int]
    jobs: list[JobRow]
    outputs: list[OutputRow]
    missing_inputs: list[str]


def summary(overview: Overview, names: Names) -> Summary:
    """Leaves out the unfinished jobs that only finished ones use, unless they are paused."""
    return _summary(overview, names, lambda state, numbers, blocking: numbers)


def brief_summary(overview: Overview, names: Names, most: int) -> tuple[Summary, dict[str, int]]:
    """With at most so many jobs of each state, and how many more there are.

    Of the waiting and the finished ones it has only those that stand out.
    """
    outline, left_out = overview.outline, {}

    def stands_out(finished: Job) -> bool:
        return bool(gs.WARNING_STALE_JOBS and overview.why_stale(finished)) or cut_short_at(finished) is not None

    def listed(state: str, numbers: list[int], blocking: Blocking) -> list[int]:
        if state == s.STATE_WAITING:
            held_up = blocking.held_up()
            numbers = [one for one in numbers if outline.ids[one] in held_up] if held_up else []
        elif state == s.STATE_FINISHED:
            doubtful = overview.maybe_stale(numbers) if gs.WARNING_STALE_JOBS else ()
            candidates = sorted(outline.trainings.intersection(numbers).union(doubtful))
            numbers = [one for one in candidates if stands_out(outline.jobs[one])]
        left_out[state] = len(numbers[most:])
        return numbers[:most]

    return _summary(overview, names, listed), left_out


def _summary(overview: Overview, names: Names, listed: Callable[[str, list[int], Blocking], list[int]]) -> Summary:
    survey, jobs = overview.survey, overview.outline.jobs
    by_state, blocking = survey.by_state(), blocking_of(overview, survey)
    chosen = [jobs[one] for state in sorted(by_state, key=urgency) for one in listed(state, by_state[state], blocking)]
    rows = [with_blocking(job_row(overview, names, job), job, blocking) for job in chosen]
    waiting = (jobs[one] for one, state in survey.answers.items() if state == s.STATE_WAITING)
    open_paths = [path for job in waiting for path in overview.open_inputs(job)]
    open_paths += [p for target in overview.targets for p in target.required_full_list if not overview.is_available(p)]
    missing = sorted({path.get_path() for path in open_paths if overview.is_missing(path)})
    counts = Counter({state: len(numbers) for state, numbers in by_state.items()})
    counts[s.STATE_INPUT_MISSING] += len(missing)
    by_urgency = {state: counts[state] for state in BY_URGENCY if counts[state]}
    return Summary(by_urgency, rows, output_rows(overview, blocking=blocking), missing)


def job_row(overview: Overview, names: Names, job: Job) -> JobRow:
    status = overview.status(job)
    row = JobRow(job._sis_id(), names.short(job), status.state, aliases(job), names.outputs(job), job._sis_path())
    if status.state == s.STATE_FINISHED:
        row = row._replace(cut_short_at=cut_short_at(job))
    if status.task is None:
        return row._replace(reason=status.broken.rpartition("\n")[2] or None, stale=overview.why_stale(job))
    return with_task(row, job, with_hooks(job, status), _MOST_IDS_READ)


def with_blocking(row: JobRow, job: Job, blocking: Blocking) -> JobRow:
    if is_stuck(row.state) or row.state == s.STATE_HOLD:
        return row._replace(blocks=blocking.blocked_by(job))
    if row.state == s.STATE_WAITING and (culprit := blocking.culprit(job)).needs_user:
        return row._replace(blocked_by=culprit.subject)
    return row


def with_task(row: JobRow, job: Job, status: JobStatus, most_ids: int) -> JobRow:
    """Adds how far its present task has come, by the files of at most so many running ids."""
    counts = Counter(one.state for one in status.ids.values())
    reason = status.broken.rpartition("\n")[2] or status.reason
    row = row._replace(task=status.task, task_ids=dict(counts), reason=reason or None)
    if status.state == s.STATE_PAUSED:
        row = row._replace(paused_at=paused_at(job))
    elif status.task is None or not counts[s.STATE_RUNNING]:
        return row
    folder = folder_of(job)
    try:
        for task_id in status.ids_in(s.STATE_RUNNING)[:most_ids]:
            row = _with_running_id(row, folder.task(status.task or "", task_id))
        latest = metrics_file.latest(metrics_file.file_of(folder.path))
    except PermissionError as error:
        return row._replace(reason=describe_denial(error))
    metrics = {name: point.value for name, point in latest.items()}
    return row._replace(progress=_fraction(status, row), info=status.info, metrics=metrics or None)


def _with_running_id(row: JobRow, files: TaskFiles) -> JobRow:
    from sisyphus.attempts.observer import workers_of  # slow to import

    attempt = next(reversed(files.attempts()), None)
    if attempt is None or attempt.claim is None or attempt.verdict is not None:  # the original's worker, or none yet
        host = None if attempt else files.usage().get("host")
        return row if host is None else row._replace(hosts=sorted({*row.hosts, str(host)}))
    if (roster := elastic_roster(files, attempt)) is not None:
        row, hosts = row._replace(nodes=len(roster.ids), full_size=max(attempt.claim.sizes)), set(roster.hosts)
    else:
        hosts = {worker.process.host for worker in workers_of(files, attempt.number, attempt.claim)}
    row = row._replace(hosts=sorted({*row.hosts, *hosts}), started=min(row.started or math.inf, attempt.claim.time))
    if gs.HEARTBEAT_TIMEOUT < (silent_s := files.silent_s(attempt.number)) < math.inf:
        row = row._replace(reason=row.reason or f"its worker has given no sign of life for {silent_s:.0f} s")
    usage = files.usage()
    if usage.get(OWN_USAGE_KEY) == attempt.number and amount(usage, "gpu_idle_time") >= _IDLE_HOURS_TOLERATED:
        row = row._replace(gpus_idle_hours=max(row.gpus_idle_hours or 0, amount(usage, "gpu_idle_time")))
    progress = files.progress(attempt.number) if sum((row.task_ids or {}).values()) == 1 else None
    return row if progress is None else row._replace(step=progress.step, total_steps=progress.total)


def elastic_roster(files: TaskFiles, attempt: Attempt) -> Roster | None:
    """None for any other task, and between two generations."""
    is_elastic = attempt.claim is not None and bool(attempt.claim.sizes)
    return RegistryFiles(files, attempt.number).latest()[0] if is_elastic else None


def shortage(nodes: int | None, full_size: int | None) -> str | None:
    return f"{nodes} of {counted(full_size, 'node')}" if nodes and full_size and nodes < full_size else None


def _fraction(status: JobStatus, row: JobRow) -> float | None:
    if len(status.ids) > 1:
        return len(status.ids_in(s.STATE_FINISHED)) / len(status.ids)
    fraction = row.step / row.total_steps if row.step is not None and row.total_steps else status.fraction
    return None if fraction is None or math.isnan(fraction) else min(1, max(0, fraction))


def output_rows(
    overview: Overview, wanted: Callable[[str], object] = lambda name: True, blocking: Blocking | None = None
) -> list[OutputRow]:
    blocking, rows = blocking or blocking_of(overview), []
    for target in (target for target in overview.targets if is_output(target) and wanted(output_name(target))):
        paths = target.required_full_list
        open_paths = [path for path in paths if not overview.is_available(path)]
        gathered = (one for path in open_paths if isinstance(path, EarlyPath) for one in path.gathered())
        culprit = blocking.culprit_of_paths([*open_paths, *(one for one in gathered if not overview.is_available(one))])
        _, subject, state = culprit or Culprit.of(s.STATE_WAITING if open_paths else s.STATE_FINISHED, "")
        creator = paths[0].creator if len(paths) == 1 else None
        job_id = None if creator is None else creator._sis_id()
        rows.append(OutputRow(output_name(target), state, job_id, subject or None))
    return sorted(rows, key=lambda row: (urgency(row.state), row.name))
