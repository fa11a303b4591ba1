"""What sisyphus.training does about devices and groups, as far as CPUs can show it. tests/gpu has the rest."""

import sys

import pytest
from support import ranks
from support.harness import ROOT

from sisyphus.jobs import Parallel
from sisyphus.rendezvous.addresses import reserve_port

VALUES = [[1, 1, 1], 7, [2, 2, 2]]


def results(*arguments, **options):
    return [rank.result for rank in ranks.run(*arguments, **options)]


def test_tensors_that_a_dict_or_a_custom_role_had_on_a_gpu_load_on_a_cpu(tmp_path):
    ranks.run(tmp_path, 1, "save_as_from_a_gpu")
    assert results(tmp_path, 1, "load_from_a_gpu") == [(VALUES, [])]


def test_those_tensors_go_to_each_ranks_own_gpu(tmp_path):
    ranks.run(tmp_path, 1, "save_as_from_a_gpu")
    assert results(tmp_path, 2, "load_from_a_gpu", gpus=2) == [(VALUES, ["cuda:0"] * 2), (VALUES, ["cuda:1"] * 2)]


def test_a_process_that_is_alone_keeps_them_on_their_gpu_if_it_has_that(tmp_path):
    ranks.run(tmp_path, 1, "save_as_from_a_gpu", device="cuda:1")
    assert results(tmp_path, 1, "load_from_a_gpu", gpus=2) == [(VALUES, ["cuda:1"] * 2)]
    assert results(tmp_path, 1, "load_from_a_gpu", gpus=1) == [(VALUES, ["cuda:0"] * 2)]


@pytest.mark.parametrize("width", [2, 6])
def test_a_checkpoint_of_another_shape_is_refused_and_changes_nothing(tmp_path, width):
    ((complaint, is_unchanged),) = results(tmp_path, 1, "load_another_shape", width=width)
    assert f"Size mismatch for weight: [4, 4] was saved, but it is [{width}, {width}]" in complaint
    assert is_unchanged


def test_saving_does_not_rely_on_the_index_that_torch_returns(tmp_path):
    ranks.run(tmp_path, 2, "count_up_as_torch_2_10_would", total=1)
    assert results(tmp_path, 1, "evaluate_count", path="checkpoints/step-1") == [[1]]


def join(folder, size, own=None, **arguments):
    """`own` names a variable that differs between the ranks."""
    with reserve_port() as holder:
        common = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": holder.getsockname()[1]}

        def env(rank):
            return common | dict.fromkeys(filter(None, ["RANK", "LOCAL_RANK", own]), rank)

        return results(folder, size, "join_on_pretended_gpus", env=env, **arguments)


def test_more_ranks_than_gpus_are_refused_on_every_rank(tmp_path):
    for complaint in join(tmp_path, 3, count=2):
        assert "The ranks [0, 2] would share cuda:0 on" in complaint
        assert 'backend="gloo"' in complaint


def test_ranks_share_a_gpu_if_they_ask_for_gloo(tmp_path):
    assert join(tmp_path, 3, count=2, backend="gloo") == ["cuda:0", "cuda:1", "cuda:0"]


@pytest.mark.parametrize("own", ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "UUID", "SLURM_LOCALID"])
def test_ranks_that_each_see_only_their_own_gpu_are_not_refused(tmp_path, own):
    assert join(tmp_path, 2, own, count=1) == ["cuda:0", "cuda:0"]


def test_the_timeout_holds_for_every_group(tmp_path):
    """Beside any backend but plain "gloo", there is a group for our own exchanges."""
    assert results(tmp_path, 2, "timeouts", timeout=321, backend="cpu:gloo") == [[321] * 5] * 2


def test_a_timeout_changes_no_group(tmp_path):
    parallel = Parallel(model=2, pipe=2)
    assert results(tmp_path, 4, "groups", parallel=parallel, timeout=300) == results(
        tmp_path, 4, "groups", parallel=parallel
    )


def test_the_gpu_suite_fails_where_there_is_no_gpu(setup):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", ROOT / "tests/gpu"]
    assert "These tests need a GPU" in setup.sis(command=command, env={"CUDA_VISIBLE_DEVICES": ""}, status=1)
