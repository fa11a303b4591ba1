"""The examples of docs/training/frameworks.md, and variations of them. Both make 40 steps, and save after every 10."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest
from support import faults
from support import training_lab as lab
from support.harness import ROOT, wait_until

from sisyphus.base.invocation import CONTEXT_VARIABLE
from sisyphus.jobs import TrainingJob
from sisyphus.model.task_context import TaskContext
from sisyphus.store import training_notes
from sisyphus.store.gang_files import ALERTED, DONE, PAUSING, GenerationFiles
from sisyphus.training import read_metrics

PAGE = ROOT / "docs/training/frameworks.md"
EXAMPLES = dict(re.findall(r"^```python\n# (\S+)\n(.*?)^```$", PAGE.read_text(), re.M | re.S))
FRAMEWORKS = ["hf", "lightning"]
MODEL = {"hf": "model.safetensors", "lightning": "model.pt"}
SCORE = {"hf": "eval_loss", "lightning": "val_loss"}
CHECKPOINT = {"hf": "out/checkpoint-{}", "lightning": "checkpoints/step-{}"}
TRAIN = {"hf": "trainer.train()\n", "lightning": "trainer.fit(model, train, dev)\n"}
OFFLINE = "DEFAULT_ENVIRONMENT_SET['HF_HUB_OFFLINE'] = '1'\n"
PYTHON = os.environ.get("FRAMEWORKS_PYTHON", sys.executable)  # one with other versions of the frameworks

slow = pytest.mark.slow
both = pytest.mark.parametrize("framework", FRAMEWORKS)
pytestmark = pytest.mark.timeout(900)


def edited(text, edits):
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    return text


def prepare(setup, framework, *, script=(), config=(), strikes=(), ranks=2):
    """On one rank, Lightning's epochs have as many steps as on two."""
    alone = [("(160, 16)", "(80, 16)")] if (framework, ranks) == ("lightning", 1) else []
    path = setup.write(f"{framework}_train.py", edited(EXAMPLES[f"{framework}_train.py"], [*alone, *script]))
    usual = [("Recovery()", "Recovery(after=0, grace=30)"), ("nodes=2", f"nodes={ranks}, python={PYTHON!r}")]
    setup.write("config.py", edited(EXAMPLES[f"{framework}_config.py"], [*usual, *config]))
    setup.settings(faults.arm(setup, *strikes) + OFFLINE)
    return path


def curves(job):
    return read_metrics(job / "output/metrics.jsonl")


def last_step(job):
    return int(os.path.realpath(job / "output/last_checkpoint").rpartition("-")[2])


def term_at_the_fault(setup, manager, script, with_workers):
    wait_until(lambda: "pause" in faults.struck(setup) or manager.process.poll() is not None, 600)
    found = [process for process in setup.processes() if str(script) in process.cmdline()]
    assert found, manager.output
    for process in {*found, *(rank.parent() for rank in found if with_workers)}:
        process.send_signal(signal.SIGTERM)
    faults.release(setup)


# Through a manager


@both
def test_one_word_gives_metrics_and_the_last_checkpoint(setup, framework):
    rarely = {"hf": [('"--save_steps", 10', '"--save_strategy", "no"')], "lightning": []}[framework]
    never = {"hf": [], "lightning": [("max_epochs=4", "max_epochs=4, enable_checkpointing=False")]}[framework]
    prepare(setup, framework, script=never, config=rarely, ranks=1)
    setup.manager()
    job = setup.job("TrainingJob")
    assert list(curves(job)["loss"]) == list(curves(job)[SCORE[framework]]) == [10, 20, 30, 40]
    assert last_step(job) == 40 and (job / "output/out" / MODEL[framework]).exists()
    assert training_notes.warnings(str(job)) == []


