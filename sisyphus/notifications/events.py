"""What there is to tell. Whoever looks at the same records finds the same events, with the same keys."""

import hashlib
import os
import time
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from sisyphus import global_constants as s
from sisyphus.attempts.logs import telling_log
from sisyphus.base import filesystem
from sisyphus.base.notices import duration, printable
from sisyphus.notifications.wishes import FAILED, RESTARTED, STUCK
from sisyphus.store.records import Cause, Outcome, Restart, Step, Verdict
from sisyphus.store.task_files import ERROR, Attempt, History, TaskFiles

_LOG_LINES = 20
_LONGEST_LINE = 200


class Event(NamedTuple):
    key: str
    kind: str
    name: str  # of its job; for the whole graph, of the setup
    cause: str
    time: float
    commands: Sequence[str] = ()
    log: str | None = None
    log_tail: Sequence[str] = ()
    blocks: str = ""


def key_of(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


def ends_of(
    files: TaskFiles, history: History, failure: str | None, kinds: Collection[str], since: float
) -> Iterator[Event]:
    """Restarts, and the `failure` if the id has failed for good. Each still lacks its job's name, commands and log.

    What came before `since` is news only if its submitter wanted to hear of it. So NOTIFY tells nothing of its past.
    """
    wanted: Collection[str] = ()

    def is_news(kind: str, at: float) -> bool:
        return kind in kinds and (at >= since or kind in wanted)

    for attempt in history.attempts:
        wanted = wanted if attempt.intent is None else attempt.intent.notify_on
        for run in _restarted_runs(attempt):
            if is_news(RESTARTED, run.time):
                saved = "" if run.checkpoint is None else f" It goes on from step {run.checkpoint}."
                cause = f"{run.outcome.detail.removesuffix('.')}.{saved}"
                yield _event(files, RESTARTED, run.time, cause, run.outcome)
    if failure is not None and not history.stopped:
        verdict = history.last and history.last.verdict
        # The original's worker leaves no verdict.
        at = verdict.time if verdict else max(map(filesystem.written_at, (files.path(ERROR), files.log)))
        if is_news(FAILED, at):
            yield _event(files, FAILED, at, failure or "it failed", history.last_outcome)


def _restarted_runs(attempt: Attempt) -> list[Restart | Verdict]:
    runs: list[Restart | Verdict] = [*attempt.restarts]
    if (verdict := attempt.verdict) and verdict.step is Step.SUBMIT and verdict.outcome.cause.ran:
        runs.append(verdict)
    return [run for run in runs if _is_mishap(run.outcome)]


def _is_mishap(outcome: Outcome) -> bool:
    return outcome.cause is not Cause.SUCCEEDED and not outcome.planned and not outcome.resizing


def stall_of(files: TaskFiles, state: str, why: str, after_s: float) -> Event | None:
    """Once for a wait in the queue, and once for each step at which a running task stands still."""
    attempt = next(reversed(files.attempts()), None)
    if attempt is None or (record := attempt.latest_record) is None:
        return None
    began = max([record.time, *(run.time for run in (*attempt.restarts, attempt.verdict) if run)])
    if state != s.STATE_RUNNING:
        since, step, text = began, None, "it has been queued"
    elif (progress := files.progress(attempt.number)) is not None:
        since = max(began, filesystem.written_at(files.progress_file(attempt.number)))
        step, text = progress.step, f"it has stayed at step {progress.step:.10g}"
    else:
        since = max(began, *map(filesystem.written_at, [files.log, *files.further_logs()]))
        step, text = None, "it has written no output"
    if (waited_s := time.time() - since) < after_s:
        return None
    cause = f"{text} for {duration(waited_s / 3600)}" + (f" ({why})" if why else "")
    log = None if state != s.STATE_RUNNING else max([files.log, *files.further_logs()], key=filesystem.written_at)
    return Event(_key(files, STUCK, began, state == s.STATE_RUNNING, step), STUCK, "", cause, time.time(), log=log)


def described(event: Event, name: str, commands: Sequence[str]) -> Event:
    lines = [] if event.log is None else filesystem.tail(event.log, _LOG_LINES).splitlines()
    tail = [printable(line)[:_LONGEST_LINE] for line in lines]
    return event._replace(name=name, commands=commands, log=event.log and os.path.relpath(event.log), log_tail=tail)


def _event(files: TaskFiles, kind: str, at: float, cause: str, outcome: Outcome | None) -> Event:
    return Event(_key(files, kind, at), kind, "", cause, at, log=telling_log(files, outcome))


def _key(files: TaskFiles, *facts: object) -> str:
    """A record's time tells it from that of the same attempt before the job was cleared."""
    return key_of(os.path.basename(files.job_folder), files.task_name, files.task_id, *facts)
