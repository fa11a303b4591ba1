"""The code and the inputs that an attempt starts from: waits for them, and records them."""

import contextlib
import itertools
import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable

from sisyphus import global_settings as gs
from sisyphus import job_path
from sisyphus.base import filesystem, settings_files
from sisyphus.base.errors import UserError
from sisyphus.base.settings_files import work_dir_path
from sisyphus.job import Job
from sisyphus.job_path import AbstractPath, availability_hook
from sisyphus.model import frozen_code
from sisyphus.model.traits import EarlyPath, traits_of
from sisyphus.provenance import staleness
from sisyphus.store import snapshots
from sisyphus.store.argument_records import BY_CONTENT
from sisyphus.store.job_folder import JobFolder, output_size
from sisyphus.store.records import OutputSizes
from sisyphus.store.snapshots import AttemptCode, TaskSources, record_code, write_sources
from sisyphus.store.task_files import TaskFiles

_TIMEOUT_S = 5
_MOST_BYTES_DIGESTED = 16 << 20  # of all inputs together

_modules_without_recipes = 0  # at the start of sys.modules


def note_modules_without_recipes() -> None:
    """For the fork server, whose workers would copy a page for each of its modules that they looked at."""
    global _modules_without_recipes
    _modules_without_recipes = len(sys.modules)


def recipes_commit(job_folder: str) -> str | None:
    frozen = snapshots.frozen_for(job_folder)
    if frozen is None:
        return git_commit(recipe_folder(job_folder))
    return f"{frozen.commit or 'no git commit'} as frozen in snapshot {frozen.name}"


def recipe_folder(job_folder: str) -> str:
    """That of the job's package, since labs keep a repository for each; else the setup."""
    package = os.path.relpath(job_folder, work_dir_path()).partition("/")[0]
    roots = settings_files.folders_for(package)
    return next(filter(os.path.isdir, [*(os.path.join(root, package) for root in roots), *roots, gs.BASE_DIR]))


