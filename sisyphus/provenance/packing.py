"""What of a finished job is handed on: its outputs and its notes. Its saved job, logs and scratch files stay behind.

Those may hold secrets, and a saved job runs code when it is loaded.
"""

import logging
import os
import re
import stat
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import NamedTuple

from sisyphus import global_constants as names
from sisyphus.base import filesystem, masking, versioned_json
from sisyphus.base.errors import UserError
from sisyphus.base.settings_files import PRIVATE
from sisyphus.provenance import lineage
from sisyphus.store import argument_records, run_records, snapshots, work_directory
from sisyphus.store.job_folder import ARGUMENTS, JobFolder

_NOTE = re.compile(rf"{re.escape(PRIVATE)}/(?P<stem>[\w-]+)\.json")
_SECRET_PARAMETER = re.compile(r"^(PARAMETER: (\w+): ).*", re.MULTILINE)

# Each name starts from the work directory.


class Folder(NamedTuple):
    name: str


class File(NamedTuple):
    name: str
    source: str


class Text(NamedTuple):
    name: str
    data: bytes


class Link(NamedTuple):
    name: str
    target: str  # another such name; or an absolute path, which lies in no job


Part = Folder | File | Text | Link


def is_handed_on(inside: str) -> bool:
    """For a name in a job's folder."""
    if (note := _NOTE.fullmatch(inside)) is not None:
        return inside not in (snapshots.RECORD, lineage.IMPORTED) and not run_records.KEY.fullmatch(note["stem"])
    return inside == names.JOB_INFO or inside.partition("/")[0] == names.JOB_OUTPUT


class Packer:
    """`jobs` are the folders, by name, that will be there together, so that links among them can stay links.

    Any other link gives way to what it leads to. With `same_machine`, one that leads into no job stays as it is.
    """

    def __init__(self, jobs: Mapping[str, str], same_machine: bool) -> None:
        self._jobs = jobs
        self._same_machine = same_machine
        outputs = ((name, f"{folder}/{names.JOB_OUTPUT}") for name, folder in jobs.items())
        self._outputs = {PurePath(os.path.realpath(path)): f"{name}/{names.JOB_OUTPUT}" for name, path in outputs}

    def parts(self, name: str) -> Iterator[Part]:
        folder = JobFolder(self._jobs[name])
        yield from _notes(name, folder)
        if os.path.isdir(output := f"{folder.path}/{names.JOB_OUTPUT}"):
            yield from self._content(f"{name}/{names.JOB_OUTPUT}", os.path.realpath(output), ())
        if not folder.is_finished():
            raise UserError(f"{folder.path} was removed or reopened while it was read. Try again once it is finished.")

    def _content(self, name: str, path: str, above: tuple[str, ...]) -> Iterator[Part]:
        mode = os.lstat(path).st_mode
        if stat.S_ISLNK(mode):
            yield from self._link(name, path, above)
        elif stat.S_ISDIR(mode):
            yield Folder(name)
            for inner in sorted(os.listdir(path)):
                yield from self._content(f"{name}/{inner}", f"{path}/{inner}", (*above, path))
        elif stat.S_ISREG(mode):
            yield File(name, path)
        else:
            logging.warning("%s is left out, because it is neither a file nor a folder.", path)

    def _link(self, name: str, path: str, above: tuple[str, ...]) -> Iterator[Part]:
        real = PurePath(os.path.realpath(path))
        if output := next((one for one in (real, *real.parents) if one in self._outputs), None):
            yield Link(name, str(self._outputs[output] / real.relative_to(output)))
        elif self._same_machine and not work_directory.leads_into_a_job(path):
            logging.warning("%s stays a link to %s, which is in no job.", name, real)
            yield Link(name, str(real))
        elif not os.path.exists(real):
            logging.warning("%s is left out, because it is a link to %s, which does not exist.", path, real)
        elif any(PurePath(folder).is_relative_to(real) for folder in above):
            raise UserError(f"{path} is a link to {real}, which holds the link itself. Remove it, and try again.")
        else:
            logging.warning("%s is a link to %s, whose content takes its place.", name, real)
            yield from self._content(name, str(real), above)


def _notes(name: str, folder: JobFolder) -> Iterator[Text]:
    def hidden(found: re.Match[str]) -> str:
        return found[1] + masking.MASK if masking.looks_secret(found[2]) else found[0]

    info = _SECRET_PARAMETER.sub(hidden, argument_records.info_of(folder) or "")
    yield Text(f"{name}/{names.JOB_INFO}", masking.masked_source(info).encode())
    if (record := folder.arguments()) is not None:
        record["arguments"] = lineage.masked_arguments(record["arguments"])
        yield Text(f"{name}/{ARGUMENTS}", versioned_json.encode(record))
    for inside in sorted(f"{PRIVATE}/{one}" for one in filesystem.listing(f"{folder.path}/{PRIVATE}")):
        if is_handed_on(inside) and inside != ARGUMENTS:
            yield Text(f"{name}/{inside}", folder.read(inside) or b"")
