"""What release 23d89de left in users' folders keeps working. Only public names may appear here."""

import json
import re
import runpy
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.harness import DATA, ROOT, wait_until

import sisyphus

release = SimpleNamespace(**runpy.run_path(str(DATA / "release-23d89de/release.py")))
PACKAGE = Path(sisyphus.__file__).parent

SHOWN = {
    "sums": "8.0",
    "format": "b1.5",
    "function": "6.0",
    "function 2": "9.0",
    "fallback": "1.5",
    "join": "a-{}",
    "pickled variable": "StepInfo(epoch=1, epoch_step=3, global_step=3, ends_epoch=False)",
    "hashed file": "echo.py",
    "outside file": "source.py",
    "checkpoint": "step-2",
    "in a checkpoint": "loss",
    "results": {1: 3.0, 2: 1.5, 3: 2.0},
    "environment": ["$$", "$"],
    "turn": "second",
}


def restore(setup, name):
    release.prepare(setup)
    release.unpack(name, setup, PACKAGE)


def run_queued_script(setup, alias, task_id=1):
    """With the variables that its scheduler would set."""
    folder = (setup / "alias" / alias).resolve()
    scripts = [script for script in setup.path.glob("queue/*/*.sh") if folder.name in script.read_text()]
    script = max(scripts, key=lambda script: int(script.parent.name))
    job_id, task_id = script.parent.name, str(task_id)
    if script.name == "qsub.sh":
        env = {
            "JOB_ID": job_id,
            "SGE_TASK_ID": task_id,
            "QUEUE": "all.q",
            "SGE_O_PATH": "/bin",
            "HOSTNAME": "localhost",
        }
    else:
        env = {"SLURM_JOB_ID": job_id, "SLURM_ARRAY_JOB_ID": job_id, "SLURM_ARRAY_TASK_ID": task_id}
        env |= {"SLURM_JOB_NODELIST": "localhost", "SLURMD_NODENAME": "localhost", "SLURM_JOB_PARTITION": "main"}
    output = setup.sis(script, command=["sh"], env=env)
    logs = "".join(log.read_text() for log in folder.glob("log.*"))
    assert (folder / f"finished.run.{task_id}").exists(), output + logs
    return folder / "output"


def told(file):
    return json.loads(file.read_text())


def test_public_things_keep_their_ids_as_arguments_and_their_pickles_load(setup):
    pytest.importorskip("torch")
    restore(setup, "values")
    setup.python("import json, values; json.dump(values.differences(), open('found', 'w'))")
    assert told(setup / "found") == [289, {}]


def test_saved_jobs_load_under_the_ids_that_the_config_gives_today(setup):
    restore(setup, "queued")
    setup.python("""
        import glob, json
        from sisyphus import tk

        loaded = {file: tk.load_job(file).job_id() for file in glob.glob("work/*/**/*.*/job.save", recursive=True)}
        json.dump({file: job_id for file, job_id in loaded.items() if "/input/" not in file}, open("loaded", "w"))
    """)
    loaded = told(setup / "loaded")
    assert len(loaded) == 9
    assert list(loaded) == [f"work/{job_id}/job.save" for job_id in loaded.values()]
    code = "import json; json.dump([job.job_id() for job in tk.sis_graph.jobs()], open('made', 'w'))"
    setup.sis("console", "--script", "-c", code, "config.queued")
    assert sorted(told(setup / "made")) == sorted(loaded.values())


@pytest.mark.parametrize("scheduler", ["slurm", "sge"])
def test_a_queued_array_resolves_its_saved_paths_and_delayed_values(setup, scheduler):
    restore(setup, "queued")
    output = run_queued_script(setup, scheduler, task_id=2)
    assert (output / "shown").read_text().strip() == repr(SHOWN)
    assert not (output.parent / "finished.run.1").exists()


def test_a_queued_training_fills_in_its_placeholders(setup):
    restore(setup, "queued")
    output = run_queued_script(setup, "training")
    words = ["text", "3", "0.5", "True", "1.5", "3.0", "--workers", "8", "step-1", "1", "2", "sub", "--from", "step-3"]
    for rank in (0, 1):
        assert told(output / f"out/rank.{rank}") == [words, {"PLAIN": "1", "HASHED": "1.5", "WORLD_SIZE": "2"}]


