"""Successive halving on the local engine."""

import contextlib
import functools
import json
import random
from collections import Counter

import psutil
import pytest
from support.harness import wait_until
from support.sweep_lab import NINE, prepare, trained, up_to, winner

THREE = {name: NINE[name] for name in "abc"}
ONE_RUNG = '"loss", rungs=[3]'


def states(setup):
    return {row["name"]: row["state"] for row in json.loads(setup.sis("status", "--json", status=None))["jobs"]}


def test_losers_pause_and_go_on_when_something_needs_them(setup):
    prepare(setup, THREE, '"loss", rungs=[3, 6], keep=0.5')
    output = setup.manager()
    assert trained(setup) == up_to(a=6, b=9, c=3)
    assert winner(setup) == ("'b'", "3.0", "b 9")
    assert (setup / "output/table").read_text().splitlines() == [
        "run  step 3  step 6  end",
        "b         2       4    3  best",
        "a         1       6",
        "c         3",
    ]
    assert "WARNING" not in output and "ERROR" not in output
    assert [states(setup)[name] for name in "abc"] == ["paused", "finished", "paused"]

    setup.manager()
    setup.sis("gc", "--yes")
    assert trained(setup) == up_to(a=6, b=9, c=3)

    prepare(setup, THREE, '"loss", rungs=[3, 6], keep=0.5', more='tk.register_output("c", runs["c"].last_checkpoint)')
    assert [states(setup)[name] for name in "ac"] == ["paused", "runnable"]
    setup.manager()
    assert trained(setup) == up_to(a=6, b=9, c=9)
    assert (setup / "output/c/state").read_text() == "c 9"


def test_a_larger_sweep_reuses_all_that_was_trained(setup):
    prepare(setup, {"a": "1 1 5", "b": "2 2 2"}, ONE_RUNG)
    setup.manager()
    assert (trained(setup), winner(setup)[0]) == (up_to(a=9, b=3), "'a'")
    prepare(setup, {"a": "1 1 5", "b": "2 2 2", "c": "3", "d": "4"}, ONE_RUNG)
    setup.manager()
    assert (trained(setup), winner(setup)[0]) == (up_to(a=9, b=9, c=3, d=3), "'b'")


def test_a_running_manager_continues_a_loser_that_a_callback_asks_for(setup):
    more = 'tk.register_callback(lambda _: tk.register_output("b", runs["b"].out_dir), sweep.out_name)'
    prepare(setup, {"a": "1", "b": "2"}, ONE_RUNG, more=more)
    setup.manager()
    assert trained(setup) == up_to(a=9, b=9)


def test_a_run_that_is_needed_anyway_is_judged_at_the_rung_and_holds_nobody_up(setup):
    prepare(setup, {"a": "2 0", "b": "1 5"}, ONE_RUNG, more='tk.register_output("a", runs["a"].out_dir)')
    hold = setup.write("wait.a.6")
    manager = setup.start_manager()
    wait_until((setup / "output/checkpoint").exists)
    hold.unlink()
    manager.wait()
    assert (trained(setup), winner(setup)[0]) == (up_to(a=9, b=9), "'b'")


def test_a_script_that_never_asks_is_stopped_after_its_next_checkpoint(setup):
    prepare(setup, {"a": "2 0", "b": "1 5"}, ONE_RUNG)
    setup.write("deaf.a")
    setup.write("wait.a.4")
    setup.manager()
    assert (trained(setup), winner(setup)[0], states(setup)["a"]) == (up_to(a=4, b=9), "'b'", "paused")


def test_failures_and_nan_lose_and_the_next_in_line_replaces_a_finalist_that_fails(setup):
    prepare(setup, {"a": "crash", "b": "nan", "c": "9 crash", "d": "8 inf", "e": "7"}, '"loss", "max", [3], 0.2')
    setup.manager()
    assert winner(setup) == ("'e'", "7.0", "e 9")
    table = [line.split(None, 1)[1].split(": ")[0] for line in (setup / "output/table").read_text().splitlines()[1:]]
    assert [line.split() for line in table] == [
        ["7", "7", "best"],
        ["-", "failed"],
        ["-", "reported", "nan"],
        ["9", "-", "failed"],
        ["8", "-", "reported", "inf"],
    ]
    setup.manager()


