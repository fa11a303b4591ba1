import pytest
from contracts.engine_contract import EngineContract
from support.ray_site import RaySite


@pytest.mark.slow
class TestRayEngine(EngineContract):
    @pytest.fixture
    def site(self, tmp_path):
        yield from RaySite.for_test(tmp_path)
