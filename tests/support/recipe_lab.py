"""The main recipe's training alone, with 60 steps and so with checkpoints after 20, 40 and 60."""

import shutil
from pydoc_data.topics import topics

from support.harness import ROOT

CONFIG = """
from recipes.language_model import Hyperparameters, language_model, text_file
from sisyphus import tk
from sisyphus.jobs import Recovery

def py():
    model, _ = language_model(text_file("text.txt"), Hyperparameters(12, 64, 60, 96, 0.005), nodes={nodes})
    model.creator.rqmt["gpu"] = 0
    vars(model.creator).update({changes})
    tk.register_output("model", model)
"""


def prepare(setup, nodes, changes=""):
    shutil.copytree(ROOT / "recipes", setup / "recipes", ignore=shutil.ignore_patterns("__pycache__"))
    setup.write("text.txt", topics["types"][:2500])  # 23 steps an epoch
    setup.write("config.py", CONFIG.format(nodes=nodes, changes=changes))
    setup.env["SIS_IMPORT_PATHS"] = "config:recipes"


def results(setup):
    """The bytes of the weights, and the learning curve."""
    from sisyphus.training import read_metrics

    output = setup.job("TrainingJob") / "output"
    return (output / "out/model.pt").read_bytes(), read_metrics(output / "metrics.jsonl")
