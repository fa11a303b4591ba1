"""Finished jobs whose script, inputs, method or checkpoints have changed since."""

import os
import re
import shlex

from support import training_lab
from support.evaluation_lab import prepare
from support.harness import wait_until

RECIPE = """
class Copy(Job):
    def __init__(self, source, name=""):
        self.source = source
        self.out = self.output_path("out")

    def run(self):
        note("copy")
        write(self.out, read(self.source))
"""


def stale(output):
    return re.findall(r"stale: Job<.*?(\w+)\.\w+> is finished, but (.*)\.$", output, re.MULTILINE)


def test_a_job_behind_a_finished_one_is_reported_and_the_command_shown_reruns_both(setup):
    setup.settings("JOB_AUTO_CLEANUP = True\nWAIT_PERIOD_JOB_CLEANUP = 0\nJOB_CLEANER_INTERVAL = 0")
    setup.recipe(RECIPE)
    setup.config('tk.register_output("a", Copy(Copy(tk.Path("text")).out).out)')
    setup.write("text", "old")
    assert "stale" not in setup.manager("config.py").replace(str(setup.path), "")
    assert all((job / "finished.tar.gz").exists() for job in setup.jobs("Copy"))
    setup.write("text", "old")
    assert stale(setup.manager()) == []

    setup.write("text", "new")
    assert stale(setup.sis("manager", answers="c\n")) == [("Copy", "text has changed since it ran")]
    assert stale(setup.manager(env={"SIS_WARNING_STALE_JOBS": "False"})) == []
    command = re.search(r"`sis (.*?)`", setup.manager("config.py"))[1]
    assert len(setup.runs()) == 2
    setup.sis(*shlex.split(command))
    assert stale(setup.manager()) == [] and (setup / "output/a").read_text() == "new"


def test_an_edited_method_and_a_rewritten_large_file_are_stale_until_accepted(setup):
    setup.recipe(RECIPE)
    setup.config('tk.register_output("a", Copy(tk.Path("large")).out)')
    setup.write("large", "0" * 2_000_000)
    setup.manager()
    setup.recipe("OTHER = 1\n" + RECIPE.replace('note("copy")', 'note(  # a comment\n"copy")'))
    assert stale(setup.manager()) == []
    setup.recipe(RECIPE.replace('"copy"', '"copied"'))
    setup.write("large", "1" * 2_000_000)
    assert stale(setup.manager()) == [
        ("Copy", "large has changed since it ran and Copy.run() has changed since it ran")
    ]
    (setup.job("Copy") / ".uphill/sources.json").unlink()
    assert stale(setup.manager()) == []


def test_evaluations_of_a_cleared_training_and_a_selection_from_other_jobs_are_stale(setup):
    config = """
        train = training(1, "wait:go", "need:fixed", 2)
        tk.register_output("best", SelectBestJob(train.on_checkpoint(lambda step, path: {})).out_step)
    """
    prepare(setup, config.format("score(path)"))
    manager = setup.start_manager()
    wait_until(lambda: "finished: Job<work/lab/Score" in manager.output)
    setup.write("go")
    assert stale(manager.wait(status=1)) == []
    setup.write("fixed")
    ((job, reason),) = stale(setup.manager("-co"))
    assert job == "Score" and re.fullmatch(r"it used earlier checkpoints of TrainingJob\S+, .* started afresh", reason)

    setup.config(config.format("score(path, {2: 0}) if step > 1 else None"))
    ((job, reason),) = stale(setup.manager())
    assert job == "SelectBestJob" and "builds other jobs now" in reason


def test_a_fresh_start_says_how_many_checkpoints_it_moved_and_makes_their_users_stale(setup):
    prepare(
        setup,
        """
        train = TrainingJob("train.py", ["plain", 1, "wait:go", "need:fixed"], recover=Recovery("fault", retries=0))
        tk.register_output("score", score(train.checkpoint(1)))
        tk.register_output("out", train.out_dir)
        """,
    )
    manager = setup.start_manager()
    wait_until((setup / "output/score").exists)
    setup.write("go")
    assert stale(manager.wait(status=1)) == []
    setup.write("fixed")
    for name in ("error.run.1", "log.run.1"):
        (setup.job("TrainingJob") / name).unlink()
    assert [job for job, _ in stale(setup.manager())] == ["Score"]
    assert "moved 1 old checkpoint to output/checkpoints.aside.0001" in training_lab.log(setup)


def test_a_restart_opens_no_finished_job_for_this_and_no_submission_waits_for_it(setup):
    setup.settings("""
        import time

        def watch(event, arguments):
            if event == "open" and str(arguments[0]).endswith("sources.json") and "manager" in sys.argv:
                os.mkdir(f"opened-{time.monotonic_ns()}")
                while "SLOW" in os.environ:
                    time.sleep(1)

        sys.addaudithook(watch)
    """)
    setup.recipe(RECIPE)
    setup.config('for name in os.environ["JOBS"]: tk.register_output(name, Copy(tk.Path("text"), name).out)')
    setup.write("text")

    def opened():
        return sum(name.startswith("opened-") for name in os.listdir(setup.path))

    setup.manager(env={"JOBS": "abc"})
    before = opened()
    setup.manager(env={"JOBS": "abc"})
    assert opened() == before >= 3

    setup.write("text", "new")
    assert "Not every finished job was checked" in setup.manager(env={"JOBS": "abcd", "SLOW": "1"})
    assert (setup / "output/d").read_text() == "new"
