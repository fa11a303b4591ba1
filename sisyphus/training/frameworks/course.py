"""The course of a framework's training in this process: where it starts, what it reports, and when it stops.

Only a script's first training has checkpoints. The steps of later ones are counted on from there.
"""

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from sisyphus import runtime
from sisyphus.base.errors import UserError
from sisyphus.store import gang_files, metrics_file, training_notes
from sisyphus.training import launch

if TYPE_CHECKING:  # this module is imported before the script, and torch must not be
    from sisyphus.training.overrides import Settings


@dataclasses.dataclass
class _State:
    ended: int = 0  # trainings
    is_training: bool = False
    has_stopped: bool = False
    step: int = 0  # the job's
    offset: int = 0  # from the framework's step to the job's


_state = _State()


def is_first() -> bool:
    return not _state.ended


def own_checkpoint() -> str | None:
    return (is_first() and os.environ.get("UPHILL_LAST_CHECKPOINT")) or None


def init_from(*, weights_only: bool) -> str | None:
    """If this training starts from it, and in that way."""
    applies = is_first() and not own_checkpoint() and weights_only == ("UPHILL_INIT_ROLES" in os.environ)
    return os.environ.get("UPHILL_INIT_FROM") if applies else None


def checkpoint_to_restore(scripts_choice: Any) -> Any:
    if init_from(weights_only=True):
        return None
    if scripts_choice and "UPHILL_HAS_RESUME_ARGS" in os.environ:
        return scripts_choice
    return own_checkpoint() or init_from(weights_only=False) or scripts_choice


def pattern() -> str | None:
    return os.environ.get("UPHILL_CHECKPOINT_PATTERN")


def warn(text: str) -> None:
    if launch.place().rank == 0:
        launch.log.warning("%s", text)
        if folder := launch.job_folder():
            with contextlib.suppress(OSError):
                training_notes.add_warning(folder, text)


def warn_of_overrides(settings: "Settings") -> None:
    if complaint := settings.complaint():
        warn(complaint.replace("set them after load(), or ", ""))  # here it is not the script that loads


def require_all_ranks(world_size: int, remedy: str) -> None:
    """Or each would train a model of its own, into the same files."""
    if launch.job_folder() and world_size != (ranks := launch.place().world_size):
        raise UserError(f"The job has started {ranks} ranks, but the script's Trainer uses {world_size}. {remedy}")


def listen() -> None:
    """For the signals. A script that saves nothing had better die of them."""
    from sisyphus.training import triggers

    if _saves():
        triggers.take_note_of(*triggers.SIGNALS)
        _shield_workers()


def _saves() -> bool:
    return launch.flag("UPHILL_SAVE_RECOVER_STATE")


@functools.cache
def _shield_workers() -> None:
    """Of every DataLoader, since both frameworks make their own copies."""
    import multiprocessing

    from torch.utils.data import DataLoader

    original = DataLoader.__iter__

    def iterate(loader: Any) -> Any:
        method = (loader.multiprocessing_context or multiprocessing).get_start_method
        own = loader.worker_init_fn
        if loader.num_workers and method() == "fork":  # a new Python might not find Uphill
            loader.worker_init_fn = functools.partial(_start_worker, own)
        try:
            return original(loader)
        finally:
            loader.worker_init_fn = own

    DataLoader.__iter__ = iterate  # type: ignore[method-assign]


def _start_worker(own: Callable[[int], None] | None, worker_id: int) -> None:
    from sisyphus.training import triggers

    triggers.shield_worker()
    if own is not None:
        own(worker_id)


def begin(step: int, total: int | None) -> None:
    if (start := init_from(weights_only=False)) and total is not None and step >= total:
        raise UserError(
            f"init_from is at step {step} ({start}), and this training ends at step {total}, so nothing would be "
            'trained. Give it more steps, or init_roles=["model"] to count from 0.'
        )
    if not is_first():
        _state.offset = _state.step - step
        warn(
            "The script trains more than once. Only its first training is saved and resumed, and last_checkpoint is "
            "the end of that one. Make a TrainingJob of each, and join them with init_from."
        )
    elif (folder := launch.job_folder()) and launch.place().rank == 0:
        metrics_file.rewind(metrics_file.file_of(folder), step)
    _state.is_training, _state.step = True, step + _state.offset


def should_stop_after(step: int, total: int | None, is_cut_short: bool) -> bool:
    """Reports the step, and asks all ranks. `is_cut_short` says that the script has made it the last."""
    from sisyphus.training import triggers

    _state.step = step + _state.offset
    last = step if is_cut_short else total
    runtime.report_progress(_state.step, None if last is None or last < step else last + _state.offset)
    if not is_first():
        runtime.note_step(0, None)  # it cannot pause
    # A script may also cut it short in answer to a signal, and then it is not complete.
    return step != total and _saves() and triggers.should_stop()


def log(step: int, values: Mapping[str, Any]) -> None:
    """After the training, as with another data set or the best model, no value replaces one of its last step."""
    folder, numbers = launch.job_folder(), {}
    if folder is None or launch.place().rank != 0 or not (_state.is_training or _state.ended):
        return
    step += _state.offset
    for name, value in values.items():
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # what is not one number
            numbers[name] = float(value)
    if not _state.is_training:
        logged = metrics_file.latest(metrics_file.file_of(folder))
        numbers = {name: value for name, value in numbers.items() if name not in logged or logged[name].step < step}
    if numbers:
        launch.log_metrics(step, **numbers)


def stop() -> NoReturn:
    """On all ranks. The rest of the script must not run, for it would take the model for finished."""
    from sisyphus.training import agreement

    _state.has_stopped = True
    launch.before_done.append(sys.exit)  # in case the script catches this exit
    runtime.raise_flag(gang_files.ALERTED)
    agreement.on_any_rank(True)  # each has saved its part
    if launch.place().rank == 0:
        launch.log.warning("Stopping after step %d.", _state.step)
    sys.exit(0)


def end() -> None:
    _state.ended, _state.is_training = _state.ended + 1, False


def conclude(framework: str) -> None:
    """The script has ended without an error."""
    if _state.has_stopped or _state.is_training:
        return
    if _state.ended:
        launch.done()
    else:
        warn(
            f'framework="{framework}" had no effect: the script did not train with its Trainer in the rank\'s own '
            "process. So it had no metrics, and could not resume. Correct or drop the argument."
        )
