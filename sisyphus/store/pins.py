"""Which of a training's checkpoints other jobs still need, so that pruning keeps them.

A holder is any text that names who needs it, such as a job id. A pin lasts until its holder releases it.
"""

import hashlib
from collections.abc import Iterable

from sisyphus.store import filesystem, records
from sisyphus.store.task_files import PINS, PRIVATE

_EVERY, _RELEASED = "every", "released"


def pin(job_folder: str, holder: str, step: int | None = None) -> None:
    """None pins every step, also those to come. Pin first and then look: a checkpoint that is there then stays."""
    if step is not None:
        filesystem.remove(_path(job_folder, holder, f"{_RELEASED}-{step}"))
    _write(job_folder, holder, _EVERY if step is None else str(step))


def unpin(job_folder: str, holder: str, step: int | None = None) -> None:
    """Releases one step, even of a pin on every step. None releases all that the holder has."""
    listed = filesystem.listing(_folder(job_folder))
    if step is None:
        for name in sorted(listed):  # "every" goes before its exceptions
            if name.endswith(f".{_key(holder)}"):
                filesystem.remove(f"{_folder(job_folder)}/{name}")
        return
    if f"{_EVERY}.{_key(holder)}" in listed:
        _write(job_folder, holder, f"{_RELEASED}-{step}")
    filesystem.remove(_path(job_folder, holder, str(step)))


def pinned(job_folder: str, steps: Iterable[int]) -> set[int]:
    """Those of `steps` that someone needs."""
    listed = filesystem.listing(_folder(job_folder))
    pins = [name.partition(".") for name in listed]
    single = {what for what, _, _ in pins}
    wanting_all = [key for what, _, key in pins if what == _EVERY]
    return {
        step
        for step in steps
        if str(step) in single or any(f"{_RELEASED}-{step}.{key}" not in listed for key in wanting_all)
    }


def _write(job_folder: str, holder: str, what: str) -> None:
    if f"{what}.{_key(holder)}" not in filesystem.listing(_folder(job_folder)):
        filesystem.make_folder(_folder(job_folder))
        filesystem.write_atomically(_path(job_folder, holder, what), records.encode({"holder": holder}))


def _folder(job_folder: str) -> str:
    return f"{job_folder}/{PRIVATE}/{PINS}"


def _path(job_folder: str, holder: str, what: str) -> str:
    return f"{_folder(job_folder)}/{what}.{_key(holder)}"


def _key(holder: str) -> str:
    return hashlib.sha256(holder.encode(errors="backslashreplace")).hexdigest()[:16]
