"""On how many nodes a training can go on with the same batch and the same split of its model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sisyphus.base.errors import BadValue
from sisyphus.model.parallel import Parallel


class Shape(NamedTuple):
    """Of a training at its full size."""

    nodes: int
    procs_per_node: int
    groups: Parallel | None
    accumulations: Sequence[int]

    def why_not_on(self, nodes: int) -> str:
        if uneven := [steps for steps in self.accumulations if steps * self.nodes % nodes]:
            return f"accumulation({uneven[0]}) would be {uneven[0] * self.nodes / nodes:.3g} steps"
        ranks, groups = nodes * self.procs_per_node, self.groups or Parallel()
        if ranks % (groups.model * groups.pipe):
            return f"parallel needs {groups.model * groups.pipe} ranks for each copy of the model"
        return ""


def usable_sizes(full: Shape, min_nodes: Any, mode: str | None, launcher: str, parallel: Parallel | None) -> list[int]:
    """The smallest first. Empty if the training is not elastic. `mode` is that of its Recovery."""
    if min_nodes is None:
        return []
    given = f"TrainingJob got min_nodes={min_nodes!r}"
    if type(min_nodes) is not int or not 1 <= min_nodes <= full.nodes:
        raise BadValue(f"{given}. Give a whole number from 1 up to nodes={full.nodes}.")
    if mode is None:
        raise BadValue(f"{given}, but no recover, so it could not go on from a checkpoint. Add recover=Recovery().")
    if min_nodes == full.nodes:
        return []
    if mode == "disabled":
        raise BadValue(f'{given}, but mode="disabled" never starts again. Drop one of them.')
    if launcher == "srun":
        raise BadValue(f"{given}, but srun cannot start ranks on nodes that join later. Choose another launcher.")
    if parallel is not None and parallel.data is not None:
        raise BadValue(f"{given}, but Parallel(data={parallel.data}) fixes its size. Leave data out; the id stays.")
    sizes = [nodes for nodes in range(min_nodes, full.nodes + 1) if not full.why_not_on(nodes)]
    if sizes == [full.nodes]:
        raise BadValue(
            f"{given}, but it can run on no fewer than {full.nodes} nodes: on {full.nodes - 1}, "
            f"{full.why_not_on(full.nodes - 1)}. Change that or min_nodes, or use spare_nodes instead."
        )
    return sizes
