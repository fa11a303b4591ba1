"""Keeps alias/, output/ and reports up to date, in slices that never hold up a submission."""

import contextlib
import errno
import functools
import logging
import os
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from sisyphus import global_settings as gs
from sisyphus import graph
from sisyphus.base import filesystem, notices
from sisyphus.base.errors import describe_denial, describe_exception
from sisyphus.base.filesystem import overlapped
from sisyphus.base.notices import ProgressLine, printable
from sisyphus.base.settings_files import work_dir_path
from sisyphus.graph import (
    OutputPath,
    OutputReport,
    is_written_by_function,
    line_of,
    links_of,
    text_of,
    update_frequency_of,
)
from sisyphus.job import Job, created_jobs
from sisyphus.job_path import creators_of
from sisyphus.manager.needs import describe_absence, was_never_written
from sisyphus.store import work_directory

_REVIEW_DELAY_S = 3
_REPORTS_SLICE_S = 0.05
_SHORTEST_REPORT_PERIOD_S = 0.5
_LINKS_READ_AT_ONCE = 256

_Claimant = TypeVar("_Claimant")


class _Link(NamedTuple):
    top: str  # alias/ or output/
    name: str
    target: str
    output: OutputPath | None = None


class Links:
    def __init__(self) -> None:
        self.jobs: set[Job] = set()  # all of the graph that has been walked so far
        self.failed_reports: set[OutputReport] = set()  # although their values are there
        self._to_walk: list[Job] = []
        self._walked: list[Job] = []
        self._to_alias: deque[Job] = deque()
        self._to_link: deque[OutputPath] = deque()
        self._to_point: deque[tuple[_Link, str | None]] = deque()  # each with where it leads now
        self._progress: ProgressLine | None = None
        self._n_checked = 0
        self._owners: dict[str, object] = {}
        self._reached: list[OutputPath] = []
        self._handled: set[tuple[str, object]] = set()  # links, with the job or output that asked for each
        self._review_at = float("inf")
        self._reports: dict[OutputReport, float] = {}  # with the time at which each is due
        self._real_work_dir = os.path.realpath(work_dir_path())

    def add_jobs(self, jobs: Iterable[Job]) -> None:
        self._to_walk += jobs
        if self.jobs:
            self._review_at = min(self._review_at, time.monotonic() + _REVIEW_DELAY_S)

    def add_output(self, output: OutputPath) -> None:
        """Reserves its names. Of two outputs with one name the first registered is linked, ready first or not."""
        for link in links_of(output):
            self._owners.setdefault(link, output)

    def output_reached(self, output: OutputPath) -> None:
        self._reached.append(output)
        self._to_link.append(output)

    def report_due(self, report: OutputReport) -> None:
        self._reports[report] = 0

    @property
    def busy(self) -> bool:
        return bool(self._to_point or self._to_link or self._to_walk or self._walked or self._to_alias)

    def work(self, budget_s: float = float("inf")) -> None:
        deadline = time.monotonic() + budget_s
        if not self.busy and time.monotonic() >= self._review_at:
            self._review()
        while self.busy and time.monotonic() < deadline:
            self._progress = self._progress or ProgressLine(
                lambda: f"Updating aliases and outputs: {self._n_checked:,} done"
            )
            if self._to_point:
                self._link(*self._to_point.popleft())
                self._progress.tell_if_due()
            elif self._to_link:
                self._read_links_of(self._to_link, self._claim_output)
            elif self._to_walk:
                self._visit(self._to_walk.pop())
            elif self._walked:
                self._to_alias += _in_order_of_creation(self._walked)  # so that a shared alias does not change hands
                self._walked = []
            else:
                self._read_links_of(self._to_alias, self._claim_aliases)
        if not self.busy:
            self._progress = None

    def _read_links_of(self, queue: deque[_Claimant], claim: Callable[[_Claimant], Iterator[_Link]]) -> None:
        links: list[_Link] = []
        while queue and len(links) < _LINKS_READ_AT_ONCE:
            links += claim(queue.popleft())
        self._to_point += zip(
            links, overlapped([functools.partial(os.readlink, link.name) for link in links]), strict=True
        )

    def finish(self) -> None:
        self.work()
        self._review()
        self.work()

    def _review(self) -> None:
        """Callbacks and async configs give aliases and subfolders to jobs that were linked long before."""
        self._review_at = float("inf")
        self._walked += [job for job in self.jobs if job._sis_aliases]
        self._to_link += self._reached

    def _is_new(self, link: str, claimant: object) -> bool:
        is_new = (link, claimant) not in self._handled
        self._handled.add((link, claimant))
        return is_new

    def _visit(self, job: Job) -> None:
        if job in self.jobs:
            return
        self.jobs.add(job)
        if job._sis_update_possible() and _is_finished(job):  # nobody else asks a finished job what it depends on
            try:
                job._sis_runnable()
            except Exception as error:
                logging.warning("update() of the finished %s failed:\n%s", job, describe_exception(error))
        self._to_walk += creators_of(job)
        if job._sis_aliases:
            self._walked.append(job)

    def link_aliases(self, job: Job) -> None:
        for link in self._claim_aliases(job):
            self._link(link, None)

    def _claim_aliases(self, job: Job) -> Iterator[_Link]:
        for alias in sorted(job._sis_aliases or (), key=str):  # "a" before "a/b", as in every run
            for subfolder in job._sis_alias_prefixes:
                link = graph.place(gs.ALIAS_DIR, subfolder, alias, job._sis_origin)
                if not self._is_new(link, job):
                    continue
                owner = self._owners.setdefault(link, job)
                if owner == job:
                    yield _Link(gs.ALIAS_DIR, link, job._sis_path(abspath=True))
                else:
                    message = f"{job} cannot have the alias {link}, which {owner} has."
                    notices.warn("alias", printable(message), job._sis_origin)

    def _claim_output(self, output: OutputPath) -> Iterator[_Link]:
        for link in links_of(output):
            if self._owners.setdefault(link, output) is output and self._is_new(link, output):
                yield _Link(gs.OUTPUT_DIR, link, output._sis_path.get_path(), output)

    def _link(self, link: _Link, current: str | None) -> None:
        self._n_checked += 1
        # Resolving a path costs a call for each of its parts. One readlink confirms most links.
        work_dir = os.path.join(work_dir_path(), "")
        if link.target.startswith(work_dir) and current == f"{self._real_work_dir}/{link.target[len(work_dir) :]}":
            return
        before = self._point(link.top, link.name, link.target)
        if before is not None and link.output is not None:
            _log_finished_output(link.name, link.output._sis_path.rel_path(), replaced=bool(before))
            _warn_if_unwritten(link.name, link.output)

    def _point(self, top: str, link: str, target: str) -> str | None:
        """None if nothing changed; else where the link led before, if anywhere."""
        try:
            resolved = os.path.realpath(target)
            if filesystem.link_target(link) == resolved:
                return None
            self._check_place(top, link)
            return filesystem.point_link(link, resolved) or ""
        except (FileExistsError, NotADirectoryError) as error:
            fault = f"{error.strerror}. Move {error.filename} away"
        except OSError as error:
            fault = str(error.strerror)
        except ValueError as error:
            fault = str(error)
        notices.warn("link", printable(f"The link cannot be made: {fault}."), printable(link))
        return None

    def _check_place(self, top: str, path: str) -> None:
        """Through another alias or output, it would end up among a job's files. The user's own links may be passed."""
        parts = path.removeprefix(os.path.join(top, "")).split("/")
        if not parts[-1]:
            raise OSError(errno.EINVAL, "Its name is empty")
        parent = top
        for part in parts[:-1]:
            parent = os.path.join(parent, part)
            if os.path.islink(parent) and (parent in self._owners or work_directory.leads_into_a_job(parent)):
                raise OSError(errno.EINVAL, f"{parent} is itself an alias or an output. Rename one of the two")

    def write_reports(self, everything: bool = False) -> None:
        now = time.monotonic()
        due = [report for report, due_at in self._reports.items() if everything or due_at <= now]
        for report in sorted(due, key=self._reports.__getitem__):
            self._write(report)
            self._reports[report] = time.monotonic() + max(update_frequency_of(report), _SHORTEST_REPORT_PERIOD_S)
            if not everything and time.monotonic() - now > _REPORTS_SLICE_S:
                break

    def _write(self, report: OutputReport) -> None:
        file = graph.place(gs.OUTPUT_DIR, "", report.name, line_of(report))
        try:
            text = text_of(report)
            self._check_place(gs.OUTPUT_DIR, file)
            os.makedirs(os.path.dirname(file), exist_ok=True)
            filesystem.write_atomically(file, text.encode(errors="backslashreplace"))
        except Exception as error:
            if report not in self.failed_reports and _has_its_values(report):  # until then, failing is normal
                self.failed_reports.add(report)
                line = f"{line_of(report)}: the report {file} cannot be written: {_fault(report, error)}"
                logging.error("%s", printable(line))
        else:
            self.failed_reports.discard(report)

    @property
    def next_report_at(self) -> float:
        return min(self._reports.values(), default=float("inf"))


