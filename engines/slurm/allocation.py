"""What a worker can tell from Slurm's variables. It needs no Slurm command, since a container may have none."""

import re
from collections.abc import Mapping

from sisyphus.base.hostlist import expand_counts, expand_hosts
from sisyphus.engine import Allocation
from sisyphus.engines.batch.scheduler import END_VARIABLE, Start
from sisyphus.engines.batch.shell import SITE_SETTINGS
from sisyphus.engines.slurm.control import SLURM
from sisyphus.engines.slurm.script import OFFSET_VARIABLE

_OF_THE_JOB = ("SLURM_JOB_ID", "SLURM_JOBID", "SLURM_JOB_NODELIST", "SLURM_NODE_ALIASES", "SLURM_WORKING_CLUSTER")


def allocation_from(env: Mapping[str, str]) -> Allocation | None:
    """Every submission is an array, ours and the original's. Anything else is a user's own session."""
    if "SLURM_ARRAY_JOB_ID" not in env:
        return None
    start = Start(f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}", int(env.get("SLURM_RESTART_COUNT", 0)))
    end = env.get(END_VARIABLE) or env.get("SLURM_JOB_END_TIME")
    return Allocation(
        SLURM.allocation_id(start),
        hosts_from(env),
        float(end) if end else None,
        env.get("SLURMD_NODENAME"),
        min(expand_counts(env["SLURM_JOB_CPUS_PER_NODE"])) if "SLURM_JOB_CPUS_PER_NODE" in env else None,
    )


def hosts_from(env: Mapping[str, str]) -> list[str]:
    """One name for each worker."""
    hosts = expand_hosts(env["SLURM_JOB_NODELIST"]) if "SLURM_JOB_NODELIST" in env else []
    counts = expand_counts(env["SLURM_TASKS_PER_NODE"]) if "SLURM_TASKS_PER_NODE" in env else []
    if len(counts) != len(hosts):  # the counts are those of the step, and with spares each node has its own
        return hosts
    return [host for host, count in zip(hosts, counts, strict=True) for _ in range(count)]


def launcher_environment(env: Mapping[str, str]) -> dict[str, str]:
    """The job's variables without the step's, whose binding and counts would misdirect a new step."""
    if "SLURM_JOB_ID" not in env:
        return {}
    # Each task of a step would inherit the job's GPUs per task, which are all that a node has. Versions differ in
    # which variable tells them.
    in_tres = re.findall(r"gres[:/]gpu[:=]([^,]+)", env.get("SLURM_TRES_PER_TASK", ""))
    per_task = ",".join(in_tres).replace("=", ":") or env.get("SLURM_GPUS_PER_TASK")
    gpus = {"SLURM_GPUS_PER_NODE": per_task} if per_task else {}
    return {key: env[key] for key in (*_OF_THE_JOB, *SITE_SETTINGS) if key in env} | gpus | {"SLURM_OVERLAP": "1"}


def task_id_from(env: Mapping[str, str]) -> int:
    return int(env.get("SLURM_ARRAY_TASK_ID", 1)) + int(env.get(OFFSET_VARIABLE, 0))
