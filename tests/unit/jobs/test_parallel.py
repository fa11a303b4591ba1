"""Group sizes, as chosen before submission."""

import pickle

import pytest

from sisyphus.base.errors import UserError
from sisyphus.jobs import Parallel
from sisyphus.model.parallel import from_variable, hashed_fields, resolved, to_variable


@pytest.mark.parametrize(
    ("parallel", "data_model_pipe"),
    [
        (Parallel(), (24, 1, 1)),
        (Parallel(model=2, pipe=3), (4, 2, 3)),
        (Parallel(mode="pipe_data"), (4, 1, 6)),
        (Parallel(mode="pipe_model"), (1, 4, 6)),
        (Parallel(mode="heuristic", model_size=1e9), (24, 1, 1)),
        (Parallel(mode="heuristic", model_size=7e9), (12, 2, 1)),
        (Parallel(mode="heuristic", model_size=30e9), (3, 4, 2)),
        (Parallel(mode="heuristic", model_size=70e9), (1, 4, 6)),
    ],
)
def test_sizes_on_six_nodes_of_four_large_gpus(parallel, data_model_pipe):
    sizes = resolved(parallel, 24, 4, 80)
    assert (sizes.data, sizes.model, sizes.pipe) == data_model_pipe


@pytest.mark.parametrize(
    ("arguments", "gpu_mem", "complaint"),
    [
        ({"model": 3}, None, "model=3 and pipe=1 do not divide the 8 ranks"),
        ({"pipe": 16}, None, "do not divide"),
        ({"data": 2, "model": 2}, None, "do not multiply to the 8 ranks"),
        ({"model": 0}, None, "from 1 up"),
        ({"mode": "auto"}, None, "Choose from"),
        ({"mode": "pipe_data", "model": 2}, None, "one or the other"),
        ({"mode": "heuristic"}, 80, "number of parameters"),
        ({"mode": "heuristic", "model_size": 7e9}, None, "gpu_mem"),
        ({"mode": "heuristic", "model_size": 70e9}, 24, "58 GPUs of 24 GB"),
        ({"backends": {"tensor": "gloo"}}, None, "pipe, data, model"),
    ],
)
def test_impossible_sizes_are_refused(arguments, gpu_mem, complaint):
    with pytest.raises(UserError, match=complaint):
        resolved(Parallel(**arguments), 8, 4, gpu_mem)


def test_only_what_splits_the_model_is_hashed_and_all_reaches_the_ranks():
    parallel = Parallel(data=2, model=4, backends={"data": "gloo"})
    assert hashed_fields(parallel) == {"model": 4}
    assert hashed_fields(Parallel(data=8)) == {}
    assert hashed_fields(Parallel(mode="heuristic", model_size=7e9)) == {
        "mode": "heuristic",
        "model_size": 7_000_000_000,
    }
    assert from_variable(to_variable(parallel)) == pickle.loads(pickle.dumps(parallel)) == parallel
