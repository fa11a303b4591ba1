"""Watches the ranks from outside: whether they have saved, and whether they hang, during their work or after it."""

import contextlib
import os
import signal
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import psutil

from sisyphus.base import descendants, filesystem
from sisyphus.base.ipc import STOP_SIGNALS
from sisyphus.base.notices import note
from sisyphus.base.process import Lease
from sisyphus.checkpoints import finding
from sisyphus.model.task_context import TaskContext
from sisyphus.store.gang_files import DONE, ENDING, IDLE, GenerationFiles
from sisyphus.store.records import Cause, CheckpointLayout, Outcome, Policy, RecoveryRules
from sisyphus.store.task_files import TaskFiles
from sisyphus.worker.failures import outcome_of_status

_LOOKS_PER_TIMEOUT = 5
_CHECKPOINT_PAUSE_S = 0.2
_STARTUP_IN_TIMEOUTS = 5
_SHORTEST_STARTUP_S = 60
_LOOKS_PER_PATIENCE = 5
_COMPUTING_IN_PATIENCES = 5  # a hang may spin
_TRICKLING_S = 3600  # a hang may have a logger's thread beside it
_MORE_THAN_A_TRICKLE = 1024**2
_BUSY_SHARE = 0.05  # of a core
_STOPPED = (*(-number for number in STOP_SIGNALS), *(128 + number for number in STOP_SIGNALS))


def long_timeout_s(rules: RecoveryRules | None) -> float:
    """For the phases without steps: starting, saving and exiting."""
    if rules is None or rules.hang_timeout is None:
        return _SHORTEST_STARTUP_S
    return rules.startup_timeout or max(_STARTUP_IN_TIMEOUTS * rules.hang_timeout, _SHORTEST_STARTUP_S)


class Watchdog:
    """Runs on the master, where rank 0 reports its steps."""

    def __init__(self, files: TaskFiles, number: int, context: TaskContext, policy: Policy, timeout_s: float) -> None:
        long_s = long_timeout_s(policy.recovery)
        self.look_at = 0.0
        self._files = files
        self._number = number
        self._shared = GenerationFiles(context.board)
        self._nodes = len(context.hosts)
        self._layout = policy.checkpoints
        self._timeout_s = timeout_s
        self._interval_s = min(timeout_s, long_s) / _LOOKS_PER_TIMEOUT
        self._silence, self._long_silence, self._startup = Lease(timeout_s), Lease(long_s), Lease(long_s)

    def advance(self, now: float) -> Outcome | None:
        if now < self.look_at:
            return None
        self.look_at = now + self._interval_s
        progress = self._files.progress(self._number)
        checkpoint = self._newest_checkpoint()
        signs = (self._log_sizes() if progress is None else progress.step, checkpoint, self._shared.count_done())
        can_write = filesystem.can_write(self._files.job_folder)
        self._silence.observe(signs, now, can_write)
        self._long_silence.observe(signs, now, can_write)
        self._startup.observe(None, now, can_write)
        is_starting = progress is None and not self._startup.expired  # output alone does not say that it has started
        is_past_last_step = (progress is not None and progress.step == progress.total) or DONE in self._shared.flags()
        is_saving = is_past_last_step or (checkpoint is not None and not checkpoint[1])
        if not self._silence.expired or is_starting or (is_saving and not self._long_silence.expired):
            return None
        if self._shared.count_nodes(ENDING) == self._nodes:
            return None  # the work is done, and each node sees its own ranks out
        sign = "wrote no output" if progress is None else f"stayed at step {progress.step:g}"
        detail = f"it hung: it {sign} for more than {self._timeout_s:g} s. Each rank's log ends with its Python stack"
        return Outcome(Cause.FAILED, detail, hung=True)

    def _newest_checkpoint(self) -> tuple[int, bool] | None:
        """Its step, and whether it is whole."""
        if self._layout is None:
            return None
        folder = finding.root_of(self._files.job_folder, self._layout)
        newest = max(finding.candidates(folder, self._layout), default=None)
        return None if newest is None else (newest[0], not finding.flaw_of(newest[1], self._layout))

    def _log_sizes(self) -> int:
        total = 0
        for log in self._files.further_logs():
            with contextlib.suppress(OSError), open(log, "rb") as file:  # on NFS, stat alone may be a minute old
                total += file.seek(0, os.SEEK_END)
        return total


