"""Connects the jobs. Building the graph runs nothing: the manager does that later."""

import dataclasses
import logging
import os

from sisyphus import tk
from sisyphus.jobs import Recovery, SelectBestJob, TrainingJob

from .evaluation import EvaluateModel, UnigramBaseline, WriteReport
from .page import WritePage
from .text import SplitText

SCRIPTS = os.path.join(os.path.dirname(__file__), "scripts")
HELD_OUT_SHARE = 0.1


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


def script(name: str) -> tk.Path:
    """Hashed by content: editing a script makes a new job."""
    return tk.hashed_file(f"{SCRIPTS}/{name}.py")


def language_model(
    text: tk.Path, hyperparameters: Hyperparameters, nodes: int, min_nodes: int | None = None
) -> tuple[tk.Path, tk.Path]:
    """Returns the model's folder and the report. With `min_nodes`, the training outlasts the loss of a node."""
    split = SplitText(text, HELD_OUT_SHARE)

    # Requirements are not hashed, so the same job runs on a laptop's CPUs and on a cluster's GPUs.
    gpus = min(1, tk.cached_engine().gpus_per_node(nodes))
    if not gpus and tk.cached_engine().gpus_per_node():
        logging.info("The engine has no GPU for each of %d nodes, so the training runs on CPUs.", nodes)
    training = TrainingJob(
        script("train"),
        args=["--text", split.out_train, "--out", TrainingJob.OUT_DIR, *hyperparameters.as_args()],
        nodes=nodes,
        min_nodes=min_nodes,
        rqmt={"cpu": 1, "gpu": gpus, "mem": 2, "time": 1},
        recover=Recovery(hang_timeout=120, standby=True),
    )

    evaluation = EvaluateModel(script("evaluate"), [script("train")], training.out_dir, split.out_held_out)
    baseline = UnigramBaseline(split.out_train, split.out_held_out)
    report = WriteReport(evaluation.out_bits_per_byte, baseline.out_bits_per_byte, evaluation.out_sample)

    split.add_alias("split")
    training.add_alias("train")
    evaluation.add_alias("evaluate")
    baseline.add_alias("baseline")
    report.add_alias("report")
    return training.out_dir, report.out


def learning_report(text: tk.Path, model: tk.Path, report: tk.Path) -> tuple[tk.Path, tk.Path]:
    """Scores each checkpoint while the training runs. Returns the report as a page, and the best checkpoint."""
    training = model.creator
    assert isinstance(training, TrainingJob)
    held_out = SplitText(text, HELD_OUT_SHARE).out_held_out  # the same arguments, so the same job as above
    evaluate_script, imports = script("evaluate"), [script("train")]

    def score(step: int, checkpoint: tk.Path) -> tk.Variable:
        evaluation = EvaluateModel(evaluate_script, imports, checkpoint, held_out)
        evaluation.add_alias(f"evaluate-step-{step}")
        return evaluation.out_bits_per_byte

    scores = training.on_checkpoint(score)
    best = SelectBestJob(scores)
    page = WritePage(report, training.metrics, scores, best.out_step)
    best.add_alias("best")
    page.add_alias("page")
    return page.out, best.out_checkpoint
