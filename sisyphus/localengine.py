"""The original's import path of the local engine."""

from sisyphus.engines.local.engine import LocalEngine

__all__ = ["LocalEngine"]
