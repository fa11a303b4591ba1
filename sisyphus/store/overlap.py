"""Makes many independent reads at once, if each spends its time waiting for a file server."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

_Result = TypeVar("_Result")

BATCH = 1024  # few enough for the answers to be fresh when they are used
FEWEST = 16

_PROBES = 4
_SLOW_S = 0.0001  # on a local disk, threads would only get in each other's way
_THREADS = 32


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
