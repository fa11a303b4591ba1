"""The code and the inputs that an attempt starts from: waits for them, and records them."""

import contextlib
import logging
import os
import subprocess
import time
from collections.abc import Callable, Iterator

from sisyphus import global_settings as gs
from sisyphus import job_path
from sisyphus.base import filesystem, settings_files
from sisyphus.base.errors import UserError
from sisyphus.base.settings_files import work_dir_path
from sisyphus.identity import content
from sisyphus.job import Job
from sisyphus.job_path import AbstractPath, availability_hook
from sisyphus.model import frozen_code, task_context
from sisyphus.model.job_progress import tasks_of
from sisyphus.model.task_context import TaskContext
from sisyphus.model.traits import EarlyPath, traits_of
from sisyphus.provenance import definitions, imports, staleness
from sisyphus.provenance.imports import Source
from sisyphus.store import snapshots
from sisyphus.store.job_folder import JobFolder, output_size
from sisyphus.store.records import OutputSizes
from sisyphus.store.snapshots import AttemptCode, Fingerprint, TaskSources
from sisyphus.store.task_files import TaskFiles

_TIMEOUT_S = 5
_MOST_BYTES_DIGESTED = 16 << 20  # of all inputs together
_LOOK_AGAIN_AFTER = 0.1  # of the time that a task has run: imports come early, and each look reads a log for each host

_recorder: "_Recorder | None" = None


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
    imports.watch()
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


@contextlib.contextmanager
def recorded(job: Job, files: TaskFiles) -> Iterator[None]:
    """Around a task's work, once the job is loaded and its inputs are there."""
    global _recorder
    context = task_context.current()
    assert context is not None
    imports.log_to(context.import_logs, is_collector=True)
    _recorder = recorder = _Recorder(job, files, context)
    if context.node_rank == 0:
        if frozen_code.active is not None:
            logging.info("The code comes from %s.", frozen_code.active.snapshot)
        with contextlib.suppress(OSError):  # the task may succeed all the same
            recorder.begin(edited=_record_code(job, files))
    try:
        yield
    finally:
        recorder.add_imports(is_last=True)


def record_imports() -> None:
    """To be called often while scripts run, so that a module is read before anyone edits it."""
    if _recorder is not None and time.monotonic() >= _recorder.due_at:
        _recorder.add_imports(is_last=False)


class _Recorder:
    """Keeps the record of what an attempt has used, by which its job is found stale.

    Node 0 reads the logs of all hosts. Another node reads its own at its end, since it may outlast node 0.
    """

    def __init__(self, job: Job, files: TaskFiles, context: TaskContext) -> None:
        self._job, self._files, self._context, self._pid = job, files, context, os.getpid()
        self._began = self.due_at = time.monotonic()
        self._is_first = files.task_id == 1 and context.node_rank == 0
        self._sources = TaskSources({}, {}, None, [], has_peers=context.n_tasks > 1 or len(context.hosts) > 1)
        self._own = staleness.own_file(type(job))
        self._seen = {self._own}  # in this process; to a script the job's module is one like any other
        self._logged: set[str] = set()
        self._hashed = _hashed_files(job)
        for file, (_, form) in self._hashed.items():
            if form is not None:
                imports.drop_outdated_bytecode(file)
        if not self._is_first:
            self._seen.update(imports.loaded)  # the first has loaded the same

    def begin(self, edited: list[str]) -> None:
        if self._is_first:
            job, own = self._job, self._own
            held = tuple(definitions.held_by(job)) if own else ()
            others = tuple(sorted({task.name() for task in tasks_of(job)} - {self._files.task_name}))
            self._sources = self._sources._replace(
                files=_outside_files(job),
                versions=staleness.versions_of(job),
                method=staleness.method_of(type(job), self._files.task_name),
                edited=edited,
                definition=staleness.fingerprint_of(own, _as_loaded(own), (type(job), held, others)) if own else None,
                held=held,
                other_tasks=others,
            )
            self._write(self._fingerprints(self._newly_loaded()))

    def add_imports(self, is_last: bool) -> None:
        if os.getpid() != self._pid:  # a child that the task has forked
            return
        now = time.monotonic()
        self.due_at = now + _LOOK_AGAIN_AFTER * (now - self._began)
        with contextlib.suppress(OSError):
            if modules := self._fingerprints(self._newly_logged(is_last) | self._newly_loaded()):
                self._write(modules)

    def _newly_loaded(self) -> dict[str, Source]:
        new = {file: source for file, source in imports.loaded.copy().items() if file not in self._seen}
        self._seen.update(new)
        return new

    def _newly_logged(self, is_last: bool) -> dict[str, Source]:
        new = {}
        of_all_hosts = self._context.node_rank == 0 and len(self._context.hosts) > 1
        for file, status in imports.logged(of_all_hosts, past_caches=is_last and of_all_hosts):
            if file not in self._logged:
                self._logged.add(file)
                with contextlib.suppress(OSError):  # such as a library's temporary module
                    source = imports.read(file)
                    new[file] = source if source[:2] == status else Source(*status, None)
        return new

    def _fingerprints(self, sources: dict[str, Source]) -> dict[str, Fingerprint]:
        wanted = (file for file in sources if not _is_output(file) and not self._is_in_the_id(file, sources[file]))
        return {_name(file): staleness.fingerprint_of(file, sources[file]) for file in wanted}

    def _is_in_the_id(self, file: str, source: Source) -> bool:
        """Then an edit makes another job, and the same job may be made from a copy elsewhere.

        A script may take a minute to reach an import, by when the file may no longer be what was checked.
        """
        if file not in self._hashed:
            return False
        status, form = self._hashed[file]
        with contextlib.suppress(SyntaxError):
            if source.content is not None and form is not None:
                return content.summary(source.content, file)[0] == form
        return source[:2] == status

    def _write(self, modules: dict[str, Fingerprint]) -> None:
        self._sources = self._sources._replace(modules={**modules, **self._sources.modules})
        if self._is_first:
            snapshots.write_sources(self._files.job_folder, self._files.task_name, self._sources)
        else:
            snapshots.write_further_modules(self._files, self._context.node_rank, self._sources.modules)


