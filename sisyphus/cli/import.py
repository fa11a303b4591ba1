"""`sis import`: makes the jobs of an export, or of another work directory, finished here."""

import logging
import os
import tarfile
from collections.abc import Iterator

from sisyphus import global_settings as gs
from sisyphus.base import settings_files
from sisyphus.base.errors import UserError
from sisyphus.base.notices import counted, some
from sisyphus.base.settings_files import work_dir_path
from sisyphus.cli.command import Parser, exit_on_signals, load_configs
from sisyphus.cli.context import Context, with_context
from sisyphus.cli.provenance import job_around
from sisyphus.graph import graph
from sisyphus.provenance import arrival, exports, lineage
from sisyphus.provenance.arrival import Arrived
from sisyphus.store import work_directory
from sisyphus.store.job_folder import JobFolder, folder_of


def add_arguments(parser: Parser) -> None:
    parser.describe("sis import model.tar", "They keep their ids. Nothing is replaced, and nothing in them is run.")
    parser.add_argument(
        "source", metavar="SOURCE", help="a file from `sis export`, a work directory, or a path into one of its jobs"
    )
    parser.add_argument(
        "configs", nargs="*", default=[], metavar="CONFIG", help="of a work directory, take only the jobs that it has"
    )


@with_context
def run(context: Context) -> int:
    source = context.options.source
    if not os.path.exists(source):
        raise UserError(f"There is no {source}. Give a file from `sis export`, or a work directory.")
    if settings_files.missing_files and not any(map(os.path.exists, (work_dir_path(), gs.CONFIG_FILE_DEFAULT))):
        raise UserError(
            f"Nothing was imported, because {gs.BASE_DIR} does not look like a setup. "
            f"Go to your setup's folder, or make {gs.WORK_DIR}/ here first."
        )
    exit_on_signals()
    if os.path.isdir(source) or (job_around(source) and not tarfile.is_tarfile(source)):
        arrived = _from_directory(context, os.path.abspath(source))
    elif context.configs:
        raise UserError(f"All jobs of {source} are imported, so it takes no config. Leave out {some(context.configs)}.")
    else:
        arrived = exports.read(source)
    if arrived.pickles:
        logging.warning(
            "Reading a pickle runs code of its author's choice. Use these only if you trust the sender: %s.",
            some(arrived.pickles),
        )
    context.answer(arrived, _lines(arrived))
    return 0


def _from_directory(context: Context, source: str) -> Arrived:
    offered = _finished_jobs(source)
    if not offered:
        raise UserError(f"{source} holds no finished job. Give a work directory, such as a setup's {gs.WORK_DIR}/.")
    if not context.configs:
        return arrival.from_folders(offered)
    load_configs(context.options)
    arrived = Arrived([], [], [])
    while True:  # what was imported may let an update() add jobs
        wanted = (work_directory.name_of(folder_of(job).path) for job in graph.jobs())
        if not (jobs := {name: offered.pop(name) for name in sorted(wanted) if name in offered}):
            return arrived
        arrived = Arrived(*(old + new for old, new in zip(arrived, arrival.from_folders(jobs), strict=True)))


def _finished_jobs(source: str) -> dict[str, str]:
    top = f"{source}/{gs.WORK_DIR}" if os.path.isfile(f"{source}/settings.py") else source  # a setup's folder
    if top == source and (job := job_around(source)):
        top, folders = job.removesuffix(work_directory.name_of(job)), [job]
    else:
        folders = list(work_directory.job_folders(top, enter=lambda _: True))
    if os.path.realpath(top) == os.path.realpath(work_dir_path()):
        raise UserError(f"{source} is this setup's own. Give another setup's work directory.")
    jobs, misplaced, closed = {}, [], []
    for folder in folders:
        name = os.path.relpath(folder, top)
        try:
            if work_directory.is_set_aside(folder) or not JobFolder(folder).is_finished():
                continue
            if lineage.is_job_name(name) and not work_directory.is_out_of_place(folder, top):
                jobs[name] = folder
            else:
                misplaced.append(name)
        except PermissionError:
            closed.append(name)
    if misplaced:
        logging.warning("Left out, because their ids would put them elsewhere in %s: %s.", top, some(misplaced))
    if closed:
        logging.warning("Left out, because you may not read them: %s.", some(closed))
    return jobs


def _lines(arrived: Arrived) -> Iterator[str]:
    yield from arrived.imported
    present = f" {counted(len(arrived.present), 'job')} had finished here already." if arrived.present else ""
    yield f"Imported {counted(len(arrived.imported), 'job')}.{present}"
