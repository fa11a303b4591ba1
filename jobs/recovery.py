"""How a library job recovers: what the user asks for, and the base class that does it."""

import contextlib
import dataclasses
import logging
import os
import re
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sisyphus import global_constants as names
from sisyphus.backend import containers
from sisyphus.base.errors import BadValue, UserError
from sisyphus.base.versioned_json import build
from sisyphus.checkpoints import finding, world_sizes
from sisyphus.jobs.script_arguments import plain_number
from sisyphus.jobs.selection.checkpointed import CheckpointedJob
from sisyphus.model import task_context
from sisyphus.model.task_context import TaskContext
from sisyphus.store import archive, metrics_file
from sisyphus.store.gang_files import GenerationFiles
from sisyphus.store.job_folder import folder_of
from sisyphus.store.records import CheckpointLayout, Policy, RecoveryRules, Rqmt
from sisyphus.task import Task, with_policy

if TYPE_CHECKING:
    from sisyphus.worker.processes import ProcessSpec

_MODES = ("auto", "fault", "resume", "disabled")
_RESUME_FROM = "uphill: resume from"
_DIAGNOSTICS = {
    "TORCH_DISTRIBUTED_DEBUG": "DETAIL",
    "TORCH_CPP_LOG_LEVEL": "INFO",
    "TORCH_NCCL_DESYNC_DEBUG": "1",
    "NCCL_DEBUG": "INFO",
    "PYTHONFAULTHANDLER": "1",
}


class CheckpointPattern:
    """Files or folders below `out_dir`, such as "checkpoint-{step}" or "epoch=*-step={step}.ckpt".

    `complete` names what a folder holds once it is whole; a name with `{rank}` must be there for every rank.
    """

    __module__ = "sisyphus.jobs"

    def __init__(self, pattern: str, complete: str | Sequence[str] = ()) -> None:
        wanted = complete if isinstance(complete, list | tuple) else [complete]
        self.pattern = _checked("pattern", pattern, "step", "checkpoint-{step}")
        self.complete = tuple(_checked("complete", name, "rank", "rng_state_{rank}.pth") for name in wanted)
        if finding.fields(self.pattern) != ["step"]:
            raise BadValue(
                f"CheckpointPattern got pattern={pattern!r}, which must hold {{step}} exactly once to tell the newest. "
                'Write it as in "checkpoint-{step}", with * for any other part that varies.'
            )

    def __repr__(self) -> str:
        return f"CheckpointPattern({self.pattern!r}, complete={self.complete!r})"


def _checked(argument: str, text: Any, field: str, example: str) -> str:
    def refusal(cause: str) -> BadValue:
        return BadValue(f'CheckpointPattern got {argument}={text!r}, which {cause}. Write it as in "{example}".')

    if not isinstance(text, str):
        raise refusal("is not a string")
    parts = [part for part in text.split("/") if part not in ("", ".")]
    if not parts:
        raise refusal("names nothing")
    if text.startswith("/") or ".." in parts:
        raise refusal(f"must be a relative path inside {'out_dir' if field == 'step' else 'the checkpoint'}")
    try:
        others = [name for name in finding.fields(text) if name != field]
        if not others:
            text.format(**{field: 0})
    except (ValueError, LookupError) as error:
        raise refusal(f"has unusable braces ({error})") from None
    if others:
        raise refusal(f"holds {{{others[0]}}}, but only {{{field}}} is known; * stands for any other part that varies")
    return "/".join(parts)


class _Default(int):
    """A number that the user has not given."""


