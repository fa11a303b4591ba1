"""Edits while a job waits or is requeued, with and without STAGE_CODE."""

import json
import os
import shutil

import pytest
from support.harness import wait_until

from sisyphus import gs
from sisyphus.provenance import staging
from sisyphus.store.snapshots import EditedMeanwhile, take

ONE_SLOT = "def engine():\n    from sisyphus.engines import LocalEngine\n    return LocalEngine(1)\n"

RECIPE = """
from sisyphus.jobs import TrainingJob

class Gate(Job):
    def __init__(self):
        self.out = self.output_path("out")

    def run(self):
        write("../../../../gate-runs")
        wait_for("go")
        write(self.out)

class Work(Job):
    def __init__(self, script, name="a"):
        self.ATTRIBUTE = script
        self.out = self.output_path("out")

    def tasks(self):
        yield Task("run", resume="run")

    def run(self):
        import helper
        printed = subprocess.check_output([sys.executable, self.ATTRIBUTE], text=True).strip()
        note(f"VERSION {helper.VALUE} {printed}")
        assert not exists("fail")
        if exists("interrupt"):
            wait_for("go")
            os.remove(os.path.join(gs.BASE_DIR, "interrupt"))
            sys.exit()
        write(self.out)
"""


def write_code(setup, version, attribute="script"):
    setup.recipe(RECIPE.replace("VERSION", version).replace("ATTRIBUTE", attribute))
    setup.write("recipe/helper.py", f"VALUE = {version!r}")
    setup.write("tools/run.py", f"import beside; print({version!r}, beside.VALUE)")
    setup.write("tools/beside.py", f"VALUE = {version!r}")


def ran(*versions):
    return [" ".join([version] * 4) for version in versions]


def snapshots(setup):
    return [path for path in (setup / "work/.uphill/code").iterdir() if path.name != "files"]


def edit_while_queued(setup, settings, script):
    setup.settings(ONE_SLOT + settings)
    write_code(setup, "old")
    setup.config(f'tk.register_output("gate", Gate().out)\ntk.register_output("a", Work({script}).out)')
    manager = setup.start_manager()
    wait_until(lambda: (setup / "gate-runs").exists() and "queue(1)" in manager.output)
    wait_until(lambda: setup.jobs("Work") and (setup.job("Work") / ".uphill/run.1/intent.1").exists())
    write_code(setup, "new")
    setup.write("go")
    return manager.wait()


def test_an_edit_while_a_job_waits_is_recorded_and_reported(setup):
    output = edit_while_queued(setup, "", 'tk.Path("tools/run.py")')
    assert setup.runs() == ran("new")
    assert "ran code that was edited while it waited or between its attempts: recipe/lab.py, tools/run.py" in output
    assert "changed since this task was submitted: recipe/lab.py" in (setup.job("Work") / "log.run.1").read_text()
    record = json.loads((setup.job("Work") / ".uphill/run.1/code.1").read_text())
    assert record["snapshot"] is None and set(record["files"]) == {"recipe/lab.py", "tools/run.py"}


@pytest.mark.parametrize(
    ("settings", "script"),
    [
        ("", 'tk.Path("tools/run.py")'),
        ("", 'tk.hashed_file("tools/run.py")'),
        ('sys.path.insert(0, "recipe"); import lab', 'tk.Path("tools/run.py")'),
    ],
    ids=["plain", "hashed", "imported by the settings"],
)
def test_a_job_runs_the_code_of_its_submission(setup, settings, script):
    output = edit_while_queued(setup, f"STAGE_CODE = True\n{settings}", script)
    assert setup.runs() == ran("old") and "edited" not in output
    assert ("tools/run.py has changed since it ran" in output) == ("hashed" not in script)


def test_a_later_manager_resubmits_the_frozen_code_although_the_class_has_changed(setup):
    setup.settings("STAGE_CODE = True")
    write_code(setup, "old")
    setup.config('tk.register_output("a", Work(tk.Path("tools/run.py")).out)')
    setup.write("interrupt")
    first = setup.start_manager()
    wait_until(setup.runs)
    first.kill()
    write_code(setup, "new", attribute="renamed")
    setup.write("go")
    assert "does not see your edits" in setup.manager()
    assert setup.runs() == ran("old", "old")


