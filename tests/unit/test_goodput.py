"""Where a training's time went and which nodes it held, from records whose times the test chooses."""

import os
import random

import pytest

from sisyphus import global_settings as gs
from sisyphus.base import versioned_json
from sisyphus.base.process import ProcessId
from sisyphus.cli.goodput import goodput_lines
from sisyphus.store import archive, timing
from sisyphus.store.gang_files import End, NodeEntry, RegistryFiles, Roster
from sisyphus.store.job_records import JobRecords
from sisyphus.store.records import Cause, CheckpointLayout, Claim, Intent, Outcome, Policy, Restart, Step, Verdict
from sisyphus.store.task_files import TaskFiles
from sisyphus.store.timing import Stopwatch, Timing
from sisyphus.views.attempts import attempts
from sisyphus.views.goodput import Goodput, losses, total
from sisyphus.views.nodes import NodeHistory

HOUR = 3600
ME = ProcessId.own()
FAILED, LOST = Outcome(Cause.FAILED), Outcome(Cause.LOST)


class Training:
    """Writes a job's records. Times are in hours."""

    def __init__(self, folder):
        self.folder, self.files, self.number = folder, TaskFiles(str(folder), "run", 1), 0

    def attempt(self, submitted, started, **claim):
        self.number += 1
        rqmt, policy = {"gpu": 1}, Policy(resumable=True, checkpoints=CheckpointLayout())
        self.files.publish(self.number, Intent(ME, "slurm", None, rqmt, rqmt, rqmt, policy, None, submitted * HOUR))
        self.claim = Claim("a", "slurm", ME, **{"nodes": 1, **claim}, gpus="", time=started * HOUR)
        self.files.publish(self.number, self.claim)
        self.registry = RegistryFiles(self.files, self.number)

    def steps(self, generation, first, last, first_at, saving=0):
        """One in each hour."""
        last_at = (first_at + last - first) * HOUR
        self.timing(generation, Timing(saving * HOUR, first, first_at * HOUR, 1, last, last_at, last_at))

    def timing(self, generation, record):
        self.registry.enter(generation)
        with open(f"{self.files.registry_folder(self.number, generation)}/{timing.NAME}", "wb") as file:
            file.write(versioned_json.encode(record))

    def restart(self, generation, at, checkpoint, outcome=FAILED):
        self.files.record_restart(self.number, Restart(outcome, checkpoint, at * HOUR, generation))

    def end(self, at, checkpoint, step=Step.DONE):
        outcome = Outcome(Cause.SUCCEEDED) if step is Step.DONE else FAILED
        self.files.publish(self.number, Verdict(outcome, None, step, at * HOUR, checkpoint))

    def node(self, name, seen, came=0, **more):
        self.registry.register(NodeEntry(name, ME, [], "", name=name, time=came * HOUR, **more))
        os.utime(f"{self.files.nodes_folder(self.number)}/node.{name}", (seen * HOUR,) * 2)

    def generation(self, number, nodes, started, ended=None, dropped=""):
        self.registry.enter(number)
        self.registry.publish_roster(number, Roster(list(nodes), list(nodes), time=started * HOUR))
        if ended is not None:
            self.registry.publish_end(number, End(LOST, list(dropped), list(dropped)))
            os.utime(f"{self.files.registry_folder(self.number, number)}/end", (ended * HOUR,) * 2)

    def rows(self):
        return attempts(JobRecords(str(self.folder)))

    def losses(self):
        return losses(JobRecords(str(self.folder)), self.rows())

    def lost_nodes(self):
        return [one.host for one in NodeHistory(JobRecords(str(self.folder)), "run", 1, 1, self.claim).lost()]

    def clean_up(self):
        (self.folder / "finished").touch()
        archive.clean_up(str(self.folder))
        assert not os.path.exists(self.files.records_folder)


@pytest.fixture
def training(tmp_path):
    return Training(tmp_path)


