"""The one function that decides what follows for a task id."""

import pytest

from sisyphus.attempts.policy import (
    RESIZED,
    RetryCounts,
    decide,
    judge,
    pause_before_restart_s,
    retry_counts,
    with_verdict,
)
from sisyphus.base.process import ProcessId
from sisyphus.store.records import Cause, Intent, Outcome, Policy, RecoveryRules, Restart, Step
from sisyphus.store.task_files import Attempt, History

PLAIN = Policy()
RESUMABLE = Policy(resumable=True)


def after(policy, *causes, history=None, fraction=None):
    """The history once attempts have ended for these causes."""
    history = history or History()
    for cause in causes:
        number = history.next_number
        intent = Intent(ProcessId("host", "", 1, 1), "local", None, {}, {}, {}, policy, fraction, 0)
        history = history._replace(
            error=False,
            failed_tries=history.failed_tries + history.error,
            started=history.started or cause not in (Cause.NEVER_STARTED, Cause.WITHDRAWN),
            submissions=[*history.submissions, {"completed_fraction": fraction}],
            attempts=[*history.attempts, Attempt(number, intent)],
        )
        history = with_verdict(history, number, judge(policy, history, number, Outcome(cause, f"it {cause.value}"), 0))
    return history


@pytest.mark.parametrize(
    ("policy", "causes", "step", "state"),
    [
        (PLAIN, [Cause.SUCCEEDED], Step.DONE, "finished"),
        (PLAIN, [Cause.FAILED], Step.FAIL, "error"),
        (RESUMABLE, [Cause.FAILED], Step.FAIL, "error"),
        (PLAIN, [Cause.INTERRUPTED], Step.FAIL, "interrupted_not_resumable"),
        (PLAIN, [Cause.LOST], Step.FAIL, "interrupted_not_resumable"),
        (RESUMABLE, [Cause.LOST], Step.SUBMIT, "interrupted_resumable"),
        (RESUMABLE, [Cause.INTERRUPTED] * 3, Step.SUBMIT, "interrupted_resumable"),
        (RESUMABLE, [Cause.INTERRUPTED] * 4, Step.FAIL, "retry_error"),
        (RESUMABLE, [Cause.INTERRUPTED] * 3 + [Cause.SUCCEEDED], Step.DONE, "finished"),
        (Policy(tries=3), [Cause.FAILED] * 2, Step.SUBMIT, "runnable"),
        (Policy(tries=3), [Cause.FAILED] * 3, Step.FAIL, "error"),
        (Policy(tries=9), [Cause.FAILED] * 8, Step.SUBMIT, "runnable"),
        (Policy(tries=3), [Cause.INTERRUPTED], Step.FAIL, "interrupted_not_resumable"),
        (Policy(resumable=True, continuable=True), [Cause.SUCCEEDED], Step.SUBMIT, "interrupted_resumable"),
        (PLAIN, [Cause.NEVER_STARTED] * 3, Step.SUBMIT, "runnable"),
        (PLAIN, [Cause.NEVER_STARTED] * 4, Step.FAIL, "error"),
        (PLAIN, [Cause.NEVER_STARTED, Cause.WITHDRAWN] * 3 + [Cause.NEVER_STARTED], Step.FAIL, "error"),
        (PLAIN, [Cause.WITHDRAWN] * 9, Step.SUBMIT, "runnable"),
        (RESUMABLE, [Cause.LOST] + [Cause.WITHDRAWN] * 9, Step.SUBMIT, "interrupted_resumable"),
    ],
)
def test_supervisor_and_manager_agree_on_what_follows(policy, causes, step, state):
    history = after(policy, *causes)
    assert decide(policy, history)[:2] == (step, state)
    assert history.last.verdict.step is step


def test_a_task_that_never_ran_is_runnable_for_no_particular_reason():
    assert decide(PLAIN, History()) == (Step.SUBMIT, "runnable", "")


def test_the_reason_survives_a_withdrawn_submission():
    assert decide(RESUMABLE, after(RESUMABLE, Cause.LOST, Cause.WITHDRAWN)).why == "it lost"


def test_a_submission_that_no_engine_took_grants_no_extra_resubmission():
    refused = after(RESUMABLE, Cause.WITHDRAWN, Cause.WITHDRAWN)._replace(submissions=[])
    assert decide(RESUMABLE, after(RESUMABLE, *[Cause.LOST] * 4, history=refused)).state == "retry_error"


def test_a_submission_counts_even_if_its_manager_died_before_logging_it():
    history = after(RESUMABLE, *[Cause.LOST] * 3)
    history = after(RESUMABLE, Cause.LOST, history=history._replace(submissions=[]))
    assert len(history.submissions) == 1
    assert decide(RESUMABLE, history).state == "retry_error"


def test_deleting_the_submit_log_grants_all_resubmissions_again():
    history = after(RESUMABLE, *[Cause.LOST] * 4)._replace(submissions=[])
    steps = [decide(RESUMABLE, after(RESUMABLE, *[Cause.LOST] * more, history=history)).step for more in range(5)]
    assert steps == [Step.SUBMIT] * 4 + [Step.FAIL]


