"""All that a job's folder tells about its runs, the same before and after clean-up. It only reads."""

import contextlib
import errno
import functools
import os
import re
import tarfile
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple, TypeVar

from sisyphus import global_constants as names
from sisyphus.base import filesystem, notices
from sisyphus.base.settings_files import PRIVATE
from sisyphus.base.versioned_json import build, decode, passing_over_newer
from sisyphus.store import literals, timing
from sisyphus.store.archive import DAMAGE_ERRORS
from sisyphus.store.gang_files import End, NodeEntry, Roster
from sisyphus.store.records import Claim, Intent, Restart, Verdict
from sisyphus.store.run_records import RAN, Ran
from sisyphus.store.task_files import ERROR, FINISHED, Attempt, attempt_numbers
from sisyphus.store.timing import Timing

_LOG = re.compile(rf"{names.JOB_LOG}\.(\w+)\.(\d+)(?:\.(.+))?")
_TASK_ID = re.compile(rf"(?:{PRIVATE}/|{names.JOB_LOG}\.|{names.PLOGGING_FILE}\.)(\w+)\.(\d+)(?:[./].*)?")
_RANK = re.compile(r"rank(\d+)")
_READ_AT_ONCE = (f"{PRIVATE}/", f"{names.PLOGGING_FILE}.")  # small, and an archive is slow to open again
_Record = TypeVar("_Record")


class LogFile(NamedTuple):
    name: str  # in the job's folder
    task: str | None  # None for what an engine wrote
    task_id: int | None
    part: str | None  # None for the task's own log; else a node's number, "rank3", "error.01" or a worker's name
    size: int

    @property
    def node(self) -> int | None:
        return int(self.part) if self.part is not None and self.part.isdecimal() else None

    @property
    def rank(self) -> int | None:
        match = _RANK.fullmatch(self.part or "")
        return None if match is None else int(match[1])


class GenerationRecord(NamedTuple):
    """A task on one node has no registry, and so at most a timing."""

    number: int
    roster: Roster  # empty unless it started
    end: End | None
    ended_at: float  # by the file server's clock; 0 without an end
    timing: Timing | None


class _Packed(NamedTuple):
    size: int
    mtime: float
    data: bytes | None