def _hashed_files(job: Job) -> dict[str, tuple[tuple[int, int] | None, str | None]]:
    """Those whose content is in its id, each with its status now, and the digest of its form if that is what counts."""
    forms: dict[str, str | None] = {}
    for path, digest in filter(None, map(job_path.hashed_content, job._sis_inputs)):
        forms.setdefault(path, None)
        if digest.startswith(content.CODE):
            with contextlib.suppress(OSError, SyntaxError):
                forms.update(content.code_files(path))
    return {file: (staleness.status_of(file), form) for file, form in forms.items()}


def _as_loaded(file: str) -> Source:
    return imports.loaded.get(file) or imports.read(file)


def _record_code(job: Job, files: TaskFiles) -> list[str]:
    """Returns the files that were edited since the attempt before, or else since the submission."""
    code = (*imports.loaded, *frozen_code.class_files(type(job)).values(), *traits_of(job).scripts())
    paths = {_name(path): path for path in code}
    digests = {name: digest for name, path in paths.items() if (digest := _digest_as_run(path))}
    before = snapshots.record_code(files, AttemptCode(frozen_code.active and frozen_code.active.snapshot, digests))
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


def _digest_as_run(path: str) -> str | None:
    if path not in imports.loaded:
        return staleness.digest_of(frozen_code.staged(path))
    source = imports.loaded[path].content
    return None if source is None else staleness.digest(source)


def _outside_files(job: Job) -> dict[str, Fingerprint]:
    named = [path.get_path() for path in job._sis_inputs if job_path.hashed_content(path) is None]
    by_content = {path.get_path() for path in job._sis_inputs}.difference(named)
    found: dict[str, Fingerprint] = {}
    budget = _MOST_BYTES_DIGESTED
    for path in dict.fromkeys([*map(frozen_code.staged, traits_of(job).scripts()), *sorted(named)]):
        if path in by_content or _is_output(path) or (status := staleness.status_of(path)) is None:
            continue
        source = Source(*status, None)
        if source.size <= min(budget, staleness.LARGEST_DIGESTED):
            budget -= source.size
            with contextlib.suppress(OSError):
                source = imports.read(path)
        found[_name(path)] = staleness.fingerprint_of(path, source)
    return found


def _is_output(path: str) -> bool:
    return frozen_code.original(path).startswith(os.path.join(work_dir_path(), "")) or bool(JobFolder.containing(path))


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
