"""Processes that are `srun`. It passes on neither TERM nor the warning, and answers TERM by killing its whole step."""

import os

from sisyphus.backend.containers import PID_FILE_VARIABLE
from sisyphus.base.process import ProcessId
from sisyphus.worker.processes import LAUNCHER, ProcessSpec


def is_srun(spec: ProcessSpec) -> bool:
    """As a launcher, or around one command in a container. A user's own srun is a command like any other."""
    is_ours = spec.role == LAUNCHER or PID_FILE_VARIABLE in spec.env
    return is_ours and os.path.basename(spec.argv[0]) == "srun"


class ContainerSteps:
    """Finds the commands that run in Slurm's containers. They are on this host, but no descendants of their srun."""

    def __init__(self) -> None:
        self._commands: dict[str, ProcessId] = {}  # by the file that named it

    def has_started(self, spec: ProcessSpec) -> bool:
        return (file := spec.env.get(PID_FILE_VARIABLE)) is not None and os.path.exists(file)

    def command_of(self, spec: ProcessSpec, pid: int) -> int | None:
        """The process that signals for `pid` should go to: in most cases itself. None if that has ended."""
        file = spec.env.get(PID_FILE_VARIABLE)
        if file is None or not is_srun(spec):
            return pid
        if file not in self._commands:
            try:
                with open(file) as text:
                    self._commands[file] = ProcessId.of(int(text.read()))
            except (OSError, ValueError):
                return pid  # the step is still starting
        command = self._commands[file]
        if not command.is_alive():
            return None
        # A process older than its srun is another one: the container counts its own pids.
        return command.pid if command.started >= ProcessId.of(pid).started else pid
