"""What the manager runs, in which order, and how it ends."""

import ast
import os
import shutil
import signal

import pytest
from support.harness import SIS, wait_until
from support.manager_recipe import folder, prepare, result


def requests(job_folder, key):
    return [ast.literal_eval(line)[1][key] for line in (job_folder / "submit_log.run").read_text().splitlines()]


def test_steps_run_in_order_and_arguments_are_dealt_out_to_ids(setup):
    recipe = """
    class Steps(Job):
        def __init__(self):
            self.out = self.output_path("out", directory=True)
        def tasks(self):
            yield Task("first", mini_task=True)
            yield Task("never", args=[])
            yield Task("part", args=[[n, "x"] for n in range(7)], parallel=3)
            yield Task("last", args=["only"], parallel=2)
        def first(self): note("first")
        def never(self): note("never")
        def part(self, n, letter): note(f"{runtime.task_id()}:{n}{letter}")
        def last(self, word): note(word)
    """
    prepare(setup, 'tk.register_output("out", Steps().out)', recipe)
    setup.manager()
    first, *parts, last = setup.runs()
    assert (first, last) == ("first", "only")
    assert sorted(parts) == ["1:0x", "1:1x", "1:2x", "2:3x", "2:4x", "3:5x", "3:6x"]
    setup.manager()
    assert len(setup.runs()) == 9


def test_a_job_with_empty_args_finishes_and_has_its_output_folder(setup):
    recipe = """
    class Nothing(Job):
        def __init__(self):
            self.out = self.output_path("out", directory=True)
        def tasks(self):
            yield Task("run", args=[])
        def run(self): note("ran")
    """
    prepare(setup, 'tk.register_output("out", Nothing().out)', recipe)
    setup.manager()
    assert (setup / "output/out").is_dir()
    assert setup.runs() == []


def test_no_waiting_period_is_spent_between_the_jobs_of_a_chain(setup):
    periods = ["BETWEEN_CHECKS", "JOB_FS_SYNC", "JOB_CLEANUP", "MTIME_OF_INPUTS", "FOR_INPUTS_AVAILABLE", "CACHE"]
    config = """
    inputs = []
    for n in range(10):
        inputs = [output(str(n), *inputs, mini_task=True).out]
    """
    prepare(setup, config, settings="".join(f"WAIT_PERIOD_{name} = 86400\n" for name in periods))
    setup.manager()
    assert result(setup, "9") == "0123456789"


def test_a_failure_stops_only_its_dependents_and_shows_the_end_of_its_log(setup):
    prepare(setup, 'output("after", output("bad").out); output("other", output("good").out)')
    setup.write("fail-bad")
    said = setup.manager(status=1)
    assert sorted(setup.runs()) == ["bad", "good", "other"]
    assert "| RuntimeError: bad went wrong" in said
    assert "Not computed: after, bad" in said
    assert "error(1) finished(2) waiting(1)" in said
    assert "\x1b" not in said
    assert sorted(os.listdir(setup / "output")) == ["good", "other"]


@pytest.mark.parametrize(
    ("settings", "shown"),
    [("PRINT_ERROR_LINES = 0", True), ("PRINT_ERROR_LINES = 9", False), ("PRINT_ERROR = 0", False)],
)
def test_settings_choose_how_much_of_a_log_is_shown_and_it_cannot_steer_the_terminal(setup, settings, shown):
    recipe = """
    class Noisy(Step):
        def run(self):
            print("\\x1b]0;title\\x07\\x1b[2Jfirst words", *range(100), sep="\\n", flush=True)
            raise ValueError
    """
    prepare(setup, 'tk.register_output("out", Noisy("a").out)', recipe, settings)
    said = setup.manager(status=1)
    assert ("| first words" in said) == shown
    assert "\x1b" not in said