def git_commit(folder: str) -> str | None:
    command = ["git", "--no-optional-locks", "-C", folder, "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        lines = subprocess.run(command, capture_output=True, timeout=_TIMEOUT_S, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return None
    commit = lines[0].split()[-1].decode()[:12]
    return f"{commit} (dirty)" if any(not line.startswith(b"#") for line in lines) else commit


def use_snapshot(job_folder: str) -> None:
    """Before any recipe is imported."""
    frozen = snapshots.frozen_for(job_folder)
    if frozen is None:
        return

    def is_there() -> bool:
        return filesystem.is_visible(frozen.folder)

    if not is_there() and not _wait_for(is_there, gs.WAIT_PERIOD_FOR_INPUTS_AVAILABLE, f"{frozen.snapshot} to appear"):
        raise UserError(
            f"The job's code snapshot {frozen.snapshot} is gone. "
            f"To go on with the present code, delete {snapshots.RECORD} in the job's folder."
        )
    frozen_code.activate(frozen)


def record_sources(job: Job, files: TaskFiles) -> None:
    """For node 0, once the job is loaded and its inputs are there."""
    if frozen_code.active is not None:
        logging.info("The code comes from %s.", frozen_code.active.snapshot)
    with contextlib.suppress(OSError):  # the task may succeed all the same
        edited = _record_code(job, files)
        if files.task_id == 1:
            method = staleness.method_of(type(job), files.task_name)
            sources = TaskSources(_outside_files(job), staleness.versions_of(job), method, edited)
            write_sources(files.job_folder, files.task_name, sources)


def _record_code(job: Job, files: TaskFiles) -> list[str]:
    """Returns the files that were edited since the attempt before, or else since the submission."""
    code = (*_loaded_recipes(), *frozen_code.class_files(type(job)).values(), *traits_of(job).scripts())
    paths = {_name(path): path for path in code}
    digests = {
        name: digest for name, path in paths.items() if (digest := staleness.digest_of(frozen_code.staged(path)))
    }
    before = record_code(files, AttemptCode(frozen_code.active and frozen_code.active.snapshot, digests))
    edited: list[str] = []
    if before is not None:
        edited = sorted(name for name, digest in digests.items() if before.files.get(name, digest) != digest)
    elif frozen_code.active is None:
        saved_s = filesystem.age_s(f"{files.job_folder}/{gs.JOB_SAVE}")
        edited = sorted(name for name in digests if 0 < filesystem.age_s(paths[name]) < saved_s)
    if edited:
        since = "this task was submitted" if before is None else "the attempt before"
        logging.warning("The code has changed since %s: %s.", since, ", ".join(edited))
    return edited


def _loaded_recipes() -> list[str]:
    roots = [frozen_code.staged(os.path.normpath(os.path.join(gs.BASE_DIR, entry))) for entry in gs.IMPORT_PATHS]
    starts = tuple(root + end for root in roots for end in ("/", ".py"))
    later = list(itertools.islice(reversed(sys.modules.values()), max(0, len(sys.modules) - _modules_without_recipes)))
    files = (getattr(module, "__dict__", {}).get("__file__") for module in later)
    return [file for file in files if isinstance(file, str) and file.startswith(starts) and "-packages/" not in file]


def _outside_files(job: Job) -> dict[str, list[object]]:
    named = [path.get_path() for path in job._sis_inputs if (path.hash_overwrite or [None])[0] != BY_CONTENT]
    by_content = {path.get_path() for path in job._sis_inputs}.difference(named)
    found: dict[str, list[object]] = {}
    budget, work = _MOST_BYTES_DIGESTED, os.path.join(work_dir_path(), "")
    for path in dict.fromkeys([*map(frozen_code.staged, traits_of(job).scripts()), *sorted(named)]):
        if path in by_content or frozen_code.original(path).startswith(work) or JobFolder.containing(path):
            continue
        if (status := staleness.status_of(path)) is not None:
            if is_digested := status[0] <= min(budget, staleness.LARGEST_DIGESTED):
                budget -= status[0]
            found[_name(path)] = [*status, staleness.digest_of(path) if is_digested else None]
    return found


def _name(path: str) -> str:
    live = next((live for live, copy in frozen_code.scripts.items() if copy == path), None)
    return staleness.name_of(live or frozen_code.original(path))


def await_inputs(job: Job, submitted_elsewhere: bool) -> None:
    records: dict[str, OutputSizes | None] = {}  # of finished jobs, by folder
    for path in sorted(job._sis_inputs):
        file = path.get_path()
        if _await_existence(path, file, submitted_elsewhere):
            if not isinstance(path, EarlyPath):
                _await_content(file, records)
            job_path.check_unchanged(path)
        elif gs.TASK_INPUTS_MUST_BE_AVAILABLE:
            raise UserError(
                f"The input {file} does not exist on this host. Restore it, or clear the job that should have made it."
            )
        else:
            logging.warning("The input %s does not exist.", file)


def _await_existence(path: AbstractPath, file: str, submitted_elsewhere: bool) -> bool:
    def exists() -> bool:
        hook = availability_hook(path)
        return bool(hook(path)) if hook is not None else filesystem.is_visible(file)

    if (availability_hook(path) is None and os.path.exists(file)) or exists():
        return True
    limit_s = gs.WAIT_PERIOD_FOR_INPUTS_AVAILABLE
    made_by = JobFolder.containing(file)
    late = submitted_elsewhere or (made_by is not None and made_by[0].output_may_still_appear(made_by[1], limit_s))
    return late and _wait_for(exists, limit_s, f"{file} to appear")


def _await_content(file: str, records: dict[str, OutputSizes | None]) -> None:
    limit_s = gs.WAIT_PERIOD_MTIME_OF_INPUTS
    made_by = JobFolder.containing(file) if filesystem.age_s(file) < limit_s else None
    if made_by is None:
        return
    folder, name = made_by

    def is_whole() -> bool:
        if folder.path not in records:
            if not folder.is_finished():  # released early: only its age can vouch for it
                return filesystem.age_s(file) >= limit_s
            records[folder.path] = folder.output_sizes()
        record = records[folder.path]
        size = None if record is None else record.sizes.get(name)
        return size is None or size == output_size(file)

    if not is_whole():
        _wait_for(is_whole, limit_s - max(filesystem.age_s(file), 0), f"{file} to be complete")


def _wait_for(condition: Callable[[], bool], limit_s: float, subject: str) -> bool:
    logging.info("Waiting up to %.0f s for %s", limit_s, subject)
    deadline = time.monotonic() + limit_s
    pause_s = 0.01
    while (left_s := deadline - time.monotonic()) > 0:
        time.sleep(min(pause_s, left_s))
        if condition():
            return True
        pause_s = min(pause_s * 1.5, 0.5)
    return False
