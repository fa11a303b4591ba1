"""`sis manager --profile`: where the time before the first submission goes, by sampling the stack on a timer."""

import logging
import os
import signal
import time
from collections import defaultdict
from types import FrameType

from sisyphus.base.errors import is_installed, is_our_source, is_standard_library, source_line
from sisyphus.base.process import ProcessId

_INTERVAL_S = 0.002
_MOST_LINES = 5

_LAUNCH = "starting Python, Uphill and settings.py"
_IMPORTS = "importing modules"
_RECIPES = "your configs and recipes"
_HASHING = "hashing arguments"
_JOBS = "creating jobs and paths"
_FILESYSTEM = "the filesystem"
_ENGINE = "the engine"
_SCHEDULING = "scheduling"

# By the first part of a module's name after "sisyphus.", or the first two.
_KINDS = {
    **dict.fromkeys(("hash", "identity.object_state", "identity.hooks"), _HASHING),
    **dict.fromkeys(("store", "checkpoints", "manager.needs"), _FILESYSTEM),
    **dict.fromkeys(("engine", "engines", "backend"), _ENGINE),
    **dict.fromkeys(("manager", "attempts", "provenance", "cli", "ui", "worker"), _SCHEDULING),
}


class StartProfile:
    def __init__(self) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._places: defaultdict[str, float] = defaultdict(float)
        self._seconds[_LAUNCH] = _age_of_process_s()
        self._sampled_at = time.monotonic()
        signal.signal(signal.SIGALRM, self._sample)
        signal.siginterrupt(signal.SIGALRM, False)
        signal.setitimer(signal.ITIMER_REAL, _INTERVAL_S, _INTERVAL_S)

    def close(self) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)

    def report(self) -> None:
        self.close()
        total_s = sum(self._seconds.values())
        lines = [f"Start-up took {total_s:.2f} s:"]
        lines += [f"{seconds:8.2f} s {seconds / total_s:4.0%}  {kind}" for kind, seconds in _ranked(self._seconds)]
        if self._places:
            lines.append("Your slowest lines, with the imports and libraries that they call:")
            lines += [f"{seconds:8.2f} s       {place}" for place, seconds in _ranked(self._places)[:_MOST_LINES]]
        logging.info("%s", "\n".join(lines))

    def _sample(self, _signal: int, frame: FrameType | None) -> None:
        """A call into C delays the signal, so each sample stands for all the time since the one before."""
        now = time.monotonic()
        seconds, self._sampled_at = now - self._sampled_at, now
        kind, place = _classify(frame)
        self._seconds[kind] += seconds
        if place is not None:
            self._places[place] += seconds


def _classify(frame: FrameType | None) -> tuple[str, str | None]:
    """The standard library and installed packages count for whoever called them."""
    is_import = is_library = False
    while frame is not None:
        file = frame.f_code.co_filename
        if file.startswith("<frozen importlib"):
            is_import = True
        elif is_our_source(file):
            parts = str(frame.f_globals.get("__name__")).split(".")[1:] or [""]
            kind = _KINDS.get(".".join(parts[:2])) or _KINDS.get(parts[0], _JOBS)
            return _IMPORTS if is_import else _RECIPES if is_library and kind == _JOBS else kind, None
        elif is_installed(file):
            is_library = True
        elif not is_standard_library(file) and file != "<string>":
            return _IMPORTS if is_import else _RECIPES, source_line(file, frame.f_lineno or 0)
        frame = frame.f_back
    return _SCHEDULING, None


def _ranked(seconds: dict[str, float]) -> list[tuple[str, float]]:
    return sorted(seconds.items(), key=lambda entry: -entry[1])


def _age_of_process_s() -> float:
    started = ProcessId.own().started
    if not os.path.exists("/proc/self"):
        return time.time() - started
    return time.clock_gettime(time.CLOCK_BOOTTIME) - started / os.sysconf("SC_CLK_TCK")
