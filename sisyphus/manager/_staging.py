"""Settles which code a job runs, just before one of its tasks is submitted."""

import logging
import os
import sys
import time
from collections.abc import Iterator

from sisyphus import _code, _fingerprints, _notices
from sisyphus import global_settings as gs
from sisyphus._errors import UserError
from sisyphus._hashed_file import check_unchanged
from sisyphus.job import Job
from sisyphus.manager import _code_scan
from sisyphus.manager._code_scan import Scan
from sisyphus.store import _snapshots
from sisyphus.store._job_folder import JobFolder
from sisyphus.store._snapshots import Frozen
from sisyphus.worker._code_version import git_commit, recipe_folder

_TRIES = 3

_latest: dict[tuple[str, ...], tuple[list[Scan], str]] = {}  # by roots: the snapshot, and what it was made from
_commits: dict[tuple[str, str], str | None] = {}  # by snapshot and recipe folder


def prepare_code(job: Job) -> None:
    frozen = _snapshots.frozen_for(job._sis_folder().path)
    new = _freeze(job) if frozen is None and gs.STAGE_CODE else None
    for path in job._sis_inputs:
        if path.creator is None and (frozen is None or _fingerprints.name_of(path.get_path()) not in frozen.scripts):
            check_unchanged(path)
    if new is not None:
        _snapshots.assign(job._sis_folder().path, new)
    elif frozen is not None and _is_behind(job, frozen) and _notices.is_new(f"behind {job._sis_id()} {frozen.name}"):
        logging.warning("%s does not see your edits. %s", job, describe_frozen(frozen))


def describe_frozen(frozen: Frozen) -> str:
    return (
        f"It runs the code as it was on {time.strftime('%Y-%m-%d at %H:%M', time.localtime(frozen.time))}. "
        f"For the present code, clear it, or delete {_snapshots.RECORD} in its folder before it is submitted."
    )


def _is_behind(job: Job, frozen: Frozen) -> bool:
    pairs = ((os.path.join(gs.BASE_DIR, name), f"{frozen.folder}/{copy}") for name, copy in frozen.scripts.items())
    edited = any(_fingerprints.digest_of(live) != _fingerprints.digest_of(copy) for live, copy in pairs)
    return edited or _code.has_outgrown_its_snapshot(job)


def _freeze(job: Job) -> Frozen:
    named = {path: os.path.realpath(path) if os.path.islink(path) else path for path in job._sis_scripts()}
    scripts = {path: os.path.normpath(real) for path, real in named.items() if _may_change(real)}
    roots = dict.fromkeys([*_recipe_roots(job), *map(_project_of, scripts.values()), *scripts.values()])
    snapshot = _snapshot_of(tuple(roots))
    key = snapshot, recipe_folder(job._sis_folder().path)
    if key not in _commits:
        _commits[key] = git_commit(key[1])
    names = {_fingerprints.name_of(path): _snapshots.name_inside(real) for path, real in scripts.items()}
    return Frozen(snapshot, names, _commits[key], time.time())


def _snapshot_of(roots: tuple[str, ...]) -> str:
    for _ in range(_TRIES):
        scans = [*map(_code_scan.scan, roots), Scan({}, {entry.path for entry in _code_scan.entries(gs.BASE_DIR)})]
        earlier, snapshot = _latest.get(roots, ([], ""))
        if earlier == scans and os.path.isdir(os.path.join(gs.BASE_DIR, snapshot)):
            return snapshot
        try:
            snapshot = _snapshots.take({path: content for one in scans for path, content in one.files.items()})
        except _snapshots.EditedMeanwhile as error:
            _code_scan.forget_scans()
            edited = str(error)
            continue
        for path in (path for one in scans for path in one.others):
            _snapshots.refer_to(snapshot, path)
        _latest[roots] = scans, snapshot
        return snapshot
    raise UserError(f"No snapshot can be taken, because {edited} keeps changing. Move it away from the code.")


def _may_change(file: str) -> bool:
    """Installed software and jobs' results stay where they are."""
    is_installed = "-packages/" in file or file.startswith((f"{sys.prefix}/bin/", f"{os.path.dirname(os.__file__)}/"))
    return not is_installed and os.path.isfile(file) and JobFolder.containing(file) is None


def _recipe_roots(job: Job) -> Iterator[str]:
    for entry in gs.IMPORT_PATHS:
        root = os.path.normpath(os.path.join(gs.BASE_DIR, entry))
        yield from [root] if entry.endswith("/") else [root, f"{root}.py"]
    for module, file in _code.class_files(type(job)).items():  # a lab may put its recipes on sys.path instead
        if _may_change(file):
            yield os.path.abspath(file + "/.." * (module.count(".") + file.endswith("/__init__.py")))


def _project_of(script: str) -> str:
    """What the script may import from: its top folder in the setup, else its git repository, else its own folder."""
    if script.startswith(f"{gs.BASE_DIR}/"):
        top, *rest = _fingerprints.name_of(script).split("/")
        return f"{gs.BASE_DIR}/{top}" if rest else gs.BASE_DIR
    folder = os.path.dirname(script)
    while folder not in ("/", os.path.expanduser("~")):
        if os.path.exists(f"{folder}/.git"):
            return folder
        folder = os.path.dirname(folder)
    return os.path.dirname(script)
