"""`sis stop --accept`, and taking it back."""

import json
import signal

import pytest
from support import sweep_lab
from support.accept_lab import prepare
from support.harness import wait_until
from support.training_lab import log, release, runs, told

from sisyphus.store.training_notes import cut_short

SETTINGS = """
HEARTBEAT_TIMEOUT = 3
STOP_GRACE_PERIOD = {grace}

def on_job_failure(job):
    open("hook ran", "w").close()
"""


def running(setup, *words, grace=100, **options):
    setup.settings(SETTINGS.format(grace=grace))
    prepare(setup, words, **options)
    manager = setup.start_manager()
    told(setup, "0.0")
    return manager


def accepted_step(setup):
    record = cut_short(str(setup.job("TrainingJob")))
    return record and record.step


def test_a_running_training_saves_its_users_go_on_and_reopening_makes_them_stale(setup):
    more = """
Export(train.out_dir).add_alias("export")
tk.register_output("names", Export(train.out_dir).out)
each = train.on_checkpoint(lambda step, checkpoint: score(checkpoint, gate="train.py"))
tk.register_output("best", SelectBestJob(each, mode="max").out_checkpoint)
"""
    manager = running(setup, arguments="nodes=2, recover=Recovery()", more=more)
    said = setup.sis("stop", "t*", "--accept")
    assert "Accepted train as finished at step 5.\nexport needs the out_dir of train" in said
    manager.wait()
    assert (accepted_step(setup), runs(setup), (setup / "hook ran").exists()) == (5, 1, False)
    assert sorted(setup.runs()) == ["score 1", "score 5", "score 5"]
    assert (setup / "output/best/model/weights").read_text() == "5"
    assert "is finished already" in setup.sis("stop", "train", "--accept")
    assert "stale" not in setup.manager()

    assert "Stale now: " in setup.sis("retry", "train", "--reopen")
    assert accepted_step(setup) is None
    release(setup, "end")
    stale = [line for line in setup.manager().splitlines() if "as cut short at step 5" in line]
    assert [sum(kind in line.partition(" but ")[0] for line in stale) for kind in ("Export", "Score")] == [1, 1]
    assert told(setup, "1.0")["UPHILL_LAST_CHECKPOINT"].endswith("step-5")
    assert (setup.job("TrainingJob") / "output/last_checkpoint/model/weights").read_text() == "9"


@pytest.mark.parametrize("options", [(), ("--signal", "KILL")], ids=["after its grace period", "killed"])
def test_one_that_cannot_save_ends_at_its_newest_checkpoint(setup, options):
    pattern = "checkpoints=CheckpointPattern('ckpt-{step}')"
    manager = running(setup, "deaf", "pattern", grace=1, arguments=pattern)
    assert "at step 1. That is its newest checkpoint" in setup.sis("stop", "train", "--accept", *options)
    manager.wait()
    assert (setup.runs(), (setup / "hook ran").exists()) == (["score 1"], False)
    assert (setup.job("TrainingJob") / "output/last_checkpoint/model/weights").read_text() == "1"


def test_one_that_has_not_saved_yet_is_accepted_if_it_saves_now(setup):
    manager = running(setup, "unsaved")
    assert "no whole checkpoint yet" in setup.sis("stop", "train", "--accept", "--signal", "TERM", status=1)
    [answer] = json.loads(setup.sis("stop", "--all", "--accept", "--json"))["stopped"]
    assert (answer["name"], answer["ended"], answer["step"]) == ("train", True, 5)
    manager.wait()


def test_one_without_a_checkpoint_that_cannot_save_goes_on_to_its_end(setup):
    manager = running(setup, "deaf", "unsaved", grace=1)
    assert "train is not accepted: it has no whole checkpoint" in setup.sis("stop", "train", "--accept", status=1)
    release(setup, "end")
    manager.wait()
    assert (setup.runs(), runs(setup), accepted_step(setup)) == (["score 9"], 1, None)


def test_the_worker_sees_it_through_when_the_command_is_interrupted(setup):
    manager = running(setup, "deaf", grace=3)
    command = setup.start("stop", "train", "--accept")
    wait_until(lambda: "asked to save" in log(setup))
    command.process.send_signal(signal.SIGINT)
    manager.wait()
    assert (accepted_step(setup), setup.runs()) == (1, ["score 1"])


@pytest.mark.parametrize("state", ["stopped", "failed", "lost"])
def test_one_that_has_ended_is_accepted_at_its_newest_checkpoint(setup, state):
    manager = running(setup, "fails" if state == "failed" else "deaf")
    if state == "lost":
        manager.kill()
        setup.end_processes()
    else:
        if state == "stopped":
            setup.sis("stop", "train")
        manager.wait(1)
    assert "Accepted alias/train as finished at step 1.\nThe out_dir" in setup.sis("stop", "alias/train", "--accept")
    setup.manager()
    assert (setup.runs(), runs(setup)) == (["score 1"], 1)
    assert "finished" in setup.sis("why", "train")


def test_a_queued_one_is_accepted_under_a_running_manager(setup):
    manager = running(setup, "deaf", arguments="rqmt={'cpu': 2}")
    setup.sis("stop", "train")
    manager.wait(1)
    prepare(setup, ["deaf"], "rqmt={'cpu': 2}", 'tk.register_output("first", Blocker().out)')
    manager = setup.start_manager()
    wait_until(setup.runs)
    setup.sis("retry", "train")
    wait_until((setup.job("TrainingJob") / ".uphill/run.1/intent.2").exists)
    assert "Accepted train as finished at step 1.\n" in setup.sis("stop", "train", "--accept")
    setup.write("go")
    manager.wait()
    assert (setup.runs()[-1], runs(setup)) == ("score 1", 1)


def test_a_sweep_goes_on_when_a_paused_run_and_a_running_one_are_accepted(setup):
    sweep_lab.prepare(setup, {"a": "1", "b": "2", "c": "3"}, '"loss", rungs=[6]')
    setup.write("wait.b.2")
    manager = setup.start_manager()
    wait_until(lambda: "a 6" in setup.runs() and "b 2" in setup.runs() and "paused" in setup.sis("why", "a"))
    assert "Accepted a as finished at step 6.\n" in setup.sis("stop", "a", "--accept")
    assert "at step 2" in setup.sis("stop", "b", "--accept", "--signal", "TERM")
    assert "ERROR" not in manager.wait()
    assert sweep_lab.winner(setup)[2] == "a 6"


def test_what_cannot_be_accepted_is_refused_and_left_as_it_is(setup):
    prepare(setup, ["unsaved", "fails"])
    assert "train is not accepted: it has not started" in setup.sis("stop", "train", "--accept", status=1)
    setup.manager(status=1)
    assert "train is not accepted: it has no whole checkpoint" in setup.sis("stop", "train", "--accept", status=1)
    assert "last is no training" in setup.sis("stop", "last", "--accept", status=1)
    assert "no training is among" in setup.sis("stop", "las*", "--accept", status=1)
    assert (setup.job("TrainingJob") / "error.run.1").exists()