@dataclasses.dataclass(frozen=True)
class Recovery:
    """docs/reference/recovery.md has the details. Times are in seconds."""

    __module__ = "sisyphus.jobs"

    mode: str = "auto"
    retries: int = 3
    after: float = _Default(10)
    hang_timeout: float | None = None
    _: dataclasses.KW_ONLY
    startup_timeout: float | None = None
    warning: float = 60
    grace: float = 60
    node_faults: Sequence[str] = ()
    avoid_for: float = 3600
    standby: bool = False

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, plain_number(getattr(self, field.name)))
        if self.mode not in _MODES:
            raise BadValue(f"Recovery has no mode {self.mode!r}. Choose from: {', '.join(_MODES)}.")
        if type(self.retries) is not int or self.retries < 0:
            raise BadValue(f"Recovery got retries={self.retries!r}. Give a whole number from 0 up.")
        for name in ("after", "warning", "grace", "avoid_for"):
            if not _is_duration(getattr(self, name)):
                raise BadValue(f"Recovery got {name}={getattr(self, name)!r}. Give a number of seconds from 0 up.")
        for name in ("hang_timeout", "startup_timeout"):
            if (value := getattr(self, name)) is not None and not (_is_duration(value) and value > 0):
                raise BadValue(f"Recovery got {name}={value!r}. Give a number of seconds above 0, or None.")
        if self.startup_timeout is not None and self.hang_timeout is None:
            raise BadValue("Recovery got startup_timeout, which only the watchdog uses. Set hang_timeout too.")
        if not isinstance(self.standby, bool):
            raise BadValue(f"Recovery got standby={self.standby!r}. Give True or False.")
        if self.standby and self.mode == "disabled":
            raise BadValue('Recovery got standby=True, but mode="disabled" never starts again. Drop one of them.')
        rules = self.node_faults if isinstance(self.node_faults, list | tuple) else [self.node_faults]
        object.__setattr__(self, "node_faults", tuple(map(_checked_rule, rules)))

    def __sis_state__(self) -> dict[str, Any]:
        """A recipe's own job may hash it, so later fields stay out."""
        state = {name: value for name, value in vars(self).items() if name != "standby"}
        return state | {"after": int(self.after)} if isinstance(self.after, _Default) else state


