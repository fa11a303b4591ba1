"""Finished jobs whose imported modules have changed since."""

import json
import os
import re

import pytest
from support.harness import wait_until
from support.imports_lab import SCRIPT, edit_modules, stale, write_modules
from support.launchers import needs_mpi

RECIPE = """
import multiprocessing, sys
import at_top

SCALE = 1

def in_child(name):
    __import__(name)

def passed():
    return "result"

class Work(Job):
    def __init__(self, functions):
        self.functions = functions
        self.out = self.output_path("out")

    def tasks(self):
        yield Task("run", args=["by_first_id", "by_second_id"])

    def run(self, name):
        __import__(name)
        for method in ("fork", "spawn") if name == "by_first_id" else ():
            child = multiprocessing.get_context(method).Process(target=in_child, args=[f"by_{method}"])
            child.start()
            child.join()
        if name == "by_second_id":
            os.environ["PYTHONPATH"] = gs.BASE_DIR + "/recipe"
            self.sh("{python} -c 'import by_sh'", python=sys.executable)
        write(self.out, self.functions[0]() * SCALE)
"""


def test_a_task_is_stale_by_the_code_that_any_of_its_processes_has_imported_and_by_no_other(setup):
    used = ["at_top", "by_first_id", "by_fork", "by_second_id", "by_sh", "by_spawn"]
    setup.settings("JOB_AUTO_CLEANUP = True\nWAIT_PERIOD_JOB_CLEANUP = 0\nJOB_CLEANER_INTERVAL = 0")
    setup.recipe(RECIPE)
    setup.config('import unused; tk.register_output("a", Work({0: passed}).out)')
    for name in (*used, "unused"):
        setup.write(f"recipe/{name}.py", "SIZE = 2")
    setup.manager()
    for name in used:
        setup.write(f"recipe/{name}.py", '"""Two."""\nSIZE = (2)  # enough')
    setup.write("recipe/unused.py", "SIZE = 4")
    setup.recipe(f"{RECIPE}\nclass Other(Job):\n    pass")
    assert "stale:" not in setup.manager()

    setup.write("recipe/by_second_id.py", "SIZE = 4")  # which the manager's index of checked jobs must not hide
    assert "is finished, but recipe/by_second_id.py has changed since it ran." in setup.manager()
    setup.recipe(RECIPE.replace("result", "another"))
    assert stale(setup) == [["recipe/by_second_id.py", "Work, or what it uses in recipe/lab.py,"]]
    for name in used:
        setup.write(f"recipe/{name}.py", "SIZE = 4")
    setup.recipe(RECIPE.replace("SCALE = 1", "SCALE = 2"))
    assert stale(setup) == [[*(f"recipe/{name}.py" for name in used), "Work, or what it uses in recipe/lab.py,"]]

    record = setup.job("Work") / ".uphill/sources.json"
    task = json.loads(record.read_text())["tasks"]["run"]
    earlier = {key: task[key] for key in ("files", "versions", "method", "edited")}
    record.write_text(json.dumps({"format": 1, "tasks": {"run": earlier}}))
    assert stale(setup) == [[]]
    setup.recipe(RECIPE.replace("* SCALE", "* 3"))
    assert stale(setup) == [["Work.run()"]]


def test_trainings_and_gangs_are_stale_by_what_their_scripts_have_imported(setup):
    (setup.path.parent / "disk").mkdir()
    (setup / "work").symlink_to(setup.path.parent / "disk")
    setup.settings("STAGE_CODE = True")
    write_modules(setup)
    setup.write("hooks/sitecustomize.py", "import builtins; builtins.HOOKED = True")
    setup.write("code/train.py", f"{SCRIPT}assert 'hooked' not in sys.argv or HOOKED")
    setup.write("code/run.sh", '"$1" "$(dirname "$0")/train.py"')
    setup.config("""
        from sisyphus.jobs import GangJob, Recovery, TrainingJob, WorkerGroup

        script, small = tk.Path("code/train.py"), {"cpu": 0.5, "mem": 0.1}
        controller = WorkerGroup(["sh", tk.Path("code/run.sh"), GangJob.PYTHON], **small)
        for name, job in enumerate([
            TrainingJob(script, ["hooked"], nodes=2, env={"PYTHONPATH": gs.BASE_DIR + "/hooks"}),
            TrainingJob(script, procs_per_node=2, recover=Recovery(standby=True)),
            GangJob(controller, {"idle": WorkerGroup(["sleep", "600"], **small)}),
        ]):
            tk.register_output(str(name), job.out_dir)
    """)
    setup.manager()
    edit_modules(setup, "SIZE = 2  # enough")
    setup.write("code/train.py", (setup / "code/train.py").read_text() + "  # a comment")
    assert stale(setup) == [[], [], []]
    edit_modules(setup, "SIZE = 4")
    first = ["code/by_path.py", "code/model_def.py"]
    assert sorted(stale(setup)) == [first, *[[*first, "code/on_rank_1.py"]] * 2]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", pytest.param("mpirun", marks=needs_mpi)])
