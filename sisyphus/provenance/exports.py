"""The file of `sis export`: a tar with a list of the jobs and their provenance, their parts, and an end mark."""

import io
import os
import posixpath
import tarfile
import time
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sisyphus import global_constants as names
from sisyphus.base import filesystem, versioned_json
from sisyphus.base.errors import UserError
from sisyphus.provenance import lineage, parcels
from sisyphus.provenance.arrival import Arrival, Arrived, arriving, set_attributes
from sisyphus.provenance.lineage import Lineage
from sisyphus.store.archive import DAMAGE_ERRORS

_CONTENTS = "uphill-export.json"
_END = "uphill-export.end"  # a tar that is cut off between two members reads like a whole one


class _Contents(NamedTuple):
    jobs: Sequence[str]
    provenance: Lineage

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "_Contents":
        provenance = Lineage.parse(data["provenance"])
        return cls([name for name in data["jobs"] if provenance.jobs[name]], provenance)


class _Foreign(Exception):
    """A member that `sis export` would not have written. The message says why."""


def write(file: str, jobs: Mapping[str, str], provenance: Lineage) -> None:
    """`jobs` are folders by name. The file appears whole or not at all."""
    packer = parcels.Packer(jobs, same_machine=False)
    with filesystem.draft_beside(file) as draft:
        with open(draft, "xb") as raw:
            with tarfile.open(fileobj=raw, mode="w") as tar:
                _add(tar, parcels.Text(_CONTENTS, versioned_json.encode(_Contents(list(jobs), provenance))), {})
                for name in jobs:
                    first_names: dict[tuple[int, int], str] = {}
                    for part in packer.parts(name):
                        _add(tar, part, first_names)
                _add(tar, parcels.Text(_END, b""), {})
            raw.flush()
            os.fsync(raw.fileno())
        os.rename(draft, file)


def _add(tar: tarfile.TarFile, part: parcels.Part, first_names: dict[tuple[int, int], str]) -> None:
    """`first_names` are by inode: a training's kept checkpoints are hard links."""
    member = tarfile.TarInfo(part.name)
    member.mtime = int(time.time())
    match part:
        case parcels.Folder():
            member.type, member.mode = tarfile.DIRTYPE, 0o755
            tar.addfile(member)
        case parcels.Link():
            member.type, member.linkname = tarfile.SYMTYPE, os.path.relpath(part.target, os.path.dirname(part.name))
            tar.addfile(member)
        case parcels.Text():
            member.size = len(part.data)
            tar.addfile(member, io.BytesIO(part.data))
        case parcels.File():
            with open(part.source, "rb") as source:
                status = os.fstat(source.fileno())
                member.mtime, member.mode = int(status.st_mtime), 0o755 if status.st_mode & 0o100 else 0o644
                if (first := first_names.setdefault((status.st_dev, status.st_ino), part.name)) == part.name:
                    member.size = status.st_size
                else:
                    member.type, member.linkname = tarfile.LNKTYPE, first
                tar.addfile(member, source)


def read(file: str) -> Arrived:
    try:
        with tarfile.open(file, errorlevel=2) as tar:
            tar.extraction_filter = getattr(tarfile, "data_filter", None)  # Debian 12's Python has none
            members = iter(tar)
            contents = _contents(tar, next(members, None))
            with arriving(dict.fromkeys(contents.jobs, os.path.abspath(file))) as arrival:
                _unpack(tar, members, set(contents.jobs), arrival)
                return arrival.complete(contents.provenance)
    except _Foreign as error:
        raise UserError(f"Nothing was imported: {file} is not as `sis export` writes it, since {error}.") from None
    except (*DAMAGE_ERRORS, ValueError, OverflowError) as error:
        cause = str(error).partition("\n")[0].removesuffix(":")
        raise UserError(
            f"Nothing was imported: {file} is cut short, damaged, or no tar file ({cause}). Copy or export it again."
        ) from None


def _contents(tar: tarfile.TarFile, first: tarfile.TarInfo | None) -> _Contents:
    data = tar.extractfile(first) if first is not None and first.name == _CONTENTS and first.isfile() else None
    if data is None or (contents := versioned_json.decode(data.read(), _Contents.parse, str(tar.name))) is None:
        raise _Foreign(f"it does not begin with a readable {_CONTENTS}")
    for name in contents.jobs:
        if not lineage.is_job_name(name):
            raise _Foreign(f"{name!r} is no place for a job")
    return contents


def _unpack(tar: tarfile.TarFile, members: Iterator[tarfile.TarInfo], jobs: Container[str], arrival: Arrival) -> None:
    files: set[str] = set()
    for member in members:
        if member.name == _END:
            return
        job, inside = lineage.split_name(member.name)
        if job not in jobs or not parcels.is_handed_on(inside) or posixpath.normpath(member.name) != member.name:
            raise _Foreign(f"{member.name!r} is no output or note of one of its jobs")
        if job not in arrival.new:
            continue
        if member.issym() and inside.startswith(f"{names.JOB_OUTPUT}/"):
            arrival.links.append(parcels.Link(member.name, _target(member, jobs)))
        elif member.isdir() and _is_output(inside):
            filesystem.make_folder(f"{arrival.stage}/{member.name}")
        elif member.isfile() or (member.islnk() and member.linkname in files):
            tar.extract(member, arrival.stage, set_attrs=False)  # the owner is us
            set_attributes(f"{arrival.stage}/{member.name}", member.mode, member.mtime)
            files.add(member.name)
        else:
            raise _Foreign(f"{member.name!r} is of a kind that cannot be there")
    raise tarfile.ReadError("its end is missing")


def _target(link: tarfile.TarInfo, jobs: Container[str]) -> str:
    target = posixpath.normpath(posixpath.join(posixpath.dirname(link.name), link.linkname))
    job, inside = lineage.split_name(target)
    if job not in jobs or not _is_output(inside):
        raise _Foreign(f"{link.name!r} is a link to {link.linkname!r}, which is no output of one of its jobs")
    return target


def _is_output(inside: str) -> bool:
    return inside.partition("/")[0] == names.JOB_OUTPUT
