"""The engine behind `tk.run`."""

import contextlib
import os
import sys

from sisyphus import global_settings as gs
from sisyphus.backend import Handle, QueueState, Resources, Submission
from sisyphus.engine import BackendEngine
from sisyphus.engines.local.engine import LocalBackend
from sisyphus.engines.local.slots import Demand, Slots
from sisyphus.store.job_folder import JobFolder, output_size

_ECHO_INTERVAL_S = 0.1


class _OneSlot(Slots):
    def demand(self, resources: Resources) -> Demand:
        return (("cpu", 1), ("gpu", 0))


class _SerialBackend(LocalBackend):
    def __init__(self) -> None:
        super().__init__(_OneSlot({"cpu": 1, "gpu": 0}, ()), env={}, lock_gpus=False)
        self.logs: dict[tuple[str, int], str] = {}  # of the ids submitted here, until their end is shown
        self.shown: dict[str, int] = {}  # bytes, by log

    def submit(self, submission: Submission) -> str:
        folder = JobFolder(os.path.join(gs.BASE_DIR, os.path.dirname(submission.log_folder)))
        for task_id in submission.task_ids:
            log = self.logs[submission.name, task_id] = folder.task(submission.task_name, task_id).log
            self.shown.setdefault(log, output_size(log) or 0)
        return super().submit(submission)

    def variables_for(self, gpus: list[str]) -> dict[str, str]:
        return {}


class SerialEngine(BackendEngine):
    """Runs one task id at a time, whatever it asks for, with all the GPUs that this process can see."""

    def __init__(self) -> None:
        self._serial = _SerialBackend()
        super().__init__(self._serial)

    def echo_logs(self, now: float) -> float:
        """Prints what the tasks have logged since the last call, and returns when to call again."""
        for key, log in list(self._serial.logs.items()):
            state = self._serial.poll(Handle(*key)).state
            if state is QueueState.UNLISTED:
                del self._serial.logs[key]
            if state is not QueueState.QUEUED:
                self._echo(log)
        return now + _ECHO_INTERVAL_S

    def _echo(self, log: str) -> None:
        shown = self._serial.shown
        with contextlib.suppress(FileNotFoundError), open(log, "rb") as file:
            file.seek(shown[log] if shown[log] <= os.fstat(file.fileno()).st_size else 0)
            sys.stdout.write(file.read().decode(errors="replace"))
            sys.stdout.flush()
            shown[log] = file.tell()

    def cancel_own_tasks(self) -> None:
        """Those adopted from a manager go on."""
        for key in self._serial.logs:
            self._serial.cancel([Handle(*key)])
