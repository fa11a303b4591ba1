"""Brings finished jobs into the work directory. They are built in a hidden folder, and moved once all are whole."""

import contextlib
import errno
import graphlib
import itertools
import os
import shutil
import stat
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from sisyphus import global_constants as names
from sisyphus.base import filesystem, versioned_json
from sisyphus.base.errors import UserError
from sisyphus.base.notices import some
from sisyphus.base.process import ProcessId
from sisyphus.base.settings_files import PRIVATE, work_dir_path
from sisyphus.provenance import lineage, packing
from sisyphus.provenance.lineage import Imported, Lineage
from sisyphus.store import archive, literals, run_records, work_directory
from sisyphus.store.job_folder import JobFolder

_STAGE, _OWNER = ".import.", ".owner"


class Arrived(NamedTuple):
    imported: list[str]
    present: list[str]  # finished here already, and left as they are
    pickles: list[str]  # outputs that run code when they are read


def place_of(name: str) -> str:
    return os.path.normpath(os.path.join(work_dir_path(), name))


class Arrival:
    """Whoever fills it puts the files of the `new` jobs below `stage`, notes the `links`, and calls `complete`."""

    def __init__(self, sources: Mapping[str, str], stage: str) -> None:
        """`sources` tells, by a job's name, where it comes from."""
        self.stage = stage
        self.new = {name: source for name, source in sources.items() if not JobFolder(place_of(name)).is_finished()}
        self.links: list[packing.Link] = []  # made last, so that no file is ever written through one
        self._present = [name for name in sources if name not in self.new]
        if taken := [os.path.relpath(place_of(name)) for name in self.new if os.path.lexists(place_of(name))]:
            raise UserError(
                f"Nothing was imported, because an import replaces nothing, and {some(taken)} "
                f"{'is' if len(taken) == 1 else 'are'} here but not finished. "
                "Let such a job finish, or stop it and move its folder away."
            )
        for name in self.new:
            for inner in (names.JOB_OUTPUT, names.JOB_INPUT, PRIVATE):
                os.makedirs(f"{stage}/{name}/{inner}")

    def complete(self, known: Lineage) -> Arrived:
        pickles = [file for name in self.new for file in self._pickles(name)]
        for link in self.links:
            os.makedirs(os.path.dirname(f"{self.stage}/{link.name}"), exist_ok=True)
        for link in self.links:
            os.symlink(_spelled(link), f"{self.stage}/{link.name}")
        for name in self.new:
            self._finish(name, known.behind(name, without=self.new))
        self._move_all(known)
        return Arrived(list(self.new), self._present, pickles)

    def _pickles(self, name: str) -> Iterator[str]:
        with os.scandir(f"{self.stage}/{name}/{names.JOB_OUTPUT}") as entries:
            files = sorted(entry.path for entry in entries if entry.is_file())
        return (os.path.relpath(file, self.stage) for file in files if literals.looks_pickled(file))

    def _finish(self, name: str, known: Lineage) -> None:
        folder, shared = JobFolder(f"{self.stage}/{name}"), f"{self.stage}/{PRIVATE}"
        for environment in known.environments.values():
            run_records.attach(run_records.store(environment, shared), shared, folder.path)
        record = versioned_json.encode(Imported(self.new[name], known.jobs))
        filesystem.write_atomically(f"{folder.path}/{lineage.IMPORTED}", record)
        filesystem.touch(f"{folder.path}/{names.JOB_INFO}")
        folder.link_inputs(
            {other: place_of(other) for other in filter(lineage.is_job_name, known.jobs[name].input_jobs)}
        )
        folder.mark_finished()
        archive.clean_up(folder.path)  # as which it passes for a job, though it has no job.save
        _flush(folder.path)

    def _move_all(self, known: Lineage) -> None:
        """Inputs first. A job's links and provenance lead into them, and SIGKILL leaves no time to take it back."""
        inputs, order = {name: made.input_jobs for name, made in known.jobs.items()}, list(self.new)
        with contextlib.suppress(graphlib.CycleError):  # an update() can make one of paths that are available early
            order = [name for name in graphlib.TopologicalSorter(inputs).static_order() if name in self.new]
        moved: list[str] = []
        try:
            for name in order:
                _move(f"{self.stage}/{name}", place_of(name))
                moved.append(name)
        except BaseException:
            for name in reversed(moved):
                work_directory.remove(place_of(name))
            raise


