"""Runs a command as if the current folder were on NFS: each metadata call below it is delayed and counted.

Example: python benchmarks/slow_filesystem.py sis manager -r config.py
"""

import argparse
import os
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

KINDS = ("stat", "open", "list", "readlink", "mkdir", "link", "rename", "remove", "setattr")  # as in the C file

_SOURCE = Path(__file__).resolve().with_suffix(".c")
_LIBRARY = _SOURCE.parent.parent / "build" / "benchmarks" / "slow_filesystem.so"
_COUNTS = struct.Struct(f"{1 + 2 * len(KINDS)}q")


class Calls(NamedTuple):
    own: Counter[str]  # of the command's process, with its threads
    descendants: Counter[str]


class SlowFilesystem:
    """Start one command with `env` added to its environment."""

    def __init__(self, root: Path, delay_ms: float = 1, log: Path | None = None) -> None:
        self._file = tempfile.NamedTemporaryFile(prefix="slow_filesystem.")
        self._file.truncate(_COUNTS.size)
        self.env = {
            "LD_PRELOAD": f"{_library()} {os.environ.get('LD_PRELOAD', '')}".strip(),
            "SLOW_FS_ROOT": str(root.resolve()).rstrip("/"),
            "SLOW_FS_DELAY_NS": str(round(delay_ms * 1e6)),
            "SLOW_FS_COUNTS": self._file.name,
            "SLOW_FS_LOG": "" if log is None else str(log.resolve()),
        }

    def calls(self) -> Calls:
        """So far, by kind."""
        first_pid, *numbers = _COUNTS.unpack(os.pread(self._file.fileno(), _COUNTS.size, 0))
        if not first_pid:
            raise RuntimeError(f"The command did not load {_LIBRARY}. It must be dynamically linked, on Linux.")
        rows = numbers[: len(KINDS)], numbers[len(KINDS) :]
        return Calls(*(+Counter(dict(zip(KINDS, row, strict=True))) for row in rows))


def _library() -> Path:
    if not _LIBRARY.exists() or _LIBRARY.stat().st_mtime < _SOURCE.stat().st_mtime:
        _LIBRARY.parent.mkdir(parents=True, exist_ok=True)
        draft = _LIBRARY.with_suffix(f".{os.getpid()}")  # running processes may have the old one mapped
        subprocess.run(["cc", "-O2", "-Wall", "-shared", "-fPIC", "-o", draft, _SOURCE, "-ldl"], check=True)
        draft.replace(_LIBRARY)
    return _LIBRARY


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--root", type=Path, default=Path(), help="the slow folder; default: the current one")
    parser.add_argument("--delay", type=float, default=1, metavar="MS", help="for each call; default: 1")
    parser.add_argument("--log", type=Path, metavar="FILE", help="append each call: time, process, function, path")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not options.command or options.delay < 0 or not options.root.is_dir():
        parser.error("give a command, a delay of 0 or more, and a root that is a folder")
    if shutil.which(options.command[0]) is None:
        parser.error(f"{options.command[0]} is not on PATH. Give its path, or activate its environment")
    filesystem = SlowFilesystem(options.root, options.delay, options.log)
    began = time.perf_counter()
    with subprocess.Popen(options.command, env=os.environ | filesystem.env) as process:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the command too
        signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    print(f"{time.perf_counter() - began:.2f} s, with {options.delay:g} ms for each call", file=sys.stderr)
    for who, calls in zip(("the command", "its descendants"), filesystem.calls(), strict=True):
        kinds = "".join(f", {count} {kind}" for kind, count in calls.most_common())
        print(f"{who}: {calls.total()} calls{kinds}", file=sys.stderr)
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


if __name__ == "__main__":
    sys.exit(main())
