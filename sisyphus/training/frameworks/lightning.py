"""The callback for Lightning, under either of its names.

Lightning's checkpoints may have any name, place and content, and may come before a validation. So it saves its own.
"""

import contextlib
import importlib
import math
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator
from inspect import BoundArguments
from typing import Any

from sisyphus.base import filesystem
from sisyphus.base.errors import UserError
from sisyphus.checkpoints import finding, kept_copies
from sisyphus.store.records import CheckpointLayout
from sisyphus.training import launch
from sisyphus.training.frameworks import course
from sisyphus.training.overrides import Settings

_PACKAGES = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]
# These are called last, after the module's hooks and early stopping.
_BASES = [importlib.import_module(name).callbacks.Checkpoint for name in _PACKAGES or ["lightning.pytorch"]]
_HAD_ENDED, _SETTINGS = "uphill_had_ended", "uphill_settings"  # in a checkpoint
_KEPT = 2  # the one before the newest is tried if restarts keep failing


def run(fit: Callable[..., Any], call: BoundArguments) -> Any:
    trainer = call.args[0]
    if any(getattr(one, "_early_exit", False) for one in trainer.callbacks):  # a Tuner's trial
        return fit(*call.args, **call.kwargs)
    start = call.arguments["ckpt_path"] = course.checkpoint_to_restore(call.arguments.get("ckpt_path"))
    if start and start == course.own_checkpoint() and "weights_only" in call.signature.parameters:
        call.arguments["weights_only"] = False  # it may hold any object that the script has as a hyperparameter
    callback = LightningCallback()
    if not any(isinstance(one, LightningCallback) for one in trainer.callbacks):
        trainer.callbacks = [*trainer.callbacks, callback]
    try:
        return fit(*call.args, **call.kwargs)
    finally:
        trainer.callbacks = [one for one in trainer.callbacks if one is not callback]


