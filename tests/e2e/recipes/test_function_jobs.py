"""Function jobs under the real commands, and under a type checker."""

import re
import sys

import pytest
from support import environment_lab, evaluation_lab
from support.function_lab import CONFIG, RECIPE, scores
from support.harness import ROOT, wait_until
from support.inspect_lab import data, states, stdout
from support.web_lab import Client

from sisyphus.ui.web import frame


def stale(output):
    return dict(re.findall(r"stale: Job<alias/(\w+) .*> is finished, but (.*)", output))


def test_a_function_job_is_an_ordinary_job_to_the_commands(setup):
    setup.recipe(RECIPE.replace("read_text", "read_txt"))
    setup.config(CONFIG)
    setup.manager(status=1)
    assert re.search(r"lab.py\", line \d+, in score\n.*read_txt", stdout(setup, "why", "heavy"))
    setup.recipe(RECIPE)
    setup.sis("retry", "heavy", "default")
    assert stale(setup.manager()) == {} and scores(setup) == ["112\n", "130\n"]
    assert set(states(setup).values()) == {"finished"}
    assert stdout(setup, "find", "score").count("lab/score.") == 2
    rows = [line.split()[:3] for line in stdout(setup, "table", "score").splitlines()]
    assert ["default", "2", "112"] in rows and ["heavy", "5", "130"] in rows

    script = """
from lab import score
(job,) = tk.find_jobs(cls=score, weight=2)
print("values", job.out.get(), tk.load_job(job._sis_path()) is job)
tk.reload_recipes()
job._sis_setup_directory(force=True)
print("rebuilt", tk.replace_graph_objects(job, [(2, 5)]).get_one_alias())
"""
    output = setup.sis("console", "--script", "config.py", "-c", script)
    assert "values 112 True" in output and "rebuilt heavy" in output
    page = Client(setup.start("web", "--port", 0))
    assert "weight" in page.text(f"{frame.JOB}lab/{setup.jobs('score')[0].name}")

    setup.config(CONFIG.replace('"heavy", 5', '"heavy", 7'))
    assert {one["argument"] for one in data(setup, "diff", "heavy")["changes"]} == {"weight"}
    setup.sis("gc", "--yes")
    assert setup.jobs("score") == [(setup / "alias/default").resolve()]


def test_a_newcomers_mistakes_get_their_remedies(setup):
    environment_lab.bare_environment(setup)
    setup.write("data.txt")
    setup.recipe("""
        from sisyphus.jobs import function_job

        @function_job(rqmt={"pyhton": "bare", "mem_gb": 1, "gpu_mem": 1, "ours": 1})
        def read(file, token="<|endoftext|>", hf_token=None, *, out_dir):
            open(file)

        @function_job(rqmt={"python": "bare"})
        def elsewhere(trains):
            if trains:
                from sisyphus.training import init
            import rich
    """)
    setup.config("""
        job = read("data.txt", hf_token="made-up-0123456789")
        for name, out in enumerate([job.out, elsewhere(True).out, elsewhere(False).out]):
            tk.register_output(str(name), out)
        job.out_dir / "model"
    """)
    output = setup.manager(status=1)
    assert sorted(re.findall(r"(?m)^\[.*reads rqmt\['(\w+)'.* mean '(\w+)'", output)) == [
        ("mem_gb", "mem"),
        ("pyhton", "python"),
    ]
    assert re.findall(r"saves its argument (\w+)", output) == ["hf_token"] and "made-up" not in output
    assert "Use .join_right('model')" in output and "Pass the job tk.Path('data.txt')" in output
    assert re.search(r"No module named 'rich'\. The task runs under \S+/bare/bin/python\. Install", output)
    assert re.search(r"training needs\. Run: \S+/bare/bin/python -m pip install torch numpy psutil xxhash\n", output)


def test_the_repair_of_a_later_task_does_not_make_a_job_stale(setup):
    recipe = """
        class Two(Job):
            def __init__(self):
                self.out = self.output_var("out")

            def tasks(self):
                return [Task("first"), Task("second")]

            def first(self):
                pass

            def second(self):
                self.out.set(1 / ZERO)

        ZERO, ONE = 0, 1
    """
    setup.recipe(recipe)
    setup.config('job = Two(); job.add_alias("two"); tk.register_output("two", job.out)')
    setup.manager(status=1)
    setup.recipe(recipe := recipe.replace("/ ZERO", "/ ONE"))
    setup.sis("retry", "two")
    assert stale(setup.manager()) == {}
    setup.recipe(recipe.replace("0, 1", "0, 20"))
    assert list(stale(setup.manager())) == ["two"]


