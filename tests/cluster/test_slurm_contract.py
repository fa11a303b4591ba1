from contracts.engine_contract import EngineContract


class TestSlurmEngine(EngineContract):
    pass