def test_a_queued_gang_runs_each_group(setup):
    restore(setup, "queued")
    output = run_queued_script(setup, "gang")
    (controller, own), (actor, hashed) = (told(next(output.glob(f"out/{name}.*"))) for name in ("controller", "actor"))
    assert (controller, own["PLAIN"], actor, hashed["HASHED"]) == (["", "-v"], "1", ["step-3"], "1.5")


def test_a_queued_selection_finds_the_best_of_its_saved_results(setup):
    restore(setup, "queued")
    output = run_queued_script(setup, "best")
    assert [(output / name).read_text().strip() for name in ("step", "score", "checkpoint/loss")] == ["2", "1.5", "1.5"]


def test_a_half_done_training_resumes_from_its_checkpoint(setup):
    pytest.importorskip("torch")
    restore(setup, "training")
    setup.write("go")
    setup.manager("config.half_done")
    # Gradients 1, 5, 9 and 13 with a momentum of a half give steps of 1, 5.5, 11.75 and 18.875.
    assert told(setup / "output/training/result") == {"steps": [3, 4], "weight": -37.125}
    assert len(setup.jobs("TrainingJob")) == 1


def test_a_launched_run_that_died_is_continued(setup):
    restore(setup, "launch")
    setup.write("go")
    output = setup.sis("launch", *release.LAUNCH)
    assert "began in attempt 1" in output and "came to its end" in output
    assert (setup.job("TrainingJob") / "finished").exists()


def test_the_worker_of_a_launch_on_hosts_does_not_take_the_setups_engine(setup):
    """Its booking names a settings file inside the package."""
    restore(setup, "booking")
    setup.write("go")
    setup.write("settings.py", "def engine():\n    raise RuntimeError('the engine of the setup')\n")
    (booking,) = (setup / "work/.uphill/hosts").iterdir()
    call = told(booking / "call")
    allocation = {"id": booking.name, "task_id": 1, "hosts": ["localhost"], "node_name": "localhost"}
    output = setup.sis(command=call["argv"], env=call["env"] | {"UPHILL_ALLOCATION": json.dumps(allocation)})
    assert "does not exist" not in output
    assert (setup.job("TrainingJob") / "finished.run.1").exists(), output


def test_the_command_that_waits_for_a_host_still_starts_its_worker(setup):
    """It imports a private module by name. The same command may wait for hours in Ray's queue."""
    restore(setup, "booking")
    setup.write("go")
    (booking,) = (setup / "work/.uphill/hosts").iterdir()
    setup.sis("queue/ssh.sh", command=["sh"])
    wait_until(lambda: not booking.exists() or (booking / "exit.0").exists())
    assert (setup.job("TrainingJob") / "finished.run.1").exists()


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """No file can hold a living process, so the release itself has to run."""
    command = ["git", "-C", ROOT, "archive", "23d89de", "sisyphus", "engines", "jobs"]
    if not shutil.which("git") or (archive := subprocess.run(command, capture_output=True)).returncode:
        pytest.skip("needs the project's git history")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


@pytest.mark.parametrize("arguments", [release.LAUNCH, release.LAUNCH_ON_HOSTS], ids=["local", "hosts"])
def test_a_live_run_of_the_release_is_followed_to_its_end(setup, checkout, arguments):
    release.prepare(setup)
    command, env = release.command_of(checkout)
    setup.sis("launch", "--detach", *arguments, command=command, env=env | {"PYTHONDONTWRITEBYTECODE": ""})
    wait_until((setup / "began").exists)
    following = setup.start("launch", *arguments)
    verb = wait_until(lambda: re.search("Following|Starting|Continuing|ERROR|Traceback", following.output))
    assert verb[0] == "Following", following.output
    setup.write("go")
    assert "came to its end" in following.wait()
    assert (setup / "began").read_text() == "once\n"