@contextlib.contextmanager
def arriving(sources: Mapping[str, str]) -> Iterator[Arrival]:
    work = os.path.normpath(work_dir_path())
    filesystem.make_folder(work)
    _remove_abandoned(work)
    os.mkdir(stage := f"{work}/{_STAGE}{os.urandom(8).hex()}")
    try:
        filesystem.write_atomically(f"{stage}/{_OWNER}", versioned_json.encode(ProcessId.own()))
        yield Arrival(sources, stage)
    except OSError as error:
        remedy = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else "Mend that"
        subject = f"{error.filename}: " if error.filename else ""
        raise UserError(f"Nothing was imported: {subject}{error.strerror or error}. {remedy}, and try again.") from None
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _remove_abandoned(work: str) -> None:
    for stage in (f"{work}/{name}" for name in filesystem.listing(work) if name.startswith(_STAGE)):
        with contextlib.suppress(OSError):
            owner = versioned_json.read_flat(f"{stage}/{_OWNER}", ProcessId)
            if owner is not None and owner.is_alive() is False:
                filesystem.remove_tree(stage)


def _spelled(link: packing.Link) -> str:
    """Relative inside one job. Between two, a package's folder may be a link, through which ".." leads elsewhere."""
    if lineage.split_name(link.name)[0] != lineage.split_name(link.target)[0]:
        return place_of(link.target)
    return os.path.relpath(link.target, os.path.dirname(link.name))


def _flush(folder: str) -> None:
    """Or a power cut could leave a finished job with empty files."""
    for parent, _, files in os.walk(folder):
        for path in (parent, *(f"{parent}/{name}" for name in files)):
            if not os.path.islink(path):
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)


def _move(staged: str, place: str) -> None:
    if os.path.lexists(place):
        raise UserError(
            f"Nothing was imported, because {place} has appeared meanwhile. Stop the manager, and try again."
        )
    work_directory.relocate(staged, JobFolder(place))  # a package's folder may be on another disk


def from_folders(jobs: Mapping[str, str]) -> Arrived:
    """Of finished jobs in another work directory, by name. Their outputs become hard links where that is allowed."""
    packer = packing.Packer(jobs, same_machine=True)
    with arriving({name: os.path.realpath(folder) for name, folder in jobs.items()}) as arrival:
        for part in itertools.chain.from_iterable(map(packer.parts, arrival.new)):
            path = f"{arrival.stage}/{part.name}"
            match part:
                case packing.Folder():
                    filesystem.make_folder(path)
                case packing.File():
                    _link_or_copy(part.source, path)
                case packing.Text():
                    filesystem.write_atomically(path, part.data)
                case packing.Link():
                    arrival.links.append(part)
        return arrival.complete(lineage.trace({name: jobs[name] for name in arrival.new})[0])


def _link_or_copy(source: str, target: str) -> None:
    """Unlike filesystem.link_file, it gives a copy no setuid bit, which would now stand for us."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
        status = os.stat(source)
        set_attributes(target, status.st_mode, status.st_mtime)


def set_attributes(path: str, mode: int, mtime: float) -> None:
    """Of `mode` it takes only whether the file is a program. The rest follows our umask."""
    os.utime(path, (mtime, mtime))
    if mode & stat.S_IXUSR:
        own = os.stat(path).st_mode
        os.chmod(path, own | (own & 0o444) >> 2)
