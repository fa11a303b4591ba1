"""The callback for Hugging Face Trainer."""

import contextlib
import fnmatch
import os
from collections.abc import Callable
from inspect import BoundArguments
from typing import Any

import transformers
from transformers.trainer_utils import get_last_checkpoint

from sisyphus.base.errors import UserError, UserTypeError
from sisyphus.checkpoints import finding
from sisyphus.store.records import CheckpointLayout
from sisyphus.training import launch
from sisyphus.training.frameworks import course
from sisyphus.training.overrides import Settings

_NAME = "checkpoint-{step}"
_SETTINGS = "UphillSettings"  # among the callbacks' states in trainer_state.json


def run(train: Callable[..., Any], call: BoundArguments) -> Any:
    trainer = call.args[0]
    if call.arguments.get("trial") is not None:  # of a search, which has its own folders
        return train(*call.args, **call.kwargs)
    if not any(isinstance(one, HfCallback) for one in trainer.callback_handler.callbacks):
        trainer.add_callback(HfCallback(trainer))
    start = course.checkpoint_to_restore(call.arguments.get("resume_from_checkpoint"))
    if start is True:  # while output_dir is still the script's
        start = get_last_checkpoint(trainer.args.output_dir) or True
    elif start and start == course.init_from(weights_only=False) and not os.path.isfile(f"{start}/trainer_state.json"):
        raise UserError(
            f"init_from is {start}, which is no checkpoint of a Trainer. "
            'Give one, as in old.last_checkpoint, or add init_roles=["model"] to load only the weights.'
        )
    call.arguments["resume_from_checkpoint"] = start
    return train(*call.args, **call.kwargs)


