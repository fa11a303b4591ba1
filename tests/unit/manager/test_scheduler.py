"""The pure scheduler: events in, actions out."""

import random
from collections import Counter, deque

import pytest

from sisyphus.attempts.policy import Status
from sisyphus.manager import events as e
from sisyphus.manager.scheduler import Scheduler, combined_state


def typed(actions):
    """Named tuples with equal fields are equal, whatever their types."""
    return [(type(action).__name__, *action) for action in actions]


def needs(*jobs):
    return [e.Need(job, job) for job in jobs]


def observed(job, *states, step=0):
    return e.Observed(job, step, {n: Status(state) for n, state in enumerate(states, 1) if state})


class Story(Scheduler):
    def expect(self, event, *actions):
        """Checks what the event causes, announcements aside."""
        assert typed(one for one in self.handle(event) if not isinstance(one, e.Announce)) == typed(actions)

    def state(self, job):
        return self.jobs[job].state


def ready_job(*, started=True):
    story = Story()
    if started:
        story.expect(e.Started())
    story.expect(e.TargetAdded(0, needs("a")), e.Inspect("a"))
    story.expect(e.NeedsFound("a", []), e.Prepare("a"))
    return story


def job_with_tasks(*id_counts, started=True, held=False):
    story = ready_job(started=started)
    story.expect(e.Ready("a", has_folder=True, held=held), e.ListTasks("a"))
    story.expect(e.TasksListed("a", id_counts), e.Observe("a", 0))
    return story


def test_a_new_job_goes_from_set_up_to_its_target():
    story = ready_job()
    story.expect(e.Ready("a", has_folder=False, held=False), e.SetUp("a"))
    story.expect(e.WasSetUp("a"), e.ListTasks("a"))
    story.expect(e.TasksListed("a", [1]), e.Observe("a", 0))
    story.expect(observed("a", "runnable"), e.Submit("a", 0, [1], ""))
    story.expect(observed("a", "running"))
    story.expect(observed("a", "finished"), e.MarkFinished("a"))
    story.expect(e.Finished("a"), e.ReachTarget(0))
    assert (story.open_targets, story.active_ids, +story.counts) == ({}, 0, {"finished": 1})


def test_a_target_that_needs_nothing_is_reached_at_once():
    Story().expect(e.TargetAdded(0, []), e.ReachTarget(0))


def test_a_job_that_many_need_is_inspected_once_and_awaited_once():
    story = Story()
    story.expect(e.TargetAdded(0, needs("a", "a")), e.Inspect("a"))
    story.expect(e.TargetAdded(1, needs("a")))
    story.expect(e.Finished("a"), e.ReachTarget(0), e.ReachTarget(1))
    story.expect(e.TargetAdded(2, needs("a")), e.ReachTarget(2))


def test_a_job_is_prepared_when_its_last_input_arrives():
    story = Story()
    story.handle(e.TargetAdded(0, needs("c")))
    story.expect(e.NeedsFound("c", [*needs("a"), e.Need("file", None)]), e.Inspect("a"))
    story.expect(e.Finished("a"))
    assert story.state("c") == "waiting"
    story.expect(e.Available("file"), e.Prepare("c"))
    story.expect(e.Available("file"))


def test_an_early_output_releases_its_user_before_its_creator_ends():
    story = Story()
    story.handle(e.TargetAdded(0, needs("user")))
    story.expect(e.NeedsFound("user", [e.Need("checkpoint", "train")]), e.Inspect("train"))
    story.expect(e.Available("checkpoint"), e.Prepare("user"))


def test_inputs_that_update_adds_make_a_job_wait_again():
    story = ready_job()
    story.expect(e.NeedsFound("a", needs("late")), e.Inspect("late"))
    assert story.state("a") == "waiting"
    story.expect(e.Finished("late"), e.Prepare("a"))


def test_nothing_is_set_up_before_the_start():
    story = ready_job(started=False)
    story.expect(e.Ready("a", has_folder=False, held=False))
    assert story.state("a") == "runnable"
    story.expect(e.Started(), e.SetUp("a"))


def test_what_was_seen_before_the_start_is_looked_at_again():
    story = job_with_tasks(1, started=False)
    story.expect(observed("a", "runnable"))
    story.expect(e.Started(), e.Observe("a", 0))