def test_a_launcher_hides_no_import(setup, launcher):
    write_modules(setup)
    setup.config(f"""
        from sisyphus.jobs import TrainingJob
        tk.register_output("a", TrainingJob("code/train.py", nodes=2, launcher={launcher!r}).out_dir)
    """)
    setup.manager()
    edit_modules(setup, "SIZE = 4")
    assert stale(setup) == [["code/by_path.py", "code/model_def.py", "code/on_rank_1.py"]]


def test_an_edit_after_the_load_or_during_the_run_is_never_missed_and_a_comment_stops_nothing(setup):
    setup.write("model_def.py", "SIZE = 2")
    setup.write("plugin.py", "SIZE = 2")
    setup.write(
        "train.py",
        f"""
        import importlib, os, time, model_def
        importlib.import_module("plugin")
        open({str(setup / "began")!r}, "w")
        while not os.path.exists({str(setup / "go")!r}):
            time.sleep(0.02)
        """,
    )
    setup.config("""
        from sisyphus.jobs import TrainingJob
        tk.register_output("a", TrainingJob(tk.hashed_code("train.py")).out_dir)
        import os
        with open("model_def.py", "a") as file:
            file.write(os.environ.get("APPEND", ""))
    """)
    output = setup.manager(env={"APPEND": "0"}, status=1)
    assert re.search(r"train\.py, or a module that it imports, was edited after the config was loaded", output)

    setup.write("model_def.py", "SIZE = 2")
    manager = setup.start_manager(env={"APPEND": "  # a comment"})
    wait_until((setup / "began").exists)
    setup.write("plugin.py", "SIZE = 4")
    setup.write("go")
    assert "is finished, but plugin.py has changed since it ran." in manager.wait()
    assert len(setup.jobs("TrainingJob")) == 1


def test_hashed_code_that_is_edited_between_the_check_and_its_import_makes_the_job_stale(setup):
    edits = "for name, text in [('model_def', 'SIZE = 4'), ('commented', 'SIZE = 2  # two')]:\n"
    edits += f"    __import__('pathlib').Path({str(setup.path)!r}, name + '.py').write_text(text)\n"
    setup.write("train.py", f"{edits}import model_def, commented, untouched\n")
    for name in ("model_def", "commented", "untouched"):
        setup.write(f"{name}.py", "SIZE = 2")
    setup.config("""
        from sisyphus.jobs import TrainingJob
        tk.register_output("a", TrainingJob(tk.hashed_code("train.py")).out_dir)
    """)
    setup.manager()
    setup.write("model_def.py", "SIZE = 2")
    assert stale(setup) == [["model_def.py"]]


def test_hashed_code_that_is_edited_twice_in_a_second_does_not_run_from_its_old_bytecode(setup):
    setup.write("train.py", "import sys, model_def\nopen(sys.argv[1] + '/size', 'w').write(str(model_def.SIZE))")
    setup.config("""
        from sisyphus.jobs import TrainingJob
        job = TrainingJob(tk.hashed_code("train.py"), [TrainingJob.OUT_DIR], env={"PYTHONDONTWRITEBYTECODE": ""})
        tk.register_output("a", job.out_dir)
    """)
    for size in (2, 4):
        os.utime(setup.write("model_def.py", f"SIZE = {size}"), (0, 1e9 + size / 10))
        setup.manager()
        assert (setup / "output/a/size").read_text() == str(size)
        (compiled,) = setup.path.glob("__pycache__/model_def.*.pyc")
        os.utime(compiled, (0, 1e9 + 0.3))