def test_a_failed_id_does_not_stop_the_others_and_only_it_is_repeated(setup):
    recipe = """
    class Array(Step):
        def tasks(self):
            yield Task("run", args=range(1, 6))
        def run(self, n):
            note(n)
            assert not exists(f"fail-{n}")
            write(self.out)
    """
    prepare(setup, 'tk.register_output("out", Array("a").out)', recipe)
    setup.write("fail-2")
    assert "Task run.2: AssertionError" in setup.manager(status=1)
    assert sorted(setup.runs()) == list("12345")
    for file in (setup / "fail-2", setup.job("Array") / "error.run.2", setup.job("Array") / "log.run.2"):
        file.unlink()
    setup.manager()
    assert setup.runs()[5:] == ["2"]


FLAKY = """
class Flaky(Step):
    def run(self):
        note(self.name)
        with open("count", "a") as file:
            file.write("x")
        if len(read("count")) < 3:
            raise SystemExit if self.name == "interrupted" else ValueError
        write(self.out, read("count"))
"""


def test_tries_repeats_a_failed_task_and_keeps_its_logs(setup):
    prepare(setup, "for n in (2, 3): tk.register_output(str(n), Flaky(str(n), tries=n).add_alias(str(n)).out)", FLAKY)
    setup.manager(status=1)
    assert sorted(setup.runs()) == ["2", "2", "3", "3", "3"]
    assert result(setup, "3") == "xxx"
    logs = sorted(log.name for log in folder(setup, "3").glob("log.*"))
    assert logs == ["log.run.1", "log.run.1.error.01", "log.run.1.error.02"]


def test_an_interrupted_task_resumes_in_its_working_folder(setup):
    prepare(setup, 'tk.register_output("out", Flaky("interrupted", resume="run").out)', FLAKY)
    assert setup.manager().count("again") == 2
    assert result(setup, "out") == "xxx"


def test_resuming_stops_at_the_limit_and_the_remedy_shown_works(setup):
    prepare(setup, 'output("a", resume="run")', settings="MAX_SUBMIT_RETRIES = 1")
    setup.write("interrupt-a")
    said = setup.manager(status=1)
    assert "retry_error" in said
    assert "delete submit_log.run" in said
    assert setup.runs() == ["a", "a"]
    (setup / "interrupt-a").unlink()
    (folder(setup, "a") / "submit_log.run").unlink()
    setup.manager()


def test_a_continuable_task_runs_until_it_writes_its_own_marker(setup):
    recipe = """
    class Rounds(Step):
        def run(self):
            note("round")
            write(self.out)
            if read(f"{gs.BASE_DIR}/runs.log").count("round") == 3:
                write("../finished.run.1", "")
    """
    prepare(setup, 'tk.register_output("out", Rounds("a", resume="run", continuable=True).out)', recipe)
    setup.manager()
    assert setup.runs() == ["round"] * 3


def test_a_killed_task_without_resume_ends_the_manager_and_is_not_rerun(setup):
    recipe = """
    class Killed(Step):
        def run(self):
            note("started")
            os.killpg(0, signal.SIGTERM)
            time.sleep(600)
    """
    prepare(setup, 'tk.register_output("out", Killed("a").out)', recipe)
    for _ in range(2):
        assert "interrupted_not_resumable: Job<work/lab/Killed." in setup.manager(status=1)
    assert setup.runs() == ["started"]


@pytest.mark.parametrize(
    ("command", "words", "tries"),
    [
        (["/nowhere/python"], "/nowhere/python", 2),  # one node may lack it
        (["sh", "-c", "echo out of luck >&2; exit 7"], "| out of luck", 4),
    ],
)
def test_a_worker_that_cannot_start_is_given_up_and_shows_why(setup, command, words, tries):
    prepare(setup, 'output("a")', settings=f"def worker_wrapper(job, name, call): return {command} + call[2:]")
    assert words in setup.manager(status=1)
    assert len(requests(folder(setup, "a"), "mem")) == tries
    setup.settings()
    setup.manager("-co")
    assert setup.runs() == ["a"]


