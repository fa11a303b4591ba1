"""Tells the user what happens, in plain lines."""

import contextlib
import logging
import os
import time
from collections import Counter
from collections.abc import Collection, Iterable

from sisyphus import global_constants as s
from sisyphus import global_settings as gs
from sisyphus.attempts.logs import telling_log
from sisyphus.attempts.policy import STOPPED_BY_USER, Status
from sisyphus.base import filesystem
from sisyphus.base.errors import UserError
from sisyphus.base.notices import counted, printable
from sisyphus.job import Job, created_jobs
from sisyphus.job_path import AbstractPath, availability_hook, creators_of
from sisyphus.manager import events as e
from sisyphus.manager.driver import Driver
from sisyphus.manager.needs import WatchedPath, describe_absence
from sisyphus.manager.scheduler import FAILED
from sisyphus.model.job_progress import job_info
from sisyphus.model.job_setup import argument_record
from sisyphus.model.traits import traits_of
from sisyphus.store import argument_records
from sisyphus.store.job_folder import JobFolder, folder_of
from sisyphus.store.snapshots import frozen_for
from sisyphus.store.task_files import TaskFiles
from sisyphus.ui.terminal.recovery_news import RecoveryNews
from sisyphus.ui.text import sis_command
from sisyphus.views.blocking import blocking_in
from sisyphus.views.trainings import cut_short_at, cut_short_text

_MOST_LISTED = 100
_MOST_EXPLAINED = 5
_MOST_TARGETS = 3
_MOST_COMPARED = 30
_MOST_DIFFERENCES = 3
_COUNTS_INTERVAL_S = 1
_STOPPED = "stopped"


