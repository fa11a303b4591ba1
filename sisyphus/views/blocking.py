"""Who holds up whom: what a waiting job really waits for, and what cannot go on because of a job."""

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from sisyphus import global_constants as s
from sisyphus.attempts.policy import STOPPED_BY_USER
from sisyphus.base.notices import counted
from sisyphus.graph import OutputTarget
from sisyphus.job import Job
from sisyphus.job_path import AbstractPath
from sisyphus.manager.scheduler import FAILED, JobStatus
from sisyphus.model.job_progress import follows_creator
from sisyphus.model.traits import EarlyPath
from sisyphus.views.snapshot import Overview, Snapshot, is_output, is_stuck, output_name, urgency
from sisyphus.views.states import creators_of, known_status, real
from sisyphus.views.survey import Survey

if TYPE_CHECKING:
    from sisyphus.manager.driver import Driver

_MOST_NAMED = 20
_MOST_IN_A_LINE = 3


class Culprit(NamedTuple):
    """The most urgent thing at the far end of a wait."""

    urgency: int
    subject: str  # a job's id, or the path of a missing input
    state: str

    @classmethod
    def of(cls, state: str, subject: str) -> "Culprit":
        return cls(urgency(state), subject, state)

    @property
    def needs_user(self) -> bool:
        return is_stuck(self.state) or self.state == s.STATE_HOLD


class Blocked(NamedTuple):
    """The fields are JSON keys."""

    jobs: int = 0
    outputs: int = 0
    output_names: Sequence[str] = ()  # the first few

    def __str__(self) -> str:
        parts = [counted(self.jobs, "job")] if self.jobs else []
        if self.outputs:
            more = f" and {self.outputs - _MOST_IN_A_LINE} more" if self.outputs > _MOST_IN_A_LINE else ""
            names = ", ".join(self.output_names[:_MOST_IN_A_LINE])
            parts.append(f"the output{'s' if self.outputs > 1 else ''} {names}{more}")
        return f"blocks {' and '.join(parts) or 'nothing'}"


