"""Runs a scheduler's commands, here or on a gateway."""

import atexit
import contextlib
import os
import shlex
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from sisyphus import global_settings as gs

TIMED_OUT = 124
NOT_FOUND = 127

Lines = list[bytes]

# A manager may itself run in an allocation, whose variables would misdirect every srun of the new job.
# A user's defaults for squeue and sacct could hide jobs from us.
_DROPPED_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "SQUEUE_", "SACCT_", "SINFO_", "SCANCEL_", "PMI_", "PMIX_")
_DROPPED = (
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "SBATCH_WAIT"),
    *("UPHILL_CONTEXT", "UPHILL_SENDS_WARNING", "UPHILL_EARLIER_JOBS", "UPHILL_END_TIME", "SGE_LONG_QNAMES"),
    "SBATCH_CPUS_PER_GPU",  # beside our --cpus-per-task, older versions refuse it and newer ones ignore it
)
SITE_SETTINGS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_MPI_TYPE", "SLURM_HINT")

_running: set[int] = set()  # process groups


class Reply(NamedTuple):
    lines: list[str]
    errors: str
    status: int

    @property
    def text(self) -> str:
        """Grid Engine complains on either stream."""
        return self.errors or "; ".join(self.lines)


Ask = Callable[[list[str]], Reply]


def submit_environment(inherited: Mapping[str, str]) -> dict[str, str]:
    return {
        key: value
        for key, value in inherited.items()
        if key in SITE_SETTINGS or not (key.startswith(_DROPPED_PREFIXES) or key in _DROPPED)
    }


def run(command: Sequence[str], stdin: str | None, gateway: str | None, timeout_s: float) -> tuple[Lines, Lines, int]:
    if gateway:
        remote = f"cd {shlex.quote(gs.BASE_DIR)} && {shlex.join(command)}"
        command = ["ssh", "-x", "-o", "BatchMode=yes", gateway, remote]
    try:
        process = subprocess.Popen(
            command,
            cwd=gs.BASE_DIR,
            env=submit_environment(os.environ),
            stdin=subprocess.DEVNULL if stdin is None else subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # so that a time-out also ends what a site's wrapper script has started
        )
    except FileNotFoundError:
        return [], [f"{command[0]} is not installed on this machine".encode()], NOT_FOUND
    _running.add(process.pid)
    with process:
        try:
            out, err = process.communicate(None if stdin is None else os.fsencode(stdin), timeout_s)
        except BaseException as error:
            _kill(process.pid)
            if not isinstance(error, subprocess.TimeoutExpired):
                raise
            return [], [f"{command[0]} gave no answer within {timeout_s:g} s".encode()], TIMED_OUT
        finally:
            _running.discard(process.pid)
    return out.splitlines(), err.splitlines(), process.returncode


def _kill(group: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


@atexit.register
def _kill_running() -> None:
    """An sbatch that a thread still waits for could queue its job after the next manager has looked for it."""
    for group in list(_running):
        _kill(group)


os.register_at_fork(after_in_child=_running.clear)


def decoded(out: Lines, err: Lines, status: int) -> Reply:
    errors = "; ".join(filter(None, (line.decode(errors="replace").strip() for line in err)))
    return Reply([os.fsdecode(line) for line in out], errors, status)
