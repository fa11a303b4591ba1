"""A training that has its nodes to itself."""

import pytest
from support.training_lab import prepare, told


@pytest.mark.disruptive
@pytest.mark.parametrize(("exclusive", "cpus"), [(True, "8"), (False, "2")])
def test_srun_divides_all_cpus_among_the_ranks_only_on_exclusive_nodes(site, exclusive, cpus):
    site.settings(f"PARTITIONS[0] = Partition('cpu', exclusive={exclusive})")
    prepare(site, "nodes=2, procs_per_node=2, launcher='srun', rqmt={'cpu': 4}", "meet()")
    site.manager()
    ranks = [told(site, f"0.{rank}") for rank in range(4)]
    assert {(rank["SLURM_CPUS_PER_TASK"], rank["OMP_NUM_THREADS"]) for rank in ranks} == {(cpus, "2")}
