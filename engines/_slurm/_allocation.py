"""What a worker can tell from Slurm's variables. It needs no Slurm command, since a container may have none."""

from collections.abc import Mapping

from sisyphus.engine import _Allocation
from sisyphus.engines._slurm._script import END_VARIABLE, OFFSET_VARIABLE
from sisyphus.rendezvous._hostlist import expand_counts, expand_hosts

_PREFIX = "slurm-"


def allocation_from(env: Mapping[str, str]) -> _Allocation | None:
    """Every submission is an array, ours and the original's. Anything else is a user's own session."""
    if "SLURM_ARRAY_JOB_ID" not in env:
        return None
    element = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    end = env.get(END_VARIABLE) or env.get("SLURM_JOB_END_TIME")
    return _Allocation(
        f"{_PREFIX}{element}.{env.get('SLURM_RESTART_COUNT', 0)}", hosts_from(env), float(end) if end else None
    )


def hosts_from(env: Mapping[str, str]) -> list[str]:
    """One name for each worker."""
    hosts = expand_hosts(env["SLURM_JOB_NODELIST"]) if "SLURM_JOB_NODELIST" in env else []
    counts = expand_counts(env["SLURM_TASKS_PER_NODE"]) if "SLURM_TASKS_PER_NODE" in env else [1] * len(hosts)
    return [host for host, count in zip(hosts, counts, strict=False) for _ in range(count)]


def task_id_from(env: Mapping[str, str]) -> int:
    return int(env.get("SLURM_ARRAY_TASK_ID", 1)) + int(env.get(OFFSET_VARIABLE, 0))


def element_and_restart(allocation_id: str | None) -> tuple[str, int] | None:
    if allocation_id is None or not allocation_id.startswith(_PREFIX):
        return None
    element, _, restart = allocation_id.removeprefix(_PREFIX).partition(".")
    return element, int(restart)
