"""What only some engines can do. A task that needs what its engine lacks is refused before submission."""

from collections.abc import Collection

from sisyphus import _containers, _units
from sisyphus.store._records import Rqmt

# Each completes "the engine cannot ...".
CAPABILITIES = {
    "nodes": "run a task on several nodes",
    "spare_nodes": "keep spare nodes waiting",
    "multi_node_slots": "give a task the scheduler's slots on several hosts",
    "srun": "start ranks with srun",
    "nodelist": "keep a task to named hosts",
    "exclude": "keep a task off named hosts",
    "begin": "hold a task back until a time",
    "deadline": "give up a task that cannot end by a time",
    "requeue": "queue a task again while no manager runs",
    "chain": "queue a chain of dependent jobs",
    "container_image": "start an image in the form of Slurm's --container-image",
}


def objection(engine_name: str, offered: Collection[str], rqmt: Rqmt, needs: Collection[str]) -> str | None:
    """`needs` is what the task insists on. An engine may pass over other requirements that it does not know."""
    counted = {
        "nodes": _units.node_count(rqmt) > 1,
        "spare_nodes": _units.spare_count(rqmt) > 0,
        "multi_node_slots": int(rqmt.get("multi_node_slots") or 1) > 1,
        "container_image": any(map(_containers.needs_slurm, _containers.images_in(rqmt))),
    }
    for name, ability in CAPABILITIES.items():
        if name not in offered and (counted.get(name) or name in needs):
            need = f"{name}={rqmt[name]}" if rqmt.get(name) else name
            return f"it needs {need}, but {engine_name} cannot {ability}. Send it to an engine that can, or do without."
    return None
