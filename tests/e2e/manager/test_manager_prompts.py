"""The flags and prompts of `sis manager`, holds, and the hooks for failed and finished jobs."""

import os

import pytest
from support.harness import SIS, wait_until
from support.manager_recipe import folder, prepare, result

QUICK = "WAIT_PERIOD_BETWEEN_CHECKS = 0.1\n"


@pytest.fixture
def chain(setup):
    prepare(setup, 'output("b", output("a").out)', settings=QUICK)
    return setup


@pytest.fixture
def mended(setup):
    """One job has failed and one was interrupted. Both would now succeed."""
    prepare(setup, 'output("failed"); output("stopped")')
    causes = [setup.write("fail-failed"), setup.write("interrupt-stopped")]
    setup.manager(status=1)
    for file in (*causes, setup / "runs.log"):
        file.unlink()
    return setup


def test_the_start_prompt_repeats_until_it_is_answered(chain):
    said = chain.sis("manager", answers="what\nV\nY\n")
    assert said.count("Start manager (y), print verbose overview (v)") == 3
    assert said.count("waiting: Job<alias/b ") == 1
    assert result(chain, "b") == "ab"


@pytest.mark.parametrize(("answers", "made"), [("n\n", []), ("u\nn\n", ["alias"]), ("s\nno\n", ["work"])])
def test_nothing_runs_or_is_written_without_consent(chain, answers, made):
    chain.sis("manager", answers=answers)
    assert [name for name in ("alias", "work", "output", "runs.log") if (chain / name).exists()] == made
    assert len(chain.jobs("Step")) == made.count("work")


def test_without_an_answer_nothing_starts_and_the_status_says_so(chain):
    assert "sis manager -r" in chain.sis("m", status=1)
    assert chain.runs() == []


def test_auto_start_asks_nothing(chain):
    chain.settings("AUTO_START = True")
    assert "?" not in chain.sis("manager") + chain.sis("manager")
    assert chain.runs() == ["a", "b"]


def test_when_all_is_done_links_are_updated_only_on_request(chain):
    chain.manager()
    for answers, linked in [("c\n", False), ("v\n", False), ("u\n", True), ("\n", True), (None, True)]:
        (chain / "output/b").unlink(missing_ok=True)
        said = chain.sis("manager", answers=answers)
        assert "All calculations are done" in said
        assert ("finished: Job<alias/a " in said) == (answers == "v\n")
        assert (chain / "output/b").exists() == linked


@pytest.mark.parametrize(
    ("flags", "answers", "rerun"),
    [
        ([], "y\nn\ny\n", ["failed"]),
        ([], "\ny\ny\n", ["stopped"]),
        (["-io"], "y\n", []),
        (["-co"], "n\ny\n", ["failed"]),
        (["-r"], "y\ny\n", []),
        (["-r", "-io", "-cio"], None, ["stopped"]),
        (["-r", "-co", "-cio"], None, ["failed", "stopped"]),
    ],
)
def test_failed_jobs_are_cleared_as_flags_and_answers_say(mended, flags, answers, rerun):
    mended.sis("manager", *flags, answers=answers, status=int(len(rerun) < 2))
    assert sorted(mended.runs()) == rerun
    assert len(list(mended.path.glob("work/lab/*.cleared.0001/log.run.1"))) == len(rerun)


def test_a_job_that_someone_repaired_while_the_question_stood_is_not_cleared(mended):
    os.mkfifo(mended / "answers")
    with open(os.open(mended / "answers", os.O_RDWR), "w") as answers:
        asking = mended.start("-c", 'exec "$0" manager < answers', SIS, command=["sh"])
        wait_until(lambda: "Clear jobs in error state?" in asking.output)
        mended.manager("-co", "-cio")
        print("y\ny\ny", file=answers, flush=True)
        asking.wait()
    assert sorted(mended.runs()) == ["failed", "stopped"]


def test_clearing_once_does_not_repeat_a_job_that_fails_again(mended):
    mended.write("fail-failed")
    mended.manager("-co", status=1)
    assert mended.runs() == ["failed"]


def test_interactive_asks_before_each_submission_and_again_after_a_skip(chain):
    said = chain.manager("-i", answers="skip\n\nyes\n")
    assert said.count("Submit job (Job<alias/a ") == 2
    assert said.count("Submit job (Job<alias/b ") == 1
    assert chain.runs() == ["a", "b"]