def test_pauses_use_up_no_resubmissions_and_a_run_that_does_loses(setup):
    setup.settings("MAX_SUBMIT_RETRIES = 1")
    prepare(setup, {"a": "killed", "b": "2"}, '"loss", rungs=[1, 2, 3]')
    assert "retry_error" in setup.manager()
    assert (trained(setup), winner(setup)[0]) == (up_to(b=9), "'b'")


def test_a_run_whose_input_fails_has_not_been_tried_and_is_waited_for(setup):
    more = 'runs["a"].add_input(train("first", "crash").out_dir)'
    prepare(setup, {"a": "1", "b": "2"}, ONE_RUNG, more=more)
    setup.manager(status=1)
    assert trained(setup) == up_to(b=3)
    assert "it has crashed" in setup.sis("why", "output/name", status=None)


def test_without_rungs_all_run_to_their_end_and_scores_can_be_compared_by_name(setup):
    more = """
    best = SelectBestJob({"swept": sweep.out_score, "baseline": 2.5, "diverged": float("nan")})
    tk.register_output("best", best.out_name)
    tk.register_output("both", best.out_table)
    """
    prepare(setup, {"a": "1 1 3", "b": "3 3 2", "c": "0 crash"}, '"loss"', more=more)
    setup.manager()
    assert (trained(setup), winner(setup)[0]) == (up_to(a=9, b=9, c=3), "'b'")
    assert (setup / "output/best").read_text().strip() == "'swept'"
    assert (setup / "output/both").read_text().splitlines()[:2] == ["results   score", "swept         2  best"]


def test_if_every_run_fails_the_sweep_goes_on_once_they_are_retried(setup):
    prepare(setup, {"a": "1", "b": "2"}, ONE_RUNG)
    bug = setup.write("bug")
    assert "it has crashed" in setup.manager(status=1)
    bug.unlink()
    setup.sis("retry", "TrainingJob")
    setup.manager()
    assert winner(setup)[0] == "'a'"


def test_a_run_that_is_retried_before_the_others_arrive_takes_part(setup):
    prepare(setup, {"a": "crash", "b": "2"}, ONE_RUNG)
    hold = setup.write("wait.b.1")
    manager = setup.start_manager()
    wait_until(lambda: "error: " in manager.output)
    setup.write("fixed")
    setup.sis("retry", "alias/a")
    hold.unlink()
    manager.wait()
    assert winner(setup)[0] == "'a'"


def test_a_stopped_run_is_waited_for_until_it_is_accepted(setup):
    prepare(setup, {"a": "1", "b": "2"}, ONE_RUNG)
    setup.write("wait.b.2")
    manager = setup.start_manager()
    wait_until(lambda: "b 2" in setup.runs() and (setup / "alias/b/output/checkpoints/step-2").exists())
    setup.sis("stop", "alias/b")
    assert "sis stop --accept" in manager.wait(1)
    setup.sis("stop", "--accept", "alias/b")
    setup.manager()
    assert (trained(setup), winner(setup)[0]) == (up_to(a=9, b=2), "'a'")
    assert (setup / "output/table").read_text().splitlines()[2].split(None, 2) == ["b", "2", "cut short at step 2"]


def test_reopening_an_accepted_winner_makes_the_sweep_stale_but_not_the_rung_that_it_had_reached(setup):
    prepare(setup, {"a": "1", "b": "2 5", "c": "3"}, ONE_RUNG)
    setup.manager()
    prepare(setup, {"b": "2 5", "c": "3"}, ONE_RUNG, more='sweep.add_alias("sweep")')
    setup.sis("stop", "--accept", "alias/b")
    setup.manager()
    assert winner(setup) == ("'b'", "2.0", "b 3")
    assert "best, cut short at step 3" in (setup / "output/table").read_text()
    assert "stale" not in setup.manager().replace(str(setup.path), "")
    assert "Stale now: sweep. " in setup.sis("retry", "--reopen", "alias/b")
    assert "as cut short at step 3, which has since been continued" in setup.manager()
    setup.sis("retry", "--fresh", "alias/sweep")
    setup.manager()
    assert winner(setup) == ("'b'", "5.0", "b 9")


