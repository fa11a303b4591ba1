"""Engines decide where tasks run. Installed as sisyphus.engines."""

import importlib
from typing import TYPE_CHECKING, Any

from sisyphus.engine import EngineSelector

__all__ = [
    "EngineSelector",
    "HostsEngine",
    "LocalEngine",
    "Partition",
    "Pool",
    "RayEngine",
    "SlurmEngine",
    "SonOfGridEngine",
]

if TYPE_CHECKING:
    from sisyphus.engines.hosts.engine import HostsEngine
    from sisyphus.engines.local.engine import LocalEngine
    from sisyphus.engines.partitions import Partition
    from sisyphus.engines.pool.pool import Pool
    from sisyphus.engines.ray.engine import RayEngine
    from sisyphus.engines.sge.engine import SonOfGridEngine
    from sisyphus.engines.slurm.engine import SlurmEngine
else:
    _MODULES = {
        "HostsEngine": "hosts.engine",
        "LocalEngine": "local.engine",
        "Partition": "partitions",
        "Pool": "pool.pool",
        "RayEngine": "ray.engine",
        "SlurmEngine": "slurm.engine",
        "SonOfGridEngine": "sge.engine",
    }

    def __getattr__(name: str) -> Any:
        """Every manager and worker imports this package, and most need one engine."""
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"sisyphus.engines.{_MODULES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
