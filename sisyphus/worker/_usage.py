"""Keeps the usage file: what an attempt has used so far."""

import contextlib
import os
import pwd
import time
from typing import Any

import psutil

from sisyphus import global_settings as gs
from sisyphus._process import host_name
from sisyphus.engine import EngineBase
from sisyphus.store._records import Rqmt
from sisyphus.store._task_files import TaskFiles
from sisyphus.worker._foreign import OWN_USAGE_KEY
from sisyphus.worker._logs import note

_FIRST_SAMPLE_S = 0.5


class UsageRecorder:
    def __init__(self, files: TaskFiles, engine: EngineBase, rqmt: Rqmt, number: int) -> None:
        self._files = files
        self._engine = engine
        self._started_at = self._written_at = time.monotonic()
        self._sample_at = self._started_at + min(_FIRST_SAMPLE_S, gs.PLOGGING_INTERVAL)
        self._current = {"rss": 0.0, "vms": 0.0, "cpu": 0.0}
        self._peak = dict(self._current)
        self._noted_rss = 0.0
        self._has_complained = False
        self._constant = {
            "pid": os.getpid(),
            "user": _user(),
            "host": host_name(),
            "requested_resources": rqmt,
            OWN_USAGE_KEY: number,
        }

    def pause_s(self, now: float) -> float:
        return self._sample_at - now

    def advance(self, now: float) -> None:
        if now < self._sample_at:
            return
        self._sample_at = now + min(gs.PLOGGING_INTERVAL, now - self._started_at)
        self._sample()
        grown = self._peak["rss"] > self._noted_rss * (1 + gs.PLOGGING_MIN_CHANGE)
        if grown or now - self._written_at >= gs.PLOGGING_UPDATE_FILE_PERIOD:
            self._noted_rss = self._peak["rss"]
            self.write()

    def _sample(self) -> None:
        try:
            current = self._engine.get_job_used_resources(psutil.Process())
            self._peak |= {key: max(value, self._peak.get(key, 0)) for key, value in current.items()}
            self._current = current
        except psutil.Error:
            pass  # a process ended just then
        except Exception as error:  # in a site's own engine; no reason to lose the task
            if not self._has_complained:
                note(self._files.log, f"The engine's get_job_used_resources() failed: {error!r}")
            self._has_complained = True

    def finish(self, peak_rss_kb: int, cpu_s: float, out_of_memory: bool) -> None:
        """The kernel's own figures also cover what fell between two samples."""
        elapsed_s = time.monotonic() - self._started_at
        self._peak["rss"] = max(self._peak["rss"], peak_rss_kb / 1024**2)
        self._peak["cpu"] = max(self._peak.get("cpu", 0), round(100 * cpu_s / elapsed_s, 1))
        self.write(out_of_memory)
        if not gs.PLOGGING_QUIET:
            note(self._files.log, f"Used {elapsed_s:.1f} s, {cpu_s:.1f} s of CPU, at most {self._peak['rss']:.2f} GB.")

    def write(self, out_of_memory: bool = False) -> None:
        self._written_at = time.monotonic()
        usage = {
            "max": self._peak,
            "current": self._current,
            "used_time": (self._written_at - self._started_at) / 3600,
            "current_time": time.ctime(),
            "out_of_memory": out_of_memory,
        }
        with contextlib.suppress(OSError):
            self._files.write_usage(usage | self._constant)


def _user() -> Any:
    try:
        return (pwd.getpwuid(os.getuid()).pw_name,)
    except KeyError:
        return os.getuid()
