"""Reads Grid Engine's queue, and its accounting of the jobs that have left it."""

import logging
import math
import os
import re
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple
from xml.etree import ElementTree

from sisyphus import global_settings as gs
from sisyphus.base.process import user_name
from sisyphus.base.units import MOST_TASK_IDS
from sisyphus.engines.batch.queue import NoAnswer, QueueEntry
from sisyphus.engines.batch.scheduler import Ask, Tag
from sisyphus.engines.sge.script import CONTEXT_KEY

UNREACHABLE = "unreachable"  # Grid Engine lists a job as running for as long as its host is away

# The listing lacks a job's tag, folder and reason, so those are asked for apart.
_MOST_IN_A_QUERY = 1000
_MOST_ASKED_FOR_REASONS = 20
_MOST_CLEARINGS = 3
_RANGE = re.compile(r"(\d{1,18})(?:-(\d{1,18})(?::([1-9]\d{0,17}))?)?")
_FIELD = re.compile(r"(job_number|cwd|context|scheduling info|error reason)\s*\d*:\s+(.*)")
_ERROR_STAMP = re.compile(r"^\S+ \S+ \[\d+:\d+\]: (error: )?")


class QstatRow(NamedTuple):
    job: str
    index: int  # type: ignore[assignment]
    letters: str
    name: str


class Details(NamedTuple):
    folder: str = ""
    tag: Tag | None = None
    reason: str = ""


class Qstat:
    def __init__(self, ask: Ask, ignored: Collection[str]) -> None:
        self._ask = ask
        self._ignored = ignored
        self._details: dict[str, Details] = {}
        self._asked: Counter[str] = Counter()
        self._cleared: Counter[str] = Counter()

    def read(self, clear_errors: bool, colleagues: Iterable[str] = ()) -> list[QueueEntry]:
        reply = self._ask(["qstat", "-xml", "-f", "-ne", "-u", ",".join([user_name(os.getuid()), *colleagues])])
        try:
            rows = parse_rows("\n".join(reply.lines)) if reply.status == 0 else None
        except ElementTree.ParseError:
            rows = None
        if rows is None:
            raise NoAnswer(f"qstat failed: {reply.errors or 'its answer is not a listing'}")
        rows = [row for row in rows if self._ignored_ids(row).isdisjoint(self._ignored)]
        self._learn(rows)
        entries = [self._entry(row) for row in rows]
        return self._clear(entries) if clear_errors else entries

    @staticmethod
    def _ignored_ids(row: QstatRow) -> set[str]:
        return {row.job, f"{row.job}.{row.index}"}

    def _learn(self, rows: list[QstatRow]) -> None:
        jobs = dict.fromkeys(row.job for row in rows)
        self._details = {job: details for job, details in self._details.items() if job in jobs}
        self._asked = Counter({job: self._asked[job] for job in jobs})
        wanted = [job for job in jobs if job not in self._details]
        # The scheduler has a reason only after its first pass. Errors come first, as they need the user.
        unexplained = [row.job for row in rows if "E" in row.letters]
        unexplained += [row.job for row in rows if row.letters == "qw" and self._asked[row.job] < 2]
        wanted = list(dict.fromkeys([*wanted, *list(dict.fromkeys(unexplained))[:_MOST_ASKED_FOR_REASONS]]))
        self._asked.update(wanted)
        for first in range(0, len(wanted), _MOST_IN_A_QUERY):
            reply = self._ask(["qstat", "-j", ",".join(wanted[first : first + _MOST_IN_A_QUERY])])
            if reply.status != 0 and "do not exist" not in reply.text:
                raise NoAnswer(f"qstat failed: {reply.text}")
            self._details |= parse_details(reply.lines)

    def _entry(self, row: QstatRow) -> QueueEntry:
        details, state = self._details.get(row.job, Details()), _our_state(row.letters)
        reason = "" if state == gs.STATE_RUNNING else "on hold" if row.letters.startswith("h") else details.reason
        element = f"{row.job}.{row.index}"
        return QueueEntry(
            element, row.job, row.index, state, row.letters, reason, row.name, details.folder, details.tag
        )

    def _clear(self, entries: list[QueueEntry]) -> list[QueueEntry]:
        """An error is often a folder that the node did not see yet. One that stays is shown."""
        failed = {
            entry.id: entry
            for entry in entries
            if entry.state == gs.STATE_QUEUE_ERROR and self._cleared[entry.id] < _MOST_CLEARINGS and _is_ours(entry)
        }
        if failed:
            self._cleared.update(failed.keys())
            first = next(iter(failed.values()))
            logging.info("Clearing the error of %d in the queue, such as %s: %s", len(failed), first.id, first.reason)
            self._ask(["qmod", "-cj", ",".join(failed)])
        return [entry._replace(state=gs.STATE_QUEUE) if entry.id in failed else entry for entry in entries]


