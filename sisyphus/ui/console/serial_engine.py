"""The engine behind `tk.run`."""

import contextlib
import os
import sys
from collections.abc import Mapping
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.engines.local.engine import LocalEngine, Run
from sisyphus.engines.local.launcher import Request
from sisyphus.engines.local.slots import Demand, Slots
from sisyphus.store.job_folder import JobFolder, output_size
from sisyphus.store.records import Rqmt

_ECHO_INTERVAL_S = 0.1


class _OneSlot(Slots):
    def demand(self, rqmt: Mapping[str, Any], nodes: int, spares: int = 0) -> Demand:
        return (("cpu", 1), ("gpu", 0))


class SerialEngine(LocalEngine):
    """Runs one task id at a time, whatever it asks for, with all the GPUs that this process can see."""

    def __init__(self) -> None:
        super().__init__()
        self._slots = _OneSlot({"cpu": 1, "gpu": 0}, ())
        self._logs: dict[tuple[str, int], str] = {}  # of the ids submitted here, until their end is shown
        self._shown: dict[str, int] = {}  # bytes, by log

    def submit_call(
        self, call: list[str], logpath: str, rqmt: Rqmt, name: str, task_name: str, task_ids: list[int]
    ) -> tuple[str, Any]:
        folder = JobFolder(os.path.join(gs.BASE_DIR, os.path.dirname(logpath)))
        for task_id in task_ids:
            log = self._logs[name, task_id] = folder.task(task_name, task_id).log
            self._shown.setdefault(log, output_size(log) or 0)
        return super().submit_call(call, logpath, rqmt, name, task_name, task_ids)

    @staticmethod
    def _render(run: Run) -> list[Request]:
        return [request._replace(env={}) for request in LocalEngine._render(run)]

    def echo_logs(self, now: float) -> float:
        """Prints what the tasks have logged since the last call, and returns when to call again."""
        for key, log in list(self._logs.items()):
            run = self._runs.get(key)
            if run is None:
                del self._logs[key]
            if run is None or run.workers:
                self._echo(log)
        return now + _ECHO_INTERVAL_S

    def _echo(self, log: str) -> None:
        with contextlib.suppress(FileNotFoundError), open(log, "rb") as file:
            file.seek(self._shown[log] if self._shown[log] <= os.fstat(file.fileno()).st_size else 0)
            sys.stdout.write(file.read().decode(errors="replace"))
            sys.stdout.flush()
            self._shown[log] = file.tell()

    def cancel_own_tasks(self) -> None:
        """Those adopted from a manager go on."""
        for name, task_id in self._logs:
            self._sis_cancel(name, [task_id])
