"""What the scheduler last said about its queue. There is one query per interval, however many tasks ask."""

import contextlib
import functools
import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from sisyphus import global_settings as gs
from sisyphus.base.errors import UserError
from sisyphus.base.settings_files import work_dir_path
from sisyphus.engines.batch.scheduler import Tag

_LONGEST_BACKOFF_S = 300
_FIRST_ANSWER_S = 10
_MOST_REMEMBERED = 10_000


class NoAnswer(Exception):
    """A query failed, which is not an empty queue."""


class QueueEntry(NamedTuple):
    """One item of an array."""

    id: str  # as the scheduler's commands take it
    array_id: str
    index: int  # type: ignore[assignment]
    state: str  # ours; unknown once it has ended
    own_state: str  # the scheduler's word
    reason: str  # why it waits
    name: str
    folder: str
    tag: Tag | None
    colleague: str | None = None  # its owner, unless that is this user

    @property
    def has_ended(self) -> bool:
        return self.state == gs.STATE_UNKNOWN


class Listing:
    def __init__(self, entries: Iterable[QueueEntry], asked_at: float, asked_at_wall: float) -> None:
        self.asked_at = asked_at
        self.asked_at_wall = asked_at_wall
        self.by_id = {entry.id: entry for entry in entries}
        self.by_token = {entry.tag.token: entry for entry in self.by_id.values() if entry.tag is not None}
        self.live = [entry for entry in self.by_id.values() if not entry.has_ended]
        self.ours = [entry for entry in self.live if may_share_work_dir(entry.folder)]
        self.by_key: dict[tuple[str, int | None], list[QueueEntry]] = {}  # several for a chain, the earliest first
        self.states_by_name: dict[tuple[str, int], str] = {}  # of this work directory's jobs without a tag
        for entry in sorted(self.live, key=lambda one: int(one.array_id)):
            if entry.tag is not None:
                task_id = None if entry.tag.offset is None else entry.index + entry.tag.offset
                for key in entry.tag.keys:
                    self.by_key.setdefault((key, task_id), []).append(entry)
            elif may_share_work_dir(entry.folder):
                self.states_by_name.setdefault((entry.name, entry.index), entry.state)

    def untagged(self, name: str, indices: set[int]) -> list[QueueEntry]:
        """Those that surely belong to this work directory, and so may be cancelled."""
        named = (entry for entry in self.ours if entry.tag is None and entry.name == name and entry.index in indices)
        return [entry for entry in named if os.path.isdir(entry.folder)]

    def chained_to(self, element: str) -> list[QueueEntry]:
        """The jobs that wait in the same chain, the last first."""
        job = self.by_id.get(element)
        if job is None or job.tag is None:
            return []
        waiting = (one for one in self.live if one.state == gs.STATE_QUEUE and one.id != element)
        chain = [one for one in waiting if (one.tag, one.index) == (job.tag, job.index)]
        return sorted(chain, key=lambda one: -int(one.array_id))


@functools.cache
def may_share_work_dir(folder: str) -> bool:
    """Two setups can hold the same job. They are told apart only where both can be seen from here."""
    theirs, ours = os.path.join(folder, gs.WORK_DIR), work_dir_path()
    with contextlib.suppress(OSError):
        return os.path.samefile(theirs, ours)
    return not os.path.isdir(folder) or os.path.realpath(theirs) == os.path.realpath(ours)


