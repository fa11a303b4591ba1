"""For use inside a training script. docs/training/training-scripts.md is the manual."""

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from sisyphus.model.parallel import Parallel
from sisyphus.training.launch import done, log_metrics, read_metrics
from sisyphus.training.progress import RecoverInfo, StepInfo

# Without the two callbacks, or `import *` would need both frameworks.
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
    "Checkpoints": "checkpoints",
    "load_checkpoint": "checkpoints",
    "HfCallback": "frameworks.hf",
    "LightningCallback": "frameworks.lightning",
    "Sampler": "sampler",
    "shield_worker": "triggers",
    "should_stop": "triggers",
    "Timer": "triggers",
    "World": "world",
    "init": "world",
}
_PACKAGES = ("torch", "numpy", "psutil", "xxhash")  # which those need, and another environment may lack

if TYPE_CHECKING:
    from sisyphus.training.checkpoints import Checkpoints, load_checkpoint
    from sisyphus.training.frameworks.hf import HfCallback as HfCallback
    from sisyphus.training.frameworks.lightning import LightningCallback as LightningCallback
    from sisyphus.training.sampler import Sampler
    from sisyphus.training.triggers import Timer, shield_worker, should_stop
    from sisyphus.training.world import World, init
else:

    def __getattr__(name: str) -> Any:
        if name not in _NEEDING_TORCH:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            module = importlib.import_module(f"{__name__}.{_NEEDING_TORCH[name]}")
        except ModuleNotFoundError as error:
            if error.name not in _PACKAGES:
                raise
            missing = " ".join(one for one in _PACKAGES if one == error.name or not importlib.util.find_spec(one))
            message = f"{error}, which {__name__} needs. Run: {sys.executable} -m pip install {missing}"
            raise ModuleNotFoundError(message, name=error.name) from None
        globals()[name] = getattr(module, name)
        return globals()[name]
