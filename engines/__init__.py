"""Engines decide where tasks run. Installed as sisyphus.engines."""

from sisyphus.engine import EngineSelector
from sisyphus.engines._hosts._engine import HostsEngine
from sisyphus.engines._local import LocalEngine
from sisyphus.engines._partitions import Partition
from sisyphus.engines._ray._engine import RayEngine
from sisyphus.engines._sge._engine import SonOfGridEngine
from sisyphus.engines._slurm._engine import SlurmEngine

__all__ = ["EngineSelector", "HostsEngine", "LocalEngine", "Partition", "RayEngine", "SlurmEngine", "SonOfGridEngine"]