class Reporter:
    def __init__(self, driver: Driver, declined: Collection[str] = ()) -> None:
        """`declined`: the jobs that the user has refused to submit, which the scheduler takes for held."""
        self.announce_progress = True  # off while the live view shows it
        self._driver = driver
        self._declined = declined
        self._recovery_news = RecoveryNews(driver)
        self._missing_shown: set[AbstractPath] = set()
        self._turn_at = 0.0
        self._counts_shown = ""
        self._counts_shown_at = 0.0
        self._targets: dict[Job, list[str]] | None = None

    def counts(self) -> str:
        counts = self._driver.scheduler.counts + Counter({s.STATE_INPUT_MISSING: len(self._driver.needs.missing())})
        return " ".join(f"{state}({count})" for state, count in sorted(counts.items()))

    def jobs_in(self, *states: str) -> list[str]:
        return sorted(job_id for job_id, job in self._driver.scheduler.jobs.items() if job.state in states)

    def is_stopped(self, job_id: str) -> bool:
        """By the user. Such a job has the state of one that cannot resume, although it can."""
        return any(one.why == STOPPED_BY_USER for _, one in self._ids_in(job_id, s.STATE_INTERRUPTED_NOT_RESUMABLE))

    def overview(self, verbose: bool = False) -> None:
        self._targets = None
        quiet = () if verbose else (s.STATE_FINISHED, s.STATE_WAITING, *([] if gs.PRINT_HOLD else [s.STATE_HOLD]))
        explained = 0
        for state in sorted(
            state for state, count in self._driver.scheduler.counts.items() if count and state not in quiet
        ):
            job_ids = self.jobs_in(state)
            shown = job_ids if verbose else job_ids[:_MOST_LISTED]
            for job_id in shown:
                self._show(job_id, state, with_targets=True)
                if state == s.STATE_RUNNABLE and explained < _MOST_EXPLAINED:
                    explained += 1
                    self._explain(self._driver.agenda.job(job_id))
            if len(shown) < len(job_ids):
                logging.info("%s: and %d more", state, len(job_ids) - len(shown))
        for job_id in () if verbose else self.jobs_in(s.STATE_FINISHED):
            if cut_short_at(self._driver.agenda.job(job_id)) is not None:
                self._show(job_id, s.STATE_FINISHED)
        self._missing_shown.clear()
        self._show_missing()
        self._show_counts(time.monotonic())

    def note(self, change: e.Announce) -> None:
        self._recovery_news.note(change.job, change.state)
        if not self._driver.scheduler.started:
            return
        ran = change.state in (s.STATE_FINISHED, s.STATE_PAUSED) and change.before is not None
        held = change.state == s.STATE_HOLD and gs.PRINT_HOLD and change.job not in self._declined
        runs = change.state == s.STATE_RUNNING and self.announce_progress
        if ran or held or runs or change.state in (*FAILED, s.STATE_QUEUE_ERROR, s.STATE_INACCESSIBLE):
            self._show(change.job, change.state)

    def turn(self, now: float) -> float:
        """Tells what has changed apart from single jobs, and returns when to look again."""
        if now >= self._turn_at:
            self._turn_at = now + _COUNTS_INTERVAL_S
            self._show_missing()
            self._recovery_news.turn(now)
            if self.announce_progress:
                self._repeat_counts(now)
        return self._turn_at

    def _repeat_counts(self, now: float) -> None:
        stale_s = gs.PRINT_STALE_STATE_OVERVIEW_PERIOD
        if stale_s is not None and now - self._counts_shown_at >= stale_s:
            self.overview()
        elif now - self._counts_shown_at >= _COUNTS_INTERVAL_S and self.counts() != self._counts_shown:
            self._show_counts(now)

    def conclusion(self) -> int:
        """Prints how the run ended, and returns the exit status."""
        driver, scheduler = self._driver, self._driver.scheduler
        unmet = [*(driver.targets.taken[number] for number in scheduler.open_targets), *driver.links.failed_reports]
        if paused := self.jobs_in(s.STATE_PAUSED):
            logging.info("%s paused. To continue one, register one of its outputs.", counted(len(paused), "training"))
        if not unmet and not driver.targets.failed_hooks:
            for state in FAILED:
                for job_id in self.jobs_in(state)[:_MOST_LISTED]:
                    job = driver.agenda.job(job_id)
                    line = f"{self._label(job_id, state)}: {job}. No output needs it. See `{sis_command('why', job)}`."
                    logging.warning("%s", printable("\n  ".join([line, *self._cause(job_id)])))
            if scheduler.active_ids:
                logging.info("No output needs the %d tasks that are still under way.", scheduler.active_ids)
            logging.info("All output calculated")
            return 0
        self._missing_shown.clear()  # they may have scrolled away hours ago
        self._show_missing()
        blocking = blocking_in(driver)
        for state in (*FAILED, s.STATE_QUEUE_ERROR, s.STATE_INACCESSIBLE, s.STATE_HOLD):
            job_ids = self.jobs_in(state)
            for job_id in job_ids[:_MOST_LISTED]:
                job = driver.agenda.job(job_id)
                line = f"{self._label(job_id, state)}: {job}. {self._remedy(job_id, state)}"
                lines = [line, *self._cause(job_id), f"It {blocking.blocked_by(job)}."]
                logging.error("%s", printable("\n  ".join(lines)))
        if unmet:
            logging.error("Not computed: %s", printable(_some(sorted({target.name for target in unmet}), 10)))
        if driver.targets.failed_hooks:
            logging.error("A callback or an async config failed. Its traceback is above.")
        logging.error("%s: There is nothing I can do, good bye!", self.counts() or "No jobs")
        return 1

    def _show_counts(self, now: float) -> None:
        self._counts_shown, self._counts_shown_at = self.counts(), now
        if self._counts_shown:
            logging.info("%s", self._counts_shown)

    def _label(self, job_id: str, state: str) -> str:
        return _STOPPED if state == s.STATE_INTERRUPTED_NOT_RESUMABLE and self.is_stopped(job_id) else state

    def _show(self, job_id: str, state: str, with_targets: bool = False) -> None:
        job = self._driver.agenda.job(job_id)
        label = self._label(job_id, state)
        line = f"{label}: {job}"
        if gs.SHOW_VIS_NAME_IN_MANAGER and job.get_vis_name() is not None:
            line += f" [{job.get_vis_name()}]"
        if with_targets and gs.SHOW_JOB_TARGETS and (names := self._targets_of(job)):
            line += f" <target: {_some(names, _target_limit())}>"
        if state == s.STATE_RUNNING:
            line += "".join(f" {{{text}}}" for text in (job_info(job), self._log_age(job_id)) if text)
        if state == s.STATE_FINISHED and (remark := cut_short_text(cut_short_at(job))):
            line += f" ({remark})"
        if label == _STOPPED:
            logging.warning("%s", printable(f"{line} ({STOPPED_BY_USER})"))
        elif state == s.STATE_INACCESSIBLE:
            logging.warning("%s", printable(f"{line}\n{self._driver.scheduler.jobs[job_id].broken}"))
        elif state in FAILED:
            logging.error("%s", printable("\n".join([line, *self._failure(job_id, state)])))
        else:
            reasons = {status.why for _, status in self._ids_in(job_id, state) if status.why}
            level = logging.WARNING if state == s.STATE_QUEUE_ERROR else logging.INFO
            logging.log(level, "%s", printable(line + "".join(f" ({why})" for why in sorted(reasons)[:1])))

    def _ids_in(self, job_id: str, state: str) -> list[tuple[TaskFiles, Status]]:
        status, folder = self._driver.agenda.status(job_id), folder_of(self._driver.agenda.job(job_id))
        return [(folder.task(status.task, n), status.ids[n]) for n in status.ids_in(state)] if status.task else []

    def _failure(self, job_id: str, state: str) -> Iterable[str]:
        broken = self._driver.scheduler.jobs[job_id].broken
        if broken:
            yield broken
        for files, status in self._ids_in(job_id, state)[: max(gs.PRINT_ERROR_TASKS, 1)]:
            yield f"Task {files.task_name}.{files.task_id}: {status.why or 'it failed'}"
            log = telling_log(files, files.history().last_outcome)
            if gs.PRINT_ERROR and gs.PRINT_ERROR_TASKS and log is not None:
                yield f"The end of {os.path.relpath(log)}:"
                yield from (f"  | {line}" for line in filesystem.tail(log, gs.PRINT_ERROR_LINES).splitlines())

    def _cause(self, job_id: str) -> list[str]:
        status = self._driver.agenda.status(job_id)
        reason = status.broken.rpartition("\n")[2] or status.reason
        return [f"Cause: {reason}"] if reason and reason != STOPPED_BY_USER else []

    def _remedy(self, job_id: str, state: str) -> str:
        job = self._driver.agenda.job(job_id)
        if self._driver.scheduler.jobs[job_id].broken:
            return "Fix the cause shown above, then start the manager again."
        if state == s.STATE_HOLD and job._sis_hold_job:
            return "Remove job.hold() from the config."
        if state == s.STATE_HOLD and job_id in self._declined:
            return "You declined to submit it. The next manager asks again."
        if state == s.STATE_HOLD:
            return "Delete the file `hold` in its folder."
        files = next((files for files, _ in self._ids_in(job_id, state)), None)
        if files is None or state == s.STATE_QUEUE_ERROR:
            return "Look at it with the scheduler's own tools."
        if self._label(job_id, state) == _STOPPED:
            return f"It is never restarted by itself. To continue it: `{sis_command('retry', job)}`."
        remedy = f"See `{sis_command('why', job)}`. Continue it in place with `{sis_command('retry', job)}`"
        if state == s.STATE_RETRY_ERROR:
            remedy += f", or delete submit_log.{files.task_name} in its folder, or raise MAX_SUBMIT_RETRIES."
        else:
            command = sis_command("manager", "-co" if state == s.STATE_ERROR else "-cio")
            remedy += f", or start it over with `{command}`."
        if frozen_for(files.job_folder):
            remedy += " Its code was frozen; either command takes the present code."
        return remedy

    def _explain(self, job: Job) -> None:
        with contextlib.suppress(PermissionError):  # the others of its class are not ours to read
            if not job._sis_setup() and (reason := why_new(job)) is not None:
                logging.info("  its id is new; %s", printable(reason))

    def _log_age(self, job_id: str) -> str | None:
        if gs.PRINT_OLD_LOG_FILE_RUNNING is None:
            return None
        age_s = max((filesystem.age_s(files.log) for files, _ in self._ids_in(job_id, s.STATE_RUNNING)), default=0)
        return f"log unchanged for {age_s:.0f} s" if gs.PRINT_OLD_LOG_FILE_RUNNING < age_s < float("inf") else None

    def _targets_of(self, job: Job) -> list[str]:
        """A job takes no more names than are shown, which keeps this linear in the size of the graph."""
        if self._targets is None:
            self._targets = {}
            for number in self._driver.scheduler.open_targets:
                target = self._driver.targets.taken[number]
                stack = [path.creator for path in target.required_full_list if path.creator is not None]
                while stack:
                    current = stack.pop()
                    names = self._targets.setdefault(current, [])
                    if not current._sis_is_finished and len(names) <= _target_limit() and target.name not in names:
                        names.append(target.name)
                        stack += creators_of(current)
        return self._targets.get(job, [])

    def _show_missing(self) -> None:
        new = [watch for watch in self._driver.needs.missing() if watch.path not in self._missing_shown]
        self._missing_shown.update(watch.path for watch in new)
        for index, watch in enumerate(new[:_MOST_LISTED]):
            logging.error("%s: %s", s.STATE_INPUT_MISSING, printable(describe_missing(watch)))
            if watch.user is not None and index < _MOST_EXPLAINED:  # a renamed output looks like this
                self._explain(watch.user)
        if len(new) > _MOST_LISTED:
            logging.error("%s: and %d more", s.STATE_INPUT_MISSING, len(new) - _MOST_LISTED)


