"""Which tasks a pool takes, and which pools are refused."""

import pytest

from sisyphus import global_settings as gs
from sisyphus.backend import Request, Resources
from sisyphus.backend.adapter import backend_of
from sisyphus.base.errors import BadValue
from sisyphus.engines import Partition, Pool, SlurmEngine

SIZE = {"cpu": 8, "mem": 32, "time": 4}
TABLE = [Partition("cpu", max_time=24), Partition("other", account="theirs"), Partition("gpu", gpus_per_node=4)]


@pytest.fixture(autouse=True)
def in_a_setup(tmp_path, monkeypatch):
    monkeypatch.setattr(gs, "BASE_DIR", str(tmp_path))


def placed(rqmt, request=None, kind=SlurmEngine, **arguments):
    engine = kind(**{"partitions": TABLE, "pool": Pool(**SIZE)} | arguments)
    engine.system_call = lambda command, stdin: ([], [], 1)
    resources = Resources(engine.default_rqmt | rqmt)
    return backend_of(engine).place(Request(resources, asked=resources, **request or {})).resources


@pytest.mark.parametrize(
    "rqmt",
    [{}, {"cpu": 8, "mem": "32G", "time": "3:59:00"}, {"partition": "cpu"}, {"sites_own": 1}, {"pool": True}],
    ids=str,
)
def test_a_task_that_fits_is_pooled(rqmt):
    assert placed(rqmt)["pool"]["max_allocations"] == 4


@pytest.mark.parametrize(
    "rqmt",
    [
        *({"cpu": 8.5}, {"mem": 33}, {"time": 4}, {"gpu": 1}, {"nodes": 2}, {"spare_nodes": 1}, {"chain": 2}),
        *({"partition": "other"}, {"account": "a"}, {"qos": "q"}, {"exclude": "n1"}, {"exclusive": True}),
        *({"sbatch_args": "--constraint=avx"}, {"sbatch_args": "-t 5:00:00"}, {"mail_user": "me"}, {"requeue": True}),
        *({"begin": "now+1hour"}, {"pool": False}, {"pool": "a site's own"}),
    ],
    ids=str,
)
def test_a_task_that_would_lose_anything_gets_what_it_would_without_a_pool(rqmt):
    assert placed(rqmt, {"is_resumable": True}) == placed(rqmt, {"is_resumable": True}, pool=None)


@pytest.mark.parametrize("request_", [{"warning_s": 0}, {"needs": ["srun"]}, {"passed_variables": ["SSH_AUTH_SOCK"]}])
def test_so_does_one_that_needs_a_job_of_its_own(request_):
    assert "pool" not in placed({}, request_, bundle=5)


def test_a_sites_options_and_defaults_count():
    class Site(SlurmEngine):
        def options(self, rqmt):
            return [*super().options(rqmt), f"--constraint={rqmt.get('chip', 'any')}"]

    defaults = {"cpu": 1, "mem": 1, "time": 1, "account": "ours"}
    assert "pool" in placed({}, kind=Site, default_rqmt=defaults)
    assert "pool" not in placed({"chip": "arm"}, kind=Site, default_rqmt=defaults)


def test_a_task_goes_to_the_pools_partition_with_its_options():
    resources = placed({}, pool=Pool(**SIZE, partition="other"))
    assert (resources["partition"], resources["account"], "pool" in resources) == ("other", "theirs", True)


@pytest.mark.parametrize(
    "bad",
    [
        {"cpu": 0},
        {"cpu": 1.5},
        {"mem": "much"},
        {"mem": 0},
        {"time": 0.01},
        {"idle": -1},
        {"idle": None},
        {"gpu": True},
        {"partition": ""},
    ],
    ids=str,
)
def test_a_bad_value_is_named(bad):
    with pytest.raises(BadValue, match=f"Pool.*{next(iter(bad))}="):
        Pool(**SIZE | bad)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"pool": SIZE}, "Give a Pool"),
        ({"pool": Pool(cpu=1, mem=1, time=48, partition="cpu")}, "cannot be had"),
        ({"default_rqmt": {"time": 1, "sbatch_args": "-t 30"}}, "has time=4.*make that 0.5"),
    ],
)
def test_a_pool_that_cannot_be_had_is_not_passed_over(arguments, said):
    with pytest.raises(BadValue, match=said):
        placed({}, **arguments)
