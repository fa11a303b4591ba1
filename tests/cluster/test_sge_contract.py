import pytest
from contracts.engine_contract import EngineContract
from contracts.recovery_contract import RecoveryContract


@pytest.mark.slow
class TestSonOfGridEngine(EngineContract, RecoveryContract):
    @pytest.fixture
    def site(self, sge_site):
        return sge_site
