"""Tries the checkpoint before the newest, once, when restarts from the newest keep failing.

This is for checkpoints without checksums, whose damage shows in no other way. The newest moves aside for the trial,
since a framework may look for it by itself. It comes back if the one before does no better.
"""

from sisyphus.attempts.policy import is_crash, is_failure, judge, needs_user, setbacks, with_verdict
from sisyphus.checkpoints import finding, set_aside
from sisyphus.checkpoints.kept_copies import series_of
from sisyphus.checkpoints.set_aside import Trial
from sisyphus.store.records import Outcome, Policy, Restart
from sisyphus.store.task_files import History, TaskFiles

_FAILED_RESTARTS = 2  # one alone may be bad luck


def reconsider_checkpoint(files: TaskFiles, policy: Policy, number: int, restart: Restart) -> Restart:
    """For the master, after a run has ended on all nodes. Returns its record, which tells of any change."""
    layout, rules, step, folder = policy.checkpoints, policy.recovery, restart.checkpoint, files.job_folder
    if layout is None or rules is None or step is None or not is_failure(restart.outcome):
        return restart
    progress = files.progress(number)
    has_trained = progress is not None and progress.step > step
    trial = set_aside.read(folder)
    if trial is not None and trial.series != series_of(folder):  # the training has since started afresh
        trial = None
    if trial is not None and (trial.attempt, trial.generation) == (number, restart.generation):
        return restart  # this very run has begun it
    if trial is not None and trial.is_open:
        has_failed = step == trial.before and not has_trained
        set_aside.close(folder, layout, trial, undo=has_failed)
        if has_failed:
            news = f"Checkpoint {step} did no better than {trial.step}, so that is back in its place"
            return restart._replace(outcome=_telling(restart.outcome, news), checkpoint=trial.step)

    history = files.history()
    verdict = judge(policy, history, number, restart.outcome, restart.time, step)
    found = setbacks(with_verdict(history, number, verdict._replace(marker=None)))
    retries_left = rules.retries + 1 - found.failures
    is_due = retries_left > 0 and found.failed_restarts >= (1 if retries_left == 1 else _FAILED_RESTARTS)
    if not is_due or has_trained or not is_crash(restart.outcome) or _is_spent(trial, step, history):
        return restart
    whole = (one for one in finding.in_folder(finding.folder_of(folder, layout), layout) if not one.flaw)
    newest, before = next(whole, None), next((one for one in whole if one.step < step), None)
    if newest is None or before is None or finding.has_checksums(newest.path):
        return restart
    aside = set_aside.begin(folder, layout, before, Trial(step, before.step, number, restart.generation))
    news = f"Restarts from checkpoint {step} keep failing, so it moves to {aside} and the one before is tried"
    return restart._replace(outcome=_telling(restart.outcome, news), checkpoint=before.step)


def _is_spent(trial: Trial | None, step: int, history: History) -> bool:
    """There is one trial until the training has got further, or the user has stepped in."""
    if trial is None:
        return False
    since = [attempt for attempt in history.attempts if attempt.number >= trial.attempt]
    return step <= trial.step and not any(attempt.reopened or needs_user(attempt) for attempt in since)


def _telling(outcome: Outcome, news: str) -> Outcome:
    return outcome._replace(detail=f"{outcome.detail.removesuffix('.')}. {news}")
