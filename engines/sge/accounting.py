"""How jobs ended, as Grid Engine's accounting file has it."""

import math
import os
import re
import time
from collections.abc import Iterable
from typing import Any

from sisyphus.base.process import user_name
from sisyphus.engines.batch.shell import Ask

_PAUSE_AFTER_FAILURE_S = 300
_LIMIT_ENFORCED = 37  # h_rt, h_cpu or h_vmem
_KILLED = "137"
_SLACK_S = 1


class Accounting:
    def __init__(self, ask: Ask) -> None:
        self._ask = ask
        self._records: dict[str, dict[str, str]] = {}
        self._expected: dict[str, float] = {}
        self._paused_until = 0.0

    def expect(self, element: str, hours: float) -> None:
        """Puts a job into the next query, so that many that end together cost one."""
        if element not in self._records:
            self._expected[element] = hours

    def record(self, element: str, hours: float) -> dict[str, str]:
        """Empty if accounting is off, slow or behind."""
        self.expect(element, hours)
        if element not in self._records and time.monotonic() >= self._paused_until:
            self._query()
        return self._records.pop(element, {})

    def _query(self) -> None:
        """qacct takes one job or a span of time, and reads its whole file for either."""
        expected, self._expected = self._expected, {}
        jobs = {element.partition(".")[0] for element in expected}
        days = math.ceil(max(expected.values()) / 24) + 7
        which = ["-j", *jobs] if len(jobs) == 1 else ["-o", user_name(os.getuid()), "-d", str(days), "-j"]
        reply = self._ask(["qacct", *which])
        if reply.status != 0 and "not found" not in reply.text:
            self._paused_until = time.monotonic() + _PAUSE_AFTER_FAILURE_S
        records = parse_records(reply.lines)
        self._records |= {element: records.get(element, {}) for element in expected}


def parse_records(lines: Iterable[str]) -> dict[str, dict[str, str]]:
    """The last of each item. For one on several hosts that is the job's own, which ends after its parts."""
    records: list[dict[str, str]] = [{}]
    for line in lines:
        if line.startswith("====="):
            records.append({})
        elif len(words := line.split()) > 1:
            records[-1][words[0]] = words[1]
    return {f"{record.get('jobnumber')}.{record.get('taskid')}": record for record in records}


def termination_info(record: dict[str, str], limit_s: float) -> dict[str, Any]:
    """Where the record says nothing, the worker's own guess stands."""
    is_enforced = record.get("failed") == str(_LIMIT_ENFORCED)
    elapsed = re.match(r"\d+", record.get("ru_wallclock", ""))
    if (is_enforced or record.get("exit_status") == _KILLED) and elapsed and int(elapsed[0]) >= limit_s - _SLACK_S:
        return {"out_of_time": True, "out_of_memory": False}
    return {"out_of_memory": True} if is_enforced else {}