def test_a_changed_default_or_body_makes_jobs_stale_and_a_version_reruns_them(setup):
    setup.recipe(RECIPE)
    setup.config(CONFIG)
    setup.manager()
    setup.recipe(RECIPE.replace("weight=2", "weight=2, added=None").replace("Counts letters", "Scores"))
    assert stale(setup.manager()) == {}

    setup.recipe(RECIPE.replace("weight=2", "weight=3"))
    setup.config(CONFIG.replace('"default", 2', '"default", 3'))
    reasons = stale(setup.manager())
    assert list(reasons) == ["default"] and re.match("argument weight .* its default", reasons["default"])

    edited = RECIPE.replace("start + weight", "start - weight")
    setup.recipe(edited)
    setup.config(CONFIG)
    reasons = stale(setup.manager())
    assert len(reasons) == 2 and re.match("score, or what it uses in recipe/lab.py, has changed", reasons["heavy"])
    assert scores(setup) == ["112\n", "130\n"]
    setup.recipe(edited.replace('rqmt={"time": 2}', "version=2"))
    assert stale(setup.manager()) == {} and scores(setup) == ["88\n", "70\n"]


def test_a_function_of_the_config_runs_from_its_snapshot(setup):
    config = """
        from sisyphus import tk
        from sisyphus.jobs import function_job
        from lab import exists, note, wait_for

        @function_job(resume=True)
        def step():
            if not exists("go"):
                note("first")
                wait_for("go")
                import os
                os.kill(os.getpid(), 9)
            return "old"

        def py():
            tk.register_output("a", step().out)
    """
    setup.settings("STAGE_CODE = True")
    setup.recipe("")
    setup.write("config.py", config)
    manager = setup.start_manager()
    wait_until(setup.runs)
    setup.write("config.py", config.replace('"old"', '"new"'))
    setup.write("go")
    manager.wait()
    assert (setup / "output/a").read_text() == "'old'\n"


def test_a_function_takes_checkpoints_and_the_results_of_on_checkpoint(setup):
    config = """
        train = training(1, 2)
        tk.register_output("all", collect(train.on_checkpoint(lambda step, path: weights(path).out)).out)
    """
    evaluation_lab.prepare(setup, config)
    functions = """
from sisyphus.jobs import function_job

@function_job
def weights(checkpoint):
    return 10 * int((checkpoint / "model/weights").read_text())

@function_job
def collect(results):
    return results
"""
    setup.recipe(evaluation_lab.RECIPE + functions)
    setup.manager()
    assert (setup / "output/all").read_text() == "{1: 10, 2: 20}\n"


TYPED = """
from pathlib import Path
from sisyphus.jobs import function_job

@function_job(rqmt={"mem": 2})
def evaluate(model: Path, size: int = 8, *, out_dir: Path) -> float:
    return 1.0

@function_job
def bare(x: int) -> str:
    return ""

job = evaluate(evaluate(Path()).out_dir, size=bare(1).out).add_alias("a")
reveal_type(evaluate.__call__)
reveal_type(bare.function(1))
reveal_type(job.out)
bare.function("one")
"""


@pytest.mark.slow
def test_an_editor_with_jedi_sees_the_signature(tmp_path, monkeypatch):
    import jedi

    def typing(text):
        return jedi.Script(TYPED + text, project=jedi.Project(ROOT), environment=jedi.InterpreterEnvironment())

    monkeypatch.setattr(jedi.settings, "cache_directory", str(tmp_path))
    for name, parameters in (("evaluate", "model size out_dir"), ("bare", "x")):
        signatures = typing(f"{name}(").get_signatures()
        assert {" ".join(one.name for one in signature.params) for signature in signatures} == {parameters}
        assert "out_dir" in [one.name for one in typing(f"{name}(1).ou").complete()]


@pytest.mark.slow
def test_mypy_sees_the_signature(setup, tmp_path):
    file = setup.write("typed.py", TYPED)
    arguments = "--strict", "--follow-imports=silent", f"--cache-dir={tmp_path}/cache", file
    output = setup.sis(*arguments, command=["env", "-C", str(ROOT), sys.executable, "-m", "mypy"], status=1)
    assert re.search(r"\[model: pathlib\S*Path, size: \S*int =, \*, out_dir: ", output)
    assert re.search(r'is "(builtins\.)?str"', output) and 'job_path.Variable"' in output
    assert re.findall(r"typed.py:(\d+): error", output) == ["17"]
