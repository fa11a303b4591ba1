"""Measures the memory and CPU that a process and its descendants use."""

import contextlib
import time
from typing import Any

GIGABYTE = 1024**3

_last_reading: dict[int, tuple[float, float]] = {}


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
