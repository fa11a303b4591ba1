"""The files of one task id: the original's markers, and our numbered attempts."""

import contextlib
import os
import re
import time
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from sisyphus.base import copies, filesystem, versioned_json
from sisyphus.base.errors import why_unwritable
from sisyphus.base.process import ProcessId
from sisyphus.base.settings_files import PRIVATE
from sisyphus.global_constants import JOB_FINISHED_ARCHIVE, JOB_FINISHED_MARKER
from sisyphus.store import literals
from sisyphus.store.records import (
    Cause,
    Claim,
    Heartbeat,
    Intent,
    JoinRequest,
    Outcome,
    Progress,
    Restart,
    Rqmt,
    Step,
    UsableSizes,
    Verdict,
)

FINISHED = "finished"
ERROR = "error"
STOPPED = "stopped"
PINS = "pins"  # a folder in PRIVATE

_SIZES = "sizes"
_NUMBERED = re.compile(r"(?:intent|claim|verdict)\.(\d+)")
_Record = TypeVar("_Record")
_NOBODY = ProcessId("an unknown host", "", 0, 0)
_DAMAGED_CLAIM = Claim("unknown", "unknown", _NOBODY, nodes=1, gpus="", time=0)
_DAMAGED_VERDICT = Verdict(Outcome(Cause.LOST, "its verdict is unreadable"), None, Step.SUBMIT, time=0)


class Attempt(NamedTuple):
    number: int
    intent: Intent | None = None
    claim: Claim | None = None
    verdict: Verdict | None = None
    marked: bool = False  # the verdict's marker was written, so its absence is the user's wish
    restarts: Sequence[Restart] = ()  # inside its allocation
    stopped: bool = False  # by the user, who may since have deleted the marker
    reopened: bool = False  # the user has asked to go on after it

    @property
    def latest_record(self) -> Intent | Claim | None:
        """That of its worker, or else of its submission."""
        return self.claim if self.claim is not None and self.claim.allocation else self.intent


class History(NamedTuple):
    """All that the files say about one task id."""

    finished: bool = False
    error: bool = False
    started: bool = False
    failed_tries: int = 0  # before the one that `error` stands for
    submissions: Sequence[Rqmt] = ()
    attempts: Sequence[Attempt] = ()
    stopped: bool = False  # by the user

    @property
    def last(self) -> Attempt | None:
        return self.attempts[-1] if self.attempts else None

    @property
    def open_attempt(self) -> Attempt | None:
        return self.last if self.last is not None and self.last.verdict is None else None

    @property
    def next_number(self) -> int:
        return self.attempts[-1].number + 1 if self.attempts else 1

    @property
    def last_intent(self) -> Intent | None:
        return next((attempt.intent for attempt in reversed(self.attempts) if attempt.intent), None)

    @property
    def last_outcome(self) -> Outcome | None:
        verdicts = (attempt.verdict for attempt in reversed(self.attempts))
        return next((v.outcome for v in verdicts if v and v.outcome.cause is not Cause.WITHDRAWN), None)


