"""What squeue last said. There is one query per interval, however many tasks ask."""

import functools
import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from sisyphus import global_settings as gs
from sisyphus.engines._slurm._shell import Ask
from sisyphus.engines._slurm._tags import RELEASED, Tag
from sisyphus.store._job_folder import work_dir_path

_SEPARATOR = "\x1f"
_FORMAT = _SEPARATOR.join(["%F", "%K", "%T", "%r", "%j", "%Z", "%k"])
_LONGEST_BACKOFF_S = 300

_WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD")
_ENDED = ("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "OUT_OF_MEMORY", "DEADLINE", "BOOT_FAIL", "REVOKED")
_MAY_COME_BACK = ("PREEMPTED", "NODE_FAIL")  # ended, unless the next listing shows it requeued


class Entry(NamedTuple):
    array_id: str
    index: int  # type: ignore[assignment]
    slurm_state: str
    reason: str
    name: str
    folder: str
    tag: Tag | None
    has_ended: bool

    @property
    def id(self) -> str:
        return f"{self.array_id}_{self.index}"

    def follows(self, element: str, tag: Tag | None) -> bool:
        """Whether it waits in the chain of the job with this id and tag."""
        is_sibling = self.id != element and element.endswith(f"_{self.index}")
        return is_sibling and self.tag == tag and self.slurm_state == "PENDING"

    @property
    def was_cancelled(self) -> bool:
        return self.slurm_state == "CANCELLED" and not self.name.endswith(RELEASED)

    @property
    def state(self) -> str:
        """A state that we do not know, such as SUSPENDED, is a live one: to think otherwise could run a task twice."""
        if self.has_ended:
            return gs.STATE_UNKNOWN
        if self.slurm_state == "SPECIAL_EXIT":
            return gs.STATE_QUEUE_ERROR
        return gs.STATE_QUEUE if self.slurm_state in (*_WAITING, *_MAY_COME_BACK) else gs.STATE_RUNNING


class Listing:
    def __init__(self, entries: Iterable[Entry], asked_at: float, asked_at_wall: float) -> None:
        self.asked_at = asked_at
        self.asked_at_wall = asked_at_wall
        self.by_id = {entry.id: entry for entry in entries}
        self.by_token = {entry.tag.token: entry for entry in self.by_id.values() if entry.tag is not None}
        self.live = [entry for entry in self.by_id.values() if not entry.has_ended]
        self.ours = [entry for entry in self.live if _may_share_work_dir(entry.folder)]
        self.by_key: dict[tuple[str, int | None], list[Entry]] = {}  # several for a chain, the earliest first
        self.states_by_name: dict[tuple[str, int], str] = {}  # of this work directory's jobs without a tag
        for entry in sorted(self.live, key=lambda one: int(one.array_id)):
            if entry.tag is not None:
                task_id = None if entry.tag.offset is None else entry.index + entry.tag.offset
                for key in entry.tag.keys:
                    self.by_key.setdefault((key, task_id), []).append(entry)
            elif _may_share_work_dir(entry.folder):
                self.states_by_name.setdefault((entry.name, entry.index), entry.state)


@functools.cache
def _may_share_work_dir(folder: str) -> bool:
    """Two setups can hold the same job. They are told apart only where both can be seen from here."""
    theirs, ours = os.path.join(folder, gs.WORK_DIR), work_dir_path()
    return not os.path.isdir(folder) or os.path.realpath(theirs) == os.path.realpath(ours)


def parse_entries(lines: Iterable[str], before: Listing | None) -> list[Entry]:
    entries = []
    for fields in (line.split(_SEPARATOR, 6) for line in lines):
        if len(fields) != 7 or not fields[0].strip().isdigit():
            continue  # a login banner, or the second line of a comment
        array_id, index_text, state, reason, name, folder, comment = (field.strip() for field in fields)
        index = int(index_text) if index_text.isdigit() else 1
        last = None if before is None else before.by_id.get(f"{array_id}_{index}")
        stayed = last is not None and last.slurm_state == state
        has_ended = state in _ENDED or (state in _MAY_COME_BACK and stayed)
        entries.append(Entry(array_id, index, state, reason, name, folder, Tag.parse(comment), has_ended))
    return entries


class Queue:
    def __init__(self, ask: Ask) -> None:
        self.in_background = False  # in a manager, where a hanging squeue must not hold up other work
        self._ask = ask
        self._listing: Listing | None = None
        self._thread: threading.Thread | None = None
        self._due_at: float | None = None
        self._failures = 0
        self._reasons_shown: set[str] = set()

    @property
    def last(self) -> Listing | None:
        return self._listing

    def listing(self) -> Listing | None:
        """The latest answer, renewed if it is time. None if there never was one, which is not an empty queue."""
        is_first = self._due_at is None
        if (self._due_at is None or time.monotonic() >= self._due_at) and not (
            self._thread and self._thread.is_alive()
        ):
            self._thread = threading.Thread(target=self._query, name="squeue", daemon=True)
            self._due_at = time.monotonic() + interval_s()
            self._thread.start()
            self._thread.join(None if not self.in_background else 10 if is_first else 0)
        return self._listing

    def renewed(self) -> Listing | None:
        """For the rare question that an older answer would get wrong."""
        self._query()
        return self._listing

    def _query(self) -> None:
        asked_at, asked_at_wall = time.monotonic(), time.time()
        # Ended jobs stay listed for some minutes, and tell how they ended even where there is no accounting.
        reply = self._ask(["squeue", "--noheader", "--array", "--all", "--states=all", "--me", f"--format={_FORMAT}"])
        if reply.status != 0:
            self._failures += 1
            pause_s = min(interval_s() * 2 ** min(self._failures - 1, 10), max(_LONGEST_BACKOFF_S, interval_s()))
            self._due_at = time.monotonic() + pause_s
            logging.warning(
                "squeue failed: %s. Tasks keep their last state; asking again in %g s.", reply.errors, pause_s
            )
            return
        self._failures = 0
        self._listing = Listing(parse_entries(reply.lines, self._listing), asked_at, asked_at_wall)
        if self.in_background:
            self._show_new_reasons(self._listing)

    def _show_new_reasons(self, listing: Listing) -> None:
        waiting = [entry for entry in listing.ours if entry.slurm_state == "PENDING"]
        reasons = Counter(entry.reason for entry in waiting if entry.reason not in ("None", ""))
        for reason in reasons.keys() - self._reasons_shown:
            first = next(entry for entry in waiting if entry.reason == reason)
            others = f" and {reasons[reason] - 1} more" if reasons[reason] > 1 else ""
            logging.info("Slurm keeps %s (%s)%s waiting: %s", first.name, first.id, others, reason)
        self._reasons_shown = set(reasons)


def interval_s() -> float:
    return max(gs.WAIT_PERIOD_BETWEEN_CHECKS, 1)
