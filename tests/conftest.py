import os
import re

import pytest
from harness import Setup

# They need --thorough, which would take CI beyond its half hour. Most repeat a test for another engine or launcher.
THOROUGH = [
    r"cluster/.*::test_the_main_recipe_runs_on_two",
    r"cluster/.*::test_the_actor_learner_recipe",
    r"test_slurm_same_weights\.py",
    r"Test(Hosts|Ray|SonOfGrid)Engine::test_(?!each_id|w2_|w3_|m3_|m5_|m6_|r8_|a_request|a_running)",
    r"test_r1_r4_slurms_warning.*\[(torchrun|mpirun)\]",
    r"test_r2_term_reaches_every_rank.*\[(torchrun|mpirun)\]",
    r"test_r1_the_ranks_of_a_training_run_inside.*\[srun\]",
    r"test_the_ranks_meet_and_share_a_checkpoint\[mpirun\]",
    r"test_n10_n11_three_hosts_reduce.*\[(ssh|pdsh)\]",
    r"test_n1_n2_n3_n4_three_nodes.*\[(torchrun|mpirun|srun|pdsh-torchrun|mpirun-direct)\]",
    r"test_a_spare_replaces.*\[(?!slurm-master-kill-node|hosts-other-cut)",
    r"test_launchers\.py::test_(r1_r2|w6_killing|launcher_args).*torchrun",
    r"test_frameworks\.py::test_an_ordinary_script_survives",
    r"test_training_scripts\.py::test_(a_job_continues_another|under_plain_torchrun)",
    r"test_slurm_signals\.py::test_(a_worker_that|a_slow_rank)",
    r"test_slurm_launchers\.py::test_each_rank_sees.*\[(?!srun)",
    r"test_ten_thousand_jobs_can_be_zoomed",
    r"test_an_installation_from_a_git_url",
]
# What CI runs on the second test bed, in a few minutes.
ESSENTIALS = [
    r"test_slurm_.*::test_the_main_recipe_runs_on_two",
    r"test_r1_r4_slurms_warning.*\[direct\]",
    r"test_slurm_launchers\.py::test_(each_rank_sees.*\[(torchrun|srun)\]|mpirun_gives)",
    r"test_mpirun_gives_ssh_the_hosts_user",
    r"test_a_preempted_training.*\[(srun|pyxis)\]",
    r"test_a_spare_replaces.*\[slurm-other-kill-node\]",
]


def pytest_addoption(parser):
    parser.addoption("--essentials", action="store_true", help="run only the few cluster tests that conftest.py lists")
    parser.addoption("--thorough", action="store_true", help="also run the slow tests that conftest.py lists")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--essentials"):
        for pattern in ESSENTIALS:
            if not any(re.search(pattern, item.nodeid) for item in items):
                raise pytest.UsageError(f"No test matches {pattern}. Correct ESSENTIALS in tests/conftest.py.")
        left_out = [item for item in items if not re.search("|".join(ESSENTIALS), item.nodeid)]
    elif config.getoption("--thorough"):
        return
    else:
        left_out = [item for item in items if re.search("|".join(THOROUGH), item.nodeid)]
    items[:] = [item for item in items if item not in left_out]
    config.hook.pytest_deselected(items=left_out)


def pytest_runtest_setup(item):
    if item.get_closest_marker("root") and os.geteuid() != 0:
        pytest.skip("needs root")


@pytest.fixture
def setup(tmp_path):
    """An empty setup folder with a two-CPU local engine. Processes left running in it are ended afterwards."""
    folder = Setup(tmp_path / "setup")
    yield folder
    folder.end_processes()
