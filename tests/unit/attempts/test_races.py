"""Orders of events that once broke a promise of docs/internals/reliability.md. The simulation found most."""

import time

import pytest
from support.in_process import empty_model  # noqa: F401

from sisyphus import Job, Task, gs, tk
from sisyphus.attempts.claims import ClaimRefused, TaskSpec, admit, fencing_wait_s
from sisyphus.attempts.intents import announce
from sisyphus.attempts.verdicts import WITHDRAWN, cancel_unclaimed, give_verdict
from sisyphus.backend import Allocation, NodeEnvironment, Resources
from sisyphus.backend.adapter import backend_of
from sisyphus.base import filesystem
from sisyphus.base.process import ProcessId
from sisyphus.engines import LocalEngine
from sisyphus.manager.driver import Driver
from sisyphus.store.records import Cause, Claim, Outcome, Step, Verdict
from sisyphus.store.task_files import TaskFiles
from sisyphus.task import files_of, policy_of

FAR_AWAY = ProcessId("far-away", "", 1, 1)


class Work(Job):
    def __init__(self, resume=None):
        self.resume = resume

    def tasks(self):
        yield Task("run", resume=self.resume)

    def run(self):
        pass


def set_up(job):
    job._sis_setup_directory()
    task = job._sis_tasks()[0]
    return task, files_of(task, 1)


def run_far_away(files, number):
    files.publish(number, Claim(f"far-{number}", "local", FAR_AWAY, 1, "", time.time()))
    filesystem.touch(files.log)


def arrive(task, files):
    """As a worker that the scheduler has requeued."""
    return admit(
        files,
        backend_of(LocalEngine()),
        Allocation("requeued"),
        lambda: TaskSpec(policy_of(task), Resources({})),
        force=False,
    )


def cache_listing(monkeypatch, folder):
    """This host keeps the folder's present listing until it writes there."""
    cached, listing = {folder: filesystem.listing(folder)}, filesystem.listing
    monkeypatch.setattr(filesystem, "listing", lambda folder: cached.get(folder) or listing(folder))
    monkeypatch.setattr(filesystem, "glance", filesystem.listing)
    monkeypatch.setattr(filesystem, "refresh", lambda folder: cached.pop(folder, None))


@pytest.fixture
def interrupted_behind_a_cache(monkeypatch):
    """A task that cannot resume. This host listed its folder before it ran."""
    task, files = set_up(Work())
    cache_listing(monkeypatch, files.job_folder)
    run_far_away(files, 1)
    give_verdict(files, 1, policy_of(task), files.history(), Outcome(Cause.INTERRUPTED))
    assert not files.history().started
    return task, files


def test_a_stale_listing_does_not_make_a_manager_repeat_a_task_that_cannot_resume(interrupted_behind_a_cache):
    task, _ = interrupted_behind_a_cache
    assert announce(LocalEngine(), task, [1], set_up=False) == []


def test_a_stale_listing_does_not_make_a_manager_submit_a_job_that_another_has_cleaned_up(monkeypatch):
    task, files = set_up(Work())
    cache_listing(monkeypatch, files.job_folder)
    filesystem.touch(f"{files.job_folder}/finished.tar.gz")
    assert announce(LocalEngine(), task, [1], set_up=False) == []
    assert files.attempts() == []


def test_a_manager_does_not_repeat_a_task_whose_worker_died_between_its_verdict_and_its_marker():
    task, files = set_up(Work(resume="run"))
    run_far_away(files, 1)
    files.publish(1, Verdict(Outcome(Cause.SUCCEEDED), "finished", Step.DONE, time.time()))
    assert announce(LocalEngine(), task, [1], set_up=False) == []
    assert files.history().finished


def test_a_stale_listing_does_not_make_a_requeued_worker_repeat_it_either(interrupted_behind_a_cache):
    with pytest.raises(ClaimRefused, match="interrupted_not_resumable"):
        arrive(*interrupted_behind_a_cache)


@pytest.mark.parametrize("cause", [Cause.LOST, Cause.NEVER_STARTED])
@pytest.mark.parametrize("is_next_withdrawn", [False, True])
def test_a_successor_gives_a_lost_worker_time_to_stop_whatever_the_clocks_say(cause, is_next_withdrawn):
    gs.HEARTBEAT_TIMEOUT = 3000
    task, files = set_up(Work(resume="run"))
    run_far_away(files, 1)
    files.publish(1, Verdict(Outcome(cause), None, Step.SUBMIT, time=time.time() - 3600))
    if is_next_withdrawn:
        cancel_unclaimed(files, 2, policy_of(task), files.history(), WITHDRAWN)
    ticket = arrive(task, files)
    assert 500 < fencing_wait_s(files, ticket) <= 1000


def test_the_last_of_too_many_submissions_is_final_even_if_none_reached_the_submit_log():
    gs.MAX_SUBMIT_RETRIES = 1
    task, files = set_up(Work(resume="run"))
    for number in (1, 2):
        assert announce(LocalEngine(), task, [1], set_up=False)
        run_far_away(files, number)
        give_verdict(files, number, policy_of(task), files.history(), Outcome(Cause.LOST))
    assert announce(LocalEngine(), task, [1], set_up=False) == []
    filesystem.remove(f"{files.job_folder}/submit_log.run")
    assert announce(LocalEngine(), task, [1], set_up=False)


def test_a_requeued_worker_counts_a_predecessor_that_died_before_the_task_as_a_false_start(monkeypatch):
    task, files = set_up(Work())
    files.publish(1, Claim("far-1", "local", FAR_AWAY, 1, "", time.time()))
    monkeypatch.setattr(NodeEnvironment, "succeeds", lambda self, allocation: True)
    assert arrive(task, files).number == 2
    assert files.verdict(1).outcome.cause is Cause.NEVER_STARTED


def test_a_stale_listing_of_the_records_does_not_make_a_manager_announce_an_attempt_that_has_begun(monkeypatch):
    task, files = set_up(Work(resume="run"))
    run_far_away(files, 1)
    give_verdict(files, 1, policy_of(task), files.history(), Outcome(Cause.INTERRUPTED))
    cache_listing(monkeypatch, files.records_folder)
    run_far_away(files, 2)
    assert announce(LocalEngine(), task, [1], set_up=False) == []


def test_an_id_that_is_found_due_twice_in_one_turn_is_asked_about_once():
    job, asked = Work(), []
    tk.register_output("out", job.output_path("out"))
    driver = Driver(tk.sis_graph, LocalEngine())
    driver.tasks.may_submit = lambda job, again: bool(asked.append(job))
    job._sis_setup_directory()
    driver.work()
    driver.scheduler.started = True
    for _ in ("a worker's note", "a poll"):
        driver.tasks.observe(job._sis_id(), 0, [1])
    driver.work()
    driver.tasks.stop_engine()
    assert asked == [job]


def test_a_late_worker_does_not_repeat_a_job_that_was_finished_and_cleaned_up_while_it_stood_still(monkeypatch):
    task, files = set_up(Work(resume="run"))
    publish = TaskFiles.publish

    def publish_late(self, number, record):
        filesystem.touch(f"{files.job_folder}/finished.tar.gz")
        return publish(self, number, record)

    monkeypatch.setattr(TaskFiles, "publish", publish_late)
    with pytest.raises(ClaimRefused, match="it is finished"):
        arrive(task, files)
