"""Copies a fork's pages before it needs them.

Python writes to every object that it uses, so half of a short task's time goes into page faults. They hit much the
same pages in each fork of one process. Nothing here changes what a process sees. Before Linux 6.13 it has no effect.

It saves no CPU time, but moves 4 of the 8 ms between a trivial task's request and its end to before the request. A hop
may take about 12 ms in all.
"""

import array
import contextlib
import ctypes
import mmap
import os

from sisyphus.base.descendants import libc

Span = tuple[int, int]  # an address and a length

_SYS_PROCESS_MADVISE, _MADV_POPULATE_WRITE, _IOV_MAX = 440, 23, 1024
_PRESENT, _FILE, _EXCLUSIVE = 1 << 63, 1 << 61, 1 << 56  # in an entry of /proc/PID/pagemap


def writable() -> list[Span]:
    """This process's private mappings."""
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        ranges = (line.split()[0].split(b"-") for line in maps if line.split()[1] == b"rw-p")
        return [(int(start, 16), int(end, 16) - int(start, 16)) for start, end in ranges]
    return []


def copied(among: list[Span]) -> list[int]:
    """The pages that this process shares with no other, as an address and a length for each run of them."""
    runs: list[int] = []
    with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        size = mmap.PAGESIZE
        tables = {start: os.pread(pagemap.fileno(), length // size * 8, start // size * 8) for start, length in among}
        for start, table in tables.items():
            for index, entry in enumerate(array.array("Q", table)):
                if entry & (_PRESENT | _FILE | _EXCLUSIVE) != _PRESENT | _EXCLUSIVE:
                    continue
                if runs and runs[-2] + runs[-1] == start + index * size:
                    runs[-1] += size
                else:
                    runs += start + index * size, size
    return runs[: 2 * _IOV_MAX]


def copy_now(runs: "array.array[int]") -> None:
    """In one call: one for each run would cost more than the faults."""
    with contextlib.suppress(OSError, AttributeError):
        own, (address, count) = os.pidfd_open(os.getpid()), runs.buffer_info()
        libc.syscall(*map(ctypes.c_long, (_SYS_PROCESS_MADVISE, own, address, count // 2, _MADV_POPULATE_WRITE, 0)))
        os.close(own)