@slow
@both
def test_an_ordinary_script_survives_a_kill_in_mid_save_and_loses_no_step_to_a_term(setup, framework):
    cut = {"hf": "/out/checkpoint-20/trainer_state.json$", "lightning": "/checkpoints/step-20$"}[framework]
    kill = {"hf": "kill_while_writing", "lightning": "kill"}[framework]
    loaders = {
        "hf": {"config": [('"--use_cpu"', '"--use_cpu", "--dataloader_num_workers", 1')]},
        "lightning": {"script": [("batch_size=8", "batch_size=8, num_workers=1")]},
    }
    script = prepare(setup, framework, strikes=[(kill, 0, cut), ("pause", 0, 33)], **loaders[framework])
    assert "sisyphus" not in script.read_text()

    manager = setup.start_manager()
    term_at_the_fault(setup, manager, script, with_workers=True)  # as a scheduler does
    manager.wait(timeout_s=400)

    job = setup.job("TrainingJob")
    assert faults.first_steps(setup) == [1, 11, 34]
    assert list(curves(job)[SCORE[framework]]) == [10, 20, 30, 40]
    assert last_step(job) == 40 and MODEL[framework] in os.listdir(setup / "output/model")


@slow
@both
def test_all_ranks_save_at_the_warning_and_the_model_is_not_written(setup, framework):
    prepare(setup, framework, strikes=[("await_warning", 1, 13)])
    manager = setup.start_manager()
    wait_until(lambda: faults.struck(setup) or manager.process.poll() is not None, 600)
    setup.sis("stop", "TrainingJob", answers="y\n")
    manager.wait(status=None)
    job = setup.job("TrainingJob")
    assert (job / "output" / CHECKPOINT[framework].format(13)).exists()
    assert not (job / "output/out" / MODEL[framework]).exists() and not list(job.glob("finished*"))


@slow
@both
def test_a_failure_after_the_training_repeats_no_step(setup, framework):
    fails_once = "import os\nif os.environ['UPHILL_RESTART_COUNT'] == '0':\n    raise SystemExit(3)\n"
    mid_epoch = {"hf": [], "lightning": [("max_epochs=4", "max_steps=37")]}[framework]
    config = {"hf": [('"--max_steps", 40', '"--max_steps", 37')], "lightning": []}[framework]
    script = [(TRAIN[framework], TRAIN[framework] + fails_once), *mid_epoch]
    prepare(setup, framework, script=script, config=config, ranks=1)
    setup.manager()
    job = setup.job("TrainingJob")
    assert faults.first_steps(setup) == [1] and "Resuming from" in lab.log(setup)
    assert last_step(job) == 37 and (job / "output/out" / MODEL[framework]).exists()


@slow
@both
def test_init_from_tells_of_an_overridden_rate_and_init_roles_avoids_it(setup, framework):
    script = {
        "hf": [],
        "lightning": [
            ("0.05", "args.learning_rate"),
            ("max_epochs=4", "max_steps=args.max_steps"),
            ("args = p", "parser.add_argument('--learning_rate', type=float)\nargs = p"),
            ("args = p", "parser.add_argument('--max_steps', type=int)\nargs = p"),
        ],
    }
    prepare(setup, framework, script=script[framework], ranks=1)
    usual = {
        "hf": "'--output_dir', TrainingJob.OUT_DIR, '--use_cpu', '--logging_steps', 10, '--eval_strategy', 'steps'",
        "lightning": "'--out', TrainingJob.OUT_DIR, '--nodes', 1, '--devices', 1",
    }
    setup.config(f"""
        from sisyphus.jobs import TrainingJob

        def train(name, rate, steps, **more):
            args = [{usual[framework]}, "--learning_rate", rate, "--max_steps", steps]
            job = TrainingJob("{framework}_train.py", args, framework="{framework}", python={PYTHON!r}, **more)
            tk.register_output(name, job.out_dir)
            return job.last_checkpoint

        old = train("old", 0.02, 20)
        train("whole", 1e-9, 30, init_from=old)
        train("weights", 1e-9, 10, init_from=old, init_roles=["model"])
    """)
    setup.manager()
    old, whole, weights = ((setup / "output" / name).resolve().parents[1] for name in ("old", "whole", "weights"))
    (warning,) = training_notes.warnings(str(whole))
    assert re.search(r'lr is 0\.02, and not 1e-09.*values, start a training .*init_roles=\["model"\]', warning)
    assert list(curves(whole)["loss"]) == [30]
    assert training_notes.warnings(str(weights)) == []
    assert curves(weights)[SCORE[framework]] == {10: pytest.approx(curves(old)[SCORE[framework]][20], rel=1e-4)}


