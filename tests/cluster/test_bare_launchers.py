"""training.init() under srun and mpirun, with no job of ours and no master named."""

import sys

import pytest

SCRIPT = """
    import socket
    import torch
    from sisyphus import training

    world = training.init(timeout=120)
    total = torch.tensor(world.rank + 1)
    torch.distributed.all_reduce(total)
    checkpoints = training.Checkpoints({"model": torch.nn.Linear(1, 1)})
    checkpoints.save(1)
    step = checkpoints.load().last_step.global_step
    print(f"rank {world.rank} of {world.size} on {socket.gethostname()}: sum {total}, step {step}")
"""
LAUNCHERS = {
    "srun": ["srun", "--partition=cpu", "--nodes=2", "--ntasks=2", "--nodelist=node1,node2", "--mem=1G"],
    "mpirun": ["mpirun", "--allow-run-as-root", "--bind-to", "none", "--host", "node1,node2"],
}


@pytest.mark.parametrize("launcher", ["srun", pytest.param("mpirun", marks=pytest.mark.slow)])
def test_the_ranks_meet_and_share_a_checkpoint(site, launcher):
    site.write("train.py", SCRIPT)
    output = site.sis(sys.executable, "train.py", command=LAUNCHERS[launcher])
    assert "rank 0 of 2 on node1: sum 3, step 1" in output
    assert "rank 1 of 2 on node2: sum 3, step 1" in output
    assert list(site.path.glob(".uphill*")) == []