class JobRecords:
    """Lists the folder once. Make a new one to see new files."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._listed = filesystem.listing(folder)
        self._opened: dict[str, set[str]] = {}

    @functools.cached_property
    def _packed(self) -> dict[str, _Packed]:
        found: dict[str, _Packed] = {}
        if names.JOB_FINISHED_ARCHIVE in self._listed:
            try:
                with tarfile.open(self._archive) as tar:
                    for member in filter(tarfile.TarInfo.isfile, tar):
                        file = tar.extractfile(member) if member.name.startswith(_READ_AT_ONCE) else None
                        found[member.name] = _Packed(member.size, member.mtime, None if file is None else file.read())
            except (OSError, *DAMAGE_ERRORS) as error:
                fault = getattr(error, "strerror", None) or "it is damaged"
                message = f"its logs cannot be read: {fault}. The job stays finished, with its outputs."
                notices.warn("damaged archive", message, self._archive)
        return found

    @property
    def _archive(self) -> str:
        return f"{self.folder}/{names.JOB_FINISHED_ARCHIVE}"

    @functools.cached_property
    def _by_folder(self) -> dict[str, set[str]]:
        """The names in the job's folder (""), in engine/ and in each task id's records."""
        private = [f"{PRIVATE}/{name}" for name in filesystem.listing(f"{self.folder}/{PRIVATE}")]
        inner = [names.JOB_LOG_ENGINE, *filter(_TASK_ID.fullmatch, private)]
        found = {"": set(self._listed), **{name: set(filesystem.listing(f"{self.folder}/{name}")) for name in inner}}
        for folder, name in map(os.path.split, self._packed):
            found.setdefault(folder, set()).add(name)
            if folder.startswith(f"{PRIVATE}/") and folder.count("/") == 2:  # only its files show a packed folder
                found.setdefault(os.path.dirname(folder), set()).add(os.path.basename(folder))
        return found

    def _has(self, name: str) -> bool:
        folder, last = os.path.split(name)
        return last in self._by_folder.get(folder, ()) or last in self._opened.get(folder, ())

    def _names_in(self, folder: str) -> set[str]:
        """For the folders inside a task id's records, which are listed only when they are asked for."""
        if folder not in self._opened:
            self._opened[folder] = {*self._by_folder.get(folder, ()), *filesystem.listing(f"{self.folder}/{folder}")}
        return self._opened[folder]

    def _record(self, folder: str, name: str, parse: Callable[[dict[str, Any]], _Record]) -> _Record | None:
        if name in self._names_in(folder):
            with passing_over_newer():
                return decode(self._read(f"{folder}/{name}"), parse, f"{self.folder}/{folder}/{name}")
        return None

    def _read(self, name: str) -> bytes | None:
        if not self._has(name):
            return None
        data = filesystem.read_published(f"{self.folder}/{name}") if self.is_on_disk(name) else None
        return self._packed[name].data if data is None and name in self._packed else data

    def _size_and_mtime(self, name: str) -> tuple[int, float]:
        try:
            status = os.stat(f"{self.folder}/{name}")
        except OSError:
            return self._packed.get(name, _Packed(0, 0, None))[:2]
        return status.st_size, status.st_mtime

    def is_on_disk(self, name: str) -> bool:
        return name not in self._packed or os.path.exists(f"{self.folder}/{name}")

    def check_access(self, to_write: bool) -> None:
        """Raises PermissionError unless we may list the job's folder and its records, or also change them."""
        for name in self._by_folder:
            path = os.path.normpath(f"{self.folder}/{name}")
            is_written = to_write and name != names.JOB_LOG_ENGINE and os.path.isdir(path)
            if is_written and not os.access(path, os.W_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)

    def task_ids(self) -> list[tuple[str, int]]:
        """The task names and ids that were submitted or started."""
        matches = map(_TASK_ID.fullmatch, (*self._by_folder, *self._by_folder[""]))
        return sorted({(match[1], int(match[2])) for match in matches if match})

    def attempts(self, task: str, task_id: int) -> list[Attempt]:
        folder = f"{PRIVATE}/{task}.{task_id}"
        numbers = attempt_numbers(self._by_folder.get(folder, ()))

        def read(kind: Any, number: int | str) -> Any:
            name = f"{folder}/{kind.__name__.lower()}.{number}"
            return decode(self._read(name), kind.parse, f"{self.folder}/{name}")

        def restarts(number: int) -> list[Restart]:
            mine = (name for name in self._by_folder[folder] if name.startswith(f"restart.{number}."))
            records = (read(Restart, name.removeprefix("restart.")) for name in mine)
            return sorted(filter(None, records), key=lambda restart: restart.generation)

        found = []
        for n in numbers:
            with passing_over_newer():
                attempt = Attempt(n, read(Intent, n), read(Claim, n), read(Verdict, n), restarts=restarts(n))
                found.append(attempt._replace(stopped=self._has(f"{folder}/stopped.{n}")))
        return found

    def generations(self, task: str, task_id: int, number: int) -> list[GenerationRecord]:
        """Those of an attempt that have left a trace, oldest first."""
        own, prefix = f"{PRIVATE}/{task}.{task_id}", f"registry.{number}."
        endings = (name.removeprefix(prefix) for name in self._by_folder.get(own, ()) if name.startswith(prefix))
        found = []
        for generation in sorted(map(int, filter(str.isdecimal, endings))):
            folder = f"{own}/{prefix}{generation}"
            roster = self._record(folder, "roster", functools.partial(build, Roster)) or Roster()
            end = self._record(folder, "end", End.parse)
            ended_at = 0 if end is None else self._size_and_mtime(f"{folder}/end")[1]
            times = self._record(folder, timing.NAME, Timing.parse)
            found.append(GenerationRecord(generation, roster, end, ended_at, times))
        return found

    def await_registry(self, task: str, task_id: int) -> None:
        """For an answer that is kept. A manager here may have looked for these folders just before they were made."""
        own = f"{self.folder}/{PRIVATE}/{task}.{task_id}"
        for name in filesystem.listing(own):
            filesystem.once_visible(os.stat, f"{own}/{name}")

    def ran(self, task: str, task_id: int, number: int) -> dict[int, Ran]:
        """By generation."""
        folder, prefix = f"{PRIVATE}/{task}.{task_id}", f"{RAN}.{number}."
        endings = (name.removeprefix(prefix) for name in self._by_folder.get(folder, ()) if name.startswith(prefix))
        found = {int(one): self._record(folder, prefix + one, Ran.parse) for one in filter(str.isdecimal, endings)}
        return {generation: ran for generation, ran in found.items() if ran is not None}

    def node_ids(self, task: str, task_id: int, number: int) -> list[str]:
        listed = self._names_in(f"{PRIVATE}/{task}.{task_id}/nodes.{number}")
        return sorted(name.removeprefix("node.") for name in listed if name.startswith("node."))

    def node(self, task: str, task_id: int, number: int, node_id: str) -> NodeEntry | None:
        return self._record(f"{PRIVATE}/{task}.{task_id}/nodes.{number}", f"node.{node_id}", NodeEntry.parse)

    def node_seen_at(self, task: str, task_id: int, number: int, node_id: str) -> float:
        """Its last heartbeat, by the file server's clock."""
        return self._size_and_mtime(f"{PRIVATE}/{task}.{task_id}/nodes.{number}/node.{node_id}")[1]

    def last_heartbeat(self, task: str, task_id: int, number: int) -> float:
        """As a time by the file server's clock; 0 if there was none."""
        name = f"{PRIVATE}/{task}.{task_id}/heartbeat.{number}"
        return self._size_and_mtime(name)[1] if self._has(name) else 0

    def has_finished(self, task: str, task_id: int) -> bool:
        return self._has(f"{FINISHED}.{task}.{task_id}")

    def usage(self, task: str, task_id: int) -> dict[str, Any]:
        """Of the last attempt, on its first node."""
        usage = literals.parse_literal(
            (self._read(f"{names.PLOGGING_FILE}.{task}.{task_id}") or b"").decode(errors="replace")
        )
        return usage if isinstance(usage, dict) else {}

    def logs(self) -> list[LogFile]:
        """Those of the tasks, then what engines wrote."""
        matches = filter(None, map(_LOG.fullmatch, self._by_folder[""]))
        own = [LogFile(match[0], match[1], int(match[2]), match[3], 0) for match in matches]
        own.sort(key=lambda log: (log.task, log.task_id, len(log.part or ""), log.part))
        folder = names.JOB_LOG_ENGINE
        engines = [LogFile(f"{folder}/{name}", None, None, None, 0) for name in sorted(self._by_folder[folder])]
        return [log._replace(size=self.size(log)) for log in own + engines]

    def size(self, log: LogFile) -> int:
        return self._size_and_mtime(log.name)[0]

    def present_size(self, log: LogFile) -> int:
        """Asks the file server, where `size` may be what this host remembers."""
        filesystem.forget_size(f"{self.folder}/{log.name}")
        return self.size(log)

    def has_failed(self, log: LogFile) -> bool:
        """Whether its task id has the marker."""
        return f"{ERROR}.{log.task}.{log.task_id}" in self._listed

    def written_at(self, log: LogFile) -> float:
        return self._size_and_mtime(log.name)[1]

    @contextlib.contextmanager
    def open(self, log: LogFile) -> Iterator[IO[bytes]]:
        if self.is_on_disk(log.name):
            with open(f"{self.folder}/{log.name}", "rb") as plain:
                yield plain
        else:
            with tarfile.open(self._archive) as tar:
                packed = tar.extractfile(log.name)
                assert packed is not None  # only files are listed
                yield packed
