"""The private names of earlier releases that users' files hold: in pickles, in job ids and in queued submissions.

When you move or rename something that is listed here, change its right-hand side. The left-hand side never changes.
"""

import importlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from sisyphus.base.invocation import PACKAGE_FOLDER

# Below `sisyphus`. A class with a public __module__ is listed for its methods, which do not share that.
_MOVES = {
    "_environment:EnvironmentModifier": "model.environment:EnvironmentModifier",
    "_parallel:Parallel": "model.parallel:Parallel",
    "engines._local:LocalEngine": "engines.local.engine:LocalEngine",
    "engines._partitions:Partition": "engines.partitions:Partition",
    "engines._slurm._engine:SlurmEngine": "engines.slurm.engine:SlurmEngine",
    "engines._starter:main": "engines.spool.starter:main",
    "jobs._arguments:Placeholder": "jobs.script_arguments:Placeholder",
    "jobs._arguments:Unhashed": "jobs.script_arguments:Unhashed",
    "jobs._checkpoint_path:CheckpointPath": "jobs.selection.checkpoint_path:CheckpointPath",
    "jobs._checkpoint_pattern:CheckpointPattern": "jobs.recovery:CheckpointPattern",
    "jobs._checkpoint_results:CheckpointResults": "jobs.selection.results:CheckpointResults",
    "jobs._checkpointed:CheckpointedJob": "jobs.selection.checkpointed:CheckpointedJob",
    "jobs._gang:GangJob": "jobs.gang.job:GangJob",
    "jobs._gang:_Placeholder": "jobs.gang.job:_Placeholder",
    "jobs._gang_group:WorkerGroup": "jobs.gang.placement:WorkerGroup",
    "jobs._recoverable:RecoverableJob": "jobs.recovery:RecoverableJob",
    "jobs._recovery:Recovery": "jobs.recovery:Recovery",
    "jobs._select_best:SelectBestJob": "jobs.selection.select_best:SelectBestJob",
    "jobs._training:TrainingJob": "jobs.training.job:TrainingJob",
    "manager._manager:Manager": "manager.manager:Manager",
    "store._records:CheckpointLayout": "store.records:CheckpointLayout",
    "store._records:Policy": "store.records:Policy",
    "store._records:RecoveryRules": "store.records:RecoveryRules",
    "training._checkpoints:Checkpoints": "training.checkpoints:Checkpoints",
    "training._checkpoints:load_checkpoint": "training.checkpoints:load_checkpoint",
    "training._recover_info:RecoverInfo": "training.progress:RecoverInfo",
    "training._reports:done": "training.launch:done",
    "training._reports:log_metrics": "training.launch:log_metrics",
    "training._reports:read_metrics": "training.launch:read_metrics",
    "training._sampler:Sampler": "training.sampler:Sampler",
    "training._steps:StepInfo": "training.progress:StepInfo",
    "training._stopping:shield_worker": "training.triggers:shield_worker",
    "training._stopping:should_stop": "training.triggers:should_stop",
    "training._timer:Timer": "training.triggers:Timer",
    "training._world:World": "training.world:World",
    "training._world:init": "training.world:init",
}
_MOVED_FILES = {"cli/_launch_settings.py": "cli/launch_settings.py"}

_CURRENT = {f"sisyphus.{old}": f"sisyphus.{new}" for old, new in _MOVES.items()}
_OLD = {new: old for old, new in _CURRENT.items()}


def name_in_ids(module: str, qualname: str) -> tuple[str, str]:
    """A class or function is hashed by the name that it had when users first could."""
    name, dot, member = qualname.partition(".")
    if old := _OLD.get(f"{module}:{name}"):
        module, name = old.split(":")
    return module, name + dot + member


def current_file(path: str) -> str:
    for old, new in _MOVED_FILES.items():
        if path.endswith(f"/sisyphus/{old}"):
            return os.path.join(PACKAGE_FOLDER, new)
    return path


class _OldModules:
    """Makes them importable, because users also open job.save and checkpoints with pickle or torch alone."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        is_old = name.startswith("sisyphus.") and any(old.startswith((f"{name}:", f"{name}.")) for old in _CURRENT)
        return ModuleSpec(name, self, is_package=True) if is_old else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for old, new in _CURRENT.items():
            (old_module, old_name), (new_module, new_name) = old.split(":"), new.split(":")
            if old_module == module.__name__:
                setattr(module, old_name, getattr(importlib.import_module(new_module), new_name))


def install() -> None:
    sys.meta_path.append(_OldModules())  # last, so it is asked only for what no longer exists
