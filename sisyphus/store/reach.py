"""Which files and folders a set of paths leads through or into, however they are spelled."""

import contextlib
import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from sisyphus import global_constants as names
from sisyphus import global_settings as gs
from sisyphus.base import filesystem, notices
from sisyphus.base.notices import ProgressLine
from sisyphus.base.settings_files import work_dir_path
from sisyphus.store import literals
from sisyphus.store.work_directory import JOB_NAME

_MOST_LINKS_IN_A_PATH = 40  # as in Linux
_WORD = re.compile(r"""[^\s'"=,:;()\[\]{}<>]+""")

_Inode = tuple[int, int]


class Reach:
    """Each path comes with the reason why it matters, which `why` gives back for all that the path leads to."""

    def __init__(self) -> None:
        self._reasons: defaultdict[str, dict[_Inode | None, str]] = defaultdict(dict)  # by name; None for any inode
        self._resolved: dict[str, str | None] = {}
        self._listings: dict[str, frozenset[str]] = {}
        self._searched: set[str] = set()
        self._progress = ProgressLine(lambda: f"Looking for links that lead into jobs: {len(self._searched):,} folders")
        # An input that holds the whole setup would otherwise keep every job for ever.
        own = (work_dir_path(), *(os.path.join(gs.BASE_DIR, name) for name in (gs.ALIAS_DIR, gs.OUTPUT_DIR)))
        self._not_entered = {*map(place, own), *map(os.path.realpath, own)}

    def why(self, path: str) -> str | None:
        """Of a link, whether the link itself is passed."""
        found = self._reasons.get(os.path.basename(path))
        if not found:
            return None
        try:
            status = os.lstat(path)
        except OSError:
            return None
        return found.get((status.st_dev, status.st_ino), found.get(None))

    def keeps(self, jobs: Sequence[str], known: Mapping[str, str] = {}) -> dict[str, str]:
        """Why each of these folders that is reached, or `known` to stay, must stay. It then counts as a job added."""
        reasons: dict[str, str] = {}
        while new := {job: why for job in jobs if job not in reasons and (why := known.get(job) or self.why(job))}:
            reasons |= new
            for job in new:
                self.add_job(job, f"{os.path.relpath(job, gs.BASE_DIR)} stays, and leads into it")
        return reasons

    def job_names(self) -> list[str]:
        """Those of the names on the way that a job's folder could have."""
        return [name for name in self._reasons if JOB_NAME.fullmatch(name)]

    def add_name(self, name: str, reason: str) -> None:
        """Whatever has this name, anywhere."""
        self._reasons[name].setdefault(None, reason)

    def add_place(self, path: str, reason: str) -> None:
        """The path and the way to it, but not what it holds."""
        self._resolve(os.path.join(gs.BASE_DIR, path), reason)

    def add(self, path: str, reason: str) -> None:
        """A folder counts with all that is in it, and with all that links in it lead to."""
        stack = [os.path.join(gs.BASE_DIR, path)]
        while stack:
            real = self._resolve(stack.pop(), reason)
            if real is not None and real not in self._searched and os.path.isdir(real):
                self._searched.add(real)
                self._progress.tell_if_due()
                stack += (inner for inner in _folders_and_links(real) if inner not in self._not_entered)

    def add_job(self, folder: str, reason: str) -> None:
        """A job that stays is of no use without what its outputs lead to."""
        self.add(f"{folder}/{names.JOB_OUTPUT}", reason)

    def add_inputs(self, inputs: "Inputs", reason: str) -> None:
        for path in inputs.paths:
            self.add(path, reason)
        self.add_texts(inputs.texts, reason, inputs.bases)

    def add_texts(self, texts: Iterable[str], reason: str, bases: Iterable[str]) -> None:
        """They may spell a path, absolute or from one of `bases`. A "/" is no reason to search a disk."""
        listings = {base: self._listing(base) for base in bases}
        for word in {word for text in texts if "\0" not in text for word in (text, *_WORD.findall(text))}:
            first, *rest = word.split("/")
            if not first:
                self.add_place(word, reason)
                continue
            starts = [base for base, listed in listings.items() if first in listed]
            for base in starts:
                self.add_place(f"{base}/{word}", reason)
            for name in filter(JOB_NAME.fullmatch, () if starts else (first, *rest)):
                self.add_name(name, reason)

    def _listing(self, folder: str) -> frozenset[str]:
        if folder not in self._listings:
            self._listings[folder] = frozenset((".", ".."))
            with contextlib.suppress(OSError):
                self._listings[folder] |= filesystem.listing(folder)
        return self._listings[folder]

    def _resolve(self, path: str, reason: str, links: int = 0) -> str | None:
        """Like realpath, but it notes every step. None for a path that this user on this host cannot follow."""
        real: str | None = "/"
        for name in path.split("/"):
            if real is None:
                self.add_name(name, reason)  # a job's name in it is all there is to go by
            elif name == "..":
                real = os.path.dirname(real)
            elif name not in ("", "."):
                entry = os.path.join(real, name)
                if entry not in self._resolved:
                    self._resolved[entry] = self._step(entry, reason, links)
                real = self._resolved[entry]
        return real

    def _step(self, entry: str, reason: str, links: int) -> str | None:
        try:
            status = os.lstat(entry)
            target = os.readlink(entry) if stat.S_ISLNK(status.st_mode) else None
        except OSError:
            self.add_name(os.path.basename(entry), reason)
            return None
        self._reasons[os.path.basename(entry)].setdefault((status.st_dev, status.st_ino), reason)
        if target is None:
            return entry
        if links == _MOST_LINKS_IN_A_PATH:
            return None
        return self._resolve(os.path.join(os.path.dirname(entry), target), reason, links + 1)


def _folders_and_links(folder: str) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            return [entry.path for entry in entries if entry.is_symlink() or entry.is_dir()]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        notices.warn("unreadable input", f"it cannot be read ({error.strerror}), so links in it keep no job.", folder)
        return []


def place(path: str) -> str:
    """One name for a directory entry, however it is reached. A link stays a link."""
    parent, name = os.path.split(os.path.normpath(os.path.join(gs.BASE_DIR, path)))
    return os.path.join(os.path.realpath(parent), name)


class Inputs(NamedTuple):
    """What a job reads."""

    paths: list[str]
    texts: list[str]  # all its strings, since any may be a path
    bases: list[str]  # the folders to which those may be relative

    @classmethod
    def of(cls, job_folder: str) -> "Inputs":
        """From what set-up wrote, ours or the original's. No job is loaded, since it may be a stranger's."""
        links = f"{job_folder}/{names.JOB_INPUT}"
        creators = filter(None, (filesystem.link_target(f"{links}/{name}") for name in filesystem.listing(links)))
        paths = [os.path.join(links, creator, names.JOB_OUTPUT) for creator in creators]
        info = os.fsdecode(filesystem.read_published(f"{job_folder}/{names.JOB_INFO}") or b"").split("\n")
        paths += [line.removeprefix("INPUT: ") for line in info if line.startswith("INPUT: ")]
        texts = [line for line in info if "/" in line and not line.startswith("ALIAS: ")]
        texts += literals.strings_in_pickle(filesystem.read_published(f"{job_folder}/{names.JOB_SAVE}") or b"")
        # The paths of its outputs tell which setup has saved it.
        own = f"/{os.path.normpath(gs.WORK_DIR)}/{os.path.relpath(job_folder, work_dir_path())}/"
        setups = {text.partition(own)[0] for text in texts if text.startswith("/") and own in text}
        return cls(paths, texts, [gs.BASE_DIR, *setups, f"{job_folder}/{names.JOB_WORK_DIR}"])
