"""Copies a training's logs to the terminal as they grow."""

import contextlib
import re
import sys
import time
from collections.abc import Iterator

from sisyphus.attempts.logs import BANNER_MARK
from sisyphus.base import filesystem
from sisyphus.store.job_records import JobRecords, LogFile
from sisyphus.views import job_logs

_SHORTEST_PAUSE_S = 0.1
_DUTY = 10
_LONGEST_LINE = 1 << 16
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")  # a progress bar ends its lines with \r


class LogStream:
    """What ranks print goes to stdout, and what the workers say about restarts and lost nodes to stderr."""

    def __init__(self, folder: str, all_ranks: bool, earlier_lines: int) -> None:
        self._folder = folder
        self._all_ranks = all_ranks
        self._after_banner: set[str] = set()
        self._due_at = 0.0
        records = JobRecords(folder)
        self._offsets = {log.name: job_logs.tail_offset(records, log, earlier_lines) for log in self._chosen(records)}

    def turn(self, now: float) -> float:
        """Returns when it next wants a turn."""
        if now >= self._due_at:
            self.copy()
            self._due_at = time.monotonic() + max(_SHORTEST_PAUSE_S, min(_DUTY * (time.monotonic() - now), 2))
        return self._due_at

    def copy(self, to_the_end: bool = False) -> None:
        if to_the_end:
            filesystem.refresh(self._folder)
        records = JobRecords(self._folder)
        for log in self._chosen(records):
            filesystem.forget_size(f"{self._folder}/{log.name}")
            offset = self._offsets.get(log.name, 0)
            offset, rest = 0 if records.size(log) < offset else offset, b""
            for block in self._blocks(records, log, offset):
                lines = _LINE.findall(rest + block)
                is_whole = lines[-1].endswith((b"\r", b"\n")) or len(lines[-1]) > _LONGEST_LINE
                rest = b"" if is_whole else lines.pop()
                offset += sum(map(len, lines))
                self._show(log, lines)
            if rest and to_the_end:
                offset += len(rest)
                self._show(log, [rest + b"\n"])
            self._offsets[log.name] = offset

    def shows(self, log_name: str) -> bool:
        return log_name in self._offsets

    def _chosen(self, records: JobRecords) -> list[LogFile]:
        logs = [log for log in records.logs() if log.task is not None]
        return [log for log in logs if log.part is None or log.rank == 0 or (log.rank and self._all_ranks)]

    @staticmethod
    def _blocks(records: JobRecords, log: LogFile, offset: int) -> Iterator[bytes]:
        with contextlib.suppress(OSError):  # the next turn tries again
            yield from job_logs.read(records, log, offset)

    def _show(self, log: LogFile, lines: list[bytes]) -> None:
        prefix = f"[rank {log.rank}] ".encode() if self._all_ranks and log.rank is not None else b""
        stream = sys.stderr if log.rank is None else sys.stdout
        stream.flush()
        stream.buffer.writelines(prefix + line for line in lines if not self._is_banner(log, line))
        stream.buffer.flush()

    def _is_banner(self, log: LogFile, line: bytes) -> bool:
        """Or the command that follows one."""
        is_command = log.name in self._after_banner and line.startswith(b"$ ")
        self._after_banner.discard(log.name)
        if line.startswith(BANNER_MARK.encode()) and b", Uphill " in line:
            self._after_banner.add(log.name)
        return is_command or log.name in self._after_banner