def test_a_running_manager_resubmits_a_frozen_script_that_is_hashed_by_its_old_content(setup):
    setup.settings("STAGE_CODE = True")
    write_code(setup, "old")
    setup.config('tk.register_output("a", Work(tk.hashed_file("tools/run.py")).out)')
    setup.write("interrupt")
    manager = setup.start_manager()
    wait_until(setup.runs)
    write_code(setup, "new")
    setup.write("go")
    manager.wait()
    assert setup.runs() == ran("old", "old")


def test_clearing_a_failed_job_takes_a_new_snapshot_and_a_lost_one_is_explained(setup):
    setup.settings("STAGE_CODE = True\nWAIT_PERIOD_FOR_INPUTS_AVAILABLE = 0")
    write_code(setup, "old")
    setup.config('tk.register_output("a", Work(tk.Path("tools/run.py")).out)')
    setup.write("fail")
    assert "Its code was frozen" in setup.manager(status=1)
    (setup / "fail").unlink()
    write_code(setup, "new")
    shutil.rmtree(setup / "work/.uphill/code")
    for name in ("error.run.1", "log.run.1"):
        (setup.job("Work") / name).unlink()
    assert "is gone. To go on with the present code" in setup.manager(status=1)
    setup.manager("-co")
    assert setup.runs() == ran("old", "new")


def test_snapshots_are_shared_by_content_and_leave_out_data_and_git(setup, tmp_path):
    setup.settings("STAGE_CODE = True")
    write_code(setup, "old")
    for name in (
        "tools/.git/config.yaml",
        "tools/words.txt",
        "tools/env/pyvenv.cfg",
        "tools/env/site.py",
        "tools/a.yaml",
    ):
        setup.write(name, "small")
    setup.write("tools/big.json", "0" * 2_000_000)
    setup.write("tools/run.py", "import os; print(open(os.path.dirname(__file__) + '/words.txt').read(), __file__)")
    (tmp_path / "library").mkdir()
    (tmp_path / "library/linked.py").write_text("")
    (setup / "recipe/library").symlink_to(tmp_path / "library")
    (setup / "recipe/loop").symlink_to(setup / "recipe")
    setup.config('for name in os.environ["JOBS"]: tk.register_output(name, Work(tk.Path("tools/run.py"), name).out)')
    setup.manager(env={"JOBS": "ab"})
    setup.write("tools/more-words.txt")
    setup.manager(env={"JOBS": "abc"})
    (first,) = snapshots(setup)
    assert set(setup.runs()) == {f"old old small {first}/setup/tools/run.py"}
    copies = [os.path.join(parent, name) for parent, _, names in os.walk(first / "setup") for name in names]
    assert sorted(os.path.relpath(path, first / "setup") for path in copies if not os.path.islink(path)) == [
        "config.py",
        "recipe/helper.py",
        "recipe/lab.py",
        "recipe/library/linked.py",
        "tools/a.yaml",
        "tools/beside.py",
        "tools/run.py",
    ]
    assert not os.path.lexists(first / "setup/tools/.git")

    setup.write("recipe/helper.py", "VALUE = 'new'")
    setup.manager(env={"JOBS": "abcd"})
    (second,) = set(snapshots(setup)) - {first}
    assert (first / "setup/recipe/lab.py").samefile(second / "setup/recipe/lab.py")
    assert (first / "setup/recipe/helper.py").read_text() == "VALUE = 'old'"


@pytest.mark.parametrize("program", ['"train"', 'module="trainer"'])
def test_a_training_runs_its_script_or_module_from_the_snapshot(setup, program):
    setup.settings("STAGE_CODE = True")
    write_code(setup, "old")
    for name in ("train", "recipe/trainer.py"):
        setup.write(name, "import sys; open(sys.argv[1] + '/file', 'w').write(__file__)")
    setup.config(f'tk.register_output("a", TrainingJob({program}, args=[TrainingJob.OUT_DIR]).out_dir)')
    setup.manager()
    (snapshot,) = snapshots(setup)
    assert (setup / "output/a/file").read_text().startswith(f"{snapshot}/setup/")


def test_a_file_edited_while_it_is_copied_leaves_no_snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr(gs, "BASE_DIR", str(tmp_path))
    for name in ("a.py", "b.py"):
        (tmp_path / name).write_text(name)
    files = staging.scan(str(tmp_path)).files
    (tmp_path / "b.py").write_text("edited")
    with pytest.raises(EditedMeanwhile):
        take(files)
    assert os.listdir(tmp_path / "work/.uphill/code") == ["files"]
