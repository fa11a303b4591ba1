import pytest
from contracts.engine_contract import EngineContract
from support.hosts_site import HostsSite


@pytest.mark.slow
class TestHostsEngine(EngineContract):
    @pytest.fixture
    def site(self, tmp_path):
        yield from HostsSite.for_test(tmp_path)
