"""Chooses among a job's logs and reads them, also after clean-up. The text is raw: it may hold anything."""

from collections import deque
from collections.abc import Iterable, Iterator

from sisyphus.base.errors import UserError
from sisyphus.base.units import LONGEST_LOG_LINE, LONGEST_LOG_TAIL
from sisyphus.runtime import CONTROLLER
from sisyphus.store.job_records import JobRecords, LogFile
from sisyphus.views.attempts import AttemptRow, attempts

_BLOCK = 1 << 16
_MOST_LISTED = 12


class NoSuchLog(UserError):
    pass


def choose(
    records: JobRecords,
    task: str | None = None,
    task_id: int | None = None,
    rank: int | None = None,
    node: int | None = None,
    name: str | None = None,
    settled: bool = True,
) -> LogFile:
    """What is left open falls to the log that shows a failure, or else to the first rank of the latest task.

    Unless the job is `settled`, more logs may be about to appear, so none stands in for another.
    """
    every = records.logs()
    logs = [log for log in every if log.task and task in (None, log.task) and task_id in (None, log.task_id)]
    logs = _most_telling_first(records, logs)
    if name is not None:
        allowed = every if task is None and task_id is None else logs
        logs = [log for log in allowed if log.name == name] or [log for log in logs if log.name.endswith(f".{name}")]
    elif rank is not None and any(log.rank is not None for log in logs):
        logs = [log for log in logs if log.rank == rank]
    elif rank is not None or node is not None:  # without logs by rank, a node is a rank
        number = node if rank is None else rank
        only_node = [log for log in logs if log.part is None and number == 0 and settled]
        logs = [log for log in logs if log.node == number] or only_node
    elif not logs and settled and task is None and task_id is None:  # it never started
        logs = sorted((log for log in every if log.size), key=records.written_at, reverse=True)
    if logs:
        return logs[0]
    if not any(log.size for log in every):
        raise NoSuchLog("has no log yet")
    listed = ", ".join(log.name for log in every[:_MOST_LISTED])
    if len(every) > _MOST_LISTED:
        listed += ", ..."
    raise NoSuchLog(f"has no such log. It has: {listed}")


def _most_telling_first(records: JobRecords, logs: list[LogFile]) -> list[LogFile]:
    latest: dict[tuple[str | None, int | None], AttemptRow] = {
        (one.task, one.task_id): one for one in attempts(records)
    }
    last_task = max(logs, key=records.written_at).task if logs else None

    def order(log: LogFile) -> tuple[object, ...]:
        row = latest.get((log.task, log.task_id))
        is_open = row is not None and row.cause is None and row.number is not None
        failed = records.has_failed(log) or (row is not None and row.cause not in (None, "succeeded", "withdrawn"))
        shows_it = failed and row is not None and row.log == log.name
        within_id = (not shows_it, log.rank != 0, log.part != CONTROLLER, log.node != 0, log.part is not None)
        return not failed, not is_open, log.task != last_task, log.task, log.task_id, *within_id

    return sorted(logs, key=order)


def read(records: JobRecords, log: LogFile, offset: int = 0) -> Iterator[bytes]:
    """From `offset` to the present end, in blocks."""
    with records.open(log) as file:
        file.seek(offset)
        while block := file.read(_BLOCK):
            yield block


def tail_offset(records: JobRecords, log: LogFile, count: int) -> int:
    """Where the last `count` lines begin. Reads little more than those, and only forwards, as an archive needs."""
    return _tail_offset(records, log, count, count * LONGEST_LOG_LINE)


def _tail_offset(records: JobRecords, log: LogFile, count: int, within: int) -> int:
    def blocks(start: int) -> Iterator[tuple[int, bytes]]:
        for block in read(records, log, start):
            if start >= log.size - 1:  # a newline at the very end begins no line
                return
            yield start, block[: log.size - 1 - start]
            start += len(block)

    span = _BLOCK
    while count:
        start = max(0, log.size - min(span, within))
        surplus = sum(block.count(b"\n") for _, block in blocks(start)) - count
        for offset, block in blocks(start) if surplus >= 0 else ():
            if surplus < block.count(b"\n"):
                return offset + len(block) - len(block.split(b"\n", surplus + 1)[-1])
            surplus -= block.count(b"\n")
        if not start or span >= within:
            return start
        span *= 8
    return log.size


def tail(records: JobRecords, log: LogFile, count: int) -> list[str]:
    offset = _tail_offset(records, log, count, min(count * LONGEST_LOG_LINE, LONGEST_LOG_TAIL))
    return list(deque(lines(read(records, log, offset)), maxlen=count))


def lines(blocks: Iterable[bytes]) -> Iterator[str]:
    """Of a line that a progress bar has redrawn, only the last state. An overlong line comes in pieces."""
    rest = b""
    for block in blocks:
        *whole, rest = (rest + block).split(b"\n")
        yield from map(_shown, whole)
        drawn = rest.rstrip(b"\r")
        rest = rest[drawn.rfind(b"\r") + 1 : len(drawn) + 1]
        if len(rest) > LONGEST_LOG_LINE:
            yield _shown(rest[:LONGEST_LOG_LINE])
            rest = rest[LONGEST_LOG_LINE:]
    if rest:
        yield _shown(rest)


def _shown(line: bytes) -> str:
    return line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace")
