from engine_contract import EngineContract


class TestSlurmEngine(EngineContract):
    pass