class HfCallback(transformers.TrainerCallback):  # type: ignore[misc]
    """Reports steps and metrics, and saves and exits when asked to: `trainer.add_callback(HfCallback(trainer))`."""

    __module__ = "sisyphus.training"

    def __init__(self, trainer: Any) -> None:
        if not isinstance(trainer, transformers.Trainer):
            raise UserTypeError(f"HfCallback got {trainer!r:.80}. Write trainer.add_callback(HfCallback(trainer)).")
        if not hasattr(trainer, "get_batch_samples"):
            raise UserError(f"Uphill needs transformers 4.46 or later, but this is {transformers.__version__}.")
        self._trainer = trainer
        self._settings = Settings({})
        self._until_the_end = contextlib.ExitStack()
        self._is_training = self._is_stopping = self._had_ended = self._owes_save = False
        self._saved_step = -1
        for one in list(trainer.callback_handler.callbacks):
            if type(one).__name__ == "JITCheckpointCallback":  # it returns from train() with an unfinished model
                trainer.remove_callback(one)
        # No event comes between making the optimizer and restoring it, or just before a save.
        create_scheduler, save_checkpoint = trainer.create_scheduler, trainer._save_checkpoint

        def create_and_note(*args: Any, **kwargs: Any) -> Any:
            scheduler = create_scheduler(*args, **kwargs)
            self._settings = Settings({"optimizer": trainer.optimizer, "scheduler": scheduler})
            self._settings.before_load()
            return scheduler

        def save(*args: Any, **kwargs: Any) -> None:
            with launch.saving():
                save_checkpoint(*args, **kwargs)

        trainer.create_scheduler, trainer._save_checkpoint = create_and_note, save

    def _set(self, owner: Any, name: str, value: Any) -> None:
        self._until_the_end.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        course.require_all_ranks(args.world_size, "On CPUs, give it --use_cpu and --ddp_backend gloo.")
        if folder := launch.job_folder():
            self._set(args, "output_dir", _checkpoint_folder(args, folder))
        if args.save_total_limit == 1 and args.metric_for_best_model:
            self._set(args, "save_total_limit", 2)  # or the last checkpoint would make way for the best
        if weights := course.init_from(weights_only=True):
            self._load_weights(weights)
        if state.global_step:
            self._settings.after_load(state.stateful_callbacks.get(_SETTINGS, {}), not course.own_checkpoint())
        self._had_ended, self._saved_step = False, -1
        if course.own_checkpoint():
            self._resume(args, state)
        course.begin(state.global_step, state.max_steps)
        course.listen()
        self._is_training = True

    def _load_weights(self, checkpoint: str) -> None:
        trainer = self._trainer
        if trainer.is_deepspeed_enabled:
            raise UserError("init_roles does not work with DeepSpeed. Give the checkpoint to from_pretrained instead.")
        trainer._load_from_checkpoint(checkpoint, trainer.model_wrapped if trainer.is_fsdp_enabled else None)

    def _resume(self, args: Any, state: Any) -> None:
        self._saved_step = state.global_step
        self._set(args, "eval_on_start", False)
        was_told_to_end = state.stateful_callbacks.get("TrainerControl", {}).get("args", {}).get("should_training_stop")
        self._had_ended = state.global_step >= state.max_steps or bool(was_told_to_end)
        if self._had_ended:  # Trainer asks whether to stop only after a step
            self._set(self._trainer, "get_batch_samples", lambda *_: ([], None))

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._stop_if_asked()
        control.should_training_stop |= self._had_ended

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._stop_if_asked()
        course.warn_of_overrides(self._settings)
        state.stateful_callbacks[_SETTINGS] = self._settings.in_effect

    def _stop_if_asked(self) -> None:
        """Only here, so that all callbacks have seen the last step out."""
        if self._is_stopping:
            course.stop()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_stopping = course.should_stop_after(state.global_step, state.max_steps, control.should_training_stop)
        if self._is_stopping:
            control.should_training_stop = False
        if not (control.should_training_stop or control.should_epoch_stop or float(state.epoch).is_integer()):
            self._save_if_last(args, state, control)
        elif args.eval_strategy == "epoch":  # it is still to come, and a restart from before it would skip it
            self._owes_save, control.should_save = control.should_save, False

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save |= self._owes_save
        self._owes_save = False
        self._save_if_last(args, state, control)
        if self._had_ended:
            control.should_log = control.should_evaluate = control.should_save = False

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._is_training and control.should_training_stop:  # early stopping
            self._save_if_last(args, state, control)

    def _save_if_last(self, args: Any, state: Any, control: Any) -> None:
        is_last = self._is_stopping or control.should_training_stop
        if is_last and state.global_step != self._saved_step and course.is_first():
            control.should_save = True
            if args.save_strategy == "best":  # which would overrule this after an evaluation
                self._set(args, "save_strategy", type(args.save_strategy)("steps"))

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saved_step = state.global_step

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if not (self._had_ended and self._is_training):  # that would be the summary of no steps
            course.log(state.global_step, logs)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_training = self._is_stopping = False
        self._until_the_end.close()
        course.end()


def _checkpoint_folder(args: Any, job_folder: str) -> str:
    """Where the job looks for the first training's, and where it does not look for later ones."""
    pattern = course.pattern()
    if pattern is None:
        raise UserError('HfCallback saves checkpoints that this job would not find. Give the job framework="hf".')
    if args.save_only_model and course.is_first():
        raise UserError("The script sets save_only_model, and such a checkpoint cannot be resumed. Switch it off.")
    out_dir = finding.root_of(job_folder, CheckpointLayout(pattern))
    own = os.path.relpath(os.path.realpath(args.output_dir), os.path.realpath(out_dir))
    is_outside = own.split(os.sep)[0] == os.pardir
    is_found = not is_outside and fnmatch.fnmatchcase(os.path.normpath(f"{own}/checkpoint-1"), pattern.format(step=1))
    if not course.is_first():
        return f"{out_dir}/later-training" if is_found else str(args.output_dir)
    if not is_found and pattern != _NAME:
        raise UserError(
            f"Trainer saves {_NAME} in {os.path.abspath(args.output_dir)}, but the job looks for {pattern} in "
            f"{out_dir}. Drop checkpoints=, or correct it."
        )
    is_launched = not os.getcwd().startswith(os.path.realpath(job_folder))  # by `sis launch`, in the user's folder
    if is_outside and not is_launched:
        course.warn(
            f"The script's output_dir is {os.path.abspath(args.output_dir)}. Its checkpoints go to out_dir instead, "
            "but what it saves itself is not among the job's outputs. Give it TrainingJob.OUT_DIR as its output_dir."
        )
    return str(args.output_dir) if is_found else out_dir
