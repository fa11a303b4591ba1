"""For use inside a training script. docs/training-scripts.md is the manual."""

from sisyphus._parallel import Parallel
from sisyphus.training._reports import done, log_metrics

__all__ = ["Parallel", "done", "log_metrics"]
