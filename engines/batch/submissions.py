"""Submits, at a pace and within limits that the cluster can bear, and never twice for one submission."""

import logging
import math
import re
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from sisyphus import global_settings as gs
from sisyphus.backend import DeferSubmission
from sisyphus.base.errors import UserError
from sisyphus.engines.batch.queue import Queue, interval_s
from sisyphus.engines.batch.scheduler import NOT_FOUND, TIMED_OUT, Accepted, Command, Dialect, Reply, Tag

Member = tuple[str, int]  # a task's name and one of its ids

_SSH_FAILED = 255  # but sbatch, too, ends so after a usage error
_SETTLING_S = 1  # a controller that was too busy to answer may still be working on the request


class _Unconfirmed(NamedTuple):
    tag: Tag
    members: Sequence[Member]
    since: float


class Submissions:
    """A manager submits from other threads than the one that asks. No lock is held while a command runs."""

    def __init__(
        self,
        scheduler: Dialect,
        call: Callable[[list[str], str], Reply],
        queue: Queue,
        max_queued: int | None,
        max_rate: float | None,
    ) -> None:
        self.accepted: dict[Member, Accepted] = {}  # until a listing has had the chance to show them
        self._scheduler = scheduler
        self._call = call
        self._queue = queue
        self._max_queued = max_queued
        self._max_rate = max_rate
        self._credit = self._burst = max(max_rate or 1, 1)
        self._credit_at = time.monotonic()
        self._lock = threading.Lock()
        self._under_way: dict[str, int] = {}  # the number of jobs, by token
        self._unused: dict[tuple[int | None, tuple[str, ...]], Tag] = {}
        self._unconfirmed: list[_Unconfirmed] = []
        self._found: dict[Member, Accepted] = {}  # accepted, although the reply did not say so
        self._paused_until: dict[Hashable, float] = {}
        self._most_at_once: dict[Hashable, int] = {}

    def tag(self, offset: int | None, keys: Sequence[str]) -> Tag:
        """The same again after a refusal, or days at a submit limit would leave a file for each try."""
        return self._unused.setdefault((offset, tuple(keys)), Tag.new(offset, keys))

    def room(self, account: Hashable) -> float:
        """How many jobs one call may add now. `account` is whatever decides which limits apply."""
        now = time.monotonic()
        if self._max_rate is not None:
            self._credit = min(self._credit + (now - self._credit_at) * self._max_rate, self._burst)
            self._credit_at = now
        if self._credit < 1 or now < self._paused_until.get(account, 0) or not self._settle():
            return 0
        room = self._most_at_once.get(account, math.inf)
        if self._max_queued is not None:
            listing = self._queue.listing()
            if listing is None:
                return 0
            self.forget_listed()
            with self._lock:
                unlisted = {self._scheduler.element(one, task_id) for (_, task_id), one in self.accepted.items()}
                queued = len(listing.ours) + len(unlisted) + sum(self._under_way.values())
            room = min(room, max(self._max_queued - queued, 0))
        return room

    def forget_listed(self) -> None:
        listing = self._queue.last
        with self._lock:
            while listing is not None and self.accepted:
                member, oldest = next(iter(self.accepted.items()))
                if oldest.at >= listing.asked_at:
                    return
                del self.accepted[member]

    def expect(self, accepted: Mapping[Member, Accepted]) -> None:
        with self._lock:
            for member, job in accepted.items():
                self.accepted.pop(member, None)  # keeps the book in order of time
                self.accepted[member] = job

    def found(self, members: Sequence[Member]) -> dict[Member, Accepted]:
        return {member: self._found[member] for member in members if member in self._found}

    def forget_found(self, members: Sequence[Member]) -> None:
        for member in members:
            self._found.pop(member, None)

    def submit(
        self, command: Command, members: Sequence[Member], account: Hashable, amounts: str, by_ssh: bool
    ) -> dict[Member, Accepted]:
        """Raises DeferSubmission if it is too early to tell, or to try. `amounts` is for the message of a refusal."""
        if not self._settle() or any(member in self._found for member in members):
            raise DeferSubmission
        self._spend_credit()
        tag = command.tag
        n_jobs = len(members)
        with self._lock:
            self._under_way[tag.token] = n_jobs
        self._unused.pop((tag.offset, tuple(tag.keys)), None)
        try:
            reply = self._call(command.argv, command.script)
            job = self._job_id(reply)
            accepted = {} if job is None else _accepted(tag, members, job[1], job.groupdict().get("cluster") or "")
            self.expect(accepted)
        finally:
            with self._lock:
                self._under_way.pop(tag.token, None)
        if accepted:
            if account in self._most_at_once:
                self._most_at_once[account] = max(self._most_at_once[account], 2 * n_jobs)
            return accepted
        if self._scheduler.limit_reached.search(reply.errors):
            self._unused[tag.offset, tuple(tag.keys)] = tag
            self._reach_limit(account, n_jobs, reply)
        elif self._is_in_doubt(reply, command.argv[0], by_ssh):
            logging.warning(
                "%s gave no job id (%s). The queue will tell whether it took the job.", command.argv[0], reply.errors
            )
            self._unconfirmed.append(_Unconfirmed(tag, members, time.monotonic()))
        elif reply.status == NOT_FOUND:
            raise UserError(
                f"{reply.errors}. Run the manager where {self._scheduler.name} is installed, or name a gateway."
            )
        else:
            asked = f"It asked for {amounts}. " if amounts else ""
            raise UserError(
                f"{self._scheduler.name} refused the task: {reply.text}\n"
                f"{asked}Correct its requirements, or settings.py."
            )
        raise DeferSubmission

    def extend(self, link_behind: Callable[[list[str]], Command], first: str, length: int) -> list[str]:
        """Queues the rest of a chain, as far as it is taken. Where it ends, a manager goes on."""
        jobs = [first]
        while len(jobs) < length:
            link = link_behind(jobs)
            self._spend_credit()
            reply = self._call(link.argv, link.script)
            job = self._job_id(reply)
            if job is None:
                logging.warning(
                    "The chain behind job %s has only %d of %d jobs (%s). After the last, a manager must submit more.",
                    *(first, len(jobs), length, reply.errors),
                )
                break
            jobs.append(job[1])
        return jobs[1:]

    def _spend_credit(self) -> None:
        if self._max_rate is not None:
            self._credit -= 1

    def _job_id(self, reply: Reply) -> re.Match[str] | None:
        return next(filter(None, map(self._scheduler.job_id.fullmatch, reversed(reply.lines))), None)

    def _is_in_doubt(self, reply: Reply, command: str, by_ssh: bool) -> bool:
        has_spoken = any(re.search(rf"(^|; |/){command}: ", text) for text in (reply.errors, *reply.lines))
        ssh_failed = by_ssh and reply.status == _SSH_FAILED and not has_spoken
        was_cut_off = ssh_failed or reply.status == TIMED_OUT or reply.status < 0
        return reply.status == 0 or was_cut_off or self._scheduler.no_answer.search(reply.errors) is not None

    def _reach_limit(self, account: Hashable, n_jobs: int, reply: Reply) -> None:
        if account not in self._most_at_once:
            logging.info(
                "%s's limit on submitted jobs is reached, so the rest waits here (%s).",
                self._scheduler.name,
                reply.errors,
            )
        self._most_at_once[account] = max(1, n_jobs // 2)  # an array larger than the limit would never get in
        if n_jobs == 1:
            self._paused_until[account] = time.monotonic() + interval_s()

    def _settle(self) -> bool:
        """Whether no submission is in doubt any more. Until then a struggling controller is left in peace."""
        listing = self._queue.listing() if self._unconfirmed else None
        settling_s = min(max(_SETTLING_S, interval_s() / 2), gs.WAIT_PERIOD_SSH_TIMEOUT)
        with self._lock:
            for sent in list(self._unconfirmed):
                entry = None if listing is None else listing.by_token.get(sent.tag.token)
                if entry is not None:
                    self._found |= _accepted(sent.tag, sent.members, entry.array_id)
                elif listing is None or listing.asked_at < sent.since + settling_s:
                    continue
                self._unconfirmed.remove(sent)
            return not self._unconfirmed


def _accepted(tag: Tag, members: Sequence[Member], array_id: str, cluster: str = "") -> dict[Member, Accepted]:
    return dict.fromkeys(members, Accepted(array_id, tag.offset or 0, time.monotonic(), tag.token, cluster))