@slow
@both
def test_a_second_training_leaves_the_firsts_checkpoints_alone(setup, framework):
    again = {"hf": "trainer.train()\n", "lightning": "trainer.fit_loop.max_epochs = 10\n" + TRAIN["lightning"]}
    script = [(TRAIN[framework], TRAIN[framework] + again[framework])]
    path = prepare(setup, framework, script=script, strikes=[("pause", 0, 55)], ranks=1)
    manager = setup.start_manager()
    term_at_the_fault(setup, manager, path, with_workers=True)
    manager.wait(timeout_s=400)
    job = setup.job("TrainingJob")
    assert re.findall(r'"rewind": (\d+)', (job / "output/metrics.jsonl").read_text()) == ["40"]
    end = {"hf": 80, "lightning": 100}[framework]
    assert list(curves(job)[SCORE[framework]]) == list(range(10, end + 1, 10)) and last_step(job) == 40
    assert "trains more than once" in training_notes.warnings(str(job))[0]


@slow
@pytest.mark.parametrize(("framework", "launcher"), [("hf", "torchrun"), ("lightning", "mpirun")])
def test_it_works_under_a_launcher(setup, framework, launcher):
    config = [("framework=", f"launcher={launcher!r}, framework=")]
    prepare(setup, framework, config=config, strikes=[("kill", 1, 25)])
    setup.manager()
    assert faults.first_steps(setup) == [1, 21] and last_step(setup.job("TrainingJob")) == 40


@slow
def test_checkpoints_reach_the_job_from_any_output_dir_and_the_last_outlasts_the_best(setup):
    limits = '"--save_total_limit", 1, "--load_best_model_at_end", "--greater_is_better", "true"'
    config = [("TrainingJob.OUT_DIR", '"elsewhere"'), ('"--use_cpu"', f'"--use_cpu", {limits}')]
    script = [("trainer.save_model()", "trainer.save_model()\ntrainer.evaluate()")]
    prepare(setup, "hf", script=script, config=config, ranks=1)
    setup.manager()
    job = setup.job("TrainingJob")
    assert sorted(os.listdir(job / "output/out")) == ["checkpoint-10", "checkpoint-40"]
    assert "Give it TrainingJob.OUT_DIR" in training_notes.warnings(str(job))[0]
    assert curves(job)["eval_loss"][40] < curves(job)["eval_loss"][10]  # and not that of the model loaded at the end


@slow
@pytest.mark.parametrize(
    ("framework", "edits", "complaint"),
    [
        ("hf", {"config": [('"--use_cpu"', '"--use_cpu", "--save_only_model"')], "ranks": 1}, "sets save_only_model"),
        ("lightning", {"script": [("num_nodes=args.nodes, ", "")]}, "has started 2 ranks, but the script's Trainer"),
    ],
)
def test_a_script_that_could_not_work_is_refused_before_its_first_step(setup, framework, edits, complaint):
    prepare(setup, framework, **{**edits, "config": [*edits.get("config", ()), ("after=0", "retries=0")]})
    assert complaint in setup.manager(status=1)
    assert not (setup / "faults/first-steps").exists()


