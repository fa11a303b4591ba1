import pytest
from engine_contract import EngineContract
from recovery_contract import RecoveryContract


@pytest.fixture
def site(sge_site):
    return sge_site


class TestSonOfGridEngine(EngineContract, RecoveryContract):
    pass
