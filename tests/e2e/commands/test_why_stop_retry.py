"""`sis why`, `sis stop` and `sis retry`."""

import re
import shutil
import tarfile
import textwrap

import pytest
from support import training_lab
from support.harness import DATA, is_alive, wait_until
from support.inspect_lab import RECIPE, data, jobs, lab, shared_lab, states, stdout

QUICK = "HEARTBEAT_TIMEOUT = 5\n"


@pytest.fixture(scope="module")
def blocked(tmp_path_factory):
    setup = shared_lab(
        tmp_path_factory,
        r"""
        from sisyphus.jobs import TrainingJob
        train = TrainingJob(tk.Path("train.py"), nodes=2).add_alias("train")
        held, silent = Step("held"), Step("silent")
        held.hold()
        inputs = [train.out_dir, held.out, Step("greedy", rqmt={"gpu": 8}).out, tk.Path("corpus.txt")]
        output(Step("end", [Step("middle", inputs).out, Step("reader", [silent.score]).out]))
        """,
    )
    setup.write(
        "train.py",
        r"""
        import os, signal
        if os.environ["RANK"] == "1":
            raise SystemExit("\x1b[2Jloss is nan")
        signal.pause()
        """,
    )
    setup.manager(status=1)
    return setup


def test_why_names_each_root_cause_and_nothing_in_between(blocked):
    answer = data(blocked, "why", "end.txt", "config.py")
    causes = {
        cause["job"]["name"] if cause["job"] else cause["path"].rpartition("/")[2]: cause for cause in answer["causes"]
    }
    assert answer["state"] == "waiting"
    assert {name: cause["state"] for name, cause in causes.items()} == {
        "train": "error",
        "greedy": "error",
        "corpus.txt": "input_missing",
        "score": "input_missing",
        "held": "hold",
    }
    assert "the local engine has gpu=0" in causes["greedy"]["reason"]
    assert "middle, constructed at config.py:" in causes["corpus.txt"]["reason"]
    assert "silent is finished, but never wrote it" in causes["score"]["reason"]
    assert causes["score"]["commands"][0] == "sis retry --fresh silent config.py"
    assert "job.hold()" in causes["held"]["advice"]
    assert (causes["train"]["rank"], causes["train"]["log"].rpartition("/")[2]) == (1, "log.run.1.rank1")
    assert [(attempt["number"], attempt["cause"], attempt["nodes"]) for attempt in causes["train"]["attempts"]] == [
        (1, "failed", 2)
    ]


def test_why_as_text_shows_the_first_failing_rank_and_the_commands(blocked):
    text = stdout(blocked, "why", "train")
    assert "(rank 1 failed first)" in text and "    | loss is nan\n" in text and "\x1b" not in text
    assert text.endswith("    sis retry train\n    sis manager -r\n")
    assert "loss is nan" in stdout(blocked, "logs", "train")
    assert re.search(r"\ninput_missing .* needs it\.\nhold +held", stdout(blocked, "why", "end.txt"))
    assert stdout(blocked, "why", "silent") == "silent is finished.\n"


def test_retry_repeats_only_the_failed_ids_that_an_output_waits_for(setup):
    lab(setup, "output(Step('after', [Array(failing=2).add_alias('array').out])); output(Step('other', does='1 / 0'))")
    setup.manager(status=1)
    setup.write("mended")
    assert [one["name"] for one in data(setup, "retry", "after.txt")["retried"]] == ["array"]
    setup.manager(status=1)
    assert sorted(setup.runs()) == ["after", "id 1", "id 2", "id 2", "id 3", "other"]
    assert "--reopen" in setup.sis("retry", "array", status=1)
    assert "Name one job" in setup.sis("retry", "config.py", status=1)


def test_stopped_jobs_stay_stopped_until_they_are_retried_in_place(setup):
    does = "open('kept', 'a').write('x'); note(os.getpid()); wait_for('go'); note(read('kept'))"
    config = f"""
        output(Step("running", does={does!r}, rqmt={{"cpu": 2}}))
        output(Step("queued", rqmt={{"cpu": 2}}))
    """
    lab(setup, config, QUICK)
    setup.write("one.py", f"from lab import *\ndef py(): {config.split(chr(10))[1].strip()}")
    managers = [setup.start_manager("one.py")]
    pid = wait_until(lambda: setup.runs()[1:])[0]
    managers.append(setup.start_manager())
    wait_until(lambda: states(setup)["queued"] == "queue")
    assert "Queued or running: running, queued" in setup.sis("stop", status=1)

    stopped = data(setup, "stop", "--all", "config.py")["stopped"]
    assert {one["name"]: (one["task_ids"], one["ended"]) for one in stopped} == dict.fromkeys(
        ["running", "queued"], ({"run": [1]}, True)
    )
    assert not is_alive(pid)
    for manager in managers:
        manager.wait(1)
    setup.manager(status=1)
    assert setup.runs() == ["running", pid]
    assert {(job["state"], job["reason"]) for job in jobs(setup).values()} == {
        ("interrupted_not_resumable", "it was stopped by the user")
    }
    assert "sis retry running" in stdout(setup, "why", "running")

    setup.write("go")
    setup.sis("retry", "--all")
    setup.manager()
    assert {"xx", "queued"} <= set(setup.runs())