@pytest.mark.parametrize("answers", ["y\nnever\n", "y\n"])
def test_a_declined_job_is_not_blamed_on_a_hold_file(chain, answers):
    said = chain.manager("--interactive", answers=answers, status=1)
    assert chain.runs() == ["a"]
    assert "declined" in said
    assert "`hold`" not in said


def test_log_level_quiets_the_manager(chain):
    assert chain.sis("--log_level", 30, "--config", "config.py", "manager", "-r") == ""
    assert chain.runs() == ["a", "b"]


def test_contradicting_flags_are_refused_and_those_for_other_displays_accepted(chain):
    assert "not allowed with" in chain.manager("-co", "-io", status=2)
    assert "--fs has no effect" in chain.manager("--ui", "--fs", "mount")
    assert chain.runs() == ["a", "b"]


def test_a_held_job_gets_its_inputs_and_its_folder_but_does_not_run(setup):
    prepare(setup, 'output("b", output("a").out).hold()')
    assert "Remove job.hold()" in setup.manager(status=1)
    assert setup.runs() == ["a"]
    assert (folder(setup, "b") / "job.save").exists()


def test_a_hold_file_stops_the_next_task_until_it_is_deleted(setup):
    recipe = """
    class Two(Step):
        def tasks(self):
            yield Task("run")
            yield Task("second")
        def second(self): note("second")
    """
    prepare(setup, 'tk.register_output("a", Two("a", gate="on").out); output("slow", gate="go")', recipe, QUICK)
    manager = setup.start_manager()
    wait_until(lambda: "a" in setup.runs())
    (setup.job("Two") / "hold").touch()
    setup.write("on")
    wait_until(lambda: "hold: Job<" in manager.output)
    assert "second" not in setup.runs()
    (setup.job("Two") / "hold").unlink()
    wait_until(lambda: "second" in setup.runs())
    setup.write("go")
    manager.wait()


def test_clear_error_reruns_a_job_until_it_succeeds(setup):
    prepare(setup, 'output("a")', settings=QUICK + "CLEAR_ERROR = True")
    setup.write("fail-a")
    manager = setup.start_manager()
    wait_until(lambda: len(setup.runs()) >= 3)
    (setup / "fail-a").unlink()
    manager.wait()
    assert len(list(setup.path.glob("work/lab/*.cleared.*"))) == len(setup.runs()) - 1


def test_hooks_hear_of_failed_and_finished_jobs_and_may_raise(setup):
    hooks = """
    def on_job_finished(job):
        print("hook: finished", job.name, os.path.exists(job.out.get_path()))
        raise OSError("no mail server")
    def on_job_failure(job):
        print("hook: failed", job.name)
        raise OSError("no mail server")
    """
    prepare(setup, 'output("b", output("a").out)', settings=hooks)
    setup.write("fail-b")
    said = setup.manager(status=1)
    assert said.count("hook: finished a True") == 1
    assert "hook: failed b" in said
    assert "on_job_finished for Job<alias/a " in said
    assert "hook: finished" not in setup.manager(status=1)


def test_a_failure_hook_can_reopen_a_task_and_change_the_engines_defaults(setup):
    hook = """
    def on_job_failure(job):
        import ast
        from sisyphus import tk
        (task,) = job._sis_tasks()
        with open(task.get_process_logging_path(1)) as usage:
            tk.cached_engine().default_rqmt["exclude"] = ast.literal_eval(usage.read())["host"]
        assert task.error(1)
        for name in (job._sis_path("error.run.1"), job._sis_path("submit_log.run"), "fail-a"):
            os.remove(name)
    """
    prepare(setup, 'output("a", resume="run")', settings=hook)
    setup.write("fail-a")
    setup.manager()
    assert setup.runs() == ["a", "a"]
    assert "'exclude':" in (folder(setup, "a") / "submit_log.run").read_text()


def test_a_failure_hook_is_called_for_each_failure_of_a_task_it_reopens(setup):
    hook = """
    def on_job_failure(job):
        for name in ("error.run.1", "log.run.1"):
            os.remove(job._sis_path(name))
        if open("runs.log").read().count("a") == 3:
            os.remove("fail-a")
    """
    prepare(setup, 'output("a")', settings=hook)
    setup.write("fail-a")
    setup.manager()
    assert setup.runs() == ["a"] * 4
