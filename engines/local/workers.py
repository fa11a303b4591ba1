"""Finds this setup's local workers among the machine's processes, whichever manager started them."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from sisyphus import global_settings as gs
from sisyphus.base.process import ProcessId
from sisyphus.store import filesystem
from sisyphus.store.job_folder import work_dir_path

_OUTPUT = re.compile(rf"(.+)/{gs.JOB_LOG_ENGINE}/([^/]+)\.(\d+)\.local( \(deleted\))?")


class LocalWorker(NamedTuple):
    process: ProcessId
    job_id: str
    task_name: str
    task_id: int
    has_folder: bool


def output_file(logpath: str, task_name: str, task_id: int) -> str:
    return os.path.join(logpath, f"{task_name}.{task_id}.local")


def running_here() -> Iterator[LocalWorker]:
    """A worker's standard output names its task. Unlike an index, that is never stale and outlives `rm -rf work`."""
    work_dir = os.path.join(os.path.realpath(work_dir_path()), "")
    for pid in filter(str.isdigit, filesystem.listing("/proc")):
        output = filesystem.link_target(f"/proc/{pid}/fd/1") or ""
        match = _OUTPUT.fullmatch(output.removeprefix(work_dir)) if output.startswith(work_dir) else None
        if match is not None:
            with contextlib.suppress(OSError):
                yield LocalWorker(ProcessId.of(int(pid)), match[1], match[2], int(match[3]), not match[4])