def test_the_time_is_split_by_the_reported_steps_also_after_clean_up(training):
    training.attempt(submitted=1, started=3)
    training.steps(0, 1, 10, first_at=6, saving=2)  # 2 h to start; the last step ends at 17
    training.restart(0, at=18, checkpoint=7)
    training.steps(1, 8, 12, first_at=21, saving=1)  # 2 h to start; the last ends at 26
    training.end(at=27, checkpoint=12, step=Step.SUBMIT)
    training.attempt(submitted=28, started=32)
    training.steps(0, 13, 20, first_at=35)  # 2 h to start; the last ends at 42
    training.end(at=45, checkpoint=20)
    found = training.losses()
    assert found.goodput == Goodput(
        44, training=20, saving=3, restarting=6, repeated=3, waiting=7, start_and_end=5, unknown=0
    )
    assert found[:4] == (2, 3, 3, 5)
    training.clean_up()
    assert training.losses() == found


def test_steps_are_repeated_from_where_a_later_run_really_went_on(training):
    training.attempt(submitted=1, started=1)
    training.steps(0, 1, 10, first_at=2)
    training.restart(0, at=11, checkpoint=10)
    training.restart(1, at=13, checkpoint=5)  # it made no step, and that checkpoint was set aside
    training.steps(2, 6, 10, first_at=14)
    training.end(at=18, checkpoint=10)
    assert training.losses().goodput == Goodput(
        17, training=10, saving=None, restarting=2, repeated=5, waiting=0, start_and_end=0, unknown=0
    )


@pytest.mark.parametrize("first_step", [None, 6])
def test_a_run_that_is_resized_as_soon_as_it_steps_counts_as_restarting(training, first_step):
    training.attempt(submitted=1, started=1)
    training.steps(0, 1, 5, first_at=2)
    training.restart(0, at=6, checkpoint=5)
    training.timing(1, Timing(HOUR, first_step, 9 * HOUR, 0, 6, 9 * HOUR, 9 * HOUR))
    training.restart(1, at=10, checkpoint=6, outcome=Outcome(Cause.INTERRUPTED, resizing=True))
    training.steps(2, 7, 10, first_at=11)
    training.end(at=14, checkpoint=10)
    assert training.losses().goodput == Goodput(
        13, training=9, saving=1, restarting=3, repeated=0, waiting=0, start_and_end=0, unknown=0
    )


def test_the_time_for_which_it_lay_failed_is_left_out(training):
    training.attempt(submitted=1, started=2)
    training.steps(0, 1, 5, first_at=3)
    training.end(at=7, checkpoint=5, step=Step.FAIL)
    training.attempt(submitted=100, started=102)
    training.steps(0, 6, 10, first_at=103)
    training.end(at=107, checkpoint=10)
    goodput = training.losses().goodput
    assert (goodput.hours, goodput.training, goodput.waiting) == (13, 10, 3)


@pytest.mark.parametrize(("is_pruned", "repeated", "unknown"), [(False, 1, 7), (True, None, 8)])
def test_what_a_script_that_reports_nothing_hides_is_not_shown_as_zero(training, is_pruned, repeated, unknown):
    training.attempt(submitted=1, started=2)
    if not is_pruned:
        (checkpoint := training.folder / "output/checkpoints/step-10").mkdir(parents=True)
        os.utime(checkpoint, (5 * HOUR,) * 2)
    training.restart(0, at=6, checkpoint=10)
    training.end(at=10, checkpoint=20)
    goodput = training.losses().goodput
    assert goodput == Goodput(9, None, None, None, repeated, waiting=1, start_and_end=None, unknown=unknown)
    assert "training ?" in [" ".join(line.split()) for line in goodput_lines(goodput, "Time")]
    assert total([goodput, Goodput(2, 2, 0, 0, 0, 0, 0, 0), None])[:4] == (11, 2, None, None)


