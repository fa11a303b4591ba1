"""Measures the memory and CPU that a process and its descendants use, and the load on their GPUs."""

import contextlib
import functools
import os
import time
from typing import Any

GIGABYTE = 1024**3

_last_reading: dict[int, tuple[float, float]] = {}


def start_anew() -> None:
    """What this process and its children have used so far is not to count."""
    _last_reading[os.getpid()] = (time.time(), sum(os.times()[:4]))


def measure(root: Any) -> dict[str, float]:
    """`rss` and `vms` in gigabytes, and `cpu` in percent since the last call."""
    import psutil

    rss = vms = cpu_s = 0.0
    for process in [root, *root.children(recursive=True)]:
        with contextlib.suppress(psutil.Error), process.oneshot():
            memory, times = process.memory_info(), process.cpu_times()
            rss += memory.rss
            vms += memory.vms
            cpu_s += times.user + times.system + times.children_user + times.children_system
    now = time.time()
    then, cpu_s_then = _last_reading.get(root.pid) or (root.create_time(), 0)
    _last_reading[root.pid] = (now, cpu_s)
    cpu = 100 * max(cpu_s - cpu_s_then, 0) / max(now - then, 0.01)
    return {"rss": rss / GIGABYTE, "vms": vms / GIGABYTE, "cpu": round(cpu, 1)}


@functools.cache
def gpu_uuid(gpu: str) -> str:
    """The id itself where NVML does not know it."""
    if not gpu.isdecimal():
        return gpu
    import pynvml

    try:
        pynvml.nvmlInit()
        return str(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(int(gpu))))
    except pynvml.NVMLError:
        return gpu


class Gpus:
    """Reads a task's GPUs through NVML. Without a driver, or if it cannot tell which they are, it reads nothing."""

    def __init__(self, count: float, visible: str | None) -> None:
        """`visible`: as in CUDA_VISIBLE_DEVICES."""
        self._handles: list[Any] = []
        if not count:
            return
        import pynvml

        self._nvml = pynvml
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            present = pynvml.nvmlDeviceGetCount()
            if present <= count:  # all, as where a scheduler hides the others and numbers these anew
                self._handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(present)]
            elif visible:
                self._handles = [self._handle(name.strip()) for name in visible.split(",")]

    def _handle(self, name: str) -> Any:
        nvml = self._nvml
        return nvml.nvmlDeviceGetHandleByIndex(int(name)) if name.isdecimal() else nvml.nvmlDeviceGetHandleByUUID(name)

    @functools.cached_property
    def models(self) -> list[str]:
        if not self._handles:
            return []
        try:
            return [str(self._nvml.nvmlDeviceGetName(handle)) for handle in self._handles]
        except self._nvml.NVMLError:
            return []

    def measure(self) -> dict[str, float]:
        """`gpu`: their mean load in percent. `gpu_mem`: the gigabytes in use on the fullest."""
        if not self._handles:
            return {}
        try:
            loads = [self._nvml.nvmlDeviceGetUtilizationRates(handle).gpu for handle in self._handles]
            used = max(self._nvml.nvmlDeviceGetMemoryInfo(handle).used for handle in self._handles)
        except self._nvml.NVMLError:  # a slice of a GPU has no load of its own
            return {}
        return {"gpu": round(sum(loads) / len(loads), 1), "gpu_mem": used / GIGABYTE}
