"""How jobs ended, and what partitions allow, as Slurm's own records have it."""

import math
import re
import time
from collections.abc import Collection
from typing import Any

from sisyphus.engines.batch.shell import Ask
from sisyphus.engines.slurm.control import RELEASED

_PAUSE_AFTER_FAILURE_S = 300
_MOST_IDS_IN_A_QUERY = 5000  # keeps the argument within the kernel's limit
_OTHER_KILLS = {"TIMEOUT", "CANCELLED", "PREEMPTED", "NODE_FAIL", "DEADLINE"}
# Without cgroups a memory kill is recorded as FAILED or CANCELLED, and only slurmstepd's message tells.
_MEMORY_MESSAGE = re.compile(r"exceeded (job |step )?memory limit|oom[-_]kill", re.IGNORECASE)
_DURATION = re.compile(r"(?:(\d{1,9})-)?(?:(\d{1,9}):)?(\d{1,9}):(\d{1,9})")


class Accounting:
    def __init__(self, ask: Ask) -> None:
        self._ask = ask
        self._states: dict[str, set[str]] = {}
        self._expected: set[str] = set()
        self._cancelled: set[str] = set()
        self._paused_until = 0.0

    def expect(self, element: str) -> None:
        """Puts a job into the next query, so that many that end together cost one."""
        if element not in self._states:
            self._expected.add(element)

    def states(self, element: str) -> set[str]:
        """Those of an ended job and of its steps. Empty if accounting is off, slow or behind."""
        self._look_up(element)
        return self._states.pop(element, set())

    def was_cancelled(self, element: str) -> bool:
        self._look_up(element)
        return element in self._cancelled

    def _look_up(self, element: str) -> None:
        if element not in self._states and time.monotonic() >= self._paused_until:
            self._query([element, *sorted(self._expected - {element})][:_MOST_IDS_IN_A_QUERY])

    def _query(self, elements: list[str]) -> None:
        self._expected.difference_update(elements)
        reply = self._ask(
            ["sacct", "--noheader", "--parsable2", "--format=JobID,State,JobName", f"--jobs={','.join(elements)}"]
        )
        if reply.status != 0:
            self._paused_until = time.monotonic() + _PAUSE_AFTER_FAILURE_S
            return
        found: dict[str, set[str]] = {element: set() for element in elements}
        for step, _, rest in (line.strip().partition("|") for line in reply.lines):
            state = re.split("[ |]", rest)[0]
            found.get(step.partition(".")[0], set()).add(state)
            if step in found and state == "CANCELLED" and not rest.endswith(RELEASED):
                self._cancelled.add(step)
        self._states |= found


def termination_info(states: Collection[str], output: str) -> dict[str, Any]:
    """Where the records say nothing, the worker's own guess stands."""
    info: dict[str, Any] = {}
    if "TIMEOUT" in states or "DUE TO TIME LIMIT" in output:
        info["out_of_time"] = True
    if "OUT_OF_MEMORY" in states or _MEMORY_MESSAGE.search(output):
        info["out_of_memory"] = True
    elif info or not _OTHER_KILLS.isdisjoint(states):
        info["out_of_memory"] = False
    return info


def partition_limits(ask: Ask) -> dict[str, dict[str, float]]:
    """The longest `time` and the largest `mem` by partition. The default partition is also under ""."""
    limits: dict[str, dict[str, float]] = {}
    for fields in (
        line.split() for line in ask(["sinfo", "--noheader", "--exact", "--all", "--format=%P %l %m"]).lines
    ):
        if len(fields) == 3 and fields[2].isdecimal():
            for name in {fields[0].rstrip("*"), "" if fields[0].endswith("*") else fields[0]}:
                mem = max(int(fields[2]) // 1024, limits.get(name, {}).get("mem", 1))
                limits[name] = {"time": hours_of(fields[1]), "mem": mem}
    return limits


def hours_of(duration: str) -> float:
    match = _DURATION.fullmatch(duration)
    if match is None:
        return math.inf
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return days * 24 + hours + minutes / 60 + seconds / 3600