def test_an_edit_wins_over_a_raised_request_and_other_keys_stay_raised(setup):
    recipe = """
    class Hungry(Step):
        def tasks(self):
            yield Task("run", resume="run", rqmt=self.rqmt)
        def run(self):
            if not exists("enough"):
                raise subprocess.CalledProcessError(137, "train")
            write(self.out)
    """
    config = 'job = Hungry("a"); job.rqmt = {"mem": %d, "time": 0.0625}; tk.register_output("out", job.out)'
    prepare(setup, config % 1, recipe, "MAX_SUBMIT_RETRIES = 1")
    setup.manager(status=1)
    prepare(setup, config % 8, recipe)
    setup.write("enough")
    setup.manager()
    assert requests(setup.job("Hungry"), "mem") == [1, 2, 8]
    assert requests(setup.job("Hungry"), "time") == [0.0625, 0.125, 0.125]


def test_update_grows_the_graph_until_it_adds_nothing(setup):
    recipe = """
    class Grow(Job):
        def __init__(self, start):
            self.last, self.out = start, self.output_path("out")
        def update(self):
            if len(read(self.last)) < 4:
                self.last = self.add_input(Step("x", [self.last]).add_alias(f"x{len(read(self.last))}").out)
                tk.register_output(f"length{len(self._sis_inputs)}", self.last)
        def run(self):
            write(self.out, read(self.last))
    """
    prepare(setup, 'tk.register_output("out", Grow(Step("a").out).out)', recipe)
    for _ in range(2):
        setup.manager()
        assert (result(setup, "out"), result(setup, "length3")) == ("axxx", "axx")
        assert sorted(os.listdir(setup / "alias")) == ["x1", "x2", "x3"]
        shutil.rmtree(setup / "alias")
        shutil.rmtree(setup / "output")
    assert setup.runs() == ["a", "x", "x", "x"]


def test_an_output_released_early_is_used_while_its_job_runs(setup):
    recipe = """
    class Train(Job):
        def __init__(self):
            self.early, self.out = self.output_path("early"), self.output_path("out")
        def path_available(self, path):
            return super().path_available(path) or (path == self.early and os.path.exists(path.get_path()))
        def run(self):
            write("draft", "epoch")
            os.rename("draft", self.early)
            wait_for("go")
            write(self.out)
    """
    config = 'output("score", Train().early); tk.register_output("model", Train().out)'
    prepare(setup, config, recipe, "WAIT_PERIOD_MTIME_OF_INPUTS = 0")
    manager = setup.start_manager()
    wait_until((setup / "output/score").exists)
    setup.write("go")
    manager.wait()
    assert (result(setup, "score"), result(setup, "model")) == ("epochscore", "done")
    assert (setup.job("Train") / "finished").exists()


def test_deleting_the_markers_of_a_finished_task_reruns_it(setup):
    prepare(setup, 'output("a")')
    setup.manager()
    (folder(setup, "a") / "finished").unlink()
    setup.manager()
    assert setup.runs() == ["a"]
    for name in ("finished", "finished.run.1", "log.run.1"):
        (folder(setup, "a") / name).unlink()
    setup.manager()
    assert setup.runs() == ["a", "a"]


@pytest.mark.parametrize("deleted", ["markers", "folder"])
def test_a_running_manager_notices_that_a_failed_task_was_reopened(setup, deleted):
    prepare(setup, 'output("a"); output("slow", gate="go")', settings="WAIT_PERIOD_BETWEEN_CHECKS = 0.2")
    setup.write("fail-a")
    manager = setup.start_manager()
    wait_until(lambda: "a went wrong" in manager.output and (setup / "alias/a").exists())
    (setup / "fail-a").unlink()
    if deleted == "folder":
        shutil.rmtree(folder(setup, "a"))
    else:
        for name in ("error.run.1", "log.run.1"):
            (folder(setup, "a") / name).unlink()
    wait_until((setup / "output/a").exists)
    setup.write("go")
    manager.wait()
    assert sorted(setup.runs()) == ["a", "a", "slow"]


def test_two_managers_on_one_work_directory_run_each_task_once(setup):
    config = """
    first = output("first", gate="go")
    output("last", *[output(f"b{n}", output(f"a{n}", first.out).out).out for n in range(8)])
    """
    prepare(setup, config, settings="WAIT_PERIOD_BETWEEN_CHECKS = 0.2\ndef on_job_finished(job): print('hook ran')")
    managers = [setup.start_manager(), setup.start_manager()]
    wait_until(lambda: all("running" in manager.output for manager in managers))
    setup.write("go")
    said = "".join(manager.wait() for manager in managers)
    assert len(setup.runs()) == len(set(setup.runs())) == said.count("hook ran") == 18
    assert "WARNING" not in said
    assert "ERROR" not in said


