"""Settles the race between a command that removes jobs and a manager that submits a reader of one. Nobody waits.

The command makes an empty folder, a bin, beside each job, and lists the bins in a notice in work/. Only then does it
look for readers. A manager writes its intent, and only then looks for notices and deletes the bins of its job's
inputs. A job leaves by a rename into its bin, so either that rename or the manager's rmdir fails.
"""

import contextlib
import errno
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

from sisyphus.base import filesystem, versioned_json
from sisyphus.base.errors import UserError
from sisyphus.base.process import ProcessId
from sisyphus.base.settings_files import work_dir_path
from sisyphus.global_constants import JOB_INFO
from sisyphus.store.reach import Inputs, Reach

_NOTICE, _READER = ".removal.", ".reader."
_BIN = re.compile(r"\.bin\.[0-9a-f]{16}")
_ABANDONED_AFTER_S = 24 * 3600
_READ_BY_OTHERS = 0o044


class _Notice(NamedTuple):
    remover: ProcessId
    bins: dict[str, str]  # by job folder. Setups that share work/ spell it differently, so both are relative to it

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "_Notice":
        return cls(ProcessId(**data["remover"]), dict(data["bins"]))


def is_bin(path: str) -> bool:
    return _BIN.fullmatch(os.path.basename(path)) is not None


def is_left_over(path: str) -> bool:
    """Whether it is a bin whose deletion was cut short."""
    try:
        return is_bin(path) and bool(filesystem.listing(path))
    except PermissionError:
        return False


def new_bin(folder: str) -> str:
    """Beside it, because a rename cannot cross filesystems."""
    path = os.path.join(os.path.dirname(folder), f".bin.{os.urandom(8).hex()}")
    os.mkdir(path)
    return path


@contextlib.contextmanager
def announced(bins: dict[str, str]) -> Iterator[None]:
    """`bins` are by job folder. Those that are still empty at the end are deleted."""
    path = _in_work(f"{_NOTICE}{os.urandom(8).hex()}")
    try:
        if bins:
            relative = {_relative(folder): _relative(its_bin) for folder, its_bin in bins.items()}
            write_for_all(path, _Notice(ProcessId.own(), relative))
        yield
    finally:
        _withdraw(path, bins.values())


def put_in_bin(folder: str, its_bin: str) -> str | None:
    """Where the folder is now. None if a reader came first."""
    binned = os.path.join(its_bin, os.path.basename(folder))
    try:
        os.rename(folder, binned)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
        return binned if os.path.lexists(binned) else None  # NFS may have repeated our own call
    return binned


def protect_inputs(job_folder: str) -> None:
    """For a job that has just become queued or running. Whatever input is still there afterwards stays."""
    work = work_dir_path()
    if _is_private(job_folder):
        _publish_inputs(job_folder)
    filesystem.refresh(work)
    notices = [_in_work(name) for name in filesystem.listing(work) if name.startswith(_NOTICE)]
    if not notices:
        return
    reach = Reach()
    reach.add_place(job_folder, "itself")
    reach.add_inputs(Inputs.of(job_folder), "an input")
    for path in notices:
        with contextlib.suppress(PermissionError):  # then its author has yet to look for readers
            _object_to(path, reach)


def _object_to(path: str, reach: Reach) -> None:
    notice = versioned_json.read(path, _Notice.parse)
    if notice is None:
        return
    if notice.remover.is_alive() is False or filesystem.age_s(path) > _ABANDONED_AFTER_S:
        _withdraw(path, map(_in_work, notice.bins.values()))
        return
    for folder, its_bin in notice.bins.items():
        try:
            if reach.why(_in_work(folder)):
                os.rmdir(_in_work(its_bin))
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE, errno.ENOTEMPTY, errno.EEXIST):
                raise UserError(
                    f"Its input {_in_work(folder)} is about to be removed by a command on {notice.remover.host}, which "
                    f"cannot be stopped from here: {error.strerror}. Restart the manager when that has ended."
                ) from None


def protect_foreign(job_folder: str) -> None:
    """As `protect_inputs`, for a job in another work directory, given by its real path."""
    for work in map(str, PurePath(job_folder).parents):
        with contextlib.suppress(OSError):
            for name in (name for name in filesystem.listing(work) if name.startswith(_NOTICE)):
                notice = versioned_json.read(f"{work}/{name}", _Notice.parse)
                if notice is not None and (its_bin := notice.bins.get(os.path.relpath(job_folder, work))):
                    os.rmdir(os.path.join(work, its_bin))


def _withdraw(path: str, bins: Iterable[str]) -> None:
    for one in bins:
        with contextlib.suppress(OSError):
            os.rmdir(one)
    with contextlib.suppress(OSError):
        os.unlink(path)


# A job whose folder the others in work/ cannot read tells them what it reads, until it is finished.


def _is_private(job_folder: str) -> bool:
    """The folder may be a colleague's, but each manager writes `info` anew, under its own umask."""
    readers = _READ_BY_OTHERS
    with contextlib.suppress(FileNotFoundError):  # this host may remember the time before it was made
        readers &= os.stat(work_dir_path()).st_mode
    try:
        return any(readers & ~os.stat(path).st_mode for path in (job_folder, f"{job_folder}/{JOB_INFO}"))
    except FileNotFoundError:
        return False


def _publish_inputs(job_folder: str) -> None:
    reach = Reach()
    reach.add_inputs(Inputs.of(job_folder), "an input")
    write_for_all(_reader_record(job_folder), {"folder": _relative(job_folder), "jobs": sorted(reach.job_names())})


def published_inputs() -> Iterator[tuple[str, list[str]]]:
    """The folder of each such job, and the names of the job folders that it reads."""
    for name in filesystem.listing(work_dir_path()):
        if name.startswith(_READER):
            with contextlib.suppress(PermissionError):  # then its author has yet to look for notices
                if found := versioned_json.read(
                    _in_work(name), lambda data: (_in_work(data["folder"]), list(data["jobs"]))
                ):
                    yield found


def withdraw_inputs(job_folder: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(_reader_record(job_folder))


def _reader_record(job_folder: str) -> str:
    return _in_work(_READER + hashlib.sha256(os.fsencode(_relative(job_folder))).hexdigest()[:16])


def write_for_all(path: str, record: Any) -> None:
    filesystem.write_atomically(path, versioned_json.encode(record))
    os.chmod(path, 0o644)


def _in_work(path: str) -> str:
    return os.path.normpath(os.path.join(work_dir_path(), path))


def _relative(path: str) -> str:
    """One outside of work/ stays absolute."""
    return os.path.normpath(path).removeprefix(os.path.normpath(work_dir_path()) + os.sep)
