"""Saves all that a training needs to go on as if it had never stopped, and finds it again."""

import functools
import os
import signal
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import xxhash  # noqa: F401  # an environment without it should fail now, and not at its first save

from sisyphus.base import filesystem
from sisyphus.base.errors import UserError, UserTypeError
from sisyphus.checkpoints import finding, writing
from sisyphus.checkpoints.finding import Checkpoint
from sisyphus.checkpoints.kept_copies import KeptCheckpoints
from sisyphus.model import task_context
from sisyphus.store import metrics_file
from sisyphus.store.records import CheckpointLayout
from sisyphus.training import agreement, last_step, launch, role_files, saving_thread, soundness, triggers
from sisyphus.training.changes import Fingerprint, Fingerprints
from sisyphus.training.launch import log
from sisyphus.training.overrides import Settings
from sisyphus.training.progress import (
    RecoverInfo,
    StepInfo,
    as_step,
    flaw_of,
    saved_settings,
    step_after,
    whole_number,
    with_settings,
)
from sisyphus.training.sampler import Sampler, position_of, restore_position, skipped_by
from sisyphus.training.snapshot import Copies, Snapshot
from sisyphus.training.triggers import Timer, restore_timer, timer_state
from sisyphus.training.world import current_world

_EVERY = "uphill.every"  # among the timers
_LAYOUT = CheckpointLayout()


class _Moment(NamedTuple):
    """This rank right after a step, apart from its roles."""

    step: StepInfo
    random_state: dict[str, Any]
    timers: dict[str, dict[str, Any]]
    data_position: dict[str, Any] | None
    fingerprint: Fingerprint


