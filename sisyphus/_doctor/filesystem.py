"""Tries on the work directory's filesystem what manager and workers rely on."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator

import psutil

from sisyphus._console.removing import readable_size
from sisyphus._doctor._findings import Finding, error, ok, warning
from sisyphus.manager._terminal import sis_command
from sisyphus.store._job_folder import work_dir_path

_LITTLE_SPACE = 1024**3
_FEW_INODES = 10_000
_NOTABLE_SKEW_S = 30
_ONE_HOST = ("btrfs", "ext2", "ext3", "ext4", "overlay", "tmpfs", "xfs", "zfs")
_MOVE = "Make work a link to a folder on another filesystem."


def check(must_be_shared: bool) -> Iterator[Finding]:
    work = os.path.normpath(work_dir_path())
    if os.path.islink(work) and not os.path.exists(work):
        yield error(f"{work} is a link to {os.readlink(work)}, which does not exist.", "Mount it, or create it.")
        return
    place = work
    while not os.path.exists(place):
        place = os.path.dirname(place)
    try:
        with tempfile.TemporaryDirectory(prefix=".doctor.", dir=place) as scratch:
            problems = list(_try_out(scratch, place))
    except OSError as failure:
        yield error(f"{place} cannot be written: {failure.strerror}.", "Check its permissions and your quota.")
        return
    kind = _kind_of_filesystem(place)
    yield from problems or [ok(f"{place} ({kind}) can be written, and has hard and symbolic links.")]
    yield from _room(place)
    if must_be_shared and kind in _ONE_HOST:
        yield warning(
            f"{place} is on a disk of this machine ({kind}), but tasks run on others.",
            "Unless it is exported under the same path, move the setup to a shared filesystem.",
        )


def _try_out(scratch: str, place: str) -> Iterator[Finding]:
    file = os.path.join(scratch, "file")
    before = time.time()
    with open(file, "w") as probe:
        probe.write("probe\n")
    for link, name, use in ((os.link, "hard", "lets one worker claim a task"), (os.symlink, "symbolic", "links jobs")):
        try:
            link(file, os.path.join(scratch, name))
        except OSError as failure:
            yield error(f"{place} has no {name} links ({failure.strerror}), with which Uphill {use}.", _MOVE)
    written = os.stat(file).st_mtime
    skew_s = max(before - written, written - time.time())
    if skew_s > _NOTABLE_SKEW_S:
        text = f"The file server's clock is {skew_s:.0f} s off, so the ages of files are misjudged."
        yield warning(text, "Ask your administrator to synchronise the clocks.")


def _room(place: str) -> Iterator[Finding]:
    free, inodes = shutil.disk_usage(place).free, os.statvfs(place)
    if free < _LITTLE_SPACE:
        yield warning(f"Only {readable_size(free)} are free.", f"See what can go: {sis_command('gc')}")
    elif inodes.f_files and inodes.f_favail < _FEW_INODES:
        yield warning(f"Only {inodes.f_favail} more files can be created.", f"See what can go: {sis_command('gc')}")
    else:
        yield ok(f"{readable_size(free)} are free, quotas aside.")


def _kind_of_filesystem(place: str) -> str:
    real = os.path.realpath(place)
    mounts = {one.mountpoint: one.fstype for one in psutil.disk_partitions(all=True)}
    above = [point for point in mounts if os.path.isabs(point) and os.path.commonpath([real, point]) == point]
    return mounts[max(above, key=len)] if above else "unknown"