@slow
@both
def test_the_callbacks_work_without_the_wrapper(setup, framework):
    resume = "os.environ['UPHILL_LAST_CHECKPOINT'] or None"
    script = {
        "hf": [(TRAIN["hf"], f"trainer.add_callback(training.HfCallback(trainer))\ntrainer.train({resume})\n")],
        "lightning": [
            ("max_epochs=4", "max_epochs=4, callbacks=[training.LightningCallback()]"),
            ("train, dev)", f"train, dev, ckpt_path={resume})"),
        ],
    }[framework]
    layout = {"hf": 'checkpoints=CheckpointPattern("checkpoint-{step}", "trainer_state.json"),', "lightning": ""}
    config = [
        (f'framework="{framework}",', layout[framework]),
        ("import Recovery", "import CheckpointPattern, Recovery"),
    ]
    script.append(("import torch\n", "import os, torch\nfrom sisyphus import training\n"))
    path = prepare(setup, framework, script=script, config=config, strikes=[("pause", 0, 13)], ranks=1)
    manager = setup.start_manager()
    term_at_the_fault(setup, manager, path, with_workers=True)
    manager.wait(timeout_s=400)
    job = setup.job("TrainingJob")
    assert faults.first_steps(setup) == [1, 14]
    assert list(curves(job)[SCORE[framework]]) == [10, 20, 30, 40] and last_step(job) == 40


@slow
def test_sis_launch_takes_a_framework(setup):
    prepare(setup, "hf")
    output = setup.sis("launch", "--framework", "hf", "hf_train.py", "--output_dir=mine", "--max_steps=7", "--use_cpu")
    assert last_step(setup.job("TrainingJob")) == 7 and (setup / "mine/model.safetensors").exists()
    assert "OUT_DIR" not in output


# Pausing, in a single rank that is started by hand


class ByHand:
    def __init__(self, setup, framework, edits, args):
        self.job, self._framework, self._runs = setup / "job", framework, 0
        self._script = prepare(setup, framework, script=edits, ranks=1)
        for folder in ("output/out", "output/checkpoints", "work", ".uphill"):
            (self.job / folder).mkdir(parents=True)
        usual = {"hf": "--use_cpu --max_steps 40 --output_dir", "lightning": "--nodes 1 --devices 1 --out"}
        self._args = [*usual[framework].split(), str(self.job / "output/out"), *args.split()]

    def run(self, pause_at, start=None):
        """Returns the flags that it has raised."""
        self._runs += 1
        files = [str(self.job / f"{name}.{self._runs}") for name in ("stop", "progress", "board")]
        context = TaskContext(1, ["here"], 0, "127.0.0.1", 0, 0, 0, 1, None, *files, pause_at=pause_at)
        env = os.environ | {
            CONTEXT_VARIABLE: json.dumps(context._asdict()),
            "HF_HUB_OFFLINE": "1",
            "UPHILL_CHECKPOINT_DIR": str(self.job / "output/checkpoints"),
            "UPHILL_LAST_CHECKPOINT": "" if start is None else str(self.checkpoint(start)),
            **({"UPHILL_CHECKPOINT_PATTERN": "checkpoint-{step}"} if self._framework == "hf" else {}),
        }
        attach = ROOT / "sisyphus/training/frameworks/attach.py"
        argv = [PYTHON, attach, self._framework, self._script, *self._args]
        subprocess.run(argv, cwd=self.job / "work", env=env, check=True)
        return GenerationFiles(files[2]).flags()

    def checkpoint(self, step):
        return self.job / "output" / CHECKPOINT[self._framework].format(step)


@slow
@pytest.mark.parametrize(
    ("framework", "edits", "args", "evaluated"),
    [
        ("hf", [("(256, 16)", "(80, 16)")], "--eval_strategy epoch --save_steps 10", [10, 20, 30, 40]),
        ("hf", [], "--eval_strategy steps --eval_steps 5 --save_strategy best --metric_for_best_model loss", None),
        ("lightning", [], "", [10, 20, 30, 40]),
        ("lightning", [("max_epochs=4", "max_epochs=4, val_check_interval=5")], "", None),
        ("lightning", [("max_epochs=4", "max_epochs=4, accumulate_grad_batches=2"), ("(80,", "(160,")], "", []),
    ],
)
def test_it_pauses_exactly_after_the_step_and_its_evaluation(setup, framework, edits, args, evaluated):
    rank = ByHand(setup, framework, edits, args)
    evaluated = list(range(5, 41, 5)) if evaluated is None else evaluated or [10, 20, 30, 40]
    for start, step in [(None, 10), (10, 15)]:
        assert rank.run(step, start) == {PAUSING, ALERTED}
        assert rank.checkpoint(step).exists() and not rank.checkpoint(step + 1).exists()
        assert list(curves(rank.job)[SCORE[framework]]) == [one for one in evaluated if one <= step]
        assert not (rank.job / "output/out" / MODEL[framework]).exists()
    at_the_pause = curves(rank.job)[SCORE[framework]]
    assert rank.run(40, 15) == {DONE}
    assert at_the_pause.items() <= curves(rank.job)[SCORE[framework]].items()
    assert list(curves(rank.job)[SCORE[framework]]) == evaluated and rank.checkpoint(40).exists()


