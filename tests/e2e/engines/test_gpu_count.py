"""How many GPUs are used where nobody has given a number."""

import pytest

from sisyphus.base import visible_gpus


@pytest.mark.parametrize(
    ("variables", "count"),
    [
        ({"CUDA_VISIBLE_DEVICES": "5,7"}, 2),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, 0),
        ({"ROCR_VISIBLE_DEVICES": "4,5,6"}, 3),
        ({"ROCR_VISIBLE_DEVICES": "4,5,6", "HIP_VISIBLE_DEVICES": "2"}, 1),
        ({"CUDA_VISIBLE_DEVICES": "0,1", "HIP_VISIBLE_DEVICES": ""}, 0),
    ],
)
def test_the_count_follows_every_vendors_variable(variables, count):
    assert visible_gpus.count(variables) == count


def test_sis_launch_hands_out_the_gpus_that_rocr_leaves(setup):
    (setup / "settings.py").unlink()
    setup.write("gpus.py", "import os; print('sees', os.environ['HIP_VISIBLE_DEVICES'])")
    assert "sees 0,1\n" in setup.sis("launch", "--procs-per-node", 2, "gpus.py", env={"ROCR_VISIBLE_DEVICES": "5,7"})


def test_nvidias_gpus_are_its_numbered_devices(tmp_path):
    (tmp_path / "dev").mkdir()
    for name in ("nvidia0", "nvidia1", "nvidiactl", "nvidia-uvm"):
        (tmp_path / "dev" / name).touch()
    assert visible_gpus.installed(tmp_path) == 2


def test_amds_gpus_are_the_drivers_readable_nodes_without_the_cpus(tmp_path):
    nodes = tmp_path / "sys/class/kfd/kfd/topology/nodes"
    for number, gpu_id in enumerate((0, 0, 51234, 7410)):
        (nodes / str(number)).mkdir(parents=True)
        (nodes / f"{number}/gpu_id").write_text(f"{gpu_id}\n")
    (nodes / "unreadable").mkdir()
    assert visible_gpus.installed(tmp_path) == 0  # a container that was not given the driver's device
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/kfd").touch()
    assert visible_gpus.installed(tmp_path) == 2