class LightningCallback(*_BASES):  # type: ignore[misc]
    """Reports steps and metrics, and saves and exits when asked to: `Trainer(callbacks=[LightningCallback()])`."""

    __module__ = "sisyphus.training"

    def __init__(self) -> None:
        self._settings = Settings({})
        self._saved_settings: dict[str, str] = {}
        self._on_term: Any = None
        self._logged: dict[str, Any] = {}
        self._total: int | None = None
        self._step = self._saved_step = -1
        self._has_begun = self._is_stopping = self._is_settled = False

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        if not hasattr(trainer.fit_loop, "restarted_mid_epoch"):
            raise UserError("Uphill needs Lightning 2.5 or later. Earlier ones miscount when they resume in mid-epoch.")
        course.require_all_ranks(trainer.world_size, "Give it num_nodes=TrainingJob.NODES and devices=PROCS_PER_NODE.")
        if launch.job_folder() and multiprocessing.parent_process() is not None:
            raise UserError('The script\'s Trainer starts processes of its own, but the job does. Use strategy="ddp".')
        if weights := course.init_from(weights_only=True):
            _load_weights(trainer, module, weights)
        self._settings = Settings(_roles(trainer))
        self._settings.before_load()
        self._has_begun = self._is_stopping = False
        course.listen()
        self._on_term = signal.getsignal(signal.SIGTERM)

    def on_sanity_check_start(self, trainer: Any, module: Any) -> None:
        self._take_term_back()

    def _take_term_back(self) -> None:
        """Lightning's handler exchanges a message in the midst of the ranks' others, and exits without saving."""
        if signal.getsignal(signal.SIGTERM) is not self._on_term:
            signal.signal(signal.SIGTERM, self._on_term)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._take_term_back()
        total = trainer.estimated_stepping_batches
        self._total = int(total) if 0 <= total < math.inf else None
        self._step = trainer.global_step
        self._saved_step = self._step if course.own_checkpoint() else -1
        if trainer.ckpt_path:
            self._settings.after_load(self._saved_settings, not course.own_checkpoint())
        course.begin(self._step, self._total)
        self._has_begun = True

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._stop_if_settled()

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._stop_if_settled()
        course.warn_of_overrides(self._settings)
        self._logged = dict(trainer.logged_metrics)

    def _stop_if_settled(self) -> None:
        """Only here, so that all hooks and loggers have seen the last step out."""
        if self._is_stopping and self._is_settled:
            course.stop()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if trainer.global_step == self._step:  # it is accumulating gradients
            return
        self._step, self._is_settled = trainer.global_step, False
        loop = trainer.fit_loop
        is_cut_short = trainer.should_stop and loop._can_stop_early
        self._is_stopping |= course.should_stop_after(self._step, self._total, is_cut_short)
        if self._is_stopping:
            trainer.should_stop = False
        if trainer.log_every_n_steps and self._step % trainer.log_every_n_steps == 0:
            self._log(trainer)
        if not self._ends_epoch(trainer) and not loop.epoch_loop._should_check_val_fx(loop._data_fetcher):
            self._settle(trainer)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._log(trainer)
            if not self._ends_epoch(trainer):
                self._settle(trainer)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._log(trainer)
        self._settle(trainer)

    def _ends_epoch(self, trainer: Any) -> bool:
        return bool(trainer.is_last_batch or trainer.global_step == trainer.max_steps)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._save(trainer)

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        if not self._has_begun:  # it had no step left to do
            course.begin(trainer.global_step, trainer.global_step)
        course.end()

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint |= {_HAD_ENDED: trainer.should_stop, _SETTINGS: self._settings.in_effect}

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        self._saved_settings = checkpoint.get(_SETTINGS, {})
        if trainer.state.fn == "fit" and course.own_checkpoint():
            trainer.should_stop = checkpoint.get(_HAD_ENDED, False)

    def _log(self, trainer: Any) -> None:
        """Lightning keeps each name's latest value. One that is from an earlier step is still the same object."""
        before, self._logged = self._logged, dict(trainer.logged_metrics)
        course.log(
            trainer.global_step, {name: new for name, new in self._logged.items() if new is not before.get(name)}
        )

    def _settle(self, trainer: Any) -> None:
        """All that belongs to the latest step has happened."""
        self._is_settled = True
        theirs = max((getattr(one, "_last_global_step_saved", 0) for one in trainer.checkpoint_callbacks), default=0)
        if self._is_stopping or (course.pattern() is None and theirs > max(self._saved_step, 0)):
            self._save(trainer)

    def _save(self, trainer: Any) -> None:
        step, job_folder = trainer.global_step, launch.job_folder()
        if step == self._saved_step or not course.is_first():
            return
        self._saved_step, layout = step, CheckpointLayout(course.pattern())
        folder = finding.root_of(job_folder, layout) if job_folder else trainer.default_root_dir
        if trainer.strategy.broadcast(any(found == step for found, _ in finding.candidates(folder, layout))):
            return
        name = (layout.pattern or "step-{step}").replace("*", str(trainer.current_epoch)).format(step=step)
        draft = f"{folder}/.saving"
        with launch.saving(), _blocking(trainer.strategy):
            if trainer.is_global_zero:
                filesystem.remove_tree(draft)
            trainer.strategy.barrier()
            trainer.save_checkpoint(draft, weights_only=False)
            if trainer.is_global_zero:
                os.makedirs(os.path.dirname(f"{folder}/{name}"), exist_ok=True)
                os.rename(draft, f"{folder}/{name}")
                keeps_all = any(getattr(one, "save_top_k", None) == -1 for one in trainer.checkpoint_callbacks)
                if job_folder and layout.pattern is None and not keeps_all:
                    _prune(job_folder, folder)


def _roles(trainer: Any) -> dict[str, Any]:
    kinds = {"optimizer": trainer.optimizers, "scheduler": [one.scheduler for one in trainer.lr_scheduler_configs]}
    return {f"{kind}{number or ''}": one for kind, found in kinds.items() for number, one in enumerate(found)}


def _load_weights(trainer: Any, module: Any, checkpoint: str) -> None:
    if os.path.isdir(checkpoint):
        raise UserError(f"init_roles needs a Lightning checkpoint that is one file, but {checkpoint} is a folder.")
    state = trainer.strategy.checkpoint_io.load_checkpoint(checkpoint)["state_dict"]
    module.load_state_dict(state, strict=module.strict_loading)


@contextlib.contextmanager
def _blocking(strategy: Any) -> Iterator[None]:
    own = strategy.checkpoint_io
    if type(own).__name__ == "AsyncCheckpointIO":
        strategy.checkpoint_io = own.checkpoint_io
    try:
        yield
    finally:
        strategy.checkpoint_io = own


def _prune(job_folder: str, folder: str) -> None:
    old = dict(finding.candidates(folder, CheckpointLayout())[_KEPT:])
    for step in old.keys() - kept_copies.pinned(job_folder, old):
        with filesystem.draft_beside(old[step]) as draft:  # never half a checkpoint
            os.rename(old[step], draft)
