"""`sis init --slurm`: drafts engine() from what sinfo says."""

import math

from sisyphus.base.errors import UserError
from sisyphus.engines.batch import scheduler
from sisyphus.engines.slurm import checks

_TIMEOUT_S = 60

_ENGINE = """\
def engine():
    from sisyphus.engines import EngineSelector, LocalEngine, Partition, SlurmEngine

    # From sinfo. A task goes to the first that fits, so put the cheapest first, and delete those that are not for you.
    # TODO: sinfo does not tell whether a partition needs account=, qos= or env=. `sis doctor` tries each.
    partitions = [
{rows}
    ]
    cluster = SlurmEngine(default_rqmt={{"cpu": 1, "mem": 1, "time": 1}}, partitions=partitions)
    return EngineSelector({{"short": LocalEngine(cpus=2, lock_gpus=True), "long": cluster}}, default_engine="long")
"""


def engine_source() -> str:
    reply = scheduler.decoded(*scheduler.run(checks.SINFO, None, None, _TIMEOUT_S))
    partitions = checks.parse_sinfo(reply.lines) if reply.status == 0 else {}
    if not partitions:
        raise UserError(
            f"Slurm names no partition ({reply.text or 'sinfo said nothing'}), so nothing was written. "
            "Run this on a login node of the cluster, or leave out --slurm."
        )
    names = sorted(partitions, key=lambda name: not partitions[name][0].is_default)
    return _ENGINE.format(rows="\n".join(f"        {row}" for name in names for row in _rows(name, partitions[name])))


def _rows(name: str, nodes: list[checks.Nodes]) -> list[str]:
    """Whatever text Slurm gave goes through repr(), in a comment too."""
    fields: dict[str, object] = {}
    notes = []
    types = sorted({gpu_type for one in nodes for gpu_type in one.gpus})
    if gpus := max(one.gpus.total() for one in nodes):
        fields |= {"gpus_per_node": gpus, "gpu_mem": None}
        notes.append("# TODO: gpu_mem, the gigabytes on each GPU, which Slurm does not know.")
        if len(types) > 1:
            notes.append(f"# TODO: it mixes the GPU types {types!r}. Give the gpu_mem of the smallest.")
        elif types[0]:
            fields["gpu_type"] = types[0]
    if math.isfinite(hours := nodes[0].hours) and (minutes := int(hours * 60 + 1e-6)):
        fields["max_time"] = f"{minutes // 60}:{minutes % 60:02}:00" if minutes % 60 else minutes // 60
    else:
        notes.append("# TODO: max_time, if a QOS sets one. The partition itself has none.")
    if gigabytes := int(max(one.gigabytes for one in nodes)):
        fields["max_mem"] = gigabytes
    else:
        notes.append("# TODO: its nodes declare no memory. SlurmEngine may need has_memory_resource=False.")
    if nodes[0].most_in_a_job:
        fields["max_nodes"] = min(nodes[0].most_in_a_job, max(sum(one.number for one in nodes), 1))
    row = f"Partition({', '.join([repr(name), *(f'{key}={value!r}' for key, value in fields.items())])}),"
    return [*notes, row] if nodes[0].is_open else [f"# {row}  # closed when this was written"]
