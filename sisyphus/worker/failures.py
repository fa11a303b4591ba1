"""Picks, among the failures on a node, the one that caused the others."""

import os
import re
import signal

from sisyphus.attempts.logs import BANNER_MARK
from sisyphus.base import filesystem
from sisyphus.base.ipc import STOP_SIGNALS
from sisyphus.store.records import Cause, Outcome
from sisyphus.worker.error_lines import with_cause

KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)  # as Python and as a shell report it
# How torch reports that some other rank has died. That one is the failure worth showing, and it may exit later.
_ECHO = re.compile(r"Connection (closed|reset) by peer|Broken pipe|ncclRemoteError|remote process exited|DistNetworkE")
_BANNER = re.compile(rf"^{BANNER_MARK}.*, Uphill .*(?:\n\$ .*)?", re.MULTILINE)
_ECHO_PATIENCE_S = 10
_LAST_LINES = 60  # NCCL adds its C++ stack below the message
LINES_SEARCHED = 2000  # for a cause; each state of a progress bar is one


class Failures:
    def __init__(self) -> None:
        self._due: list[tuple[float, Outcome]] = []  # with the time from which each may be announced

    def __bool__(self) -> bool:
        return bool(self._due)

    def add(self, outcome: Outcome, log: str | None, at: float, has_peers: bool) -> None:
        is_echo = has_peers and log is not None and _ECHO.search(last_words(log)) is not None
        due = at + _ECHO_PATIENCE_S if is_echo else at
        self._due.append((due, outcome._replace(log=log and os.path.basename(log))))

    def first(self, now: float) -> Outcome | None:
        """None while it is held back."""
        due, outcome = min(self._due, key=lambda entry: entry[0], default=(now, None))
        return outcome if due <= now else None


def last_words(log: str) -> str:
    """The end of what the latest process wrote there."""
    return f"\n{filesystem.tail(log, _LAST_LINES)}".rpartition(f"\n{BANNER_MARK}")[2]


def without_banner(text: str) -> str:
    """What follows the last banner, and the command in it."""
    return _BANNER.split(text)[-1]


def outcome_of_exit(subject: str, status: int, log: str | None) -> Outcome:
    """With the cause that its log shows."""
    outcome = outcome_of_status(subject, status)
    if outcome.cause is not Cause.FAILED or log is None:
        return outcome
    output = without_banner(filesystem.tail(log, LINES_SEARCHED))
    # sys.exit("text") gives 1.
    return outcome._replace(detail=with_cause(outcome.detail, output, trust_last_line=status == 1))


def outcome_of_status(subject: str, status: int) -> Outcome:
    if status in KILLED:
        return Outcome(Cause.INTERRUPTED, f"{subject} was killed, perhaps for using too much memory", None, True)
    if status == 0:  # like sys.exit(), and as in the original
        return Outcome(Cause.INTERRUPTED, f"{subject} exited with status 0 before its method had returned")
    if status > 0:
        return Outcome(Cause.FAILED, f"{subject} exited with status {status}")
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    return Outcome(Cause.INTERRUPTED if -status in STOP_SIGNALS else Cause.FAILED, f"{subject} was ended by {name}")