def test_a_training_saves_on_usr1_continues_on_retry_and_goes_further_when_reopened(setup):
    script = """
        def save_and_exit(*_):
            save(7)
            sys.exit(0)

        signal.signal(signal.SIGUSR1, save_and_exit)
        tell(found=os.listdir(OUT))
        if RUN == 0:
            forever()
        open(f"{OUT}/done", "w").close()
    """
    training_lab.prepare(setup, "recover=Recovery(after=0), done_file='done'", script)
    manager = setup.start_manager()
    training_lab.told(setup, "0.0")
    assert "Told out to stop." in stdout(setup, "stop", "out", "--signal", "sigusr1")
    manager.wait(1)
    assert training_lab.runs(setup) == 1
    assert "time limit" not in training_lab.log(setup)

    for run, flags in ((1, []), (2, ["--reopen"])):
        setup.sis("retry", "out", *flags)
        setup.manager()
        seen = training_lab.told(setup, f"{run}.0")
        assert seen["UPHILL_LAST_CHECKPOINT"].endswith("step-7") and "done" not in seen["found"]


def test_a_task_that_finishes_despite_usr1_is_not_followed_by_the_next(setup):
    lab(setup, "output(Two('two', does='wait_for(\"go\")'))", QUICK)
    second = """
        class Two(Step):
            def tasks(self):
                yield Task("run")
                yield Task("second")

            def second(self):
                note("second")
    """
    setup.recipe(RECIPE + textwrap.dedent(second))
    manager = setup.start_manager()
    wait_until(lambda: setup.runs() and (setup / "alias/two").exists())
    setup.sis("stop", "alias/two", "--signal", "USR1")
    setup.write("go")
    manager.wait(1)
    assert setup.runs() == ["two"]
    setup.sis("retry", "two")
    setup.manager()
    assert setup.runs() == ["two", "second"]


def test_kill_ends_a_task_that_would_outlast_a_long_grace_period(setup):
    does = "signal.signal(signal.SIGTERM, signal.SIG_IGN); note(os.getpid()); wait_for('go')"
    lab(setup, f"output(Step('deaf', does={does!r}))", QUICK + "STOP_GRACE_PERIOD = 3600\nSTAGE_CODE = True")
    manager = setup.start_manager()
    pid = wait_until(lambda: setup.runs()[1:])[0]
    setup.sis("stop", "deaf", "--signal", "KILL", "config.py")
    assert not is_alive(pid)
    manager.wait(1)
    assert "It runs the code as it was on" in setup.sis("retry", "deaf")


def test_a_job_of_an_earlier_config_can_be_stopped_while_the_config_is_broken(setup):
    lab(setup, "output(Step('old', does='note(os.getpid()); wait_for(\"go\")'))", QUICK)
    manager = setup.start_manager()
    pid = wait_until(lambda: setup.runs()[1:])[0]
    wait_until((setup / "alias/old").exists)
    manager.kill()
    assert "queued or running: old" in setup.sis("retry", "old", "--fresh", status=1)
    setup.config("1 / 0")
    assert "Stopped alias/old." in stdout(setup, "stop", "alias/old")
    assert not is_alive(pid)
    assert "neither queued nor running" in stdout(setup, "stop", "alias/old")


def test_fresh_clears_a_job_and_its_users_and_deletes_nothing(setup):
    lab(setup, "first = Step('first'); output(Step('last', [Step('middle', [first.out]).out]))")
    setup.manager()
    elsewhere = shutil.move((setup / "alias/last").resolve(), setup / "elsewhere")
    (setup / jobs(setup)["last"]["folder"]).symlink_to(elsewhere)
    cleared = data(setup, "retry", "middle", "--fresh")["retried"]
    assert [one["name"] for one in cleared] == ["middle", "last"]
    assert all((setup / one["moved_to"] / "output/out").exists() for one in cleared)
    assert (setup / "elsewhere/output/out").exists()
    setup.manager()
    assert setup.runs() == ["first", "middle", "last", "middle", "last"]


