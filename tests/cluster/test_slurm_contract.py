import pytest
from contracts.engine_contract import EngineContract


class TestSlurmEngine(EngineContract):
    @pytest.fixture
    def site(self, site):
        return site