def test_a_step_begins_when_all_ids_of_the_one_before_are_finished():
    story = job_with_tasks(2, 0, 1)
    story.expect(observed("a", "finished", "running"))
    story.expect(observed("a", None, "finished"), e.Observe("a", 2))
    story.expect(observed("a", "runnable", "runnable", step=0))
    story.expect(observed("a", "runnable", step=2), e.Submit("a", 2, [1], ""))


def test_a_job_without_ids_is_finished_at_once():
    story = ready_job()
    story.handle(e.Ready("a", has_folder=True, held=False))
    story.expect(e.TasksListed("a", [0, 0]), e.MarkFinished("a"))


def test_only_runnable_and_resumable_ids_are_submitted_and_the_reason_is_kept():
    story = job_with_tasks(5)
    states = ["finished", "runnable", "running", "interrupted_resumable", "interrupted_not_resumable"]
    statuses = {n: Status(state, "it was killed" * (n > 3)) for n, state in enumerate(states, 1)}
    story.expect(e.Observed("a", 0, statuses), e.Submit("a", 0, [2, 4], "it was killed"))
    assert story.active_ids == 3


def test_a_held_job_is_set_up_but_not_submitted_until_it_is_released():
    story = ready_job()
    story.expect(e.Ready("a", has_folder=False, held=True), e.SetUp("a"))
    story.expect(e.WasSetUp("a"))
    assert story.state("a") == "hold"
    story.expect(e.HoldChanged("a", held=False), e.SetUp("a"))
    story.expect(e.WasSetUp("a"), e.ListTasks("a"))


def test_a_hold_lets_running_ids_end_and_stops_the_next_step():
    story = job_with_tasks(1, 1, held=True)
    story.expect(observed("a", "running"))
    assert story.state("a") == "running"
    story.expect(observed("a", "finished"), e.Observe("a", 1))
    story.expect(observed("a", "runnable", step=1))
    assert (story.state("a"), story.active_ids) == ("hold", 0)
    story.expect(e.HoldChanged("a", held=False), e.Observe("a", 1))


def test_a_state_is_announced_only_when_it_changes():
    story = job_with_tasks(1)
    assert typed(story.handle(observed("a", "running"))) == typed([e.Announce("a", "running", None)])
    assert story.handle(observed("a", "running")) == []
    assert typed(story.handle(observed("a", "error"))) == typed([e.Announce("a", "error", "running")])


def test_a_cleared_job_starts_from_its_first_step():
    story = job_with_tasks(1, 1)
    story.handle(observed("a", "finished"))
    story.handle(observed("a", "error", step=1))
    story.expect(e.Cleared("a"), e.Prepare("a"))
    story.expect(observed("a", "runnable", step=1))
    story.expect(e.Ready("a", has_folder=False, held=False), e.SetUp("a"))


def test_a_job_that_was_finished_elsewhere_stays_finished_whatever_arrives_late():
    story = job_with_tasks(1)
    story.handle(observed("a", "running"))
    story.expect(e.Finished("a"), e.ReachTarget(0))
    for late in (e.WasSetUp("a"), e.TasksListed("a", [1]), observed("a", "runnable"), e.Broken("a", "no folder")):
        story.expect(late)
    assert (story.state("a"), story.active_ids) == ("finished", 0)


def test_a_broken_job_keeps_nobody_waiting_for_its_ids():
    story = job_with_tasks(3)
    story.handle(observed("a", "runnable", "runnable", "runnable"))
    story.expect(e.Broken("a", "the engine refused it"))
    assert (story.state("a"), story.active_ids, story.open_targets) == ("error", 0, {0: 1})


@pytest.mark.parametrize(
    ("states", "combined"),
    [
        (["finished", "finished"], "finished"),
        (["running", "queue", "finished"], "queue"),
        (["running", "retry_error"], "running"),
        (["runnable", "interrupted_not_resumable"], "interrupted_not_resumable"),
        (["queue_error", "interrupted_resumable"], "queue_error"),
        (["running", "queue_error", "error"], "error"),
    ],
)
def test_a_task_has_the_most_urgent_state_of_its_ids(states, combined):
    assert combined_state(Counter(states)) == combined


