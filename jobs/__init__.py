"""The job library. Installed as sisyphus.jobs."""

from sisyphus.jobs._arguments import Unhashed
from sisyphus.jobs._training import TrainingJob

__all__ = ["TrainingJob", "Unhashed"]