@slow
@pytest.mark.parametrize(
    ("framework", "edits", "args"),
    [
        (
            "hf",
            [
                (
                    TRAIN["hf"],
                    "import transformers as t\ntrainer.add_callback(t.EarlyStoppingCallback(1, 9))\n" + TRAIN["hf"],
                )
            ],
            "--eval_strategy steps --eval_steps 10 --metric_for_best_model loss --load_best_model_at_end",
        ),
        (
            "lightning",
            [
                (
                    "max_epochs=4",
                    "max_epochs=4, callbacks=[lightning.pytorch.callbacks.EarlyStopping('val_loss', 99, 1)]",
                )
            ],
            "",
        ),
    ],
)
def test_a_training_that_has_stopped_early_is_complete_and_stays_so(setup, framework, edits, args):
    rank = ByHand(setup, framework, edits, args)
    for start in (None, 20):
        assert rank.run(None, start) == {DONE}
        assert max(curves(rank.job)[SCORE[framework]]) == 20
        assert [step for step in range(20, 41) if rank.checkpoint(step).exists()] == [20]


# Without a framework's cost


def test_a_script_without_a_trainer_runs_as_usual_and_is_told_so(setup):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", setup / "bare"], check=True)
    setup.write("helper.py", "NAME = 'helper'")
    script = "import helper\ntell(name_=__name__, helper=helper.NAME, own=sys.argv[0], modules=list(sys.modules))"
    lab.prepare(setup, "['--lr', 1], framework='hf', python='bare/bin/python'", script)
    setup.manager()
    told = lab.told(setup, "0.0")
    assert (told["name_"], told["helper"], told["argv"]) == ("__main__", "helper", ["--lr", "1"])
    assert told["own"].endswith("train.py") and "torch" not in told["modules"]
    (warning,) = training_notes.warnings(str(setup.job("TrainingJob")))
    assert 'framework="hf" had no effect' in warning


def test_the_word_is_not_in_the_id_and_the_roles_are():
    arguments = {"script": "train.py", "init_from": "old"}
    plain = TrainingJob(**arguments)._sis_id()
    assert TrainingJob(**arguments, framework="hf")._sis_id() == plain
    assert TrainingJob(**arguments, metrics_from="tensorboard")._sis_id() == plain
    ids = {TrainingJob(**arguments, init_roles=roles)._sis_id() for roles in (["a", "b"], ("b", "a"), ["a"])}
    assert len(ids - {plain}) == 2


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"framework": "keras"}, "Choose from: hf, lightning"),
        ({"metrics_from": "wandb"}, "Choose from: tensorboard"),
        ({"framework": "hf", "metrics_from": "tensorboard"}, "both framework and metrics_from"),
        ({"init_roles": ["model"]}, "what to load from init_from"),
        ({"init_roles": "model", "init_from": "old"}, "Give a list of names"),
        ({"init_roles": [], "init_from": "old"}, "Give a list of names"),
        ({"init_roles": ["optimizer"], "init_from": "old", "framework": "hf"}, "either all or the model alone"),
    ],
)
def test_bad_arguments_are_refused(arguments, complaint):
    with pytest.raises(ValueError, match=complaint):
        TrainingJob("train.py", **arguments)