class World:
    """Answers every action as a driver would, and lets running ids end in a random order."""

    def __init__(self, inputs, id_counts, failing, seed=0):
        self.inputs, self.id_counts, self.failing = inputs, id_counts, failing
        self.scheduler = Scheduler()
        self.states, self.finished, self.reached, self.running = {}, set(), set(), []
        self.actions, self.performed = deque(), 0
        self.random = random.Random(seed)

    def run(self, targets):
        for number, job in enumerate(targets):
            self.tell(e.TargetAdded(number, needs(job)))
        self.settle()
        self.tell(e.Started())
        while self.settle() or self.running:
            job, step, n = self.running.pop(self.random.randrange(len(self.running)))
            self.states[job, step, n] = "error" if job in self.failing else "finished"
            self.tell(e.Observed(job, step, {n: Status(self.states[job, step, n])}))

    def tell(self, event):
        self.actions += self.scheduler.handle(event)

    def settle(self):
        while self.actions:
            self.performed += 1
            self.perform(self.actions.popleft())
        assert self.scheduler.active_ids == len(self.running)

    def perform(self, action):
        match action:
            case e.Inspect(job):
                self.tell(e.NeedsFound(job, needs(*self.inputs[job])))
            case e.Prepare(job):
                assert self.finished >= set(self.inputs[job])
                self.tell(e.Ready(job, has_folder=self.random.random() < 0.5, held=False))
            case e.SetUp(job):
                self.tell(e.WasSetUp(job))
            case e.ListTasks(job):
                self.tell(e.TasksListed(job, self.id_counts[job]))
            case e.Observe(job, step):
                ids = range(1, self.id_counts[job][step] + 1)
                self.tell(observed(job, *(self.states.get((job, step, n), "runnable") for n in ids), step=step))
            case e.Submit(job, step, task_ids):
                for key in [(job, step, n) for n in task_ids]:
                    assert key not in self.states
                    self.states[key] = "running"
                    self.running.append(key)
            case e.MarkFinished(job):
                assert job not in self.finished
                self.finished.add(job)
                self.tell(e.Finished(job))
            case e.ReachTarget(target):
                assert target not in self.reached
                self.reached.add(target)


@pytest.mark.parametrize("seed", range(30))
def test_in_any_graph_each_id_runs_once_and_a_failure_stops_only_its_dependents(seed):
    rng = random.Random(seed)
    jobs = [f"job{n}" for n in range(40)]
    inputs = {job: rng.choices(jobs[:n], k=rng.randrange(3)) if n else [] for n, job in enumerate(jobs)}
    id_counts = {job: [rng.randrange(4) for _ in range(rng.randint(1, 3))] for job in jobs}
    failing = {job for job in jobs if any(id_counts[job]) and rng.random() < 0.1}
    possible = set()
    for job in jobs:
        if job not in failing and possible >= set(inputs[job]):
            possible.add(job)

    world = World(inputs, id_counts, failing, seed)
    world.run(targets=jobs)

    assert world.finished == possible == {jobs[target] for target in world.reached}
    assert +world.scheduler.counts == Counter(job.state for job in world.scheduler.jobs.values())


def test_the_actions_per_job_do_not_grow_with_the_graph():
    layers = [[f"{layer}a", f"{layer}b"] for layer in range(2500)]
    inputs = {job: layers[n - 1] if n else [] for n, layer in enumerate(layers) for job in layer}
    world = World(inputs, dict.fromkeys(inputs, (1,)), failing=())
    world.run(targets=layers[-1])
    assert world.reached == {0, 1}
    assert world.performed < 12 * len(inputs)


def paused_at(horizon):
    story = Story()
    story.handle(e.Started())
    story.expect(e.TargetAdded(0, [e.Need("rung", "a", horizon)]), e.Inspect("a"))
    for event in (e.NeedsFound("a", []), e.Ready("a", has_folder=True, held=False), e.TasksListed("a", [1])):
        story.handle(event)
    story.expect(observed("a", "paused"))
    assert (story.state("a"), story.active_ids) == ("paused", 0)
    return story


@pytest.mark.parametrize("horizon", [300, None])
def test_a_paused_job_goes_on_when_something_needs_more_of_it(horizon):
    story = paused_at(100)
    story.expect(e.TargetAdded(1, [e.Need("later", "a", horizon)]), e.Observe("a", 0))
    story.expect(observed("a", "runnable"), e.Submit("a", 0, [1], ""))
    story.expect(e.TargetAdded(2, [e.Need("between", "a", 200)]))
    assert story.jobs["a"].horizon == horizon


def test_a_paused_job_rests_while_nothing_needs_more_of_it():
    story = paused_at(100)
    story.expect(e.TargetAdded(1, [e.Need("same", "a", 100), e.Need("earlier", "a", 50)]))
    assert story.jobs["a"].horizon == 100