class Blocking:
    """Each edge costs once, however many jobs are asked about. It calls no hook, so any thread may use it."""

    def __init__(
        self,
        targets: Iterable[OutputTarget],
        status_of: Callable[[Job], JobStatus],
        is_missing: Callable[[AbstractPath], bool] | None = None,
        survey: Survey | None = None,
    ) -> None:
        """A `survey` spares it from asking most jobs."""
        self._targets = list(targets)
        self._status = functools.cache(status_of)
        self._is_missing = is_missing or self._looks_missing
        self._survey = survey
        self._jobs: dict[str, Job] = {}  # those that it has met, by id
        self._culprits: dict[str, Culprit] = {}
        if survey is not None:
            self._settle(survey)

    def _settle(self, survey: Survey) -> None:
        """In one pass, inputs first."""
        ids, waits, found = survey.outline.ids, survey.waits, dict[int, Culprit]()
        culprit_at, culprits = found.__getitem__, self._culprits
        for number in sorted([*waits, *survey.asked]):
            if number in waits:
                culprit = min(map(culprit_at, waits[number]))
                if culprit.state == s.STATE_FINISHED:  # only just now
                    culprit = Culprit.of(s.STATE_WAITING, ids[number])
            elif survey.answers[number] == s.STATE_WAITING:
                culprit = self.culprit(survey.outline.jobs[number])
            else:
                culprit = Culprit.of(survey.answers[number], ids[number])
            found[number] = culprits[ids[number]] = culprit

    def open_inputs(self, job: Job) -> Sequence[AbstractPath]:
        """Without a sweep's failed runs, unless it waits for nothing else: then all have failed."""
        paths = self._status(job).open_inputs
        return [path for path in paths if not self._is_given_up(path)] or paths

    def awaited(self, job: Job) -> list[Job]:
        """The unfinished jobs that it waits for directly."""
        return self._unfinished(self.open_inputs(job))

    def culprit(self, job: Job) -> Culprit:
        """A job that waits for nothing is its own."""
        return self._culprit(self._met(job))

    def _culprit(self, job_id: str) -> Culprit:
        if job_id not in self._culprits:
            for one in self._inputs_first([job_id], skip=self._culprits.__contains__):
                job = self._job(one)
                self._culprits[one] = self.culprit_of_paths(self.open_inputs(job)) or self._itself(job)
        return self._culprits[job_id]

    def held_up(self) -> set[str]:
        """The ids of those among the survey's jobs that cannot go on without the user."""
        stuck = {culprit for culprit in set(self._culprits.values()) if culprit.needs_user}
        return {job_id for job_id, culprit in self._culprits.items() if culprit in stuck} if stuck else set()

    def culprit_of_paths(self, open_paths: Iterable[AbstractPath]) -> Culprit | None:
        return min((one for one in map(self._behind, open_paths) if one.state != s.STATE_FINISHED), default=None)

    def blocked_by(self, job: Job) -> Blocked:
        names, behind = self._behind_each
        bits = behind.get(job._sis_id(), 0)
        outputs, named = bits & ((1 << len(names)) - 1), list[str]()
        count = outputs.bit_count()
        while outputs and len(named) < _MOST_NAMED:
            lowest = outputs & -outputs
            named.append(names[lowest.bit_length() - 1])
            outputs ^= lowest
        return Blocked(bits.bit_count() - count, count, named)

    @functools.cached_property
    def _behind_each(self) -> tuple[list[str], dict[str, int]]:
        """The outputs' names, and for each job a bit per output and then per job. Sets would take gigabytes."""
        makers: defaultdict[str | None, list[str]] = defaultdict(list)
        for target in self._targets:
            if jobs := self._unfinished(_not_yet_there(target.required_full_list)):
                makers[output_name(target) if is_output(target) else None] += map(self._met, jobs)
        order = list(self._inputs_first([job for jobs in makers.values() for job in jobs]))
        held_up = {job for job in order if self._culprit(job).needs_user}
        names = sorted(name for name, jobs in makers.items() if name and not held_up.isdisjoint(jobs))
        behind: defaultdict[str, int] = defaultdict(int)
        for bit, name in enumerate(names):
            for job in makers[name]:
                behind[job] |= 1 << bit
        for bit, job in enumerate((job for job in reversed(order) if job in held_up), len(names)):
            if sources := held_up.intersection(self._awaited_ids(job)):
                bits = behind.pop(job, 0) | 1 << bit
                for source in sources:
                    behind[source] = behind[source] | bits if source in behind else bits
        return names, behind

    def _inputs_first(self, roots: list[str], skip: Callable[[str], bool] = lambda job: False) -> Iterator[str]:
        seen, stack = set[str](), [(job, False) for job in roots]
        while stack:
            job, is_due = stack.pop()
            if is_due:
                yield job
            elif job not in seen and not skip(job):
                seen.add(job)
                stack += [(job, True), *((source, False) for source in self._awaited_ids(job))]

    def _awaited_ids(self, job_id: str) -> list[str]:
        if (survey := self._survey) is not None and (
            sources := survey.waits.get(survey.outline.numbers.get(job_id, -1))
        ):
            return [survey.outline.ids[source] for source in sources]
        return list(map(self._met, self.awaited(self._job(job_id))))

    def _met(self, job: Job) -> str:
        self._jobs[job._sis_id()] = job
        return job._sis_id()

    def _job(self, job_id: str) -> Job:
        if job_id in self._jobs or self._survey is None:
            return self._jobs[job_id]
        return self._survey.outline.jobs[self._survey.outline.numbers[job_id]]

    def _behind(self, path: AbstractPath) -> Culprit:
        if path.creator is None or self._is_missing(path):
            return Culprit.of(s.STATE_INPUT_MISSING, path.get_path())
        return self.culprit(real(path.creator))

    def _itself(self, job: Job) -> Culprit:
        return Culprit.of(self._status(job).state, job._sis_id())

    def _unfinished(self, paths: Iterable[AbstractPath]) -> list[Job]:
        return [job for job in creators_of(paths) if self._status(job).state != s.STATE_FINISHED]

    def _looks_missing(self, open_path: AbstractPath) -> bool:
        return not self._unfinished([open_path]) and not (isinstance(open_path, EarlyPath) and open_path.gathered())

    def _is_given_up(self, path: AbstractPath) -> bool:
        if not isinstance(path, EarlyPath) or not path.accepts_failure or path.creator is None:
            return False
        status = self._status(real(path.creator))
        return status.state in FAILED and not status.broken and status.reason != STOPPED_BY_USER


def blocking_of(snapshot: Snapshot, survey: Survey | None = None) -> Blocking:
    """Keep it for as long as the snapshot."""
    if isinstance(snapshot, Overview):
        return Blocking(snapshot.targets, snapshot.status, snapshot.is_missing, survey)
    return Blocking(snapshot.targets, lambda job: snapshot.statuses.get(job._sis_id()) or JobStatus(s.STATE_WAITING))


def blocking_in(driver: "Driver") -> Blocking:
    """In a manager. Unlike a snapshot, it reads no file of a job that is finished."""
    targets = [driver.targets.taken[number] for number in driver.scheduler.open_targets]
    return Blocking(targets, lambda job: known_status(driver, job._sis_id()))


def _not_yet_there(paths: Iterable[AbstractPath]) -> Iterator[AbstractPath]:
    """A checkpoint outlasts the failure of its training."""
    for path in paths:
        if path.creator is not None and (follows_creator(path) or not _is_there(path)):
            yield from (path, *(path.gathered() if isinstance(path, EarlyPath) else ()))


def _is_there(path: AbstractPath) -> bool:
    try:
        return os.path.exists(path.get_path())
    except PermissionError:  # a checkpoint looks into its job's folder for its path
        return False