def describe_missing(watch: WatchedPath) -> str:
    path, user = watch.path, watch.user
    needed_by = "An output needs it" if user is None else f"{user}, constructed at {user._sis_origin}, needs it"
    if watch.why_missing is not None:
        return watch.why_missing if user is None else f"{watch.why_missing} {needed_by}."
    if availability_hook(path) is not None:
        return f"{path.get_path()} is not available, says its `available` function. {needed_by}."
    if path.creator is None:
        return f"{path.get_path()} does not exist. {needed_by}. Create it, or correct the path."
    fault = describe_absence(path.creator, path.path) if watch.unwritten else "does not report it as available"
    return (
        f"{path.get_path()}: {path.creator} is finished, but {fault}. {needed_by}. "
        "To run that job again, remove its folder."
    )


def _target_limit() -> int:
    return _MOST_TARGETS if gs.SHOW_JOB_TARGETS is True else int(gs.SHOW_JOB_TARGETS)


def _some(names: list[str], limit: int) -> str:
    return ", ".join([*names[:limit], "..."] if len(names) > limit else names)


def why_new(job: Job) -> str | None:
    """Compares with the latest jobs of its class that the config no longer builds."""
    parent, own_name = os.path.split(folder_of(job).path)
    module, prefix = os.path.dirname(job._sis_id()), f"{type(job).__name__}."
    names = [name for name in filesystem.listing(parent) if name.startswith(prefix) and ".cleared." not in name]
    names = [name for name in names if name != own_name and f"{module}/{name}" not in created_jobs]
    by_age = sorted(names[: 10 * _MOST_COMPARED], key=lambda name: filesystem.age_s(f"{parent}/{name}"))
    latest = by_age[:_MOST_COMPARED]
    candidates = []
    own = argument_record(job) if latest else {}
    for name in latest:
        try:
            record = JobFolder(f"{parent}/{name}").arguments()
        except (OSError, UserError):
            continue
        if record is not None:
            candidates.append((argument_records.differences(record, own, traits_of(job).unhashed_names()), name))
    if not candidates:
        return None
    differences, name = min(candidates, key=lambda candidate: len(candidate[0]))
    if not differences:
        return f"it has the arguments of {name}, so its hash() or __sis_version__ has changed"
    shown = [str(difference) for difference in differences[:_MOST_DIFFERENCES]]
    if len(differences) > len(shown):
        shown.append(f"and {len(differences) - len(shown)} more")
    return f"compared with {name}: {'; '.join(shown)}"
