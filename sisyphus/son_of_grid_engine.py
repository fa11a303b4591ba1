"""The original's import path of the Grid Engine engine."""

from sisyphus.engines import SonOfGridEngine

__all__ = ["SonOfGridEngine"]
