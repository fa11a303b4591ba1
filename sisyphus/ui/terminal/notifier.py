"""A manager's part in notifications. It finds the events, lets a burst gather, and has it sent."""

import contextlib
import dataclasses
import itertools
import logging
import math
import os
import time
from collections.abc import Iterator

from sisyphus import global_settings as gs
from sisyphus.attempts.policy import WITH_ENGINE
from sisyphus.base import notices
from sisyphus.base.errors import UserError
from sisyphus.base.notices import counted, some
from sisyphus.base.process import beat_interval_s
from sisyphus.job import Job
from sisyphus.manager import events as e
from sisyphus.manager.driver import Driver
from sisyphus.manager.scheduler import FAILED
from sisyphus.notifications import events, wishes
from sisyphus.notifications.events import Event, key_of
from sisyphus.notifications.receivers import Receiver, await_senders, receivers_of, try_out
from sisyphus.store.job_folder import folder_of
from sisyphus.store.task_files import TaskFiles
from sisyphus.ui.terminal.reporter import describe_missing
from sisyphus.ui.text import sis_command
from sisyphus.views.blocking import blocking_in
from sisyphus.views.snapshot import aliases, is_output, output_name

_TURN_S = 0.5
_SLICE_S = 0.02
_LONGEST_PAUSE_S = 3600  # between two tries at a receiver
_LOOKS_PER_STUCK_TIME = 4
_MOST_IDS = 100  # of one job, at one look
_MOST_NAMED = 10


@dataclasses.dataclass
class _Line:
    """To one receiver."""

    receiver: Receiver
    known_at_start: frozenset[str]
    send_at: float = math.inf
    failures: int = 0


