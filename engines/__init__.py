"""Engines decide where tasks run. Installed as sisyphus.engines."""

from sisyphus.engine import EngineSelector
from sisyphus.engines._local import LocalEngine

__all__ = ["EngineSelector", "LocalEngine"]
