"""Tells from a counter whether a process on another machine is alive, without comparing clocks."""

from sisyphus.store.gang_files import NodeEntry


class Lease:
    """Runs out when the observed value stays the same for `timeout_s` of the observer's own time."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._value: object = None
        self._looked_at: float | None = None
        self._silent_s = 0.0

    def observe(self, value: object, now: float, can_write: bool = True) -> None:
        """`can_write`: whether the observer's own writes succeed. If not, the silence says nothing."""
        if value != self._value or self._looked_at is None:
            self._value, self._silent_s = value, 0.0
        elif can_write:
            # A long gap means that the observer was stalled, probably by the same file server as the observed.
            self._silent_s += min(now - self._looked_at, self._timeout_s / 4)
        self._looked_at = now

    @property
    def expired(self) -> bool:
        return self._silent_s >= self._timeout_s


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


def beat_interval_s(timeout_s: float) -> float:
    return timeout_s / 6
