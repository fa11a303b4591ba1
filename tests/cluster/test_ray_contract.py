import pytest
from engine_contract import EngineContract
from ray_site import RaySite


class TestRayEngine(EngineContract):
    @pytest.fixture
    def site(self, tmp_path):
        yield from RaySite.for_test(tmp_path)