def test_deleting_the_submit_log_also_helps_after_the_limit_was_lowered():
    history, lowered = after(RESUMABLE, *[Cause.LOST] * 3), RESUMABLE._replace(max_resubmissions=1)
    assert decide(lowered, history).state == "retry_error"
    assert decide(lowered, history._replace(submissions=[])).step is Step.SUBMIT


def test_progress_restarts_the_count_of_resubmissions():
    history = History()
    for tenth in range(10):
        history = after(RESUMABLE, Cause.LOST, Cause.LOST, history=history, fraction=tenth / 10)
        assert decide(RESUMABLE, history).step is Step.SUBMIT
    assert decide(RESUMABLE, after(RESUMABLE, Cause.LOST, Cause.LOST, history=history, fraction=0.9)).step is Step.FAIL


def test_a_finished_marker_outranks_everything():
    assert decide(PLAIN, after(PLAIN, Cause.FAILED)._replace(finished=True)).step is Step.DONE


def test_deleting_marker_and_log_reopens_a_task():
    for cause in (Cause.FAILED, Cause.SUCCEEDED):
        history = after(PLAIN, cause)._replace(finished=False, error=False, started=False)
        assert decide(PLAIN, history).state == "runnable"


def test_deleting_only_the_error_marker_leaves_an_interrupted_task():
    history = after(PLAIN, Cause.FAILED)._replace(error=False)
    assert decide(PLAIN, history).state == "interrupted_not_resumable"
    assert decide(RESUMABLE, history).state == "interrupted_resumable"


def test_a_reopened_task_gets_a_new_allowance_of_false_starts():
    reopened = after(PLAIN, *[Cause.NEVER_STARTED] * 4)._replace(error=False)
    assert decide(PLAIN, after(PLAIN, *[Cause.NEVER_STARTED] * 3, history=reopened)).step is Step.SUBMIT
    assert decide(PLAIN, after(PLAIN, *[Cause.NEVER_STARTED] * 4, history=reopened)).step is Step.FAIL


def test_further_tries_do_not_revive_a_task_whose_worker_cannot_start():
    policy = Policy(tries=5)
    history = after(policy, Cause.FAILED, *[Cause.NEVER_STARTED] * 4)
    assert decide(policy, history)[:2] == (Step.FAIL, "error")


def test_judging_leaves_the_history_as_it_was():
    history = History(started=True, attempts=[Attempt(1)])
    judge(PLAIN, history, 1, Outcome(Cause.SUCCEEDED), 0)
    assert history == History(started=True, attempts=[Attempt(1)])


def test_a_worker_that_dies_between_renaming_a_tries_log_and_removing_its_marker_costs_no_try():
    policy = Policy(tries=2)
    failed = after(policy, Cause.FAILED)
    history = failed._replace(started=False, failed_tries=1)
    assert decide(policy, history).step is Step.FAIL  # no worker has been here: the user has moved the log
    for number in (2, 3, 4, 5):
        verdict = judge(policy, history, number, Outcome(Cause.NEVER_STARTED), 0)
        history = with_verdict(history, number, verdict)
        assert verdict.step is decide(policy, history).step is (Step.SUBMIT if number < 5 else Step.FAIL)


def restarted(*runs):
    """The history of one attempt whose generations ended with these outcomes and checkpoints."""
    restarts = [Restart(outcome, checkpoint, 0, number) for number, (outcome, checkpoint) in enumerate(runs)]
    return History(started=True, attempts=[Attempt(1, restarts=restarts)])


CRASH, LOSS = Outcome(Cause.FAILED), Outcome(Cause.LOST)


@pytest.mark.parametrize(
    ("runs", "has_stepped", "pause_s"),
    [
        ([(CRASH, None)], False, 10),
        ([(CRASH, None)], True, 0),
        ([(CRASH, 5)], False, 0),
        ([(LOSS, 5)], False, 0),
        ([(CRASH, 5), (CRASH, 5)], True, 10),
        ([(LOSS, 5), (CRASH, 5)], True, 10),
        ([(CRASH, 5), (CRASH, 5), (CRASH, 6)], False, 0),
        ([(CRASH, 5), (CRASH, 5), (RESIZED, 5)], False, 0),
    ],
)
def test_the_first_restart_after_progress_has_no_pause_unless_the_user_has_given_one(runs, has_stepped, pause_s):
    history, rules = restarted(*runs), RecoveryRules(after=10, skips_first_pause=True)
    assert pause_before_restart_s(rules, history, has_stepped) == pause_s
    assert pause_before_restart_s(RecoveryRules(after=7), history, has_stepped) == (0 if runs[-1][0].resizing else 7)


def test_a_change_of_size_uses_no_retry():
    assert retry_counts(restarted(*[(RESIZED, None)] * 9)) == RetryCounts()