class TaskFiles:
    def __init__(self, job_folder: str, task_name: str, task_id: int) -> None:
        self.job_folder = job_folder
        self.task_name = task_name
        self.task_id = task_id
        self._suffix = f"{task_name}.{task_id}"
        self.records_folder = f"{job_folder}/{PRIVATE}/{self._suffix}"

    def name(self, kind: str) -> str:
        return f"{kind}.{self._suffix}"

    def path(self, kind: str) -> str:
        return f"{self.job_folder}/{self.name(kind)}"

    @property
    def log(self) -> str:
        return self.path("log")

    def node_log(self, node_rank: int) -> str:
        return f"{self.log}.{node_rank}"

    def process_log(self, process_name: str) -> str:
        return f"{self.log}.{process_name}"

    def further_logs(self) -> list[str]:
        """Of nodes and processes, from any attempt."""
        prefix = f"{self.name('log')}."
        names = (name for name in filesystem.listing(self.job_folder) if name.startswith(prefix))
        return sorted(f"{self.job_folder}/{name}" for name in names if not name.startswith(f"{prefix}error."))

    def registry_folder(self, number: int, generation: int) -> str:
        return f"{self.records_folder}/registry.{number}.{generation}"

    def nodes_folder(self, number: int) -> str:
        return f"{self.records_folder}/nodes.{number}"

    def stop_flag(self, number: int, generation: int, node_rank: int) -> str:
        return f"{self.records_folder}/stop.{number}.{generation}.{node_rank}"

    def import_logs(self, number: int) -> str:
        return f"{self.records_folder}/imports.{number}."  # and a host

    def progress_file(self, number: int) -> str:
        return f"{self.records_folder}/progress.{number}"

    @property
    def sizes_file(self) -> str:
        return f"{self.records_folder}/{_SIZES}"

    # Reading

    def history(self, fresh: bool = False) -> History:
        """`fresh` is for acting on it: a cached listing may hide an attempt, an interruption or a try."""
        if fresh:
            self.refresh_records()
        attempts = self.attempts()  # before the markers: a marked verdict then guarantees a complete listing
        last = attempts[-1] if attempts else None
        marker = last.verdict.marker if last is not None and last.verdict is not None else None
        if marker == FINISHED and os.path.exists(self.path(FINISHED)):
            return History(finished=True, started=True, attempts=attempts)
        if fresh and any(attempt.claim for attempt in attempts):
            filesystem.refresh(self.job_folder)
        names = filesystem.glance(self.job_folder)
        is_crowded = isinstance(names, filesystem.LookUps)
        due = self._implied_by(attempts) if is_crowded else [self.name(marker)] if marker is not None else []
        if any(name not in names for name in due):
            filesystem.refresh(self.job_folder)  # a stale cache must not pass for a file deleted by hand
            names = filesystem.listing(self.job_folder)
        return self.history_from(names, submissions_of(self.job_folder, self.task_name, names, self.task_id), attempts)

    def _implied_by(self, attempts: Sequence[Attempt]) -> Iterator[str]:
        """The files that should be in the job's folder, unless the user has deleted them."""
        if not attempts or (last := attempts[-1]).reopened:
            return
        if last.verdict is not None and last.verdict.marker is not None:
            yield self.name(last.verdict.marker)
        if last.stopped:
            yield self.name(STOPPED)
        ran = [attempt for attempt in attempts if attempt.claim is not None and attempt.claim.allocation]
        if ran:
            yield self.name("log")
        failed = [one for one in ran if one.verdict is not None and one.verdict.marker == ERROR and not one.reopened]
        if failed and failed[-1] is ran[-1]:  # the next worker will set that try aside
            failed.pop()
            yield self.name(ERROR)
        for number in range(len(failed)):
            yield os.path.basename(self._failed_log(number + 1))

    def refresh_records(self) -> None:
        filesystem.refresh(self.records_folder)

    def history_from(
        self, names: Container[str], submissions: dict[int, list[Rqmt]], attempts: Sequence[Attempt] = ()
    ) -> History:
        failed_tries = 0
        while os.path.basename(self._failed_log(failed_tries + 1)) in names:
            failed_tries += 1
        return History(
            finished=any(name in names for name in (self.name(FINISHED), JOB_FINISHED_MARKER, JOB_FINISHED_ARCHIVE)),
            error=self.name(ERROR) in names,
            started=self.name("log") in names,
            failed_tries=failed_tries,
            submissions=submissions.get(self.task_id, ()),
            attempts=attempts,
            stopped=self.name(STOPPED) in names,
        )

    def has_records(self, private_names: frozenset[str]) -> bool:
        return self._suffix in private_names

    def attempts(self) -> list[Attempt]:
        names = filesystem.listing(self.records_folder)
        return [
            Attempt(
                number,
                versioned_json.read(f"{self.records_folder}/intent.{number}", Intent.parse)
                if f"intent.{number}" in names
                else None,
                self.claim(number) if f"claim.{number}" in names else None,
                self.verdict(number) if f"verdict.{number}" in names else None,
                marked=f"marked.{number}" in names,
                restarts=self._restarts(number, names),
                stopped=f"stopped.{number}" in names,
                reopened=f"reopened.{number}" in names,
            )
            for number in attempt_numbers(names)
        ]

    def restarts(self, number: int) -> list[Restart]:
        return self._restarts(number, filesystem.listing(self.records_folder))

    def _restarts(self, number: int, names: frozenset[str]) -> list[Restart]:
        mine = (name for name in names if name.startswith(f"restart.{number}."))
        found = (versioned_json.read(f"{self.records_folder}/{name}", Restart.parse) for name in mine)
        return sorted(filter(None, found), key=lambda restart: restart.generation)

    def join_requests(self, number: int) -> dict[int, JoinRequest | None]:
        """By their numbers, which count from 1. None for one that is damaged."""
        prefix = f"join.{number}."
        names = (name for name in filesystem.listing(self.records_folder) if name.startswith(prefix))
        return {
            int(name.removeprefix(prefix)): versioned_json.read(f"{self.records_folder}/{name}", JoinRequest.parse)
            for name in names
        }

    def usable_sizes(self) -> Sequence[int] | None:
        """If a script has named any."""
        found = self._read_if_listed(_SIZES, UsableSizes)
        return None if found is None else found.nodes

    def usable_among(self, sizes: Sequence[int]) -> Sequence[int]:
        """The full size always is."""
        usable = self.usable_sizes() if sizes[1:] else None
        return sizes if usable is None else [size for size in sizes if size in usable or size == sizes[-1]]

    def copied_from(self, record: Intent | Claim | None) -> str | None:
        """The job folder whose submission or worker the record is about, if this one is only a copy of that."""
        if record is None:
            return None
        writer = record.process if isinstance(record, Claim) else record.submitter
        origin = record.origin or copies.origin_by_process(writer, self.job_folder)
        return origin.path if origin is not None and copies.is_copy(self.job_folder, origin) else None

    def last_submitter(self) -> int | None:
        """A user id, for want of an intent: that of the submit log's owner."""
        try:
            return os.stat(submit_log(self.job_folder, self.task_name)).st_uid
        except OSError:
            return None

    def was_submitted_since_it_ran(self) -> bool:
        """For want of an intent too."""
        return filesystem.written_at(submit_log(self.job_folder, self.task_name)) > filesystem.written_at(self.log)

    def is_stopped(self) -> bool:
        return self.name(STOPPED) in filesystem.glance(self.job_folder)

    def stop_signal(self) -> str | None:
        """How the user wants it stopped: "USR1", "KILL", or any other text for SIGTERM."""
        return filesystem.tail(self.path(STOPPED), 1) if self.is_stopped() else None

    def _read_if_listed(self, name: str, kind: type[_Record]) -> _Record | None:
        is_listed = name in filesystem.listing(self.records_folder)
        return versioned_json.read_flat(f"{self.records_folder}/{name}", kind) if is_listed else None

    def claim(self, number: int) -> Claim:
        path = f"{self.records_folder}/claim.{number}"
        return versioned_json.read(path, Claim.parse) or _DAMAGED_CLAIM._replace(time=filesystem.written_at(path))

    def verdict(self, number: int) -> Verdict:
        return versioned_json.read(f"{self.records_folder}/verdict.{number}", Verdict.parse) or _DAMAGED_VERDICT

    def is_current(self, number: int, allocation: str) -> bool:
        """False once the attempt has a verdict, or the job's folder was cleared or removed under it."""
        names = filesystem.listing(self.records_folder)
        if f"verdict.{number}" in names or f"claim.{number}" not in names:
            return False
        return self.claim(number).allocation == allocation

    def heartbeat(self, number: int) -> Heartbeat | None:
        return self._read_if_listed(f"heartbeat.{number}", Heartbeat)

    def silent_s(self, number: int) -> float:
        """Roughly how long the attempt has given no sign of life. It compares clocks, so it is never proof."""
        names = filesystem.listing(self.records_folder) & {f"claim.{number}", f"heartbeat.{number}"}
        return min((filesystem.age_s(f"{self.records_folder}/{name}") for name in names), default=0)

    def verdict_age_s(self, number: int, at_claim: int) -> float:
        """How old a verdict was when a later attempt was claimed. Both times are the file server's."""
        try:
            published_at = os.stat(f"{self.records_folder}/verdict.{number}").st_ctime  # which link() sets
            return max(os.stat(f"{self.records_folder}/claim.{at_claim}").st_mtime - published_at, 0)
        except OSError:
            return 0

    def progress(self, number: int) -> Progress | None:
        return self._read_if_listed(f"progress.{number}", Progress)

    def usage(self) -> dict[str, Any]:
        return literals.read_usage(self.path("usage")) if filesystem.is_visible(self.path("usage")) else {}

    def engine_output(self) -> str | None:
        """The newest file in which the engine recorded something for this task id."""
        folder = f"{self.job_folder}/engine"
        pattern = re.compile(rf"(^|\.){re.escape(self.task_name)}\.(.*\.)?{self.task_id}(\.|$)")
        paths = [f"{folder}/{name}" for name in filesystem.listing(folder) if pattern.search(name)]
        return min((path for path in paths if filesystem.tail(path, 1)), key=filesystem.age_s, default=None)

    # Writing

    def publish(self, number: int, record: Intent | Claim | Verdict) -> bool:
        """True for the one caller whose record counts."""
        path = f"{self.records_folder}/{type(record).__name__.lower()}.{number}"
        data, durable = versioned_json.encode(record), isinstance(record, Verdict) and record.marker is not None
        try:
            return filesystem.publish(path, data, durable=durable)
        except FileNotFoundError:
            filesystem.make_subfolder(os.path.dirname(self.records_folder))
            filesystem.make_subfolder(self.records_folder)
            return filesystem.publish(path, data, durable=durable)

    def retract_intent(self, number: int) -> None:
        """Only once the job is finished, so that no worker will act on it."""
        filesystem.remove(f"{self.records_folder}/intent.{number}")

    def why_unwritable(self) -> str:
        return why_unwritable(self.job_folder) or why_unwritable(self.records_folder)

    def can_write(self) -> bool:
        """Trying it also renews this host's listing of the records, in which a first heartbeat may be missing."""
        return filesystem.can_write(self.records_folder)

    def write_marker(self, number: int, verdict: Verdict) -> None:
        """Repeatable, because the verdict's author may die before getting here."""
        if verdict.marker is not None:
            filesystem.touch(self.path(verdict.marker))
            filesystem.touch(f"{self.records_folder}/marked.{number}")

    def record_submission(self, intent: Intent) -> None:
        """For a manager that was killed before it could."""
        notes = {"engine_info": None, "engine_name": intent.engine, "completed_fraction": intent.completed_fraction}
        literals.add_to_submit_log(submit_log(self.job_folder, self.task_name), [self.task_id], intent.rqmt | notes)

    def record_restart(self, number: int, restart: Restart) -> bool:
        path = f"{self.records_folder}/restart.{number}.{restart.generation}"
        return filesystem.publish(path, versioned_json.encode(restart))

    def record_join_request(self, number: int, index: int, request: JoinRequest) -> bool:
        return filesystem.publish(f"{self.records_folder}/join.{number}.{index}", versioned_json.encode(request))

    def mark_stopped(self, why: str) -> None:
        """Nothing starts this id while the marker exists, and its workers end at their next heartbeat."""
        filesystem.append_line(self.path(STOPPED), why)
        if attempts := self.attempts():
            filesystem.touch(f"{self.records_folder}/stopped.{attempts[-1].number}")

    def reopen(self) -> None:
        """Lets this id go on where it is, with all its retries, however it has ended."""
        attempts = self.attempts()
        if not attempts:  # the original ran it
            self.publish(1, Verdict(Outcome(Cause.WITHDRAWN, "it was reopened"), None, Step.SUBMIT, time.time()))
        number = attempts[-1].number if attempts else 1
        filesystem.touch(f"{self.records_folder}/reopened.{number}")
        if attempts and attempts[-1].verdict is not None:
            filesystem.touch(f"{self.records_folder}/marked.{number}")
        for marker in (ERROR, FINISHED, STOPPED):
            filesystem.remove(self.path(marker))

    def write_heartbeat(self, number: int, beat: int) -> None:
        filesystem.write_atomically(f"{self.records_folder}/heartbeat.{number}", versioned_json.encode(Heartbeat(beat)))

    def write_usage(self, usage: dict[str, Any]) -> None:
        literals.write_usage(self.path("usage"), usage)

    def set_failed_try_aside(self, failed_tries: int) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.rename(self.log, self._failed_log(failed_tries + 1))
        filesystem.remove(self.path(ERROR))

    def _failed_log(self, number: int) -> str:
        return f"{self.log}.error.{number:02d}"


def attempt_numbers(names: Iterable[str]) -> list[int]:
    return sorted({int(match[1]) for match in map(_NUMBERED.fullmatch, names) if match})


def submit_log(job_folder: str, task_name: str) -> str:
    return f"{job_folder}/submit_log.{task_name}"


def submissions_of(
    job_folder: str, task_name: str, names: Container[str], task_id: int | None = None
) -> dict[int, list[Rqmt]]:
    """With a `task_id`, those of the other ids may be missing."""
    path = submit_log(job_folder, task_name)
    return literals.read_submit_log(path, task_id) if os.path.basename(path) in names else {}
