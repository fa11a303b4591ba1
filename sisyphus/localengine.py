"""The original's import path of the local engine."""

from sisyphus.engines._local import LocalEngine

__all__ = ["LocalEngine"]
