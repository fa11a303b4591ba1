"""How a scheduler's commands are run, and how our jobs are named in its queue and in our records."""

import atexit
import contextlib
import hashlib
import os
import re
import shlex
import signal
import subprocess
from base64 import urlsafe_b64encode
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from sisyphus import global_settings as gs
from sisyphus.backend import Handle

TIMED_OUT = 124
NOT_FOUND = 127

Lines = list[bytes]

# A manager may itself run in an allocation, whose variables would misdirect every srun of the new job.
# A user's defaults for squeue and sacct could hide jobs from us.
_DROPPED_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "SQUEUE_", "SACCT_", "SINFO_", "SCANCEL_", "PMI_", "PMIX_")
_DROPPED = (
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "SBATCH_WAIT"),
    *("UPHILL_CONTEXT", "UPHILL_SENDS_WARNING", "UPHILL_EARLIER_JOBS", "UPHILL_END_TIME", "SGE_LONG_QNAMES"),
    "UPHILL_POOLED",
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


_KEY_LENGTH = 8
_TAG = re.compile(r"uphill:([0-9a-f]+):(?:(\d+)|bundle):([\w-]+)")
_LOGGED_JOB = re.compile(r"(\d+)(?:\+(\d+))?(?:;\S+)?")


def key_of(work_dir: str, name: str, task_id: int | None = None) -> str:
    """Stands for a task, or for one id of it, in one work directory."""
    digest = hashlib.sha256(os.fsencode(f"{work_dir}/{name}#{task_id}")).digest()
    return urlsafe_b64encode(digest).decode()[:_KEY_LENGTH]


class Tag(NamedTuple):
    token: str  # unique to one submission; the jobs of a chain share it
    offset: int | None  # task id less array index; None for a bundle of an earlier release
    keys: Sequence[str]  # of the array's task, or of each id in the bundle

    @classmethod
    def new(cls, offset: int | None, keys: Sequence[str]) -> "Tag":
        return cls(os.urandom(6).hex(), offset, keys)

    @classmethod
    def parse(cls, text: str) -> "Tag | None":
        match = _TAG.match(text)
        if match is None:
            return None
        keys = [match[3][start : start + _KEY_LENGTH] for start in range(0, len(match[3]), _KEY_LENGTH)]
        return cls(match[1], None if match[2] is None else int(match[2]), keys)

    def __str__(self) -> str:
        return f"uphill:{self.token}:{'bundle' if self.offset is None else self.offset}:{''.join(self.keys)}"


# What a batch script tells its workers.
END_VARIABLE = "UPHILL_END_TIME"
PARTITION_VARIABLE = "UPHILL_PARTITION"
EARLIER_VARIABLE = "UPHILL_EARLIER_JOBS"  # of its chain, separated by colons


class Command(NamedTuple):
    """One that submits."""

    argv: list[str]
    script: str
    tag: Tag

    def behind(self, earlier: list[str], options: list[str]) -> "Command":
        """As a later job of a chain."""
        script = self.script.replace("\n\nexport ", f"\n\nexport {EARLIER_VARIABLE}={':'.join(earlier)}\nexport ", 1)
        return Command([*self.argv, *options], script, self.tag)


class Accepted(NamedTuple):
    array_id: str
    offset: int  # task id less array index
    at: float = 0
    token: str = ""
    cluster: str = ""  # if the reply named one


class Start(NamedTuple):
    """One run of an array's item. The number grows when the scheduler runs it again."""

    element: str
    number: int


class Dialect(NamedTuple):
    kind: str  # in records
    name: str
    cancel_command: str
    index_separator: str
    partition_variable: str
    job_id: re.Pattern[str]  # the line with which it accepts a job
    limit_reached: re.Pattern[str]
    no_answer: re.Pattern[str]
    may_hide_jobs: bool = False  # from all but their owner

    def element(self, job: Accepted, task_id: int) -> str:
        return f"{job.array_id}{self.index_separator}{task_id - job.offset}"

    def allocation_id(self, start: Start) -> str:
        return f"{self.kind}-{start.element}.{start.number}"

    def start_of(self, allocation_id: str | None) -> Start | None:
        found = re.fullmatch(rf"{self.kind}-(.+)\.(\d+)", allocation_id or "")
        return None if found is None else Start(found[1], int(found[2]))

    def jobs_of(self, handle: Handle) -> list[Accepted]:
        """By its receipt: one job, or those of a chain in their order."""
        jobs = []
        for entry in handle.receipt if isinstance(handle.receipt, list) else ():
            match entry:
                case ([*ids], job) if handle.task_id in ids and (found := _LOGGED_JOB.fullmatch(str(job))):
                    jobs.append(Accepted(found[1], int(found[2] or 0)))
        return jobs

    def from_last_started(self, handle: Handle) -> list[Accepted]:
        jobs, started = self.jobs_of(handle), {start.element for start in map(self.start_of, handle.used) if start}
        places = [place for place, job in enumerate(jobs) if self.element(job, handle.task_id) in started]
        return jobs[max(places, default=0) :]


def receipt_of(accepted: Mapping[int, Accepted]) -> list[tuple[list[int], str]]:
    """The original's form for the submit log. An id is followed by its array's offset and its cluster, if any."""
    ids: dict[str, list[int]] = {}
    for task_id, job in sorted(accepted.items()):
        logged = f"{job.array_id}+{job.offset}" if job.offset else job.array_id
        ids.setdefault(f"{logged};{job.cluster}" if job.cluster else logged, []).append(task_id)
    return [(task_ids, job) for job, task_ids in ids.items()]
