"""For use inside a training script. docs/training-scripts.md is the manual."""

import importlib
from typing import TYPE_CHECKING, Any

from sisyphus._parallel import Parallel
from sisyphus.training._recover_info import RecoverInfo
from sisyphus.training._reports import done, log_metrics, read_metrics
from sisyphus.training._steps import StepInfo

__all__ = [
    "Checkpoints",
    "Parallel",
    "RecoverInfo",
    "Sampler",
    "StepInfo",
    "Timer",
    "World",
    "done",
    "init",
    "load_checkpoint",
    "log_metrics",
    "read_metrics",
    "shield_worker",
    "should_stop",
]

# Imported on first use, so that the names above also serve a script, or a recipe, that has no torch.
_NEEDING_TORCH = {
    "Checkpoints": "_checkpoints",
    "load_checkpoint": "_checkpoints",
    "Sampler": "_sampler",
    "shield_worker": "_stopping",
    "should_stop": "_stopping",
    "Timer": "_timer",
    "World": "_world",
    "init": "_world",
}

if TYPE_CHECKING:
    from sisyphus.training._checkpoints import Checkpoints, load_checkpoint
    from sisyphus.training._sampler import Sampler
    from sisyphus.training._stopping import shield_worker, should_stop
    from sisyphus.training._timer import Timer
    from sisyphus.training._world import World, init
else:

    def __getattr__(name: str) -> Any:
        if name not in _NEEDING_TORCH:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_NEEDING_TORCH[name]}"), name)
        return globals()[name]
