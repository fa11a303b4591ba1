"""Tells whether a process is alive: on this host by its id, and on another by a counter, without comparing clocks."""

import contextlib
import functools
import os
import pwd
from collections.abc import Mapping
from typing import NamedTuple


class ProcessId(NamedTuple):
    """A reused pid, or the same pid on another machine, is never mistaken for it."""

    host: str
    pid_space: str
    pid: int
    started: float

    @classmethod
    def of(cls, pid: int) -> "ProcessId":
        return cls(host_name(), _pid_space(), pid, _start_time(pid) or 0)

    @classmethod
    def own(cls) -> "ProcessId":
        return _own(os.getpid(), host_name())

    @property
    def is_local(self) -> bool:
        """Whether it is this user's, on this machine."""
        return (self.host, self.pid_space) == (host_name(), _pid_space())

    @property
    def uid(self) -> int | None:
        text = self.pid_space.rpartition("/")[2]
        return int(text) if text.isdecimal() else None

    def is_alive(self) -> bool | None:
        """None if that cannot be told from here. Another user's process is never known to be gone: it may be hidden."""
        if self.is_local:
            return _start_time(self.pid) == self.started
        if (self.host, self.pid_space.rpartition("/")[0]) == (host_name(), _pid_space().rpartition("/")[0]):
            with contextlib.suppress(PermissionError):
                return _start_time(self.pid) == self.started or None
        return None

    def output(self) -> int | None:
        """The inode of its standard output, which a worker has anew for each task."""
        with contextlib.suppress(OSError):
            return os.stat(f"/proc/{self.pid}/fd/1").st_ino
        return None

    def cwd(self) -> str | None:
        with contextlib.suppress(OSError):
            return os.readlink(f"/proc/{self.pid}/cwd") if self.is_alive() else None
        return None


@functools.lru_cache(maxsize=1)
def _own(pid: int, host: str) -> ProcessId:
    return ProcessId.of(pid)


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def umask() -> int:
    """To ask os.umask() would change it for a moment, under the feet of other threads."""
    with contextlib.suppress(OSError, StopIteration), open("/proc/self/status", "rb") as file:
        return next(int(line.split()[1], 8) for line in file if line.startswith(b"Umask:"))
    os.umask(mask := os.umask(0o077))
    return mask


def environment_changes(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str | None]:
    """None stands for a variable that is removed."""
    if old == new:
        return {}
    changed = {name: value for name, value in new.items() if old.get(name) != value}
    return {name: None for name in old if name not in new} | changed


def change_environment(changes: Mapping[str, str | None]) -> None:
    for name, value in changes.items():
        if value is not None:
            os.environ[name] = value
        elif name in os.environ:
            del os.environ[name]


def host_name() -> str:
    return os.uname().nodename


@functools.cache
def _pid_space() -> str:
    """Equal for two processes only if they mean the same by a pid and can see each other's."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return f"{file.read().strip()}/{os.stat('/proc/self/ns/pid').st_ino}/{os.getuid()}"
    except OSError:
        return str(os.getuid())


def _start_time(pid: int) -> float | None:
    """None if the process has ended."""
    if not os.path.exists("/proc/self"):
        return _portable_start_time(pid)
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            fields = file.read().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    # Ticks since boot, which unlike psutil's figure do not move when the clock is set.
    return None if fields[0] in (b"Z", b"X") else int(fields[19])


def _portable_start_time(pid: int) -> float | None:
    import psutil

    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else process.create_time()
    except psutil.Error:
        return None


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


def beat_interval_s(timeout_s: float) -> float:
    return timeout_s / 6