@pytest.mark.parametrize("seed", range(30))
def test_the_parts_add_up_whatever_the_clocks_say(training, seed):
    chance = random.Random(seed)
    training.attempt(submitted=1, started=2)
    for generation in range(4):
        if chance.random() < 0.8:
            first, last, *times = (chance.uniform(0, 30) for _ in range(5))
            first_at, last_at, busy_until = (at * HOUR for at in times)
            training.timing(
                generation, Timing(chance.uniform(0, 9) * HOUR, first, first_at, 1, last, last_at, busy_until)
            )
        if generation < 3:
            training.restart(generation, at=chance.uniform(0, 30), checkpoint=chance.choice([None, 1, 2]))
    training.end(at=21, checkpoint=3)
    hours, *parts = (part or 0 for part in training.losses().goodput)
    assert hours == pytest.approx(20) and sum(parts) == pytest.approx(20) and min(parts) > -1e-9


def test_gpu_hours_count_the_nodes_that_were_held_also_after_clean_up(training):
    training.attempt(submitted=1, started=1, nodes=3, sizes=[2, 3])
    training.node("a", seen=11)
    training.node("b", seen=3)
    training.node("c", seen=11, left=True)
    training.node("d", came=6, seen=11, request=1)
    training.node("e", came=7, seen=8, request=1, left=True)
    training.generation(0, "abc", started=1, ended=3, dropped="b")
    training.restart(0, at=3, checkpoint=1, outcome=LOST)
    training.generation(1, "", started=0, ended=3, dropped="b")
    training.generation(2, "ac", started=3, ended=7, dropped="b")
    training.restart(2, at=7, checkpoint=2, outcome=Outcome(Cause.INTERRUPTED, resizing=True))
    training.generation(3, "adc", started=7)
    training.end(at=11, checkpoint=3)
    (row,) = training.rows()
    assert row.gpu_hours == 10 + 2 + 10 + 5 + 1
    assert (row.sizes, row.full_size) == ([(HOUR, 3, 2), (3 * HOUR, 2, 4), (7 * HOUR, 3, 4)], 3)
    assert (training.losses().restarts, training.lost_nodes()) == (1, ["b"])
    training.clean_up()
    assert training.rows() == [row]


@pytest.mark.parametrize("has_left", [False, True])
def test_a_spare_that_is_gone_is_not_counted_although_no_end_has_dropped_it(training, has_left):
    training.attempt(submitted=1, started=1, nodes=1, spares=1)
    training.node("a", seen=11, lost=["b"])
    training.node("b", seen=3, left=has_left)
    training.generation(0, "a", started=1)
    assert training.lost_nodes() == ["b"]
    training.end(at=11, checkpoint=None)
    assert training.rows()[0].gpu_hours == pytest.approx(12 + gs.HEARTBEAT_TIMEOUT / HOUR)


def test_nodes_that_leave_as_the_attempt_ends_are_not_lost(training):
    training.attempt(submitted=1, started=1, nodes=2)
    training.node("a", seen=3)
    training.node("b", seen=3, left=True)
    training.generation(0, "ab", started=1, ended=3, dropped="b")
    assert training.lost_nodes() == []


def test_the_stopwatch_keeps_saves_out_of_the_steps_and_goes_on_in_the_next_process(tmp_path, monkeypatch):
    class Clock:
        now = 100
        time = monotonic = classmethod(lambda cls: cls.now)

    monkeypatch.setattr(timing, "time", Clock)
    folder = tmp_path / "registry.1.0"
    watch = Stopwatch(str(folder))
    watch.note_step(10, is_due=False)
    Clock.now = 102
    with pytest.raises(SystemExit), watch.saving(), watch.saving():
        Clock.now = 107
        raise SystemExit
    Stopwatch(str(folder)).note_step(20, is_due=False)
    assert versioned_json.read(str(folder / timing.NAME), Timing.parse) == Timing(5, 10, 100, 10, 20, 102, 102)
