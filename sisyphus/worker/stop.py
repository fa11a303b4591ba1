"""Ends a generation's processes, the ranks first: what they have started must outlast their saving."""

import signal
import time
from collections.abc import Callable

from sisyphus import global_settings as gs
from sisyphus.attempts.policy import is_kill
from sisyphus.base import descendants
from sisyphus.base.descendants import Shutdown
from sisyphus.store.records import Cause, Outcome, Policy
from sisyphus.worker.node import Node

_STACK_DUMP_S = 5
_LAUNCHER_EXIT_S = 3
_LAST_GRACE_S = 1


def grace_s(policy: Policy) -> float:
    own = None if policy.recovery is None else policy.recovery.grace
    return gs.STOP_GRACE_PERIOD if own is None else own


class Stop:
    def __init__(
        self, node: Node, end: Outcome, policy: Policy, term_after_s: float, remaining: Callable[[], set[int]]
    ) -> None:
        self._node = node
        self._remaining = remaining
        self._rest: Shutdown | None = None
        has_ranks = bool(node.user_pids())
        self._grace_s = grace_s(policy)
        if end.hung:
            self._grace_s, term_after_s = 0, _STACK_DUMP_S
            dumpers = (descendants.handlers_of(signal.SIGABRT, pid) or {pid} for pid in node.user_pids())
            descendants.abort_with_stacks(set().union(*dumpers))
        elif policy.recovery is not None and (end.cause in (Cause.FAILED, Cause.LOST) or is_kill(end)):
            self._grace_s = 0  # without their peer they can save nothing, and the restart waits for them
        self._ranks = Shutdown(node.user_pids, self._grace_s, term_after_s)
        self._deadline = time.monotonic() + term_after_s + self._grace_s
        self._term_after_s = 0 if has_ranks else term_after_s
        if node.has_launcher and end.cause is Cause.SUCCEEDED:
            self._term_after_s = _LAUNCHER_EXIT_S
        # After a success nobody is saving, and after a loss srun would wait for the lost node.
        self._spares_steps = end.cause not in (Cause.SUCCEEDED, Cause.LOST)
        node.is_stopping = True

    def advance(self) -> bool:
        """True once no process is left."""
        now = time.monotonic()
        self._node.advance(now)
        if self._rest is None:
            if not self._ranks.advance() or (self._node.is_finishing and now < self._deadline):
                return False
            self._node.let_go()
            if self._spares_steps and self._node.holds_step and now < self._deadline:
                return False
            left_s = max(self._deadline - now - self._term_after_s, min(self._grace_s, _LAST_GRACE_S))
            if self._node.has_launcher:  # it may wait for ranks on other nodes, which their own supervisors see to
                left_s = min(left_s, _LAST_GRACE_S)
            self._rest = Shutdown(self._remaining, left_s, self._term_after_s)
        return self._rest.advance()
