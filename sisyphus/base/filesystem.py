"""File operations that are safe on a shared filesystem: no locks, no half-written files, no trust in caches."""

import contextlib
import errno
import itertools
import os
import threading
import time
from collections.abc import Callable, Container, Iterator, Sequence
from typing import TypeVar

from sisyphus.base.units import LARGEST_TEXT_FILE, LONGEST_LOG_TAIL

NO_HARD_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)  # what link() then says of a file of our own

_VISIBILITY_TIMEOUT_S = 75  # NFS may remember "not found" for a minute
_LONGEST_TAIL = 256 * 1024
_AT_FDCWD, _AT_STATX_FORCE_SYNC, _STATX_SIZE = -100, 0x2000, 0x200
_CANNOT_LINK = (errno.EXDEV, errno.EMLINK, *NO_HARD_LINKS)
_Result = TypeVar("_Result")
BATCH = 1024  # few enough for the answers to be fresh when they are used
FEWEST = 16
CROWDED = 256  # names in a folder, from which on a listing costs more than a task should
_PROBES = 4
_SLOW_S = 0.0001  # on a local disk, threads would only get in each other's way
_THREADS = 32


def draft_name(path: str) -> str:
    """A hidden name beside `path`, because a rename cannot cross filesystems."""
    folder, slash, _ = os.fspath(path).rpartition("/")
    return f"{folder}{slash}.draft.{os.urandom(8).hex()}"


def is_draft(name: str) -> bool:
    return name.startswith(".draft.")


@contextlib.contextmanager
def draft_beside(path: str) -> Iterator[str]:
    """A name for a file or folder in the making. What still has it at the end is removed."""
    draft = draft_name(path)
    try:
        yield draft
    finally:
        remove_tree(draft)


def rename_unless_taken(draft: str, path: str) -> None:
    """For a folder that another process may make first, with the same content."""
    try:
        os.rename(draft, path)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise


@contextlib.contextmanager
def _drafted(path: str, data: bytes, durable: bool) -> Iterator[str]:
    draft = draft_name(path)
    try:
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            _write_all(descriptor, data)
            if durable:
                os.fsync(descriptor)
        finally:
            os.close(descriptor)
        yield draft
    except BaseException as error:
        _discard(draft)
        if isinstance(error, OSError) and error.filename in (None, draft):
            error.filename, error.filename2 = path, None
        raise


def _write_all(descriptor: int, data: bytes) -> None:
    """A file object would cost four more system calls than these small files need."""
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def _discard(draft: str) -> None:
    with contextlib.suppress(OSError):  # the error that left it behind says more
        os.unlink(draft)


def write_atomically(path: str, data: bytes, *, durable: bool = False) -> None:
    """Readers see the old content or the new, never a part. `durable` extends that to a power cut."""
    with _drafted(path, data, durable) as draft:
        os.replace(draft, path)


def publish(path: str, data: bytes, *, durable: bool = False) -> bool:
    """Creates `path` whole unless it exists. Of all who try, on any host, exactly one gets True.

    `data` must be unique to the caller if it matters who that is.
    """
    with _drafted(path, data, durable) as draft:
        try:
            os.link(draft, path)
            won = True
        except FileExistsError:
            won = read_published(path) == data  # NFS may have repeated our own call
        except OSError as error:
            if error.errno not in NO_HARD_LINKS:
                raise
            raise OSError(errno.EOPNOTSUPP, "Its filesystem has no hard links", path) from None
        os.unlink(draft)
    return won


def read_published(path: str) -> bytes | None:
    """Reads a file that a listing showed or link() found. None if it is really gone."""
    return once_visible(_read, path)


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()


