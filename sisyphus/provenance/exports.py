"""The file of `sis export`: a tar with a list of the jobs and their provenance, their parts, and the digests of all."""

import hashlib
import io
import os
import posixpath
import shutil
import tarfile
import time
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

from sisyphus import global_constants as names
from sisyphus.base import filesystem, versioned_json
from sisyphus.base.errors import UserError
from sisyphus.base.notices import some
from sisyphus.provenance import lineage, packing
from sisyphus.provenance.arrival import Arrival, Arrived, arriving, set_attributes
from sisyphus.provenance.lineage import Lineage
from sisyphus.store.archive import DAMAGE_ERRORS

_CONTENTS = "uphill-export.json"
_END = "uphill-export.end"  # tar checks no member's data, and one that is cut off between two reads like a whole one
_BLOCK = 1 << 20


class _Contents(NamedTuple):
    jobs: Sequence[str]
    provenance: Lineage

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "_Contents":
        provenance = Lineage.parse(data["provenance"])
        return cls([name for name in data["jobs"] if provenance.jobs[name]], provenance)


class _Foreign(Exception):
    """A member that `sis export` would not have written. The message says why."""


class _Digesting:
    """Reads a member's data, if it has any. The digest covers that, or else where its link leads."""

    def __init__(self, member: tarfile.TarInfo, data: IO[bytes] | None = None) -> None:
        self.sha256 = hashlib.sha256(os.fsencode(member.linkname))
        self._data = data or io.BytesIO()

    def read(self, size: int = -1) -> bytes:
        self.sha256.update(block := self._data.read(size))
        return block


def write(file: str, jobs: Mapping[str, str], provenance: Lineage) -> None:
    """`jobs` are folders by name. The file appears whole or not at all."""
    packer = packing.Packer(jobs, same_machine=False)
    with filesystem.draft_beside(file) as draft:
        with open(draft, "xb") as raw:
            with tarfile.open(fileobj=raw, mode="w") as tar:
                contents = packing.Text(_CONTENTS, versioned_json.encode(_Contents(list(jobs), provenance)))
                digests = {_CONTENTS: _add(tar, contents, {})}
                for name in jobs:
                    first_names: dict[tuple[int, int], str] = {}
                    for part in packer.parts(name):
                        digests[part.name] = _add(tar, part, first_names)
                _add(tar, packing.Text(_END, versioned_json.encode({"sha256": digests})), {})
            raw.flush()
            os.fsync(raw.fileno())
        os.rename(draft, file)


def _add(tar: tarfile.TarFile, part: packing.Part, first_names: dict[tuple[int, int], str]) -> str:
    """Returns its digest. `first_names` are by inode: a training's kept checkpoints are hard links."""
    member = tarfile.TarInfo(part.name)
    member.mtime = int(time.time())
    with open(part.source, "rb") if isinstance(part, packing.File) else io.BytesIO() as file:
        data: IO[bytes] = file
        match part:
            case packing.Folder():
                member.type, member.mode = tarfile.DIRTYPE, 0o755
            case packing.Link():
                member.type, member.linkname = tarfile.SYMTYPE, os.path.relpath(part.target, os.path.dirname(part.name))
            case packing.Text():
                member.size, data = len(part.data), io.BytesIO(part.data)
            case packing.File():
                status = os.fstat(data.fileno())
                member.mtime, member.mode = int(status.st_mtime), 0o755 if status.st_mode & 0o100 else 0o644
                if (first := first_names.setdefault((status.st_dev, status.st_ino), part.name)) == part.name:
                    member.size = status.st_size
                else:
                    member.type, member.linkname = tarfile.LNKTYPE, first
        tar.addfile(member, reader := _Digesting(member, data))
    return reader.sha256.hexdigest()