class Notifier:
    def __init__(self, driver: Driver) -> None:
        """Raises what is wrong with the settings, before anything is submitted."""
        self._driver = driver
        self._wishes = wishes.from_settings()
        receivers = receivers_of(self._wishes)
        for receiver, fault in zip(receivers, try_out(receivers), strict=True):
            if fault:
                raise UserError(f"{receiver.name} cannot be used: {fault}. Compare it with Apprise's list of URLs.")
        self._lines: list[_Line] = []
        for receiver in receivers:
            with _harmless():
                self._lines.append(_Line(receiver, receiver.mailbox.keys()))
        self._since = time.time()
        self._turn_at = self._beat_at = self._round_at = 0.0
        self._told: set[str] = set()
        self._under_way: dict[str, list[TaskFiles]] = {}  # by job, if their restarts or stalls are wanted
        self._round: list[str] = []
        self._failures: list[tuple[Job, Event]] = []  # what they block is found when they are sent

    def note(self, change: e.Announce) -> None:
        """At once, because a hook or CLEAR_ERROR may soon take the records away."""
        with _harmless():
            if change.state in FAILED:
                self._note_failure(change.job)
            elif change.state not in WITH_ENGINE:
                self._note_restarts(change.job)
            self._under_way.pop(change.job, None)
            if change.state in WITH_ENGINE and {wishes.RESTARTED, wishes.STUCK} & {*self._wishes.kinds}:
                self._under_way[change.job] = [files for files, *_ in self._ids(change.job, *WITH_ENGINE)]

    def turn(self, now: float) -> float:
        """Returns when it next wants one."""
        if now >= self._turn_at:
            self._turn_at = now + _TURN_S
            self._look_at_some(now)
            if is_beat := now >= self._beat_at:
                self._beat_at = now + beat_interval_s(gs.HEARTBEAT_TIMEOUT)
            for line in self._lines:
                with _harmless():
                    if is_beat:
                        line.receiver.mailbox.attend()
                    self._advance(line, now)
        return self._turn_at

    def close(self, is_over: bool) -> None:
        """`is_over`: the manager has nothing left to do. If it was interrupted, it waits for no sender."""
        with _harmless():
            if is_over:
                self._note_end()
            self._add_what_is_blocked()
        for receiver in (line.receiver for line in self._lines):
            with _harmless():
                receiver.mailbox.leave()  # first, so that a worker whose event comes too late sends it itself
                if receiver.mailbox.due_keys():
                    receiver.start_sending()
        for remark in await_senders(line.receiver for line in self._lines) if is_over else ():
            logging.warning("%s", remark)

    # Finding events

    def _ids(self, job_id: str, *states: str) -> Iterator[tuple[TaskFiles, str, str]]:
        """With the state of each, and the reason for that."""
        status, folder = self._driver.agenda.status(job_id), folder_of(self._driver.agenda.job(job_id))
        for task_id in status.ids_in(*states)[:_MOST_IDS] if status.task else ():
            yield folder.task(status.task or "", task_id), status.ids[task_id].state, status.ids[task_id].why

    def _note_failure(self, job_id: str) -> None:
        if broken := self._driver.scheduler.jobs[job_id].broken:
            cause = broken.rpartition("\n")[2]
            self._tell_of(job_id, Event(key_of(job_id, cause), wishes.FAILED, "", cause, time.time()))
        for files, _, why in self._ids(job_id, *FAILED):
            for event in events.ends_of(files, files.history(), why, self._wishes.kinds, self._since):
                self._tell_of(job_id, event)

    def _note_restarts(self, job_id: str) -> None:
        for files in self._under_way.get(job_id, ()) if wishes.RESTARTED in self._wishes.kinds else ():
            for event in events.ends_of(files, files.history(), None, self._wishes.kinds, self._since):
                self._tell_of(job_id, event)

    def _look_at_some(self, now: float) -> None:
        """A round of all jobs that are under way takes as many turns as it needs."""
        stuck_after_s = self._wishes.stuck_after_s
        if not self._round and now >= self._round_at:
            self._round = list(self._under_way)
            self._round_at = now + min(gs.WAIT_PERIOD_BETWEEN_CHECKS, stuck_after_s / _LOOKS_PER_STUCK_TIME)
        while self._round and time.monotonic() < now + _SLICE_S:
            with _harmless():
                self._note_restarts(job_id := self._round.pop())
                for files, state, why in self._ids(job_id, *WITH_ENGINE) if wishes.STUCK in self._wishes.kinds else ():
                    if event := events.stall_of(files, state, why, stuck_after_s):
                        self._tell_of(job_id, event)

    def _note_end(self) -> None:
        driver = self._driver
        for watch in driver.needs.missing() if driver.scheduler.open_targets and driver.scheduler.started else ():
            path = watch.path.get_path()
            name = os.path.basename(path) if watch.user is None else _name(watch.user)
            cause, commands = describe_missing(watch), [sis_command("status")]
            self._tell(Event(key_of(path, name), wishes.FAILED, name, cause, time.time(), commands))
        is_done = not (driver.scheduler.open_targets or driver.targets.failed_hooks or driver.links.failed_reports)
        if is_done and driver.has_finished_jobs and wishes.DONE in self._wishes.kinds:
            targets = driver.targets.taken
            names = sorted({output_name(target) for target in targets if is_output(target)})
            graph = key_of(sorted({path.rel_path() for target in targets for path in target.required_full_list}))
            cause = f"{counted(len(names), 'output')}: {some(names, _MOST_NAMED)}" if names else "no job is left"
            for line in self._lines:
                # Managers that have worked side by side find the same key. One that does it all again finds the next.
                key = next(key for n in itertools.count() if (key := key_of(graph, n)) not in line.known_at_start)
                line.receiver.put(Event(key, wishes.DONE, "", cause, time.time(), [sis_command("status")]))

    def _tell_of(self, job_id: str, event: Event) -> None:
        if self._is_wanted(event):
            job = self._driver.agenda.job(job_id)
            can_retry = event.kind == wishes.FAILED and not self._driver.scheduler.jobs[job_id].broken
            verbs = ("why", "retry") if can_retry else ("why",)
            event = events.described(event, _name(job), [sis_command(verb, job_id) for verb in verbs])
            if self._tell(event) and event.kind == wishes.FAILED:
                self._failures.append((job, event))

    def _is_wanted(self, event: Event) -> bool:
        return event.kind in self._wishes.kinds and event.key not in self._told

    def _tell(self, event: Event) -> bool:
        """Whether any receiver is yet to hear of it."""
        lines = [line for line in self._lines if self._is_wanted(event) and event.key not in line.known_at_start]
        for line in lines:
            line.receiver.put(event)
        self._told.add(event.key)
        return bool(lines)

    # Sending

    def _add_what_is_blocked(self) -> None:
        failures, self._failures = self._failures, []
        blocking, jobs = blocking_in(self._driver), self._driver.scheduler.jobs
        for line in self._lines if failures else ():
            due = line.receiver.mailbox.due_keys()
            for job, event in failures:
                if event.key in due and jobs[job._sis_id()].state in FAILED:
                    line.receiver.put(event._replace(blocks=str(blocking.blocked_by(job))))

    def _advance(self, line: _Line, now: float) -> None:
        receiver = line.receiver
        if (fault := receiver.result()) is not None:
            line.failures = line.failures + 1 if fault else 0
        if fault:
            pause_s = max(self._wishes.delay_s, 1) * 2 ** min(line.failures - 1, 12)
            line.send_at = now + min(pause_s, _LONGEST_PAUSE_S)
            notices.warn(
                f"{receiver.name} {fault}", f"Nothing was sent to {receiver.name}: {fault}. It is tried again.", ""
            )
        if receiver.sender is not None:
            return
        if not receiver.mailbox.due_keys():
            line.send_at = math.inf
            return
        if line.send_at == math.inf:
            line.send_at = now + self._wishes.delay_s
        if now >= line.send_at:
            line.send_at = math.inf
            self._add_what_is_blocked()
            receiver.start_sending()


def _name(job: Job) -> str:
    return next(iter(aliases(job)), job._sis_id().rpartition("/")[2])


@contextlib.contextmanager
def _harmless() -> Iterator[None]:
    try:
        yield
    except (OSError, UserError) as error:
        notices.warn("notifications", f"A notification may be lost: {error}", where="")
