"""The supervisor's decisions, without processes or clocks."""

from typing import get_args

import pytest

from sisyphus.attempts.policy import STOPPED_BY_USER
from sisyphus.rendezvous.gang import Generation
from sisyphus.store.gang_files import Roster
from sisyphus.store.records import Cause, Outcome
from sisyphus.worker.states import (
    Aborting,
    Action,
    AwaitingDisk,
    AwaitingRoster,
    Concluded,
    Concluding,
    Delaying,
    Do,
    Done,
    Event,
    GenerationEnded,
    GiveUp,
    InRoster,
    Killing,
    Leaving,
    Pausing,
    Preparing,
    Raise,
    Report,
    Running,
    Seen,
    Signalled,
    Spare,
    State,
    Stopping,
    StopTask,
    TaskEnded,
    WriteFailed,
    step,
)

SUCCESS, FAILURE = Outcome(Cause.SUCCEEDED), Outcome(Cause.FAILED, "rank 1 exited with status 1")
SIGTERM = Outcome(Cause.INTERRUPTED, "it received SIGTERM")
BY_USER = Outcome(Cause.INTERRUPTED, STOPPED_BY_USER)
DISK_FULL = OSError(28, "No space left on device")


def in_roster(number, nodes=2, end=None):
    names = [f"node{index}" for index in range(nodes)]
    return InRoster(Generation(number, Roster(names, names, "10.0.0.1", 29500, names), 0, number, end))


def story(state, *events):
    done = []
    for event in events:
        state, actions = step(state, event)
        done += actions
    return state, done


def test_a_task_runs_and_its_master_gives_the_verdict():
    state, actions = story(Delaying(), Seen.TIMER, in_roster(0), Seen.PROCESSES_GONE)
    assert (state, actions) == (Running(0), [Do.MEASURE_USAGE, Do.CLEAR_HOST, Do.START_TASK])
    state, actions = story(state, TaskEnded(SUCCESS), GenerationEnded(SUCCESS), Seen.PROCESSES_GONE)
    assert actions == [Report(SUCCESS), StopTask(SUCCESS), Do.CLOSE_TASK, Do.CONFIRM_STOP]
    assert story(state, Seen.ALL_STOPPED, Seen.ALL_STOPPED, Concluded(SUCCESS)) == (Done(0, SUCCESS), [Do.CONCLUDE])


def test_a_restart_waits_for_its_pause_and_may_have_fewer_nodes():
    state, actions = story(Concluding(0), Concluded(None), Seen.ALL_STOPPED, in_roster(0, end=FAILURE))
    assert (state, actions) == (Pausing(0), [Do.TIME_PAUSE])
    assert step(state, Seen.TIMER) == (AwaitingRoster(0), [Do.ALLOW_RESTART])
    assert story(state, Seen.TIMER, in_roster(2, nodes=1), Seen.PROCESSES_GONE)[0] == Running(2)


def test_a_stop_during_the_pause_prevents_the_restart():
    for request in (Seen.USER_WARNING, Seen.USER_STOP, Seen.USER_KILL):
        assert story(Pausing(0), request, Seen.NO_RESTART, Seen.TIMER) == (AwaitingRoster(0), [GiveUp(BY_USER)])


def test_a_signal_ends_the_generation_and_a_later_result_does_not_count():
    events = Signalled(SIGTERM), GenerationEnded(SIGTERM), TaskEnded(SUCCESS)
    assert story(Running(0), *events) == (Stopping(0), [GiveUp(SIGTERM), StopTask(SIGTERM)])


def test_a_warning_asks_the_task_to_save_and_stops_nothing():
    for warning in (Seen.WARNING, Seen.USER_WARNING):
        assert step(Running(0), warning) == (Running(0), [Do.WARN])


def test_only_a_kill_cuts_the_grace_period_short():
    assert story(Stopping(0), Signalled(SIGTERM), Seen.USER_STOP, Seen.DROPPED, Seen.TIMER) == (Stopping(0), [])
    assert step(Stopping(0), Seen.USER_KILL) == (Killing(0), [Do.KILL])


def test_a_generation_that_ends_before_the_start_is_only_confirmed():
    for events in ([in_roster(0, end=FAILURE)], [in_roster(0), GenerationEnded(FAILURE)]):
        state, actions = story(AwaitingRoster(), *events, Seen.PROCESSES_GONE)
        assert state == AwaitingRoster(0) and Do.START_TASK not in actions and actions[-1] is Do.CONFIRM_STOP


def test_a_spare_steps_in():
    assert story(AwaitingRoster(), Seen.SPARE, Seen.NOT_SPARE, in_roster(1), Seen.PROCESSES_GONE)[0] == Running(1)


def test_a_signalled_spare_leaves_without_ending_the_generation():
    assert step(Spare(), Signalled(SIGTERM)) == (Done(), [Do.LEAVE])


