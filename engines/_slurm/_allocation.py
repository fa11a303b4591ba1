"""What a worker can tell from Slurm's variables. It needs no Slurm command, since a container may have none."""

from collections.abc import Mapping

from sisyphus.engine import _Allocation
from sisyphus.engines._slurm._script import EARLIER_VARIABLE, END_VARIABLE, OFFSET_VARIABLE, WARNING_VARIABLE
from sisyphus.engines._slurm._shell import SITE_SETTINGS
from sisyphus.rendezvous._hostlist import expand_counts, expand_hosts

_PREFIX = "slurm-"
_OF_THE_JOB = ("SLURM_JOB_ID", "SLURM_JOBID", "SLURM_JOB_NODELIST", "SLURM_NODE_ALIASES", "SLURM_WORKING_CLUSTER")


def allocation_from(env: Mapping[str, str]) -> _Allocation | None:
    """Every submission is an array, ours and the original's. Anything else is a user's own session."""
    if "SLURM_ARRAY_JOB_ID" not in env:
        return None
    element = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    end = env.get(END_VARIABLE) or env.get("SLURM_JOB_END_TIME")
    return _Allocation(
        f"{_PREFIX}{element}.{env.get('SLURM_RESTART_COUNT', 0)}",
        hosts_from(env),
        float(end) if end else None,
        env.get("SLURMD_NODENAME"),
        sends_warning=WARNING_VARIABLE in env,
    )


def hosts_from(env: Mapping[str, str]) -> list[str]:
    """One name for each worker."""
    hosts = expand_hosts(env["SLURM_JOB_NODELIST"]) if "SLURM_JOB_NODELIST" in env else []
    counts = expand_counts(env["SLURM_TASKS_PER_NODE"]) if "SLURM_TASKS_PER_NODE" in env else []
    if len(counts) != len(hosts):  # the counts are those of the step, and with spares each node has its own
        return hosts
    return [host for host, count in zip(hosts, counts, strict=True) for _ in range(count)]


def has_replaced(env: Mapping[str, str], allocation_id: str | None) -> bool:
    """Whether this job is a later start of that one, or waited for it in a chain."""
    own = allocation_from(env)
    now, before = element_and_restart(own.id if own else None), element_and_restart(allocation_id)
    if now is None or before is None:
        return False
    in_chain = before[0].partition("_")[0] in env.get(EARLIER_VARIABLE, "").split(":")
    return in_chain or (now[0] == before[0] and now[1] > before[1])


def launcher_environment(env: Mapping[str, str]) -> dict[str, str]:
    """The job's variables without the step's, whose binding and counts would misdirect a new step."""
    if "SLURM_JOB_ID" not in env:
        return {}
    return {key: env[key] for key in (*_OF_THE_JOB, *SITE_SETTINGS) if key in env} | {"SLURM_OVERLAP": "1"}


def task_id_from(env: Mapping[str, str]) -> int:
    return int(env.get("SLURM_ARRAY_TASK_ID", 1)) + int(env.get(OFFSET_VARIABLE, 0))


def element_and_restart(allocation_id: str | None) -> tuple[str, int] | None:
    if allocation_id is None or not allocation_id.startswith(_PREFIX):
        return None
    element, _, restart = allocation_id.removeprefix(_PREFIX).partition(".")
    return element, int(restart)
