import pytest
from engine_contract import EngineContract
from hosts_site import HostsSite


class TestHostsEngine(EngineContract):
    @pytest.fixture
    def site(self, tmp_path):
        yield from HostsSite.for_test(tmp_path)
