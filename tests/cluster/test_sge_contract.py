import pytest
from contracts.engine_contract import EngineContract
from contracts.recovery_contract import RecoveryContract


@pytest.fixture
def site(sge_site):
    return sge_site


@pytest.mark.slow
class TestSonOfGridEngine(EngineContract, RecoveryContract):
    pass