class AwaitedCheckpoint:
    """A whole one of the step `least` or later."""

    def __init__(self, job_folder: str, layout: CheckpointLayout, least: int) -> None:
        self._folder, self._layout, self._least = finding.root_of(job_folder, layout), layout, least
        self.look_at = 0.0

    def newest(self, now: float) -> int | None:
        """Its step. None also between two looks."""
        if now < self.look_at:
            return None
        self.look_at = now + _CHECKPOINT_PAUSE_S
        later = ((step, path) for step, path in finding.candidates(self._folder, self._layout) if step >= self._least)
        return next((step for step, path in later if not finding.flaw_of(path, self._layout)), None)


class Rank(NamedTuple):
    subject: str
    env: Mapping[str, str]
    log: str
    pid: int | None  # None until its launcher has started it


class Teardown:
    """Sees a node's ranks out after they have said that they are done. A crash or a hang is then only a warning."""

    def __init__(self, context: TaskContext, patience_s: float) -> None:
        self.look_at = 0.0
        self.given_up: set[str] = set()  # by subject; one that is stuck in the kernel may never end
        self._files = GenerationFiles(context.board)
        self._node_rank, self._nodes = context.node_rank, len(context.hosts)
        self._patience_s = patience_s
        self._activities: dict[str, _Activity] = {}
        self._states = {ENDING: False, IDLE: False}

    def excuses(self, rank: Rank, status: int) -> bool:
        """Whether this failure came after the process's work. A stop from outside may have cut its writing short."""
        with contextlib.suppress(OSError):
            if status not in _STOPPED and self._files.has_said_done(rank.env):
                self._warn(rank, f"after it had called done(), {outcome_of_status(rank.subject, status).detail}")
                return True
        return False

    def advance(self, ranks: Sequence[Rank], now: float) -> None:
        """Ends hanging ranks, but only once all nodes are idle: one that writes may still need the others."""
        self.look_at = now + self._patience_s / _LOOKS_PER_PATIENCE
        if not self._files.count_done():
            return
        is_ending = all(self._files.has_said_done(rank.env) for rank in ranks)
        self._publish(ENDING, is_ending)
        if not is_ending:
            return
        for rank in ranks:
            self._activities.setdefault(rank.subject, _Activity(self._patience_s)).observe(rank, now)
        is_idle = all(self._activities[rank.subject].has_ceased for rank in ranks)
        self._publish(IDLE, is_idle)
        if ranks and is_idle and self._files.count_nodes(IDLE) == self._nodes:
            for rank in ranks:
                self.given_up.add(rank.subject)
                descendants.send({process.pid for process in _family(rank.pid)}, signal.SIGKILL)
                self._warn(rank, f"after it had called done(), {rank.subject} hung and was killed")

    def _publish(self, state: str, holds: bool) -> None:
        if holds != self._states[state]:
            self._files.set_state(self._node_rank, state, holds)
            self._states[state] = holds

    def _warn(self, rank: Rank, text: str) -> None:
        note(rank.log, f"Warning: {text}.")
        with contextlib.suppress(OSError):
            self._files.warn(self._node_rank, f"{text} (see {os.path.basename(rank.log)})")


class _Activity:
    """Tells a rank that is still writing its results from one that hangs. The weaker a sign, the sooner it runs out."""

    def __init__(self, patience_s: float) -> None:
        self._written = self._busy_at = self._looked_at = self._cpu_s = 0.0
        computing_s = _COMPUTING_IN_PATIENCES * patience_s
        self._resting, self._computing = Lease(patience_s), Lease(computing_s)
        self._trickling = Lease(max(_TRICKLING_S, computing_s))

    @property
    def has_ceased(self) -> bool:
        return self._resting.expired or self._computing.expired or self._trickling.expired

    def observe(self, rank: Rank, now: float) -> None:
        written, cpu_s, is_busy = 0, 0.0, False
        for process in _family(rank.pid):
            with contextlib.suppress(psutil.Error, AttributeError):  # only Linux counts what is written
                cpu_s += sum(process.cpu_times()[:4])
                is_busy |= process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
                written += process.io_counters().write_chars
        # Output is no result. The log also holds earlier runs, so only changes of this number mean anything.
        written -= os.path.getsize(rank.log)
        self._written = max(self._written, written) if self._looked_at else written
        if is_busy or cpu_s - self._cpu_s > _BUSY_SHARE * (now - self._looked_at):
            self._busy_at = now
        self._looked_at, self._cpu_s = now, cpu_s
        self._resting.observe((self._written, self._busy_at), now)
        self._computing.observe(self._written, now)
        self._trickling.observe(self._written // _MORE_THAN_A_TRICKLE, now)


def _family(pid: int | None) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        if pid is not None:
            process = psutil.Process(pid)
            return [process, *process.children(recursive=True)]
    return []
