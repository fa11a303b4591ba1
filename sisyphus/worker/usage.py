"""Keeps the usage file: what an attempt has used so far."""

import contextlib
import functools
import os
import pwd
import time
from typing import Any

import psutil

from sisyphus import global_settings as gs
from sisyphus.attempts.foreign import OWN_USAGE_KEY
from sisyphus.backend import Resources
from sisyphus.base.measuring import Gpus
from sisyphus.base.notices import note
from sisyphus.base.process import host_name
from sisyphus.engine import EngineBase
from sisyphus.store.task_files import TaskFiles

_FIRST_SAMPLE_S = 0.5
_MOST_SAMPLES = 120
_IDLE_BELOW_PERCENT = 3


class UsageHistory:
    """How the samples went over time, in bounded space."""

    def __init__(self) -> None:
        self.samples: list[list[float | None]] = []  # seconds, rss, cpu, gpu; thinned evenly
        self.gpu_idle_s = 0.0  # up to the last sample
        self._sums: dict[str, tuple[float, float]] = {}  # weighted by time, and that time
        self._last_s = self._gap_s = 0.0

    def add(self, elapsed_s: float, sample: dict[str, float]) -> None:
        span_s, self._last_s = elapsed_s - self._last_s, elapsed_s
        for key in sample.keys() & {"cpu", "gpu"}:
            total, weight = self._sums.get(key, (0, 0))
            self._sums[key] = (total + sample[key] * span_s, weight + span_s)
        is_idle = sample.get("gpu", _IDLE_BELOW_PERCENT) < _IDLE_BELOW_PERCENT
        self.gpu_idle_s = self.gpu_idle_s + span_s if is_idle else 0
        if not self.samples or elapsed_s >= (self.samples[-1][0] or 0) + self._gap_s:
            figures = (elapsed_s, sample.get("rss"), sample.get("cpu"), sample.get("gpu"))
            self.samples.append([None if figure is None else round(figure, 2) for figure in figures])
        if len(self.samples) > _MOST_SAMPLES:
            self.samples = self.samples[::2]
            self._gap_s = elapsed_s / len(self.samples)

    def means(self) -> dict[str, float]:
        return {key: round(total / weight, 1) for key, (total, weight) in self._sums.items() if weight}


class UsageRecorder:
    def __init__(self, files: TaskFiles, engine: EngineBase, resources: Resources, number: int) -> None:
        self._files = files
        self._engine = engine
        self._started_at = self._written_at = time.monotonic()
        self._sample_at = self._started_at + min(_FIRST_SAMPLE_S, gs.PLOGGING_INTERVAL)
        self._current = {"rss": 0.0, "vms": 0.0, "cpu": 0.0}
        self._peak = dict(self._current)
        self._history = UsageHistory()
        self._mean_cpu: dict[str, float] = {}
        self._gpu_count = resources["gpu"] if isinstance(resources.get("gpu"), int | float) else 0
        self._gpus: Gpus | None = None
        self._noted_rss = 0.0
        self._has_complained = False
        self._constant = {
            "pid": os.getpid(),
            "user": user_name(),
            "host": host_name(),
            "requested_resources": resources.as_dict(),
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
            self._gpus = self._gpus or Gpus(self._gpu_count, os.environ.get("CUDA_VISIBLE_DEVICES"))
            self._constant["gpu_models"] = self._gpus.models
            current = self._gpus.measure() | self._engine.get_job_used_resources(psutil.Process())
            self._history.add(time.monotonic() - self._started_at, current)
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
        self._mean_cpu = {"cpu": round(100 * cpu_s / elapsed_s, 1)}
        self._peak["cpu"] = max(self._peak.get("cpu", 0), self._mean_cpu["cpu"])
        self.write(out_of_memory)
        if not gs.PLOGGING_QUIET:
            note(self._files.log, f"Used {elapsed_s:.1f} s, {cpu_s:.1f} s of CPU, at most {self._peak['rss']:.2f} GB.")

    def write(self, out_of_memory: bool = False) -> None:
        self._written_at = time.monotonic()
        usage = {
            "max": self._peak,
            "current": self._current,
            "mean": self._history.means() | self._mean_cpu,
            "samples": self._history.samples,
            "gpu_idle_time": self._history.gpu_idle_s / 3600,
            "used_time": (self._written_at - self._started_at) / 3600,
            "current_time": time.ctime(),
            "out_of_memory": out_of_memory,
        }
        with contextlib.suppress(OSError):
            self._files.write_usage(usage | self._constant)


@functools.cache
def user_name() -> Any:
    try:
        return (pwd.getpwuid(os.getuid()).pw_name,)
    except KeyError:
        return os.getuid()
