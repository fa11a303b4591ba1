"""Makes a backend's handle from the records of a task id."""

import os
from dataclasses import dataclass, field
from typing import Any

from sisyphus.backend.values import Handle
from sisyphus.base.process import user_name
from sisyphus.global_constants import JOB_LOG_ENGINE
from sisyphus.store.records import Claim, Intent
from sisyphus.store.task_files import History, TaskFiles
from sisyphus.task import Task


@dataclass(frozen=True, kw_only=True)
class TaskHandle(Handle):
    """With what is no concern of a backend."""

    task: Task | None = field(default=None, repr=False)  # the original's methods want it. A worker has none
    other_kind: str | None = None  # of the engine to which it went, if that is not the one that is asked


def handle_of(
    kind: str, task: Task | None, files: TaskFiles, history: History, claim: Claim | None = None
) -> TaskHandle:
    """`kind` is that of the backend to be asked. With a `claim`, the question is about its allocation."""
    intent, entry = history.last_intent, history.submissions[-1] if history.submissions else {}
    fields: dict[str, Any] = {}
    if intent is None:
        fields["colleague"] = _colleague(files.last_submitter() if history.submissions else None)
    elif files.copied_from(intent) is not None:
        pass  # the submission is the other folder's
    elif intent.engine != kind:
        fields["other_kind"] = intent.engine
    else:
        fields["colleague"] = _colleague(intent.submitter.uid)
        fields |= {"cluster": _cluster_of(intent, entry), "work_dir": intent.work_dir}
    if claim is not None:
        fields |= {"allocation": claim.allocation, "time": claim.time}
        fields |= {"host": claim.process.host, "uid": claim.process.uid}
    elif intent is not None:
        fields["time"] = intent.time
    return TaskHandle(
        "" if task is None else task.task_name(),
        files.task_id,
        task_name=files.task_name,
        log_folder=f"{files.job_folder}/{JOB_LOG_ENGINE}",
        receipt=entry.get("engine_info") if entry.get("engine_name") == kind else None,
        rqmt=entry,
        used=[attempt.claim and attempt.claim.allocation for attempt in history.attempts],
        task=task,
        **fields,
    )


def _colleague(uid: int | None) -> str | None:
    return None if uid is None or uid == os.getuid() else user_name(uid)


def _cluster_of(intent: Intent, entry: dict[str, Any]) -> str | None:
    """Where it was meant to go, unless the receipt for the same request names another cluster, as in "123;gpu"."""
    is_same = all(entry.get(key) == intent.rqmt.get(key) for key in ("partition", "sbatch_args"))
    match entry.get("engine_info"):
        case [[_, str(job)], *_] if is_same and ";" in job and intent.engine == "slurm":
            return job.partition(";")[2]
    return intent.cluster
