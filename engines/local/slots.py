"""Counts what one machine has and what its tasks have taken, and locks its GPUs against other managers.

A lock belongs to an open file. The manager passes that to the task's workers and closes its own copy, so the lock
outlives the manager, and the kernel frees it however the task ends.
"""

import contextlib
import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from urllib.parse import quote

from sisyphus.backend import Resources
from sisyphus.base import measuring, units, visible_gpus
from sisyphus.base.errors import UserError

Demand = tuple[tuple[str, float], ...]

_TOLERANCE = 1e-9  # sums of fractions such as 0.1
_FOLDER = "/tmp"  # not TMPDIR, which differs between users


class Slots:
    def __init__(self, limits: Mapping[str, float], gpu_ids: Iterable[str]) -> None:
        self.limits = dict(limits)
        self._used = dict.fromkeys(limits, 0.0)
        self._gpu_ids = list(gpu_ids)
        self._gpus_taken: Counter[str] = Counter()

    def demand(self, resources: Resources) -> Demand:
        """What all nodes of a task take together. A limit may be on a key of the site's own."""
        return tuple((key, units.amount(resources, key) * takers(resources, key)) for key in self.limits)

    def exceeded_by(self, resources: Resources) -> list[str]:
        return [key for key, amount in self.demand(resources) if amount > self.limits[key] + _TOLERANCE]

    def has_room_for(self, demand: Demand) -> bool:
        return all(not amount or self._used[key] + amount <= self.limits[key] + _TOLERANCE for key, amount in demand)

    def free_gpus(self) -> list[str]:
        return list((Counter(self._gpu_ids) - self._gpus_taken).elements())

    def take(self, demand: Demand, gpus: Iterable[str]) -> None:
        for key, amount in demand:
            self._used[key] += amount
        self._gpus_taken.update(gpus)

    def give_back(self, demand: Demand, gpus: Iterable[str]) -> None:
        for key, amount in demand:
            self._used[key] -= amount
        self._gpus_taken -= Counter(gpus)


def takers(resources: Resources, key: str) -> int:
    """How many workers take that amount. A spare works only in another's place, but with GPUs of its own."""
    return resources.nodes + resources.spare_nodes if key == "gpu" else resources.nodes


def lock_file(gpu: str) -> str:
    """By UUID if that is known, because an allocation or a container numbers its GPUs anew."""
    name = measuring.gpu_uuid(visible_gpus.on_host(gpu, os.environ))
    return f"{_FOLDER}/uphill-gpu-{quote(name, safe='')}.lock"


def acquire(candidates: Sequence[str], count: int) -> dict[str, int] | None:
    """Locks the first `count` that are free, or none. Returns the descriptors by GPU."""
    import filelock  # slow to import

    held: dict[str, int] = {}
    with contextlib.ExitStack() as unless_enough:
        for gpu in candidates:
            descriptor = _open(lock_file(gpu))
            if not filelock.lock_descriptor(descriptor, blocking=False):
                os.close(descriptor)
                continue
            unless_enough.callback(os.close, descriptor)
            held[gpu] = descriptor
            with contextlib.suppress(OSError):
                os.utime(descriptor)  # old files in /tmp get deleted
            if len(held) == count:
                unless_enough.pop_all()
                return held
    return None


def close(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def check(gpus: Iterable[str]) -> None:
    close(_open(lock_file(gpu)) for gpu in gpus)


def _open(path: str) -> int:
    try:
        if not os.path.lexists(path):
            # Linked into place, so that no other user finds it with the permissions of our umask.
            with tempfile.NamedTemporaryFile(dir=_FOLDER) as draft, contextlib.suppress(FileExistsError):
                os.fchmod(draft.fileno(), 0o666)
                os.link(draft.name, path)
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        raise UserError(
            f"LocalEngine(lock_gpus=True) cannot open the lock {path}: {error.strerror}. "
            "Have its owner delete it, or do without lock_gpus."
        ) from None
