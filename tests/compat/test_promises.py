"""Ids are forever: a changed one orphans a user's finished work. Fix the code, never these values."""

import json
import shutil

import pytest
from support.harness import ROOT

from sisyphus import tk
from sisyphus.delayed_ops import DelayedFormat
from sisyphus.job import created_jobs
from sisyphus.jobs import GangJob, TrainingJob, Unhashed, WorkerGroup

SCRIPT = tk.Path("/lab/train.py")

TRAININGS = {
    "vhROOrTnFUjt": lambda: TrainingJob(SCRIPT),
    "do4ehGAy46Bs": lambda: TrainingJob("scripts/train.py"),
    "JsHDTKuxoGd8": lambda: TrainingJob(module="lab.train"),
    "31RAGLUr0eQM": lambda: TrainingJob(
        SCRIPT, nodes=2, procs_per_node=4, rqmt={"gpu": 4}, python="python3", env={"A": 1}
    ),
    "Y1eoFY1kJf3n": lambda: TrainingJob(SCRIPT, ["--lr", 1e-5, "--layers", 12, True, "größe", tk.Path("/lab/data")]),
    "e6IPd6wwriD1": lambda: TrainingJob(SCRIPT, [TrainingJob.OUT_DIR, TrainingJob.LAST_CHECKPOINT]),
    "imqO3ZZrZ9m8": lambda: TrainingJob(SCRIPT, [TrainingJob.NODES, TrainingJob.PROCS_PER_NODE]),
    "CorEcx6f3WSq": lambda: TrainingJob(
        SCRIPT, [DelayedFormat("--out={}", TrainingJob.OUT_DIR), TrainingJob.OUT_DIR + "/tb"]
    ),
    "SUkz5nGZXNKZ": lambda: TrainingJob(SCRIPT, [Unhashed("--workers", 8), DelayedFormat("--port={}", Unhashed(80))]),
    "xAD32o1LSKlq": lambda: TrainingJob(SCRIPT, [TrainingJob(SCRIPT).out_dir, TrainingJob(SCRIPT).checkpoint_dir]),
}

GANGS = {
    "IMmlmtV7V7DI": lambda: GangJob(WorkerGroup([SCRIPT]), {"actor": WorkerGroup(["act"])}),
    "y1SUReZ6wkD9": lambda: GangJob(
        WorkerGroup([GangJob.PYTHON, SCRIPT, GangJob.OUT_DIR + "/a", GangJob.LAST_CHECKPOINT, Unhashed("-v")]),
        {"a": WorkerGroup(["act", 0.5], 4, gpu=1, env={"A": 1}), "b": WorkerGroup(["learn"], hashed_env={"B": 2})},
        placement="empty_first",
    ),
}

# The two scripts are hashed by content, so editing one rightly changes its job's id. Stand-ins keep that out.
MAIN_RECIPE = [
    "recipes/language_model/evaluation/EvaluateModel.2TDbut3bCzcn",
    "recipes/language_model/evaluation/UnigramBaseline.N8NQ7kEwmwzY",
    "recipes/language_model/evaluation/WriteReport.vc9WCydGuJtK",
    "recipes/language_model/text/ExtractTopics.tyiozOal2lN9",
    "recipes/language_model/text/SplitText.SWdh8PI47j3i",
    "sisyphus/jobs/TrainingJob.hG2TDzhEk8Op",
]


@pytest.fixture(autouse=True)
def forget_new_jobs():
    before = set(created_jobs)
    yield
    for job_id in set(created_jobs) - before:
        del created_jobs[job_id]


@pytest.mark.parametrize("expected", TRAININGS)
def test_a_training_keeps_its_id(expected):
    assert TRAININGS[expected]().job_id() == f"sisyphus/jobs/TrainingJob.{expected}"


@pytest.mark.parametrize("expected", GANGS)
def test_a_gang_keeps_its_id(expected):
    job = GANGS[expected]()
    assert job.out_dir.get_path().endswith(f"/sisyphus/jobs/GangJob.{expected}/output/out")


def test_a_training_whose_script_is_hashed_by_content_keeps_its_id(tmp_path):
    (tmp_path / "train.py").write_bytes(b"print('training')\n")
    assert TrainingJob(tk.hashed_file(tmp_path / "train.py")).job_id() == "sisyphus/jobs/TrainingJob.CHDYgXpzam6n"


def test_a_training_keeps_its_folders_and_the_name_of_its_task():
    job = TrainingJob(SCRIPT)
    assert job.out_dir.get_path().endswith(f"/{job.job_id()}/output/out")
    assert job.checkpoint_dir.get_path().endswith(f"/{job.job_id()}/output/checkpoints")
    assert [task.name() for task in job.tasks()] == ["run"]


@pytest.mark.parametrize("gpus", ["", "0,1"])
def test_the_jobs_of_the_main_recipe_keep_their_ids(setup, gpus):
    shutil.copy(ROOT / "settings.py", setup.path)
    shutil.copytree(ROOT / "recipes", setup / "recipes")
    for script in ("train", "evaluate"):
        setup.write(f"recipes/language_model/scripts/{script}.py", f"# {script}\n")
    setup.write("text.txt", "One must imagine Sisyphus happy.\n" * 100)
    code = """
        import json
        from sisyphus import tk
        from sisyphus.job import created_jobs
        from recipes.language_model import Hyperparameters, language_model, text_file
        from recipes.language_model.text import ExtractTopics
        language_model(text_file("text.txt"), Hyperparameters(12, 256, 1200, 512, 0.005), nodes=2)
        ExtractTopics(tk.hashed_file("text.txt"))
        print(json.dumps(sorted(created_jobs)))
    """
    assert json.loads(setup.python(code, env={"CUDA_VISIBLE_DEVICES": gpus})) == MAIN_RECIPE
