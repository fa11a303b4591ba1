"""The local modules that an attempt imports: in the task's process, in its children, and in its scripts."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from sisyphus.base import filesystem
from sisyphus.base.import_hook import sitecustomize as hook
from sisyphus.model import task_context

LARGEST_READ = 1 << 20
PYTHON_NAME = re.compile(r"python[\d.]*")

_PREPEND = (  # in Python, since an image need not have a shell
    "import os, sys; folders = sys.argv[1], os.getenv('PYTHONPATH'); "
    "os.environ['PYTHONPATH'] = ':'.join(filter(None, folders)); os.execvp(sys.argv[2], sys.argv[2:])"
)


class Source(NamedTuple):
    """A file as it was when it was used."""

    size: int
    modified: int
    content: bytes | None  # None if it is large, or was edited before it could be read


loaded: dict[str, Source] = {}  # in this process, by file
logs = ""  # how the names of the attempt's logs begin
_collector: int | None = None  # the task's process, which need not log since it makes the record
_is_watching = False


def watch() -> None:
    """Before any recipe is imported."""
    global _is_watching
    if not _is_watching:
        _is_watching = True
        hook.watch(_note)


def watch_in_child() -> None:
    """For one that multiprocessing has spawned, once it has loaded the recipe again."""
    if (context := task_context.current()) is not None:
        log_to(context.import_logs)
        watch()


def log_to(start: str, is_collector: bool = False) -> None:
    global logs, _collector
    logs, _collector = start, os.getpid() if is_collector else None


def _note(file: str) -> None:
    if file in loaded:
        return
    if not logs or os.getpid() == _collector:
        loaded[file] = read(file)
    else:
        hook.log(logs, file)


def read(file: str) -> Source:
    with open(file, "rb") as opened:
        status = os.fstat(opened.fileno())
        return Source(status.st_size, status.st_mtime_ns, opened.read() if status.st_size <= LARGEST_READ else None)


def drop_outdated_bytecode(file: str) -> None:
    """Python compares only the size and whole seconds, so after a quick edit of one digit it would run the old code."""
    folder, name = os.path.split(file)
    cache, start = f"{folder}/__pycache__", name.removesuffix("py")
    with contextlib.suppress(OSError):
        for compiled in (f"{cache}/{one}" for one in filesystem.listing(cache) if one.startswith(start)):
            if os.stat(compiled).st_mtime_ns <= os.stat(file).st_mtime_ns:
                os.unlink(compiled)


def watched(argv: Sequence[str], env: Mapping[str, str], is_in_image: bool) -> tuple[list[str], dict[str, str]]:
    """The command and variables with which every Python that it starts logs its imports."""
    env = {**env, hook.VARIABLE: logs}
    if is_in_image and PYTHON_NAME.fullmatch(os.path.basename(argv[0])):  # an image's own PYTHONPATH outranks ours
        return [argv[0], "-S", "-c", _PREPEND, hook.FOLDER, *argv], env
    return list(argv), env | {"PYTHONPATH": os.pathsep.join(filter(None, [hook.FOLDER, env.get("PYTHONPATH")]))}


def logged(of_all_hosts: bool, past_caches: bool) -> Iterator[tuple[str, tuple[int, int]]]:
    """What the other processes have imported so far: each file, with its size and time of modification then."""
    if not logs:  # its supervisor is of an earlier release
        return
    folder, start = os.path.split(logs if of_all_hosts else hook.own_log(logs))
    if past_caches:
        filesystem.refresh(folder)
    for log in sorted(f"{folder}/{name}" for name in filesystem.listing(folder) if name.startswith(start)):
        if past_caches:
            filesystem.forget_size(log)
        *entries, _unfinished = (filesystem.read_published(log) or b"").split(b"\0")
        for fields in (entry.split(b" ", 2) for entry in entries):
            if len(fields) == 3 and fields[0].isdigit() and fields[1].isdigit():
                yield os.fsdecode(fields[2]), (int(fields[0]), int(fields[1]))
