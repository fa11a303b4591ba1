"""What Slurm says about its own set-up."""

import re
import time

from sisyphus.engines.batch.queue import interval_s
from sisyphus.engines.batch.shell import Ask

_DEFAULT_ARRAY_SIZE = 1001
_PAUSE_IN_INTERVALS = 10


class Config:
    """It is asked for once, or, until there is an answer, now and then."""

    def __init__(self, ask: Ask) -> None:
        self._ask = ask
        self._text = ""
        self._ask_at: float | None = 0

    def cluster(self) -> str | None:
        return self._value(r"ClusterName\s*=\s*(\S+)")

    def highest_index(self) -> int:
        size, most = (self._value(rf"{key}\s*=\s*(\d+)") for key in ("MaxArraySize", "max_array_tasks"))
        return max(1, min(int(size or _DEFAULT_ARRAY_SIZE) - 1, int(most or 1 << 30)))

    def _value(self, pattern: str) -> str | None:
        if self._ask_at is not None and time.monotonic() >= self._ask_at:
            reply = self._ask(["scontrol", "show", "config"])
            self._text = "\n".join(reply.lines)
            self._ask_at = None if reply.status == 0 else time.monotonic() + _PAUSE_IN_INTERVALS * interval_s()
        found = re.search(pattern, self._text)
        return None if found is None else found[1]
