"""Engines decide where tasks run. Installed as sisyphus.engines."""

import importlib
from typing import TYPE_CHECKING, Any

from sisyphus.engine import EngineSelector

__all__ = ["EngineSelector", "HostsEngine", "LocalEngine", "Partition", "RayEngine", "SlurmEngine", "SonOfGridEngine"]

if TYPE_CHECKING:
    from sisyphus.engines._hosts._engine import HostsEngine
    from sisyphus.engines._local import LocalEngine
    from sisyphus.engines._partitions import Partition
    from sisyphus.engines._ray._engine import RayEngine
    from sisyphus.engines._sge._engine import SonOfGridEngine
    from sisyphus.engines._slurm._engine import SlurmEngine
else:
    _MODULES = {
        "HostsEngine": "_hosts._engine",
        "LocalEngine": "_local",
        "Partition": "_partitions",
        "RayEngine": "_ray._engine",
        "SlurmEngine": "_slurm._engine",
        "SonOfGridEngine": "_sge._engine",
    }

    def __getattr__(name: str) -> Any:
        """Every manager and worker imports this package, and most need one engine."""
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"sisyphus.engines.{_MODULES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
