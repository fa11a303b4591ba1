import pytest

from contracts.engine_contract import EngineContract


class TestLocalEngine(EngineContract):
    @pytest.fixture
    def site(self, setup):
        setup.settings("""
            ENGINE_ENV = {}

            def engine():
                from sisyphus.engines import LocalEngine
                return LocalEngine(cpus=2, env=ENGINE_ENV)
        """)
        return setup
