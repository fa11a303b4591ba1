"""The base of library jobs that have their worker start processes, and that recover."""

import contextlib
import logging
import os
import time
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sisyphus import global_constants as names
from sisyphus.backend import containers
from sisyphus.base.errors import BadValue, UserError
from sisyphus.checkpoints import finding
from sisyphus.jobs.recovery import CheckpointPattern, Recovery
from sisyphus.jobs.script_arguments import plain_number
from sisyphus.jobs.selection.checkpointed import CheckpointedJob
from sisyphus.model import task_context
from sisyphus.model.job_parts import folder_of
from sisyphus.model.task_context import TaskContext
from sisyphus.store import metrics_file, reopening
from sisyphus.store.board import Board
from sisyphus.store.records import Policy, Rqmt
from sisyphus.task import Task, with_policy

if TYPE_CHECKING:
    from sisyphus.worker.processes import ProcessSpec

_RESUME_FROM = "uphill: resume from"
_DIAGNOSTICS = {
    "TORCH_DISTRIBUTED_DEBUG": "DETAIL",
    "TORCH_CPP_LOG_LEVEL": "INFO",
    "TORCH_NCCL_DESYNC_DEBUG": "1",
    "NCCL_DEBUG": "INFO",
    "PYTHONFAULTHANDLER": "1",
}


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

    def _task(self, rqmt: Rqmt, needs: Collection[str] = ()) -> Task:
        self._check_recovery()
        rqmt = rqmt | ({"spare_nodes": self.spare_nodes} if self.spare_nodes else {})
        rqmt = rqmt | ({"chain": self.chain} if self.chain > 1 else {})
        is_resumable = self._mode != "disabled"
        task = Task("run", resume="run" if is_resumable else None, rqmt=rqmt)
        needs = {*needs, containers.OWN_CONTAINERS, *(["chain"] if self.chain > 1 else [])}
        rules = None if self.recover is None else self.recover._rules()
        policy = Policy(
            is_resumable, checkpoints=self._checkpoint_layout(), recovery=rules, done_file=self._done_file_in_job()
        )
        return with_policy(task, policy, needs)

    def _done_file_in_job(self) -> str | None:
        return self.done_file and f"{names.JOB_OUTPUT}/{finding.OUT}/{self.done_file}"

    # In the task's process

    def _resume_point(self, has_other_start: bool = False) -> str:
        """The checkpoint to continue from, if any. Node 0 chooses for all, since their views of the disk may differ."""
        context = own_context()
        board = Board(context.board)
        if context.node_rank == 0:
            chosen = self._choose_checkpoint(context, has_other_start)
            if len(context.hosts) > 1:
                board.set(_RESUME_FROM, chosen)
            return chosen
        return str(awaited(board, _RESUME_FROM))

    def _choose_checkpoint(self, context: TaskContext, has_other_start: bool) -> str:
        folder, layout = folder_of(self).path, self._checkpoint_layout()
        is_fresh = self._mode == "disabled" or (self._mode == "fault" and not context.continues_run)
        if is_fresh and (done_file := self._done_file_in_job()):
            reopening.set_done_file_aside(folder_of(self), done_file)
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
                f'Recovery(mode="resume") needs a whole checkpoint, but {finding.folder_of(folder, layout)} has '
                'none. Put one there, give init_from, or use mode="auto".'
            )
        if newest is None and self._mode is not None:
            self._start_afresh()
            return ""
        if aside := finding.set_aside_broken(folder, layout)[1]:
            logging.warning("Moved what was skipped to %s.", os.path.relpath(aside, folder))
        if newest is not None:
            logging.info("Resuming from %s.", os.path.relpath(newest.path, folder))
        return "" if newest is None else newest.path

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
        }

    def _run_processes(self, specs: "Sequence[ProcessSpec]") -> None:
        """Returns only if the work is complete."""
        from sisyphus.worker.processes import run_processes

        if own_context().node_rank != 0:
            run_processes(specs)
            return
        done_file = self._done_file_in_job()
        done_file = done_file and os.path.join(folder_of(self).path, done_file)
        run_processes(specs, lambda: self._keep_checkpoints(final=False), done_file)
        with contextlib.suppress(OSError):  # no reason to lose a finished training
            finding.look_again(folder_of(self).path, self._checkpoint_layout())
        self._keep_checkpoints(final=True)


def own_context() -> TaskContext:
    context = task_context.current()
    if context is None:
        raise UserError("This job starts its processes through a worker. Run it with `sis manager` or tk.run().")
    return context


def awaited(board: Board, name: str) -> Any:
    """If it never comes, the node that owed it has failed, and the supervisor ends this process."""
    pause_s = 0.005
    while (value := board.get(name)) is None:
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.2, 0.25)
    return value


def thread_variables(own: Mapping[str, Any], cpus: float) -> dict[str, str]:
    """A process's share of CPUs, unless the engine, the job or `own` says otherwise."""
    chosen = {key: os.environ[key] for key in own_context().chosen_variables if key in os.environ} | dict(own)
    threads = str(chosen.get("OMP_NUM_THREADS", max(1, int(cpus))))
    # torch lets the second outrank the first
    return {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": str(chosen.get("MKL_NUM_THREADS", threads))}
