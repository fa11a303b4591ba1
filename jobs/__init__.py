"""The job library. Installed as sisyphus.jobs."""

from sisyphus._parallel import Parallel
from sisyphus.jobs._arguments import Unhashed
from sisyphus.jobs._checkpoint_pattern import CheckpointPattern
from sisyphus.jobs._gang import GangJob
from sisyphus.jobs._gang_group import WorkerGroup
from sisyphus.jobs._recovery import Recovery
from sisyphus.jobs._select_best import SelectBestJob
from sisyphus.jobs._training import TrainingJob

__all__ = [
    "CheckpointPattern",
    "GangJob",
    "Parallel",
    "Recovery",
    "SelectBestJob",
    "TrainingJob",
    "Unhashed",
    "WorkerGroup",
]
