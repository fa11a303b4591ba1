"""What a supervisor knows of the nodes of its attempt, and the gang of one."""

import os
from typing import NamedTuple, Protocol

from sisyphus.base.process import Lease, host_name
from sisyphus.rendezvous import addresses
from sisyphus.store.gang_files import NodeEntry, Roster
from sisyphus.store.records import Cause, Outcome


class Generation(NamedTuple):
    """One that has got a roster. Numbers are skipped where a loss came first."""

    number: int
    roster: Roster
    node_rank: int | None  # None on a spare
    restarts: int  # how many such came before
    end: Outcome | None = None
    requests: frozenset[str] = frozenset()  # the flags on which its ranks should save and stop


class AllStopped(NamedTuple):
    """For the master: no process of the attempt is left on any node."""

    outcome: Outcome | None  # of the latest generation, if there was one
    all_succeeded: bool = False  # if only after it had ended


class Gang(Protocol):
    """One node's view. Nothing here blocks or reads a clock: the supervisor calls `advance` again and again."""

    latest: Generation | None
    all_stopped: AllStopped | None
    obstacle: Outcome | None  # why no further generation can start
    is_dropped: bool
    is_presumed_dead: bool  # so its successors may be running already
    has_lost_nodes: bool
    can_grow: bool  # for the master: enough nodes are waiting for a larger size

    @property
    def pause_s(self) -> float:
        """How long `advance` may wait, unless one of `sources` becomes readable."""

    def sources(self) -> list[int]: ...

    def advance(self, now: float) -> None: ...

    def report_warm(self) -> None: ...

    def report_success(self) -> None: ...

    def report_failure(self, outcome: Outcome, is_unfit: bool = False) -> None:
        """The first ends the generation. An unfit node takes no part in the next."""

    def give_up(self, outcome: Outcome) -> None:
        """Ends the generation, and rules out any other. A node that has joined from outside rules out only itself."""

    def confirm_stop(self) -> None:
        """No process of the latest generation is left on this node."""

    def allow_restart(self) -> None:
        """The master's answer once all have stopped, unless that is a verdict."""

    def leave(self) -> None: ...

    def close(self) -> None: ...


class SoloGang:
    """It needs no files."""

    pause_s = float("inf")
    is_dropped = is_presumed_dead = has_lost_nodes = can_grow = False

    def __init__(self, node_name: str) -> None:
        self.all_stopped: AllStopped | None = None
        self.obstacle: Outcome | None = None
        self._name = node_name
        self._succeeded = False
        self._port = addresses.reserve_port()
        self.latest: Generation | None = self._generation(0)

    def _generation(self, number: int) -> Generation:
        port = self._port.getsockname()[1]
        return Generation(
            number, Roster([os.urandom(8).hex()], [host_name()], addresses.LOOPBACK, port, [self._name]), 0, number
        )

    def sources(self) -> list[int]:
        return []

    def advance(self, now: float) -> None:
        pass

    def report_warm(self) -> None:
        pass

    def report_success(self) -> None:
        self._succeeded = True
        self._end(Outcome(Cause.SUCCEEDED))

    def report_failure(self, outcome: Outcome, is_unfit: bool = False) -> None:
        self._end(outcome)
        if is_unfit:
            self.give_up(outcome)

    def give_up(self, outcome: Outcome) -> None:
        self._end(outcome)
        self.obstacle = self.obstacle or outcome

    def _end(self, outcome: Outcome) -> None:
        assert self.latest is not None
        self.latest = self.latest._replace(end=self.latest.end or outcome)

    def confirm_stop(self) -> None:
        assert self.latest is not None
        self.all_stopped = AllStopped(self.latest.end, self._succeeded)

    def allow_restart(self) -> None:
        assert self.latest is not None
        before, self._port = self._port, addresses.reserve_port()
        before.close()
        self.all_stopped, self._succeeded = None, False
        self.latest = self._generation(self.latest.number + 1)

    def leave(self) -> None:
        pass

    def close(self) -> None:
        self._port.close()


class Watch:
    """The leases that one node holds on others."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._leases: dict[str, Lease] = {}

    def is_lost(self, node_id: str, entry: NodeEntry | None, now: float, can_write: bool) -> bool:
        if entry is not None and (entry.left or entry.process.is_alive() is False):
            return True
        lease = self._leases.setdefault(node_id, Lease(self._timeout_s))
        lease.observe(entry and entry.beat, now, can_write)
        return lease.expired