def _is_finished(job: Job) -> bool:
    with contextlib.suppress(PermissionError):  # which is reported if the job is needed
        return job._sis_finished()
    return False


def _warn_if_unwritten(link: str, output: OutputPath) -> None:
    path = output._sis_path
    try:
        if path.creator is not None and was_never_written(path):
            fault = describe_absence(path.creator, path.path)
            message = f"{link} leads nowhere: {path.creator} is finished, but {fault}."
            notices.warn("unwritten output", printable(message), line_of(output))
    except PermissionError as error:
        notices.warn("unreadable output", printable(describe_denial(error)), printable(link))


def _in_order_of_creation(jobs: list[Job]) -> list[Job]:
    aliases = [alias for job in jobs for alias in job._sis_aliases or ()]
    if len(aliases) == len(set(aliases)):
        return jobs
    order = {job_id: index for index, job_id in enumerate(created_jobs)}
    return sorted(jobs, key=lambda job: order.get(job._sis_id(), len(order)))


def _log_finished_output(link: str, target: str, replaced: bool) -> None:
    lines = [f"Finished output: {link} (-> {target})"]
    if replaced:
        lines.insert(0, f"Updated output: {link}")
    logging.info("%s", printable(lines[-1]))
    if gs.FINISHED_LOG:
        try:
            os.makedirs(os.path.dirname(gs.FINISHED_LOG) or ".", exist_ok=True)
            filesystem.append_line(
                gs.FINISHED_LOG, "\n".join(f"{time.strftime('%Y-%m-%d %H:%M:%S')}: {line}" for line in lines)
            )
        except OSError as error:
            notices.warn("finished log", f"It cannot be written: {error.strerror}.", gs.FINISHED_LOG)


def _has_its_values(report: OutputReport) -> bool:
    try:
        return not report.required
    except Exception:  # a path's test has raised, which is reported where that path is awaited
        return False


def _fault(report: OutputReport, error: Exception) -> str:
    if is_written_by_function(report) and not isinstance(error, OSError):
        return "\n" + describe_exception(error)
    return "".join(traceback.format_exception_only(error)).rstrip()