def test_a_user_of_a_selection_shows_the_winners_metrics(setup):
    more = """
        other = Sweep({"c": train("c", "4")}, "loss")
        user = SelectBestJob({"other": other.out_score, "sweep": sweep.out_score}).add_alias("user")
        tk.register_output("user", user.out_name)
    """
    prepare(setup, {"a": "2", "b": "1 3"}, ONE_RUNG, more=more)
    setup.manager()
    (row,) = json.loads(setup.sis("table", "user", "--metric", "loss", "--json"))["rows"]
    assert (row["metrics"], row["metric_steps"]) == ({"loss": 3}, {"loss": 9})
    assert (setup / "work" / row["training"]).samefile(setup / "alias/b")


def test_a_winner_without_a_checkpoint_is_named_as_the_reason_for_the_missing_output(setup):
    prepare(setup, {"a": "2", "b": "1"}, '"loss"')
    setup.write("train.py", (setup / "train.py").read_text().replace("        save(step)", "        pass"))
    assert "never wrote it, as the winner 'b' has saved no whole checkpoint" in setup.manager()


def test_a_metric_that_no_run_logs_is_an_error_that_lists_the_names(setup):
    prepare(setup, {"a": "1", "b": "2"}, '"eval_loss", rungs=[3]')
    output = setup.manager(status=1)
    assert "No run has logged the metric 'eval_loss' by step 3. The runs have logged: loss, rate." in output
    assert trained(setup) == up_to(a=3, b=3)


def test_starting_a_loser_afresh_takes_the_choices_along(setup):
    prepare(setup, {"a": "1", "b": "2"}, ONE_RUNG)
    setup.manager()
    setup.sis("retry", "--fresh", "alias/b")
    assert setup.jobs("Sweep") == setup.jobs("SweepRung") == []
    setup.manager()
    assert trained(setup) == {"a": list(range(1, 10)), "b": [1, 2, 3] * 2}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))])
def test_the_winner_is_the_same_when_managers_and_workers_are_killed_at_random(setup, seed):
    setup.settings("MAX_SUBMIT_RETRIES = 100")
    prepare(setup, NINE, arguments='recover=Recovery(retries=100, after=0), env={"STEP_S": 0.1}')
    chance, manager, kills = random.Random(seed), setup.start_manager(), Counter()
    victims = ["manager", "script", "worker"] * 4
    chance.shuffle(victims)
    # By the number of steps trained, so that a slow machine gets as many kills as a fast one, at all stages
    for steps, victim in zip(sorted(chance.sample(range(1, 38), len(victims))), victims, strict=True):
        scripts = wait_until(functools.partial(scripts_after, setup, steps, manager))
        if manager.process.poll() is not None:
            break
        with contextlib.suppress(psutil.Error):
            if victim == "manager":
                manager.kill()
                manager = setup.start_manager()
            else:
                script = chance.choice(scripts)
                (script if victim == "script" else script.parent()).kill()
            kills[victim] += 1
    manager.wait()
    assert winner(setup) == ("'b'", "3.0", "b 9")
    assert [max(trained(setup)[name]) for name in NINE] == [6, 9, 6, 3, 3, 3, 3, 3, 3]
    assert len(setup.jobs("SweepRung")) == 2
    assert len(kills) == 3
    assert len(setup.runs()) <= 39 + 2 * (kills["script"] + kills["worker"])  # a checkpoint every two steps
    print(f"{len(setup.runs())} steps instead of 81, with these kills: {dict(kills)}")


def scripts_after(setup, steps, manager):
    """Those that are running, once so many steps are trained. True if the manager has ended."""
    found = []
    for process in setup.processes() if len(setup.runs()) >= steps else ():
        with contextlib.suppress(psutil.Error):
            if any(word.endswith("train.py") for word in process.cmdline()):
                found.append(process)
    return found or manager.process.poll() is not None