class Checkpoints:
    """One folder per step, with one folder per role. All ranks make the same calls.

    `every` says when `after_step` saves, and `keep` how many stay; None keeps all. With `background`, a save
    only copies the state, and a thread writes it.
    """

    def __init__(
        self,
        roles: Mapping[str, Any],
        *,
        every: Timer | None = None,
        keep: int | None = 2,
        sampler: Sampler | None = None,
        timers: Mapping[str, Timer] | None = None,
        folder: "str | os.PathLike[str] | None" = None,
        background: bool = False,
    ) -> None:
        if not isinstance(roles, Mapping):
            raise UserTypeError('Checkpoints needs its roles by name, as in {"model": model, "optimizer": optimizer}.')
        for name, role in roles.items():
            role_files.check(name, role)
        self._timers = dict(timers or {}) | ({} if every is None else {_EVERY: every})
        for timer in self._timers.values():
            if not isinstance(timer, Timer):
                raise UserTypeError(f"Checkpoints got {timer!r} as a timer. Give a Timer, as in Timer(steps=1000).")
        self._keep = None if keep is None else whole_number("Checkpoints' keep", keep, least=1)
        if not isinstance(background, bool):
            raise UserTypeError(f"Checkpoints got {background!r} as background. Give True or False.")
        self._is_background = background
        self._copies: dict[str, Copies] = {}
        self._sampler = sampler
        self._folder = os.path.abspath(folder or os.environ.get("UPHILL_CHECKPOINT_DIR") or "checkpoints")
        world = current_world()
        self._device = world.device
        self._generators = {name: role for name, role in roles.items() if isinstance(role, torch.Generator)}
        # Stages hold different things under the same names.
        stage = f"-stage{world.mesh.get_local_rank('pipe')}" if world.mesh.size(0) > 1 else ""
        self._stage = stage
        self._roles = {name + stage: role for name, role in roles.items() if name not in self._generators}
        self._all_roles = sorted(set().union(*agreement.gathered(list(self._roles))))
        if background:
            agreement.background_group()  # now, so that the first save does not pay for it
        self._saved_step: int | None = None
        self._resumed_step = -1
        self._rank, self._ranks = agreement.rank(), agreement.size()  # the script may leave the group before its end
        self._settings = Settings(self._roles if self._rank == 0 else {})
        self._fingerprints = Fingerprints(self._roles)
        self._last: _Moment | None = None  # of a last step that was saved unasked
        triggers.take_note_of(*triggers.SIGNALS)  # until now there was nothing to save

    def load(self) -> RecoverInfo:
        """Restores the newest sound checkpoint, else the job's `init_from`, if any. Call it just before the loop."""
        self.wait()
        last_step.forget(self._folder)
        own = self._newest_sound()
        path = own or os.environ.get("UPHILL_INIT_FROM")
        if not path:
            return agreement.by_first_rank(lambda: _begin_at(None))
        if own is None and (names := os.environ.get("UPHILL_INIT_ROLES")):
            return self._load_only(path, names.split(","))
        if own is None:
            soundness.require_sound(path, self._all_roles)
        info = agreement.by_first_rank(lambda: _begin_at(path))
        self._load_roles(path, info, self._all_roles)
        for name in self._timers.keys() & info.timers.keys():
            restore_timer(self._timers[name], info.timers[name])
        if self._sampler is not None and not restore_position(self._sampler, info):
            log.warning("The data or its seed is not that of %s, so a new epoch begins.", path)
        if agreement.rank() < len(info.random_states):  # a rank that is new keeps its own seed
            role_files.restore_random_state(info.random_states[agreement.rank()], self._device, self._generators)
        if os.path.dirname(path) == self._folder:
            self._saved_step = self._resumed_step = info.next_step.global_step - 1
        return info

    def _load_only(self, path: str, names: list[str]) -> RecoverInfo:
        """All else starts afresh."""
        everyones = agreement.gathered([*self._generators, *(name.removesuffix(self._stage) for name in self._roles)])
        known = sorted(set().union(*everyones))
        if unknown := [name for name in names if name not in known]:
            raise UserError(
                f"init_roles names {', '.join(unknown)}, but the script's Checkpoints has only {', '.join(known)}. "
                "Use those names."
            )
        wanted = [name for name in self._all_roles if name.partition("-")[0] in names]
        soundness.require_sound(path, wanted)
        info = agreement.by_first_rank(lambda: RecoverInfo.read(path))
        self._load_roles(path, info, wanted)
        if self._rank < len(info.random_states):
            generators = {name: one for name, one in self._generators.items() if name in names}
            role_files.restore_generators(info.random_states[self._rank], generators)
        log.info("Loaded %s from %s.", ", ".join(names), path)
        return agreement.by_first_rank(lambda: _begin_at(None))

    def _load_roles(self, path: str, info: RecoverInfo, names: list[str]) -> None:
        soundness.require_roles(path, info, names)
        self._settings.before_load()
        for name in names:
            role_files.load(f"{path}/{name}", self._roles.get(name))
        self._settings.after_load(
            saved_settings(path) if self._rank == 0 else {}, is_foreign=os.path.dirname(path) != self._folder
        )

    def save(self, step: StepInfo | int, *, permanent: bool = False) -> str:
        """Saves the state after `step`, unless that is done, and returns its folder. Pruning spares a permanent one.

        In the background, the folder is whole only after `wait`.
        """
        step = as_step(step)
        path = finding.step_path(self._folder, step.global_step)
        self._tell_of_overrides()
        last, self._last = self._last, None
        if last is not None and agreement.on_any_rank(self._fingerprints.has_changed_since(last.fingerprint))[0]:
            self._saved_step = None  # the script wants what it has made of the last step since
        if step.global_step != self._saved_step:
            with launch.saving():
                self.wait()
                self._save(self._moment(step), permanent, self._is_background)
            self._saved_step = step.global_step
            last_step.forget(self._folder)
        elif permanent:
            self.wait()
            agreement.by_first_rank(lambda: writing.make_permanent(path))
        return path

    def wait(self) -> None:
        """Returns when no save is under way in the background, and raises its error if it failed."""
        saving_thread.wait()

    def after_step(self, step: StepInfo | int) -> None:
        """The last call of each step. Saves when it is time or the last; if the job is to stop, saves and exits."""
        step = as_step(step)
        if step.global_step <= self._resumed_step:
            raise UserError(
                f"The loop is at step {step.global_step}, but load() restored the state after step "
                f"{self._resumed_step}. Give Checkpoints the loop's sampler, or start from load().next_step."
            )
        self._tell_of_overrides()
        found = triggers.after_step(self._timers.get(_EVERY), step, saving_thread.has_failed())
        if found.has_failed:
            self.wait()
        if launch.flag("UPHILL_SAVE_RECOVER_STATE"):
            if found.is_due or found.is_stopping:
                self.save(step)
            elif step.global_step != self._saved_step:
                self._mind_the_end(step, found.is_last)
        if found.is_stopping:
            self.wait()
            log.info("Stopping after step %d, as requested.", step.global_step)
            # Our supervisor knows that this is no completion. Any other caller must learn it from the status.
            raise SystemExit(128 + signal.SIGTERM if task_context.current() is None else 0)

    def _tell_of_overrides(self) -> None:
        if complaint := self._settings.complaint():
            launch.warn(complaint)

    def _mind_the_end(self, step: StepInfo, is_last: bool) -> None:
        """Any step may turn out to have been the last."""
        if is_last:
            self.save(step)
            self._last = self._moment(step)
        elif self._rank == 0:
            last_step.note(self._folder, step.global_step, functools.partial(self._save_alone, self._moment(step)))

    def _save_alone(self, moment: _Moment) -> str | None:
        """After the loop, where the other ranks may be anywhere. Returns why it cannot."""
        is_whole = not self._stage and all(map(role_files.is_whole_on_one_rank, self._roles.values()))
        if self._ranks > 1 and not is_whole:
            return "that needs all ranks"
        if self._fingerprints.has_changed_since(moment.fingerprint):
            return "the script has changed its state since"
        with launch.saving():
            self.wait()
            with agreement.alone():
                self._save(moment, permanent=False, in_background=False)
        self._saved_step = moment.step.global_step
        return None

    def _moment(self, step: StepInfo) -> _Moment:
        return _Moment(
            step,
            role_files.random_state(self._device, self._generators),
            {name: timer_state(timer) for name, timer in self._timers.items()},
            None if self._sampler is None else position_of(self._sampler),
            self._fingerprints.take(),
        )

    def _save(self, moment: _Moment, permanent: bool, in_background: bool) -> None:
        """All that depends on the live state is read here, and nothing in `_write`."""
        step = moment.step
        numbers, random_states = zip(*agreement.gathered((step.global_step, moment.random_state)), strict=True)
        if len(set(numbers)) > 1:
            raise UserError(f"The ranks are saving different steps: {numbers}. All must call save() at the same one.")
        info = RecoverInfo(
            last_step=step,
            next_step=step_after(step),
            timers=moment.timers,
            data_position=moment.data_position,
            skipped_samples=() if self._sampler is None else skipped_by(self._sampler),
            random_states=random_states,
            roles=self._all_roles,
        )
        snapshots = {name: role_files.snapshot_of(self._roles.get(name)) for name in self._all_roles}
        write = functools.partial(
            self._write, step, snapshots, with_settings(info, self._settings.in_effect), permanent
        )
        if in_background:
            self._copy(snapshots)
            saving_thread.start(write, on_failure=self._forget_saved_step)
        else:
            write()

    def _copy(self, snapshots: Mapping[str, Snapshot]) -> None:
        outlines = agreement.gathered({name: snapshot.outline() for name, snapshot in snapshots.items()})
        own, lower = outlines[agreement.rank()], outlines[: agreement.rank()]
        for name, snapshot in snapshots.items():
            if any(theirs[name] == own[name] for theirs in lower):
                snapshot.leave_to_a_lower_rank()
            self._copies[name] = snapshot.copy(spare=self._copies.get(name, {}))

    def _forget_saved_step(self) -> None:
        self._saved_step = None

    def _write(self, step: StepInfo, snapshots: Mapping[str, Snapshot], info: dict[str, Any], permanent: bool) -> None:
        path = agreement.by_first_rank(lambda: writing.begin(self._folder, step.global_step, self._all_roles))
        filesystem.refresh(self._folder)  # this host may remember an earlier folder of that name
        sizes: dict[str, int] = {}
        checksums: dict[str, list[str]] = {}
        for name, snapshot in snapshots.items():
            saved = role_files.save(f"{path}/{name}", snapshot)
            sizes |= {f"{name}/{file}": size for file, size in saved.sizes.items()}
            checksums |= {f"{name}/{file}": values for file, values in saved.checksums.items()}
        everyones = {file: values for ones in agreement.gathered(checksums) for file, values in ones.items()}
        written = role_files.Saved(sizes, {file: everyones[file] for file in sizes})
        agreement.by_first_rank(lambda: self._finish(step, path, info, written, permanent))

    def _finish(
        self, step: StepInfo, path: str, info: dict[str, Any], written: role_files.Saved, permanent: bool
    ) -> None:
        if permanent:
            writing.make_permanent(path)
        writing.finish(path, info, written.sizes, written.checksums)
        log.info("Saved %s.", path)
        if self._keep is not None:
            try:
                writing.prune(self._folder, step.global_step, self._keep)
            except OSError as error:  # as when NFS holds on to a file that someone is reading
                log.warning("An old checkpoint could not be deleted: %s", error)

    def _newest_sound(self) -> str | None:
        """Damaged ones move aside only once there is a sound one, or the next restart would start over."""
        skipped: list[Checkpoint] = []
        for step, path in agreement.by_first_rank(self._candidates):
            flaw = agreement.by_first_rank(functools.partial(flaw_of, path))
            flaw = flaw or soundness.damage(path, self._all_roles)
            if not flaw:
                agreement.by_first_rank(lambda: self._set_damaged_aside(skipped))
                return path
            skipped.append(Checkpoint(step, path, flaw))
            if agreement.rank() == 0:
                log.warning("Skipping %s: %s.", path, flaw)
        agreement.by_first_rank(lambda: finding.refuse_to_start_over(skipped))
        return None

    def _candidates(self) -> list[tuple[int, str]]:
        found = finding.candidates(self._folder, _LAYOUT)
        if found and not launch.flag("UPHILL_RESUME"):  # or one of them would outrank ours at the next restart
            aside = finding.move_aside(self._folder, [path for _, path in found])
            log.warning("Moved %d old checkpoints to %s.", len(found), aside)
            return []
        return found

    def _set_damaged_aside(self, skipped: list[Checkpoint]) -> None:
        damaged = {one.step: one.path for one in skipped if finding.was_finished(one.path)}
        if not damaged:
            return
        if (job_folder := finding.job_folder_of(self._folder)) is not None:
            aside = KeptCheckpoints(job_folder, _LAYOUT).withdraw(list(damaged.items()))
        else:
            aside = finding.move_aside(self._folder, damaged.values())
        log.warning("Moved the damaged %s to %s.", ", ".join(map(os.path.basename, damaged.values())), aside)


def load_checkpoint(checkpoint: "str | os.PathLike[str]", /, **roles: Any) -> RecoverInfo:
    """Fills just these roles, as for an evaluation. One process may load what many have saved."""
    saving_thread.wait()  # it may be this one
    path, info = os.fspath(checkpoint), RecoverInfo.read(checkpoint)
    soundness.require_roles(path, info, list(roles))
    soundness.require_sound(path, list(roles))
    for name, role in roles.items():
        role_files.load(f"{path}/{name}", role)
    return info


def _begin_at(path: str | None) -> RecoverInfo:
    info = RecoverInfo() if path is None else RecoverInfo.read(path)
    log.info("Starting afresh." if path is None else f"Continuing from {path}.")
    if (job_folder := launch.job_folder()) is not None:
        metrics_file.rewind(metrics_file.file_of(job_folder), info.next_step.global_step - 1)
    return info