def read(file: str) -> Arrived:
    try:
        with tarfile.open(file, errorlevel=2) as tar:
            members = iter(tar)
            contents, digest = _contents(tar, next(members, None))
            with arriving(dict.fromkeys(contents.jobs, os.path.abspath(file))) as arrival:
                digests, end = _unpack(tar, members, set(contents.jobs), arrival)
                _verify(end, digests | {_CONTENTS: digest}, arrival.new)
                return arrival.complete(contents.provenance)
    except _Foreign as error:
        raise UserError(f"Nothing was imported: {file} is not as `sis export` writes it, since {error}.") from None
    except (*DAMAGE_ERRORS, ValueError, OverflowError) as error:
        cause = str(error).partition("\n")[0].removesuffix(":")
        raise UserError(
            f"Nothing was imported: {file} is cut short, damaged, or no tar file ({cause}). Copy or export it again."
        ) from None
    except OSError as error:
        raise UserError(
            f"Nothing was imported: {file} cannot be read ({error.strerror}). Give a readable file, and no pipe."
        ) from None


def _contents(tar: tarfile.TarFile, first: tarfile.TarInfo | None) -> tuple[_Contents, str]:
    """With its digest."""
    data = _data(tar, first) if first is not None and first.name == _CONTENTS else b""
    if (contents := versioned_json.decode(data, _Contents.parse, str(tar.name))) is None:
        raise _Foreign(f"it does not begin with a readable {_CONTENTS}")
    for name in contents.jobs:
        if not lineage.is_job_name(name):
            raise _Foreign(f"{name!r} is no place for a job")
    return contents, hashlib.sha256(data).hexdigest()


def _data(tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    return file.read() if member.isfile() and (file := tar.extractfile(member)) else b""


def _unpack(
    tar: tarfile.TarFile, members: Iterator[tarfile.TarInfo], jobs: Container[str], arrival: Arrival
) -> tuple[dict[str, str], bytes]:
    """Returns the digests of what it has unpacked, and the data of the last member."""
    files: set[str] = set()
    digests: dict[str, str] = {}
    for member in members:
        if member.name == _END:
            return digests, _data(tar, member)
        job, inside = lineage.split_name(member.name)
        if job not in jobs or not packing.is_handed_on(inside) or posixpath.normpath(member.name) != member.name:
            raise _Foreign(f"{member.name!r} is no output or note of one of its jobs")
        if job not in arrival.new:
            continue
        path = f"{arrival.stage}/{member.name}"
        reader = _Digesting(member, tar.extractfile(member) if member.isfile() else None)
        if member.issym() and inside.startswith(f"{names.JOB_OUTPUT}/"):
            arrival.links.append(packing.Link(member.name, _target(member, jobs)))
        elif member.isdir() and _is_output(inside):
            filesystem.make_folder(path)
        elif member.isfile():
            with open(path, "xb") as file:
                shutil.copyfileobj(reader, file, _BLOCK)
            set_attributes(path, member.mode, member.mtime)
            files.add(member.name)
        elif member.islnk() and member.linkname in files:
            filesystem.link_file(f"{arrival.stage}/{member.linkname}", path)
        else:
            raise _Foreign(f"{member.name!r} is of a kind that cannot be there")
        digests[member.name] = reader.sha256.hexdigest()
    raise tarfile.ReadError("its end is missing")


def _verify(end: bytes, found: Mapping[str, str], jobs: Container[str]) -> None:
    packed = versioned_json.decode(end, lambda data: dict(data["sha256"]), _END)
    if packed is None:
        raise tarfile.ReadError("its end cannot be read")
    expected = (name for name in packed if lineage.split_name(name)[0] in jobs)
    if wrong := sorted(name for name in {*found, *expected} if found.get(name) != packed.get(name)):
        raise tarfile.ReadError(f"not as it was packed: {some(wrong)}")


def _target(link: tarfile.TarInfo, jobs: Container[str]) -> str:
    target = posixpath.normpath(posixpath.join(posixpath.dirname(link.name), link.linkname))
    job, inside = lineage.split_name(target)
    if job not in jobs or not _is_output(inside):
        raise _Foreign(f"{link.name!r} is a link to {link.linkname!r}, which is no output of one of its jobs")
    return target


def _is_output(inside: str) -> bool:
    return inside.partition("/")[0] == names.JOB_OUTPUT
