"""Connects the jobs. Building the graph runs nothing: the manager does that later."""

import dataclasses
import logging
import os

from sisyphus import tk
from sisyphus.jobs import TrainingJob

from .evaluation import EvaluateModel, UnigramBaseline, WriteReport
from .text import SplitText

SCRIPTS = os.path.join(os.path.dirname(__file__), "scripts")


@dataclasses.dataclass(frozen=True)
class Hyperparameters:
    context: int  # bytes that the model sees
    width: int
    steps: int
    batch_size: int  # over all ranks
    learning_rate: float
    seed: int = 0

    def as_args(self) -> list[str]:
        return [f"--{name.replace('_', '-')}={value}" for name, value in dataclasses.asdict(self).items()]


def language_model(text: tk.Path, hyperparameters: Hyperparameters, nodes: int) -> tuple[tk.Path, tk.Path]:
    """Returns the model's folder and the report."""
    split = SplitText(text, held_out_share=0.1)

    # Requirements are not hashed, so the same job runs on a laptop's CPUs and on a cluster's GPUs.
    gpus = min(1, tk.cached_engine().gpus_per_node(nodes))
    if not gpus and tk.cached_engine().gpus_per_node():
        logging.info("The engine has no GPU for each of %d nodes, so the training runs on CPUs.", nodes)
    # By content: editing a script makes a new job.
    train_script, evaluate_script = (tk.hashed_file(f"{SCRIPTS}/{name}.py") for name in ("train", "evaluate"))
    training = TrainingJob(
        train_script,
        args=["--text", split.out_train, "--out", TrainingJob.OUT_DIR, *hyperparameters.as_args()],
        nodes=nodes,
        rqmt={"cpu": 1, "gpu": gpus, "mem": 2, "time": 1},
    )

    evaluation = EvaluateModel(evaluate_script, [train_script], training.out_dir, split.out_held_out)
    baseline = UnigramBaseline(split.out_train, split.out_held_out)
    report = WriteReport(evaluation.out_bits_per_byte, baseline.out_bits_per_byte, evaluation.out_sample)

    split.add_alias("split")
    training.add_alias("train")
    evaluation.add_alias("evaluate")
    baseline.add_alias("baseline")
    report.add_alias("report")
    return training.out_dir, report.out