def once_visible(read: Callable[[str], _Result], path: str) -> _Result | None:
    """Waits while `path` is listed but this host remembers it as missing. None if it is really gone."""
    deadline = time.monotonic() + _VISIBILITY_TIMEOUT_S
    pause = 0.001
    while True:
        try:
            return read(path)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
            folder, name = os.path.split(path)
            if name not in listing(folder) or os.path.islink(path):
                return None
            if time.monotonic() > deadline:
                raise
        time.sleep(pause)
        pause = min(pause * 2, 0.25)


def listing(folder: str) -> frozenset[str]:
    """The names in a folder, none if it is absent. Unlike a look-up, this leaves no "not found" in a cache."""
    try:
        return frozenset(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return frozenset()


class LookUps:
    """In the place of a crowded folder's listing. A host may remember "not found", so doubt a name that is due."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def __contains__(self, name: object) -> bool:
        try:
            os.lstat(f"{self._folder}/{name}")
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True


def glance(folder: str, most: int = CROWDED) -> Container[str]:
    """For asking after a few names, at a cost that does not grow with the folder, such as that of a large array."""
    try:
        with os.scandir(folder) as entries:
            names = frozenset([entry.name for entry in itertools.islice(entries, most + 1)])
    except (FileNotFoundError, NotADirectoryError):
        return frozenset()
    return names if len(names) <= most else LookUps(folder)


def exists(path: str) -> bool:
    """Unlike os.path.exists, it does not take what is closed to us for absent."""
    try:
        os.stat(path)
    except PermissionError:
        raise
    except (OSError, ValueError):
        return False
    return True


def is_visible(path: str) -> bool:
    """Whether `path` exists. Unless its folder is crowded, this host's cache does not learn that it does not."""
    folder, name = os.path.split(path.rstrip("/"))
    try:
        if name not in ("", ".", "..") and name not in glance(folder or "."):
            return False
    except PermissionError:
        pass  # a folder that may be entered but not listed
    return os.path.exists(path)


def refresh(folder: str) -> None:
    """Changes the folder, which makes this host drop its cached listing."""
    can_write(folder)


def forget_size(path: str) -> None:
    """A shared filesystem may end a read where the file ended some seconds ago."""
    import ctypes

    libc = ctypes.CDLL(None)
    if hasattr(libc, "statx"):
        libc.statx(_AT_FDCWD, os.fsencode(path), _AT_STATX_FORCE_SYNC, _STATX_SIZE, ctypes.create_string_buffer(256))


def can_write(folder: str) -> bool:
    try:
        with _drafted(os.path.join(folder, ""), b"\n", durable=False) as draft:
            os.unlink(draft)
    except OSError:
        return False
    return True


def open_for_append(path: str) -> int:
    """Creates the file if need be. That fails for as long as this host remembers one that another has deleted."""
    deadline = time.monotonic() + _VISIBILITY_TIMEOUT_S
    while True:
        try:
            return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        except OSError as error:
            is_stale = error.errno in (errno.ENOENT, errno.ESTALE) and link_target(path) is None
            if not is_stale or time.monotonic() > deadline or not can_write(os.path.dirname(path)):
                raise
        time.sleep(0.1)


def touch(path: str) -> None:
    os.close(open_for_append(path))


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def remove_tree(path: str) -> None:
    """Removes a file or a whole folder. Of a link it removes only the link."""
    if os.path.isdir(path) and not os.path.islink(path):
        import shutil

        shutil.rmtree(path)
    else:
        remove(path)


def make_folder(path: str) -> None:
    """Like makedirs, but one call where the parent exists."""
    try:
        os.mkdir(path)
    except FileExistsError:
        pass
    except FileNotFoundError:
        os.makedirs(path, exist_ok=True)


def make_subfolder(path: str) -> None:
    """Never its parents, which would bring back a job that was cleared or removed."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(path)


def append_line(path: str, line: str) -> None:
    try:
        descriptor = open_for_append(path)
        try:
            _write_all(descriptor, f"{line}\n".encode(errors="replace"))
        finally:
            os.close(descriptor)
    except OSError as error:
        error.filename = path  # a failed write names none
        raise


def link_target(link: str) -> str | None:
    try:
        return os.readlink(link)
    except OSError:
        return None


def point_link(link: str, target: str) -> str | None:
    """Makes `link` lead to `target` and returns where it led before. A correct link is left alone."""
    try:
        before = os.readlink(link)
    except FileNotFoundError:
        before = None
        os.makedirs(os.path.dirname(link) or ".", exist_ok=True)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        raise FileExistsError(errno.EEXIST, "A file or folder is in the link's place", link) from None
    if before != target:
        draft = draft_name(link)
        try:
            os.symlink(target, draft)
            os.replace(draft, link)
        except BaseException:
            _discard(draft)
            raise
    return before


def written_at(path: str) -> float:
    try:
        return os.stat(path).st_mtime
    except OSError:
        return 0


def age_s(path: str) -> float:
    try:
        return time.time() - os.stat(path).st_mtime
    except OSError:
        return float("inf")


def tail(path: str, lines: int, start: int = 0) -> str:
    """The last lines of a file of any size; for 0, as many as the limit allows. None begins before `start`."""
    try:
        with open(path, "rb") as file:
            most = _LONGEST_TAIL if lines else LONGEST_LOG_TAIL
            file.seek(max(start, file.seek(0, os.SEEK_END) - most))
            text = file.read(2 * most).decode(errors="replace")
    except OSError:
        return ""
    return "\n".join(text.splitlines()[-lines:])


def link_tree(source: str, target: str) -> None:
    """Copies a file or folder without using space, where the filesystem allows that."""
    source = os.path.realpath(source)
    if not os.path.isdir(source):
        return link_file(source, target)
    os.mkdir(target)
    for name in os.listdir(source):
        path = f"{source}/{name}"
        if os.path.islink(path) and not os.path.isfile(path):  # of a linked file we take the content: it may be pruned
            os.symlink(os.readlink(path), f"{target}/{name}")
        else:
            link_tree(path, f"{target}/{name}")


def link_file(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in _CANNOT_LINK:
            raise
        import shutil

        shutil.copy2(source, target)


def read_handwritten(path: str) -> str:
    """A short text file. Bytes that are no UTF-8 become U+FFFD, which does no harm in a comment."""
    with open(path, encoding="utf-8", errors="replace") as file:
        text = file.read(LARGEST_TEXT_FILE + 1)
    if len(text) > LARGEST_TEXT_FILE:
        raise OSError(errno.EFBIG, f"It is larger than {LARGEST_TEXT_FILE >> 20} MiB")
    if "\0" in text:
        raise OSError(errno.EILSEQ, "It is not UTF-8 text")
    return text.replace("\ufeff", "")  # files that were joined have several byte-order marks


def overlapped(reads: Sequence[Callable[[], _Result] | None]) -> list[_Result | None]:
    """None for a read that is missing or fails. Its caller repeats that one where it can deal with the error."""
    results: list[_Result | None] = [None] * len(reads)
    todo = iter([(index, read) for index, read in enumerate(reads) if read is not None])

    def perform(entries: Iterator[tuple[int, Callable[[], _Result]]]) -> None:
        for index, read in entries:
            with contextlib.suppress(Exception):
                results[index] = read()

    waits = []
    for _, entry in zip(range(_PROBES), todo, strict=False):
        began = _time_spent_waiting()
        perform(iter([entry]))
        waits.append(_time_spent_waiting() - began)
    count = min(_THREADS, len(reads) // 2) if sum(wait > _SLOW_S for wait in waits) > _PROBES // 2 else 0
    # Daemons, so that Ctrl-C waits for no file server.
    threads = [threading.Thread(target=perform, args=(todo,), name="read", daemon=True) for _ in range(count)]
    for thread in threads:
        thread.start()
    perform(todo)
    for thread in threads:
        thread.join()
    return results


def _time_spent_waiting() -> float:
    return time.perf_counter() - time.thread_time()
