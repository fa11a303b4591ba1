"""A mistake in one job is named with its line, and stops only what depends on that job."""

import re

import pytest
from support.harness import wait_until
from support.manager_recipe import prepare, result

FORGETFUL = """
class Forgetful(Step):
    def run(self):
        pass
"""


def line_of(setup, text):
    lines = (setup / "recipe/lab.py").read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ('yield Task("runn")', "'runn', which Wrong does not have"),
        ('yield Task("run", rqmt={"mem": "4 gigs"})', "4 gigs"),
        ('yield Task("run"); yield Task("info", rqmt={"time": "1:30"})', "1:30"),
        ('yield Task("run", rqmt={"cpu": 3})', "needs cpu=3, but the local engine has cpu=2"),
        ('yield Task("run", rqmt=self.forgotten)', "forgotten"),
    ],
)
def test_a_wrong_task_is_named_before_its_job_runs(setup, statement, words):
    recipe = f"class Wrong(Step):\n    def tasks(self):\n        {statement}\n"
    prepare(setup, 'output("after", Wrong("wrong").out); output("other")', recipe)
    said = setup.manager(status=1)
    line = line_of(setup, statement)
    assert words in said
    assert f"recipe/lab.py:{line}" in said or f'recipe/lab.py", line {line}' in said
    assert "sisyphus/" not in said
    assert setup.runs() == ["other"]


@pytest.mark.parametrize("hook", ["update(self)", "path_available(self, path)", "completed_fraction(self)"])
def test_a_hook_that_raises_stops_only_its_job(setup, hook):
    recipe = f"class Wrong(Step):\n    def {hook}:\n        raise KeyError('oops')\n"
    prepare(setup, 'output("after", Wrong("wrong").out); output("other")', recipe)
    said = setup.manager(status=1)
    assert len(re.findall(r"^KeyError: 'oops'$", said, re.M)) == 1  # the summary names it too, within a line
    assert result(setup, "other") == "other"


def test_a_missing_input_file_is_named_with_the_line_of_the_job_that_needs_it(setup):
    prepare(setup, 'tk.register_output("a", Step("a", [tk.Path("absent", hash_overwrite="x")]).out); output("other")')
    said = setup.manager(status=1)
    assert f"input_missing: {setup / 'absent'} does not exist" in said
    assert "config.py:4" in said
    assert setup.runs() == ["other"]


def test_an_input_file_that_appears_while_others_run_is_picked_up(setup):
    config = 'output("a", tk.Path("late", hash_overwrite="x")); output("slow", gate="go")'
    prepare(setup, config, settings="WAIT_PERIOD_MTIME_OF_INPUTS = 0\nWAIT_PERIOD_BETWEEN_CHECKS = 0.2")
    manager = setup.start_manager()
    wait_until(setup.runs)
    setup.write("draft", "late").rename(setup / "late")
    wait_until((setup / "output/a").exists)
    setup.write("go")
    manager.wait()
    assert result(setup, "a") == "latea"


def test_an_output_never_written_is_named_at_once_and_its_user_is_not_submitted(setup):
    prepare(setup, 'output("user", Forgetful("a").out); output("slow", gate="go")', FORGETFUL)
    manager = setup.start_manager()
    wait_until(lambda: "is finished, but never wrote it" in manager.output)
    setup.write("go")
    assert f"{setup.job('Forgetful')}/output/out" in manager.wait(status=1)
    assert setup.runs() == ["slow"]


def test_a_deleted_output_of_a_job_that_releases_outputs_early_is_named(setup):
    recipe = """
    class Train(Step):
        def path_available(self, path):
            return super().path_available(path) or os.path.exists(path.get_path())
    """
    # Not yet released early, or the manager might leave before the job is finished.
    prepare(setup, 'tk.register_output("model", Train("train").out)', "class Train(Step): pass")
    setup.manager()
    (setup.job("Train") / "output/out").unlink()
    prepare(setup, 'output("score", Train("train").out)', recipe)
    assert "the file has since been deleted" in setup.manager(status=1)
    assert setup.jobs("Step") == []


def test_a_registered_output_never_written_is_a_warning(setup):
    prepare(setup, 'tk.register_output("out", Forgetful("a").out)', FORGETFUL)
    assert "config.py:4: output/out leads nowhere" in setup.manager()


def test_a_config_without_outputs_is_pointed_out(setup):
    prepare(setup, 'Step("a")')
    assert "registers no output" in setup.manager()
    assert setup.runs() == []


def test_a_changed_argument_is_named_when_it_makes_a_job_new(setup):
    prepare(setup, 'output("a")')
    setup.manager()
    setup.config('output("b")')
    assert "name: 'a' -> 'b'" in setup.sis("manager", answers="n\n")