def test_a_dropped_node_confirms_its_stop_before_it_leaves():
    state, actions = story(Running(0), GenerationEnded(FAILURE), Seen.DROPPED, Seen.PROCESSES_GONE, Seen.DROPPED)
    assert (state, actions[-2:]) == (Done(0), [Do.CONFIRM_STOP, Do.LEAVE])


def test_a_full_disk_is_waited_out():
    state, actions = story(Concluding(0), WriteFailed(DISK_FULL), Seen.ALL_STOPPED, Seen.TIMER, Seen.ALL_STOPPED)
    assert actions == [Do.TIME_RETRY, Do.CONCLUDE]
    assert step(state, Concluded(SUCCESS)) == (Done(0, SUCCESS), [])


def test_a_full_disk_is_not_waited_out_for_ever_nor_after_a_signal():
    state, actions = story(Concluding(0), *[WriteFailed(DISK_FULL), Seen.TIMER] * 100)
    assert (state, actions) == (Done(0), [*[Do.TIME_RETRY] * 24, Raise(DISK_FULL)])
    events = WriteFailed(DISK_FULL), Signalled(SIGTERM), WriteFailed(DISK_FULL)
    assert story(Concluding(0), *events) == (Done(0), [Do.TIME_RETRY, Raise(DISK_FULL)])


def test_a_supervisor_that_crashes_still_gives_its_task_the_grace_period():
    actions = [StopTask(Outcome(Cause.INTERRUPTED)), Do.CLOSE_TASK]
    assert story(Running(0), Seen.CRASH, TaskEnded(FAILURE), Seen.PROCESSES_GONE) == (Done(0), actions)


EVENTS = [
    *Seen,
    *(in_roster(number, nodes, end) for number in (0, 1, 2) for nodes in (1, 3) for end in (None, FAILURE)),
    *(kind(outcome) for kind in (TaskEnded, GenerationEnded, Concluded) for outcome in (SUCCESS, FAILURE)),
    Signalled(SIGTERM),
    Concluded(None),
    WriteFailed(DISK_FULL),
]
WITH_PROCESSES = (Running, Stopping, Killing, Aborting, Leaving)


@pytest.fixture(scope="module")
def steps():
    """Every event in every state that can be reached, as (before, event, after, actions)."""
    found, seen, pending = [], {Delaying()}, [Delaying()]
    while pending:
        before = pending.pop()
        for event in EVENTS:
            after, actions = step(before, event)
            found.append((before, event, after, actions))
            if after not in seen:
                seen.add(after)
                pending.append(after)
    return found


def test_the_walk_covers_all_states_events_and_actions(steps):
    assert {type(before) for before, *_ in steps} == set(State.__subclasses__())
    assert {type(event) for event in EVENTS} == set(get_args(Event))
    performed = [action for *_, actions in steps for action in actions]
    assert {type(action) for action in performed} == set(get_args(Action)) and set(Do) <= set(performed)


def test_a_repeated_event_comes_to_rest(steps):
    """Or the loop would spin. It tells a change by identity."""
    for before, event, after, _ in steps:
        assert after is before or after != before
        rested, _ = step(after, event)
        assert step(rested, event)[0] is rested, (before, event)


def test_no_generation_starts_twice(steps):
    for before, event, after, actions in steps:
        assert after.generation >= before.generation
        assert (Do.START_TASK in actions) == (isinstance(before, Preparing) and isinstance(after, Running))
        if isinstance(after, Preparing) and after is not before:
            assert after.generation > before.generation and event.generation.end is None


def test_processes_are_gone_before_anything_else_happens(steps):
    for before, event, after, actions in steps:
        if Do.CONFIRM_STOP in actions:
            assert event is Seen.PROCESSES_GONE
        if isinstance(before, WITH_PROCESSES):
            assert Do.CONCLUDE not in actions and Do.LEAVE not in actions
            if not isinstance(after, WITH_PROCESSES) and event is not Seen.CRASH:  # the reaper then ends them
                assert event is Seen.PROCESSES_GONE and Do.CLOSE_TASK in actions


def test_a_superseded_node_kills_at_once_and_tells_nobody(steps):
    for before, event, after, actions in steps:
        if event is Seen.SUPERSEDED or isinstance(before, Leaving):
            assert isinstance(after, Leaving | Done) and set(actions) <= {Do.KILL, Do.CLOSE_TASK}
        if event is Seen.SUPERSEDED and isinstance(before, Running | Stopping | Aborting):
            assert actions == [Do.KILL]


def test_only_a_conclusion_gives_an_outcome_and_nothing_follows_it(steps):
    for before, event, after, actions in steps:
        if isinstance(before, Done):
            assert (after, actions) == (before, [])
        elif isinstance(after, Done) and after.outcome is not None:
            assert isinstance(before, Concluding) and event == Concluded(after.outcome)


def test_a_state_that_waits_for_the_timer_has_started_it(steps):
    for before, _, after, actions in steps:
        if isinstance(after, Pausing | AwaitingDisk) and after is not before:
            assert Do.TIME_PAUSE in actions or Do.TIME_RETRY in actions
