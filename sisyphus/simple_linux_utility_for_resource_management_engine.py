"""The original's import path and name of the Slurm engine."""

from sisyphus.engines import SlurmEngine as SimpleLinuxUtilityForResourceManagementEngine

__all__ = ["SimpleLinuxUtilityForResourceManagementEngine"]