class Queue:
    def __init__(self, scheduler: str, read: Callable[[Listing | None], list[QueueEntry]]) -> None:
        """`read` gets the listing before, and raises NoAnswer, or UserError if asking again would not help."""
        self.in_background = False  # in a manager, where a query that hangs must not hold up other work
        self.colleagues: tuple[str, ...] = ()  # whose jobs are asked for too
        self.asked_for: tuple[str, ...] = ()  # those of them that the last listing had in mind
        self.shown: set[str] = set()  # those of whom a job was ever listed
        self.last: Listing | None = None
        self._gone: dict[str, QueueEntry] = {}
        self._scheduler = scheduler
        self._read = read
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()  # threads that submit ask too
        self._due_at: float | None = None
        self._failures = 0
        self._refusal: UserError | None = None
        self._reasons_shown: set[str] = set()

    def include(self, colleague: str) -> None:
        if colleague not in self.colleagues:
            self.colleagues += (colleague,)
            if self._thread is not None:
                self._thread.join(_FIRST_ANSWER_S)
            if not self._failures:
                self._due_at = None

    def find(self, element: str) -> QueueEntry | None:
        """Also one that an earlier listing had. Unlike a job that was never listed, that has surely ended."""
        return (self.last and self.last.by_id.get(element)) or self._gone.get(element)

    def listing(self) -> Listing | None:
        """The latest answer, renewed if it is time. None if there never was one, which is not an empty queue."""
        is_first = self._due_at is None
        if (self._due_at is None or time.monotonic() >= self._due_at) and (thread := self._start_query()):
            thread.join(None if not self.in_background else _FIRST_ANSWER_S if is_first else 0)
        if self._refusal is not None and self.in_background:  # a worker must reach its verdict all the same
            raise UserError(str(self._refusal))
        return self.last

    def renewed(self) -> Listing | None:
        """For the rare question that an older answer would get wrong."""
        while not (thread := self._start_query()):
            assert self._thread is not None
            self._thread.join()
        thread.join()
        return self.last

    def _start_query(self) -> threading.Thread | None:
        """None while one is under way. Of two at once, the older answer might arrive last."""
        with self._starting:
            if self._thread is not None and self._thread.is_alive():
                return None
            self._due_at = time.monotonic() + interval_s()
            thread = threading.Thread(target=self._query, name="queue", daemon=True)
            thread.start()
            self._thread = thread
            return thread

    def _query(self) -> None:
        asked_at, asked_at_wall = time.monotonic(), time.time()
        colleagues = self.colleagues
        try:
            entries = self._read(self.last)
        except UserError as refusal:
            self._refusal = refusal
            if not self.in_background:
                logging.warning("%s", refusal)
            return
        except NoAnswer as trouble:
            self._failures += 1
            pause_s = min(interval_s() * 2 ** min(self._failures - 1, 10), max(_LONGEST_BACKOFF_S, interval_s()))
            self._due_at = time.monotonic() + pause_s
            logging.warning("%s. Tasks keep their last state; asking again in %g s.", trouble, pause_s)
            return
        self._failures, self._refusal = 0, None
        listing = Listing(entries, asked_at, asked_at_wall)
        self._note_gone(listing)
        self.last, self.asked_for = listing, colleagues
        self.shown |= {entry.colleague for entry in entries if entry.colleague}
        if self.in_background:
            self._show_new_reasons(listing)

    def _note_gone(self, listing: Listing) -> None:
        for element, entry in () if self.last is None else self.last.by_id.items():
            if element not in listing.by_id:
                self._gone[element] = entry._replace(state=gs.STATE_UNKNOWN)
        while len(self._gone) > _MOST_REMEMBERED:
            del self._gone[next(iter(self._gone))]

    def _show_new_reasons(self, listing: Listing) -> None:
        waiting = [entry for entry in listing.ours if entry.state != gs.STATE_RUNNING and entry.reason]
        reasons = Counter(entry.reason for entry in waiting)
        for reason in reasons.keys() - self._reasons_shown:
            first = next(entry for entry in waiting if entry.reason == reason)
            others = f" and {reasons[reason] - 1} more" if reasons[reason] > 1 else ""
            logging.info("%s keeps %s (%s)%s waiting: %s", self._scheduler, first.name, first.id, others, reason)
        self._reasons_shown = set(reasons)


def interval_s() -> float:
    return max(gs.WAIT_PERIOD_BETWEEN_CHECKS, 1)
