"""One lock for each GPU of this host, shared by all its setups and users.

A lock belongs to an open file. The manager passes that to the task's workers and closes its own copy, so the lock
outlives the manager, and the kernel frees it however the task ends.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Sequence
from urllib.parse import quote

from sisyphus import _gpus, _resources
from sisyphus._errors import UserError

_FOLDER = "/tmp"  # not TMPDIR, which differs between users


def lock_file(gpu: str) -> str:
    """By UUID if that is known, because an allocation or a container numbers its GPUs anew."""
    name = _resources.gpu_uuid(_gpus.on_host(gpu, os.environ))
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
