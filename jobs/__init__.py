"""The job library. Installed as sisyphus.jobs."""

from sisyphus.jobs.function import function_job
from sisyphus.jobs.gang.job import GangJob
from sisyphus.jobs.gang.placement import WorkerGroup
from sisyphus.jobs.recovery import CheckpointPattern, Recovery
from sisyphus.jobs.script_arguments import Unhashed
from sisyphus.jobs.selection.select_best import SelectBestJob
from sisyphus.jobs.selection.sweep import Sweep, SweepRung  # noqa: F401 (saved jobs look for SweepRung here)
from sisyphus.jobs.training.job import TrainingJob
from sisyphus.model.parallel import Parallel

__all__ = [
    "CheckpointPattern",
    "GangJob",
    "Parallel",
    "Recovery",
    "SelectBestJob",
    "Sweep",
    "TrainingJob",
    "Unhashed",
    "WorkerGroup",
    "function_job",
]