def _is_ours(entry: QueueEntry) -> bool:
    return bool(entry.folder) and os.path.realpath(entry.folder) == os.path.realpath(gs.BASE_DIR)


def _our_state(letters: str) -> str:
    """A state that we do not know, such as a suspension, is a live one: to think otherwise could run a task twice."""
    if letters == UNREACHABLE:
        return gs.STATE_UNKNOWN
    return gs.STATE_QUEUE_ERROR if "E" in letters else gs.STATE_QUEUE if "q" in letters else gs.STATE_RUNNING


def parse_rows(text: str) -> list[QstatRow]:
    """A job on several hosts is listed under each."""
    root = ElementTree.fromstring(text[max(text.find("<job_info"), 0) : text.rfind(">") + 1])
    queues = [queue for queue in root.iter("Queue-List") if "u" in queue.findtext("state", "")]
    away = {(row.job, row.index) for queue in queues for row in _rows(queue)}
    rows = {(row.job, row.index): row for row in _rows(root)}
    return [row._replace(letters=UNREACHABLE) if key in away else row for key, row in rows.items()]


def _rows(parent: ElementTree.Element) -> Iterator[QstatRow]:
    for job in parent.iter("job_list"):
        number, letters = job.findtext("JB_job_number", "0"), job.findtext("state", "")
        for first, last, step in _RANGE.findall(job.findtext("tasks") or "1"):
            indices = range(int(first), int(last or first) + 1, int(step or 1))
            for index in indices[:1] if int(last or first) > MOST_TASK_IDS else indices:  # that array is not ours
                yield QstatRow(number, index, letters, job.findtext("JB_name", ""))


def parse_details(lines: Iterable[str]) -> dict[str, Details]:
    found: dict[str, dict[str, str]] = {}
    fields: dict[str, str] = {}
    for match in filter(None, map(_FIELD.match, lines)):
        if match[1] == "job_number":
            fields = found.setdefault(match[2].strip(), {})
        fields.setdefault(match[1], match[2])
    return {job: _details(fields) for job, fields in found.items()}


def _details(fields: dict[str, str]) -> Details:
    tag = Tag.parse(f",{fields.get('context', '')}".partition(f",{CONTEXT_KEY}=")[2])
    reason = _ERROR_STAMP.sub("", fields.get("error reason") or fields.get("scheduling info", ""))
    return Details(fields.get("cwd", ""), tag, "" if "turned off" in reason else reason.strip())


_PAUSE_AFTER_FAILURE_S = 300
_LIMIT_ENFORCED = 37  # h_rt, h_cpu or h_vmem
_KILLED = "137"
_SLACK_S = 1


class Accounting:
    def __init__(self, ask: Ask) -> None:
        self._ask = ask
        self._records: dict[str, dict[str, str]] = {}
        self._expected: dict[str, float] = {}
        self._paused_until = 0.0

    def expect(self, element: str, hours: float) -> None:
        """Puts a job into the next query, so that many that end together cost one."""
        if element not in self._records:
            self._expected[element] = hours

    def record(self, element: str, hours: float) -> dict[str, str]:
        """Empty if accounting is off, slow or behind."""
        self.expect(element, hours)
        if element not in self._records and time.monotonic() >= self._paused_until:
            self._query()
        return self._records.pop(element, {})

    def _query(self) -> None:
        """qacct takes one job or a span of time, and reads its whole file for either."""
        expected, self._expected = self._expected, {}
        jobs = {element.partition(".")[0] for element in expected}
        days = math.ceil(max(expected.values()) / 24) + 7
        which = ["-j", *jobs] if len(jobs) == 1 else ["-o", user_name(os.getuid()), "-d", str(days), "-j"]
        reply = self._ask(["qacct", *which])
        if reply.status != 0 and "not found" not in reply.text:
            self._paused_until = time.monotonic() + _PAUSE_AFTER_FAILURE_S
        records = parse_records(reply.lines)
        self._records |= {element: records.get(element, {}) for element in expected}


def parse_records(lines: Iterable[str]) -> dict[str, dict[str, str]]:
    """The last of each item. For one on several hosts that is the job's own, which ends after its parts."""
    records: list[dict[str, str]] = [{}]
    for line in lines:
        if line.startswith("====="):
            records.append({})
        elif len(words := line.split()) > 1:
            records[-1][words[0]] = words[1]
    return {f"{record.get('jobnumber')}.{record.get('taskid')}": record for record in records}


def termination_info(record: dict[str, str], limit_s: float) -> dict[str, Any]:
    """Where the record says nothing, the worker's own guess stands."""
    is_enforced = record.get("failed") == str(_LIMIT_ENFORCED)
    elapsed = re.match(r"\d+", record.get("ru_wallclock", ""))
    if (is_enforced or record.get("exit_status") == _KILLED) and elapsed and int(elapsed[0]) >= limit_s - _SLACK_S:
        return {"out_of_time": True, "out_of_memory": False}
    return {"out_of_memory": True} if is_enforced else {}
