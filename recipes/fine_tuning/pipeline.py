"""Connects the jobs. Building the graph runs nothing: the manager does that later."""

import dataclasses
import os

from sisyphus import tk
from sisyphus.jobs import Recovery, Sweep, TrainingJob, Unhashed

from .evaluation import CompareModels, ScoreModel
from .tokens import Tokenise

SCRIPTS = os.path.join(os.path.dirname(__file__), "scripts")
MOST_HELD_OUT_ROWS = 32


@dataclasses.dataclass(frozen=True)
class Hyperparameters:
    context: int  # tokens in an example
    batch_size: int
    steps: int
    rung: int  # the step after which only the best third of the runs goes on
    learning_rates: tuple[float, ...]


def script(name: str) -> tk.Path:
    """Hashed by content: editing a script makes a new job."""
    return tk.hashed_file(f"{SCRIPTS}/{name}.py")


def fine_tune(pretrained: tk.Path, text: tk.Path, hyperparameters: Hyperparameters) -> tuple[tk.Path, tk.Path]:
    """Returns the best run's last checkpoint, which from_pretrained() takes, and the report."""
    tokens = Tokenise(pretrained, text, hyperparameters.context, MOST_HELD_OUT_ROWS)

    # Requirements are not hashed, so the same job runs on a laptop's CPUs and on a cluster's GPUs.
    gpus = min(1, tk.cached_engine().gpus_per_node())
    rqmt = {"cpu": 2, "gpu": gpus, "mem": 4, "time": 1}

    def train(rate: float) -> TrainingJob:
        training = TrainingJob(
            script("train"),
            args=[
                *("--model", pretrained, "--train", tokens.out_train, "--dev", tokens.out_dev),
                *("--output_dir", TrainingJob.OUT_DIR, "--learning_rate", rate, "--max_steps", hyperparameters.steps),
                *("--per_device_train_batch_size", hyperparameters.batch_size),
                *("--eval_strategy", "steps", "--logging_steps", hyperparameters.rung),
                Unhashed("--save_total_limit", 1, "--report_to", "none", "--use_cpu", not gpus),
            ],
            framework="hf",
            rqmt=rqmt,
            recover=Recovery(),
        )
        training.add_alias(f"fine_tuning/train/lr{rate}")
        return training

    runs = {f"lr{rate}": train(rate) for rate in hyperparameters.learning_rates}
    sweep = Sweep(runs, metric="eval_loss", rungs=[hyperparameters.rung], keep=1 / 3)

    losses, samples = {}, {}
    for name, model in (("untuned", pretrained), ("tuned", sweep.out_checkpoint)):
        score = ScoreModel(script("score"), model, tokens.out_test)
        score.rqmt["gpu"] = gpus
        score.add_alias(f"fine_tuning/score/{name}")
        losses[name], samples[name] = score.out_loss, score.out_sample
    report = CompareModels(sweep.out_table, sweep.out_name, losses, samples)

    tokens.add_alias("fine_tuning/tokenise")
    sweep.add_alias("fine_tuning/sweep")
    report.add_alias("fine_tuning/report")
    return sweep.out_checkpoint, report.out