def test_fresh_warns_of_a_result_that_cannot_be_computed_again(setup):
    config = "first = Step('first').out; output(Step('last', [first, tk.Path('corpus')]))"
    lab(setup, config).write("corpus")
    setup.manager()
    setup.config(config + "; output(Step('waiting', [first]))")
    (setup / "corpus").unlink()
    text = setup.sis("retry", "first", "--fresh")
    assert "last cannot be computed again without" in text and "first cannot" not in text
    assert "Until then it does not start waiting." in text


@pytest.mark.parametrize("how", ["--fresh", "--reopen"])
def test_a_running_manager_starts_no_user_of_a_job_that_was_taken_back(setup, how):
    lab(setup, "output(Step('last', [Step('first').out, Step('slow', does='wait_for(\"go\")').out]))")
    manager = setup.start_manager()
    wait_until((setup / "alias/first/finished").exists)
    setup.sis("retry", "first", how)
    setup.write("go")
    assert "was cleared or reopened after this manager saw it finished" in manager.wait(1)
    setup.manager()
    assert setup.runs()[2:] == ["first", "last"]


def test_reopen_continues_a_cleaned_job_with_its_outputs_and_logs(setup):
    lab(setup, "output(Step('train', does='self.score.set((self.score.get() or 0) + 1)'))")
    setup.manager()
    setup.sis("shortcut", "clean_jobs")
    setup.sis("retry", "train", "--reopen")
    assert states(setup) == {"train": "runnable"}
    setup.manager()
    setup.sis("shortcut", "clean_jobs")
    assert (setup / "alias/train/output/score").read_text() == "2\n"
    assert stdout(setup, "logs", "train").count("log of train") == 2


def test_the_originals_failed_and_interrupted_jobs_are_explained_and_retried(setup):
    shutil.copytree(DATA / "old-setup", setup.path, dirs_exist_ok=True)
    with tarfile.open(setup / "work.tar.gz") as tar:
        tar.extraction_filter = getattr(tarfile, "fully_trusted_filter", None)  # Python 3.11.4 added it
        tar.extractall(setup.path)
    causes = {cause["job"]["name"]: cause for cause in data(setup, "why", "final")["causes"]}
    assert "Return-Code: 1" in "".join(causes["jobs/error"]["log_tail"])
    assert {one["name"] for one in data(setup, "retry", "final")["retried"]} == {"jobs/error", "jobs/stuck"}
    assert {states(setup)[name] for name in ("jobs/error", "jobs/stuck")} == {"runnable"}
    assert "under way" not in stdout(setup, "why", "jobs/error")
    assert {task["job_class"]: task["finished_ids"] for task in data(setup, "report")["tasks"]}["old/Text"] == 3


def test_a_fix_reaches_a_retried_job_whose_code_was_frozen_and_a_later_edit_makes_it_stale(setup):
    lab(setup, "output(Step('last', [Step('first', does='helper()').out]))", "STAGE_CODE = True")
    setup.recipe(RECIPE + "def helper(): 1 / 0")
    setup.manager(status=1)
    setup.recipe(RECIPE + "def helper(): pass")
    setup.sis("retry", "first")
    setup.manager()
    assert jobs(setup)["first"]["stale"] == []
    setup.recipe(RECIPE.replace("log of", "words of") + "def helper(): pass")
    assert "finished  first  stale: Step.run() has changed since it ran" in stdout(setup, "status")
    assert "sis retry --fresh first" in stdout(setup, "why", "last")


def test_a_selection_waits_for_the_evaluation_that_failed(setup):
    training_lab.prepare(setup, "", "save(1); save(2)")
    lab(
        setup,
        """
        from sisyphus.jobs import SelectBestJob, TrainingJob
        def evaluate(step, checkpoint):
            return Step(f"score{step}", [checkpoint], f"self.score.set(1 / {step - 1})").score
        tk.register_output("best", SelectBestJob(TrainingJob("train.py").on_checkpoint(evaluate)).out_step)
        """,
    )
    setup.manager(status=1)
    assert [(cause["job"]["name"], cause["state"]) for cause in data(setup, "why", "best")["causes"]] == [
        ("score1", "error")
    ]
    assert data(setup, "status")["outputs"][0]["state"] == "error"
