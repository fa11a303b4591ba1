"""Which runs go on, what makes two sweeps one, and which mistakes a construction catches."""

import math
import pickle
from fractions import Fraction

import numpy
import pytest

from sisyphus.base.errors import UserError
from sisyphus.jobs import Recovery, SelectBestJob, Sweep, TrainingJob
from sisyphus.jobs.selection.standings import Leg, Result, Standings, result_of


def runs(count=3):
    return {f"r{n:02}": TrainingJob("swept.py", [n]) for n in range(count)}


def after(standings, mode="min", keep=Fraction(1, 2), **scores):
    return standings.after(Leg(10, {name: Result(score) for name, score in scores.items()}), mode, keep)


@pytest.mark.parametrize(
    ("keep", "count", "expected"),
    [
        (1 / 3, 9, 3),
        (0.1, 30, 3),
        (0.07, 100, 7),
        (1 - 2 / 3, 9, 3),
        (0.34, 9, 4),
        (1 / 3, 10, 4),
        (1e-9, 9, 1),
        (1, 4, 4),
    ],
)
def test_the_share_is_rounded_up_despite_floats(keep, count, expected):
    sweep = Sweep(named := runs(count), "loss", rungs=[1], keep=keep)
    assert after(Standings(list(named), count), keep=sweep.keep, **dict.fromkeys(named, 1)).going_on == expected


@pytest.mark.parametrize(("mode", "order"), [("min", "cab"), ("max", "abc")])
def test_a_tie_goes_to_the_first_name(mode, order):
    assert after(Standings(list("abc"), 3), mode, b=2, a=2, c=1).order == list(order)


def test_a_run_without_a_score_counts_towards_the_total_but_never_goes_on():
    four = Standings(list("abcd"), 4)
    assert after(four, a=None, b=None, c=2, d=1)[:2] == (["d", "c"], 2)
    assert after(four, a=None, b=None, c=None, d=1)[:2] == (["d"], 1)


def test_those_that_came_further_rank_before_the_reserves_and_the_record_reads_back():
    second = after(after(Standings(list("abcd"), 4), a=1, b=2, c=4, d=3), a=9, b=8)
    assert second[:2] == (list("badc"), 1)
    assert Standings.parse(second.record()) == second


@pytest.mark.parametrize(
    ("step", "score"), [(5, None), (10, 3), (19, 3), (20, None), (30, 1), (40, None), (99, 2), (None, 2)]
)
def test_the_score_is_the_last_value_up_to_the_step(step, score):
    assert result_of([(10, 3), (20, math.nan), (30, 1), (40, -math.inf), (50, 2)], step).score == score


def test_the_id_is_pinned_and_ignores_what_cannot_change_the_choice():
    sweep = Sweep(runs(), "loss", rungs=[10, 30])
    assert sweep.job_id() == "sisyphus/jobs/Sweep.8jo9FgDiXfZo"
    assert sweep.earlier.creator.job_id() == "sisyphus/jobs/SweepRung.eyeAudkXZsDp"
    backwards = dict(reversed(runs().items()))
    assert Sweep(runs=backwards, metric="loss", mode="min", rungs=numpy.array([10, 30]), keep=Fraction(1, 3)) is sweep


def test_sweeps_that_begin_alike_share_their_first_choice():
    short, long = (Sweep(runs(), "loss", rungs=rungs) for rungs in ([10], [10, 30]))
    assert short is not long
    assert short.earlier.creator is long.earlier.creator.earlier.creator


def test_a_sweep_needs_its_runs_only_up_to_the_first_rung_and_saves_none_of_them():
    sweep = Sweep(runs(), "loss", rungs=[10])
    assert sweep._sis_inputs == {sweep.earlier}
    assert [path.horizon for path in sweep.earlier.creator._sis_inputs] == [10] * 3
    assert b"TrainingJob" not in pickle.dumps(sweep)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"runs": {}}, "one or more TrainingJobs"),
        ({"runs": lambda: list(runs().values())}, "dict of one or more"),
        ({"runs": lambda: {"a": runs()["r00"].out_dir}}, "not their outputs"),
        ({"runs": lambda: {"a": SelectBestJob({"x": 1})}}, "TrainingJobs"),
        ({"runs": lambda: dict.fromkeys("ab", runs()["r00"])}, "one job as both 'a' and 'b'"),
        ({"runs": lambda: dict(zip([1, "1"], runs(2).values(), strict=True))}, "same as text"),
        ({"runs": lambda: {"a": TrainingJob("once.py", recover=Recovery("disabled"))}}, "cannot go on after a pause"),
        ({"metric": None}, "metric=None"),
        ({"mode": "best"}, "no mode 'best'"),
        ({"metric": "loss:max"}, "Write metric=.loss., mode=.max."),
        *(({"rungs": rungs}, "rising whole steps") for rungs in (10, "10", [0], [30, 10], [10, 10], [1.5], [True])),
        *(({"keep": keep}, "above 0 and up to 1") for keep in (0, 3, -0.5, math.nan, "1/3", True)),
    ],
)
def test_a_bad_argument_is_named(change, message):
    arguments = {"runs": runs, "metric": "loss", "rungs": [10]} | change
    with pytest.raises(UserError, match=message):
        Sweep(**{name: value() if callable(value) else value for name, value in arguments.items()})


def test_plain_scores_need_names_and_give_no_checkpoint():
    assert not hasattr(SelectBestJob({"a": 1, "b": 2}), "out_checkpoint")
    for results in ([1, 2], {"a": runs()["r00"]}, {"a": 1, "b": runs()["r00"].on_checkpoint(max)}):
        with pytest.raises(UserError, match="dict of scores by name"):
            SelectBestJob(results)
