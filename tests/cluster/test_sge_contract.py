import pytest
from engine_contract import EngineContract


@pytest.fixture
def site(sge_site):
    return sge_site


class TestSonOfGridEngine(EngineContract):
    pass
