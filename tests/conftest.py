import re

import pytest
from harness import Setup

# Slow variants of tests that always run for another engine, launcher or fault. They need --thorough.
THOROUGH = [
    r"test_(sge|hosts|ray)\.py::test_the_main_recipe_runs",
    r"Test(Hosts|Ray|SonOfGrid)Engine::test_a_manager_killed_at_any_point",
    r"Test(Ray|Slurm)::test_the_actor_learner_recipe",
    r"test_r1_r4_slurms_warning.*\[(torchrun|mpirun)\]",
    r"test_r2_term_reaches_every_rank.*\[(torchrun|mpirun)\]",
    r"test_r1_the_ranks_of_a_training_run_inside.*\[srun\]",
    r"test_the_ranks_meet_and_share_a_checkpoint\[mpirun\]",
    r"test_n10_n11_three_hosts_reduce.*\[ssh\]",
    r"test_n1_n2_n3_n4_three_nodes.*\[(mpirun|srun|pdsh-torchrun|mpirun-direct)\]",
    r"test_a_spare_replaces.*\[(slurm-master-cut|slurm-other-kill-node|hosts-master-kill-node|hosts-other-cut)\]",
    r"test_an_ordinary_script_survives.*\[lightning\]",
    r"test_an_installation_from_a_git_url",
]


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the slow variants that conftest.py lists")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--thorough"):
        left_out = [item for item in items if re.search("|".join(THOROUGH), item.nodeid)]
        items[:] = [item for item in items if item not in left_out]
        config.hook.pytest_deselected(items=left_out)


@pytest.fixture
def setup(tmp_path):
    """An empty setup folder with a two-CPU local engine. Processes left running in it are ended afterwards."""
    folder = Setup(tmp_path / "setup")
    yield folder
    folder.end_processes()
