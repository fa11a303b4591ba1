"""Recognises workers that no claim leads to.

Those of the original have only a usage file. Those that an earlier manager started here may have left the graph.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from sisyphus import global_settings as gs
from sisyphus.base import copies, filesystem
from sisyphus.base.copies import Origin
from sisyphus.base.process import ProcessId, host_name
from sisyphus.base.settings_files import work_dir_path
from sisyphus.store.task_files import TaskFiles

OWN_USAGE_KEY = "attempt"  # only our usage files have it

_OUTPUT = re.compile(rf"(.+)/{gs.JOB_LOG_ENGINE}/([^/]+)\.(\d+)\.local( \(deleted\))?")


class LocalWorker(NamedTuple):
    process: ProcessId
    job_id: str
    task_name: str
    task_id: int
    has_folder: bool


def running_here() -> Iterator[LocalWorker]:
    """A worker's standard output names its task. Unlike an index, that is never stale and outlives `rm -rf work`."""
    work_dir = os.path.join(os.path.realpath(work_dir_path()), "")
    for pid in filter(str.isdigit, filesystem.listing("/proc")):
        output = filesystem.link_target(f"/proc/{pid}/fd/1") or ""
        match = _OUTPUT.fullmatch(output.removeprefix(work_dir)) if output.startswith(work_dir) else None
        if match is not None:
            with contextlib.suppress(OSError):
                yield LocalWorker(ProcessId.of(int(pid)), match[1], match[2], int(match[3]), not match[4])


def original_usage(files: TaskFiles) -> dict[str, Any]:
    usage = files.usage()
    return {} if OWN_USAGE_KEY in usage else usage


def original_worker(files: TaskFiles) -> ProcessId | None:
    """The live process on this host that the usage file names. Its command rules out a reused pid."""
    usage = original_usage(files)
    if usage.get("host") != host_name() or not isinstance(usage.get("pid"), int):
        return None
    import psutil  # slow to import

    try:
        command = psutil.Process(usage["pid"]).cmdline()
    except (psutil.Error, OverflowError, ValueError):
        return None
    job = os.path.basename(files.job_folder)
    named = [word for word in command if word.rstrip("/").endswith(job)]
    process = ProcessId.of(usage["pid"])
    return process if named and not _works_elsewhere(process, named[0], files.job_folder) else None


def _works_elsewhere(process: ProcessId, named: str, job_folder: str) -> bool:
    """As when this folder is a copy. Such a worker starts in its setup, and then moves into the job's folder."""
    job, cwd = os.path.basename(job_folder), process.cwd() or ""
    above, inside, _ = f"{cwd}/".rpartition(f"/{job}/")
    theirs = f"{above}/{job}" if inside else os.path.join(cwd, named)
    return os.path.isabs(theirs) and copies.is_copy(job_folder, Origin(os.path.normpath(theirs), None, ""))


def visible_gpus(process: ProcessId) -> str:
    import psutil

    try:
        return psutil.Process(process.pid).environ().get("CUDA_VISIBLE_DEVICES", "")
    except psutil.Error:
        return ""


def original_was_recently_alive(files: TaskFiles, ran_locally: bool) -> bool:
    """The original's own rule, for a worker that neither this host nor the engine can see."""
    usage = files.usage()
    if OWN_USAGE_KEY in usage or not os.path.exists(files.path("usage")):
        return False
    import psutil

    if ran_locally and usage.get("host") == host_name() and not psutil.pid_exists(usage.get("pid", 0)):
        return False
    window_s = gs.WAIT_PERIOD_JOB_FS_SYNC + gs.PLOGGING_UPDATE_FILE_PERIOD + gs.WAIT_PERIOD_JOB_CLEANUP
    return min(filesystem.age_s(files.path("usage")), filesystem.age_s(files.log)) < window_s
