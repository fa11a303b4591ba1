"""What the Ray engine decides without a cluster. tests/cluster has the rest."""

import pytest

from sisyphus.engines import RayEngine


@pytest.mark.parametrize("address", [None, "", "auto", "local", "head", "ray://head:10001"])
def test_an_address_that_would_let_ray_choose_or_start_a_cluster_is_refused(address):
    with pytest.raises(ValueError, match="host and port"):
        RayEngine(address)


def test_building_the_engine_loads_no_ray(setup):
    code = "import sys; from sisyphus.engines import RayEngine; RayEngine('127.0.0.1:1'); print('ray' in sys.modules)"
    assert setup.python(code) == "False\n"
