"""Finds and ends all processes of a task, wherever they went and whoever died in between."""

import contextlib
import ctypes
import hashlib
import os
import resource
import signal
import sys
import time
from collections.abc import Callable

from sisyphus.base.process import ProcessId

libc = ctypes.CDLL(None)

_IS_LINUX = sys.platform == "linux"
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
# Linux has ignored this limit since 2.4. Unlike a process group, a session or a variable, it is inherited
# through every fork, exec, setsid and `env -i`, and others can read it. So it serves as a label.
_RLIMIT_LOCKS = 10
_NODE_BITS = 22
_MANY_HANDLERS = 24  # a container runtime catches all signals, only to pass them on
_GIVE_UP_AFTER_KILL_S = 60  # a process stuck in the kernel cannot be ended


def attempt_label(allocation_id: str) -> int:
    return int.from_bytes(hashlib.sha256(allocation_id.encode()).digest()[:5], "big") << _NODE_BITS


def node_label(allocation_id: str) -> int:
    """Several nodes of one attempt may share a host."""
    return attempt_label(allocation_id) | os.getpid() % (1 << _NODE_BITS)


def inherit_orphans() -> None:
    if _IS_LINUX:
        libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def bind_to_supervisor(supervisor_pid: int, label: int) -> None:
    """In a new child: take the label, and die with the supervisor."""
    if _IS_LINUX:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(_RLIMIT_LOCKS, (label, resource.getrlimit(_RLIMIT_LOCKS)[1]))
    die_with(supervisor_pid)


def die_with(supervisor_pid: int) -> None:
    if _IS_LINUX:
        libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != supervisor_pid:
        os._exit(1)


def own_children() -> set[int]:
    """Zombies included. For a process with one thread."""
    try:
        with open(f"/proc/self/task/{os.getpid()}/children", "rb", buffering=0) as file:
            return set(map(int, file.read().split()))
    except FileNotFoundError:  # not every kernel has it
        import psutil

        return {child.pid for child in psutil.Process().children()}


def labelled(label: int, whole_attempt: bool = False) -> set[int]:
    shift = _NODE_BITS if whole_attempt else 0
    return _with_label(lambda found: found >> shift == label >> shift)


def own_and_abandoned(label: int) -> set[int]:
    """This node's processes, and those left on this host by dead nodes of the same attempt."""

    def matches(found: int) -> bool:
        if found == label or found >> _NODE_BITS != label >> _NODE_BITS:
            return found == label
        return not ProcessId.of(found % (1 << _NODE_BITS)).is_alive()

    return _with_label(matches)


def _with_label(matches: Callable[[int], bool]) -> set[int]:
    import psutil

    labels = {pid: _label_of(pid) for pid in (psutil.pids() if _IS_LINUX else ())}
    return {
        pid for pid, label in labels.items() if label is not None and matches(label) and ProcessId.of(pid).is_alive()
    }


def _label_of(pid: int) -> int | None:
    with contextlib.suppress(OSError):
        return resource.prlimit(pid, _RLIMIT_LOCKS)[0] if _IS_LINUX else None
    return None


def handlers_of(number: int, pid: int) -> set[int]:
    """The topmost processes from `pid` down that have a handler for this signal. A wrapper may have none."""
    import psutil

    with contextlib.suppress(OSError, psutil.Error):
        with open(f"/proc/{pid}/status", "rb") as status:
            caught = next(int(line.split()[1], 16) for line in status if line.startswith(b"SigCgt:"))
        if caught >> (number - 1) & 1 and caught.bit_count() < _MANY_HANDLERS:
            return {pid}
        return {found for child in psutil.Process(pid).children() for found in handlers_of(number, child.pid)}
    return set()


def abort_with_stacks(pids: set[int]) -> None:
    """Under PYTHONFAULTHANDLER, Python prints every thread's stack as it dies, even from inside a C call."""
    for pid in pids:
        with contextlib.suppress(OSError, AttributeError):
            resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))
    send(pids, signal.SIGABRT, signal.SIGCONT)


def terminate_worker(pid: int) -> None:
    """Reaches a supervisor under wrappers that pass no signal on. Its task is left for it to stop."""
    import psutil

    pids, label = {pid}, _label_of(pid)
    with contextlib.suppress(psutil.Error):
        below = psutil.Process(pid).children(recursive=True) if label is not None else []
        pids |= {child.pid for child in below if _label_of(child.pid) == label}
    send(pids, signal.SIGTERM)


class Shutdown:
    """TERM, a grace period, then KILL. It never blocks, so its caller can keep a heartbeat going."""

    def __init__(self, find: Callable[[], set[int]], grace_s: float, term_after_s: float = 0) -> None:
        self._find = find
        self._term_at = time.monotonic() + term_after_s
        self._kill_at = self._term_at + grace_s
        self._termed: set[int] = set()

    def advance(self) -> bool:
        """True once no process is left."""
        pids, now = self._find(), time.monotonic()
        if now >= self._kill_at:
            send(pids, signal.SIGKILL)
        elif now >= self._term_at:
            send(pids - self._termed, signal.SIGTERM, signal.SIGCONT)
            self._termed |= pids
        return not pids or now > self._kill_at + _GIVE_UP_AFTER_KILL_S


def sweep_of(allocation_id: str, grace_s: float) -> Shutdown:
    """Of what an attempt's dead workers have left on this host."""
    return Shutdown(lambda: labelled(attempt_label(allocation_id), whole_attempt=True), grace_s)


def send(pids: set[int], *signals: int) -> None:
    for pid in pids:
        for number in signals:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)


class Reaper:
    """A process that sleeps until the supervisor is killed, and then ends what the supervisor left behind."""

    def __init__(self, label: int, grace_s: float) -> None:
        watched, self._lifeline = os.pipe()
        self.pid = os.fork()
        if self.pid:
            os.close(watched)
            return
        try:
            os.setsid()
            signal.set_wakeup_fd(-1)
            os.dup2(watched, 0)
            os.closerange(1, max(256, self._lifeline + 1))
            if os.read(0, 1):
                return
            shutdown = Shutdown(lambda: labelled(label), grace_s)
            while not shutdown.advance():
                time.sleep(0.05)
        finally:
            os._exit(0)

    def dismiss(self, has_work: bool) -> None:
        if not has_work:
            with contextlib.suppress(BrokenPipeError):
                os.write(self._lifeline, b".")
        os.close(self._lifeline)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self.pid, 0)