def _is_duration(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < float("inf")


def _checked_rule(rule: Any) -> str:
    try:
        if isinstance(rule, str) and not re.search(rule, ""):
            return rule
        cause = "matches everything" if isinstance(rule, str) else "is not a string"
    except re.error as error:
        cause = f"is not a regular expression ({error})"
    raise BadValue(f'Recovery got {rule!r} in node_faults, which {cause}. Write it as in "CUDA error|No space left".')


def _rules_of(recovery: Recovery) -> RecoveryRules:
    given = {field.name: getattr(recovery, field.name) for field in dataclasses.fields(recovery)}
    rules = build(RecoveryRules, given)._replace(skips_first_pause=isinstance(recovery.after, _Default))
    if recovery.mode == "disabled":  # it saves nothing, so a warning could only cut it short
        return rules._replace(retries=0, warning=0)
    return rules._replace(retries=0) if recovery.mode == "resume" else rules


class RecoverableJob(CheckpointedJob):
    # Jobs that were saved before these existed have none of their own.
    recover: Recovery | None = None
    checkpoints: CheckpointPattern | None = None
    done_file: str | None = None
    spare_nodes = 0
    chain = 1
    debug = False

    def _set_up_recovery(
        self,
        recover: Recovery | None,
        checkpoints: CheckpointPattern | None,
        done_file: str | None,
        spare_nodes: int,
        chain: int,
        debug: bool,
    ) -> None:
        self.recover, self.checkpoints, self.done_file = recover, checkpoints, done_file
        self.spare_nodes, self.chain, self.debug = spare_nodes, chain, debug
        self._check_recovery()
        self.out_dir = self.output_path(finding.OUT, directory=True)
        self.checkpoint_dir = self.output_path(finding.CHECKPOINTS, directory=True)
        self.metrics = self.output_path(metrics_file.NAME)

    def _check_recovery(self) -> None:
        kind = type(self).__name__
        if not isinstance(self.recover, Recovery | None):
            raise BadValue(f'{kind} got recover={self.recover!r}. Write it as in recover=Recovery(mode="auto").')
        if not isinstance(self.checkpoints, CheckpointPattern | None):
            raise BadValue(
                f'{kind} got checkpoints={self.checkpoints!r}. Write it as in CheckpointPattern("checkpoint-{{step}}").'
            )
        name = self.done_file
        if name is not None and (not isinstance(name, str) or os.path.normpath(name).split("/")[0] in ("", ".", "..")):
            raise BadValue(f'{kind} got a done_file that is not a name inside out_dir. Write it as in "model.pt".')
        for key, least in (("spare_nodes", 0), ("chain", 1)):
            setattr(self, key, count := plain_number(getattr(self, key)))
            if type(count) is not int or count < least:
                raise BadValue(f"{kind} got {key}={count!r}. Give a whole number from {least} up.")
            if count > least and self._mode == "disabled":
                raise BadValue(f'{kind} got {key}={count}, but mode="disabled" never starts again. Drop one of them.')

    @property
    def _mode(self) -> str | None:
        return None if self.recover is None else self.recover.mode

    def _task(self, rqmt: Rqmt, needs: Collection[str] = (), sizes: Sequence[int] = ()) -> Task:
        self._check_recovery()
        needs = {*needs, containers.OWN_CONTAINERS}
        if self.spare_nodes:
            rqmt = rqmt | {"spare_nodes": self.spare_nodes}
        if sizes:
            rqmt = rqmt | {"min_nodes": sizes[0]}
            needs.add("min_nodes")
        if self.chain > 1:
            rqmt = rqmt | {"chain": self.chain}
            needs.add("chain")
        is_resumable = self._mode != "disabled"
        task = Task("run", resume="run" if is_resumable else None, rqmt=rqmt)
        rules = None if self.recover is None else _rules_of(self.recover)
        policy = Policy(
            is_resumable,
            checkpoints=self._checkpoint_layout(),
            recovery=rules,
            done_file=self._done_file_in_job(),
            sizes=sizes,
        )
        return with_policy(task, policy, needs)

    def _ranks_per_checkpoint(self, nodes: int | None = None) -> int:
        """How many files a checkpoint has for each name with {rank}, by default at the full size."""
        return 1

    def _checkpoint_layout(self) -> CheckpointLayout:
        named = self.checkpoints
        if named is None:
            return CheckpointLayout()
        return CheckpointLayout(named.pattern, named.complete, self._ranks_per_checkpoint())

    def _done_file_in_job(self) -> str | None:
        return self.done_file and f"{names.JOB_OUTPUT}/{finding.OUT}/{self.done_file}"

    # In the task's process

    def _resume_point(self, has_other_start: bool = False) -> str:
        """The checkpoint to continue from, if any. Node 0 chooses for all, since their views of the disk may differ."""
        context = own_context()
        shared = GenerationFiles(context.board)
        if context.node_rank == 0:
            newest = self._choose_checkpoint(context, has_other_start)
            chosen, step = ("", -1) if newest is None else (newest.path, newest.step)
            if self.checkpoints is not None:
                ranks = self._ranks_per_checkpoint(len(context.hosts))
                world_sizes.record(folder_of(self).path, step, ranks, self._ranks_per_checkpoint())
            if len(context.hosts) > 1:
                shared.set(_RESUME_FROM, chosen)
            return chosen
        return str(awaited(shared, _RESUME_FROM))

    def _choose_checkpoint(self, context: TaskContext, has_other_start: bool) -> finding.Checkpoint | None:
        folder, layout = folder_of(self).path, self._checkpoint_layout()
        is_fresh = self._mode == "disabled" or (self._mode == "fault" and not context.continues_run)
        if is_fresh and (done_file := self._done_file_in_job()):
            archive.set_done_file_aside(folder_of(self), done_file)
        finding.look_again(folder, layout)
        newest = None if is_fresh else finding.newest_whole(folder, layout)
        for skipped in () if is_fresh else finding.checkpoints(folder, layout):
            if not skipped.flaw:
                break
            logging.warning("Skipping the checkpoint %s: %s.", os.path.relpath(skipped.path, folder), skipped.flaw)
        if newest is None and not is_fresh:
            finding.refuse_to_start_over(finding.checkpoints(folder, layout))
        if newest is None and self._mode == "resume" and not has_other_start:
            raise UserError(
                f'Recovery(mode="resume") needs a whole checkpoint, but {finding.root_of(folder, layout)} has '
                'none. Put one there, give init_from, or use mode="auto".'
            )
        if newest is None and self._mode is not None:
            self._start_afresh()
            return None
        if aside := finding.set_aside_broken(folder, layout)[1]:
            logging.warning("Moved what was skipped to %s.", os.path.relpath(aside, folder))
        if newest is not None:
            logging.info("Resuming from %s.", os.path.relpath(newest.path, folder))
        return newest

    def _base_environment(self, own: Mapping[str, Any], resume_point: str) -> dict[str, str]:
        """The task's variables, then `own`, and what every process is told about recovery."""
        context, run_id = own_context(), folder_of(self).run_id()
        defaults = {"WANDB_RUN_ID": run_id, "WANDB_RESUME": "allow"} | (_DIAGNOSTICS if self.debug else {})
        if self.recover is not None and self.recover.hang_timeout is not None:
            defaults["PYTHONFAULTHANDLER"] = "1"
        resumes = context.restart_count > 0 if self.recover is None else bool(resume_point)
        return {
            **defaults,
            **os.environ,
            **{key: str(value) for key, value in own.items()},
            "TORCHELASTIC_RUN_ID": run_id,
            "UPHILL_RUN_ID": run_id,
            "UPHILL_RESTART_COUNT": str(context.restart_count),
            "UPHILL_RESUME": str(int(resumes)),
            "UPHILL_SAVE_RECOVER_STATE": str(int(self._mode != "disabled")),
            "UPHILL_CHECKPOINT_DIR": self.checkpoint_dir.get_path(),
            "UPHILL_LAST_CHECKPOINT": resume_point,
            **({} if self.checkpoints is None else {"UPHILL_CHECKPOINT_PATTERN": self.checkpoints.pattern}),
        }

    def _run_processes(
        self,
        specs: "Sequence[ProcessSpec]",
        chore: Callable[[], None] | None = None,
        last_chore: Callable[[], None] | None = None,
    ) -> None:
        """Returns only if the work is complete. Node 0 often calls `chore`, and `last_chore` however the ranks end."""
        from sisyphus.provenance.task_sources import record_imports
        from sisyphus.worker.processes import run_processes

        if own_context().node_rank != 0:
            run_processes(specs)
            return
        done_file = self._done_file_in_job()
        done_file = done_file and os.path.join(folder_of(self).path, done_file)

        def while_waiting() -> None:
            self._keep_checkpoints(final=False)
            record_imports()
            if chore is not None:
                chore()

        run_processes(specs, while_waiting, done_file, last_chore)
        with contextlib.suppress(OSError):  # no reason to lose a finished training
            finding.look_again(folder_of(self).path, self._checkpoint_layout())
        self._keep_checkpoints(final=True)


def own_context() -> TaskContext:
    context = task_context.current()
    if context is None:
        raise UserError("This job starts its processes through a worker. Run it with `sis manager` or tk.run().")
    return context


def awaited(shared: GenerationFiles, name: str) -> Any:
    """If it never comes, the node that owed it has failed, and the supervisor ends this process."""
    pause_s = 0.005
    while (value := shared.get(name)) is None:
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.2, 0.25)
    return value


def thread_variables(own: Mapping[str, Any], cpus: float) -> dict[str, str]:
    """A process's share of CPUs, unless the engine, the job or `own` says otherwise."""
    chosen = {key: os.environ[key] for key in own_context().chosen_variables if key in os.environ} | dict(own)
    threads = str(chosen.get("OMP_NUM_THREADS", max(1, int(cpus))))
    # torch lets the second outrank the first
    return {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": str(chosen.get("MKL_NUM_THREADS", threads))}