def test_a_manager_takes_over_what_waited_in_the_engine_of_one_that_died(setup):
    prepare(setup, 'for name in "abcd": output(name, gate="go")', settings="WAIT_PERIOD_BETWEEN_CHECKS = 0.2")
    first = setup.start_manager()
    wait_until(lambda: "queue(2) running(2)" in first.output)
    second = setup.start_manager()
    wait_until(lambda: "queue(2) running(2)" in second.output)
    first.kill()
    setup.write("go")
    second.wait()
    assert sorted(setup.runs()) == list("abcd")


@pytest.mark.parametrize("paused", ["before the set-up", "while the task runs"])
def test_a_job_that_another_manager_finished_and_cleaned_meanwhile_is_not_rerun(setup, paused):
    cleaning = {"SIS_JOB_AUTO_CLEANUP": "True", "SIS_JOB_CLEANER_INTERVAL": "0.1", "SIS_WAIT_PERIOD_JOB_CLEANUP": "0"}
    prepare(setup, 'output("a", gate="go")')
    os.mkfifo(setup / "answers")
    with open(os.open(setup / "answers", os.O_RDWR), "w") as answers:
        slow = setup.start("-c", 'exec "$0" manager < answers', SIS, command=["sh"])
        wait_until(lambda: "Start manager" in slow.output)
        if paused == "while the task runs":
            print("y", file=answers, flush=True)
            wait_until(setup.runs)
        os.kill(slow.pid, signal.SIGSTOP)
        print("y", file=answers, flush=True)
        setup.write("go")
        setup.manager(env=cleaning)
        cleaned = wait_until(
            lambda: "finished.tar.gz" in os.listdir(setup.job("Step")) and os.listdir(setup.job("Step"))
        )
        os.kill(slow.pid, signal.SIGCONT)
        slow.wait()
    assert setup.runs() == ["a"]
    assert sorted(os.listdir(setup.job("Step"))) == sorted(cleaned)


def test_status_lines_follow_the_settings(setup):
    recipe = """
    class Telling(Step):
        def info(self): return "epoch 3"
    """
    config = """
    job = Telling("a", gate="go").set_vis_name("My training")
    for name in "xyz": tk.register_output(name, job.out)
    output("held").hold()
    """
    settings = (
        "SHOW_JOB_TARGETS = 2\nPRINT_HOLD = False\nPRINT_STALE_STATE_OVERVIEW_PERIOD = PRINT_OLD_LOG_FILE_RUNNING = 0"
    )
    prepare(setup, config, recipe, settings)
    manager = setup.start_manager()
    wait_until(lambda: "> [My training] <target: x, y, ...> {epoch 3} {log unchanged for " in manager.output)
    assert "hold: " not in manager.output


def test_a_manager_whose_reader_has_left_works_on(setup):
    prepare(setup, 'output("b", output("a", gate="go").out)')
    setup.sis("-c", '"$0" manager -r 2>&1 | { head -1; exec <&-; touch go; }', SIS, command=["sh"])
    assert result(setup, "b") == "ab"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_tasks_outlive_their_manager_and_the_next_one_adopts_them(setup, number):
    prepare(setup, 'for name in "abc": output(name, gate="go")', settings="MAX_SUBMIT_RETRIES = 0")
    first = setup.start_manager()
    wait_until(lambda: len(setup.runs()) == 2)
    os.killpg(first.pid, number)
    assert "Traceback" not in first.wait(-number if number == signal.SIGKILL else 128 + number)
    second = setup.start_manager()
    wait_until(lambda: "queue(1) running(2)" in second.output)
    assert len(setup.runs()) == 2
    setup.write("go")
    second.wait()
    assert sorted(setup.runs()) == ["a", "b", "c"]
