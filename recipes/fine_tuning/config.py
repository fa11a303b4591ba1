"""Fine-tunes a language model. Run it with `make fine-tune`, or `sis manager recipes/fine_tuning/config.py`.

TEXT=my.txt sets the text, and MODEL another causal language model: a name on the Hugging Face Hub, or a folder.
"""

import os

from recipes.fine_tuning import Hyperparameters, fine_tune, pretrained_model, utf8_file
from recipes.language_model import python_manual
from sisyphus import tk

# Small enough for a laptop's CPUs. With a GPU or a long text, raise the first four.
HYPERPARAMETERS = Hyperparameters(context=64, batch_size=4, steps=60, rung=15, learning_rates=(1e-5, 1e-4, 1e-3))


def py() -> None:
    text = utf8_file(os.environ["TEXT"]) if os.environ.get("TEXT") else python_manual()
    pretrained = pretrained_model(os.environ.get("MODEL") or "distilbert/distilgpt2")
    model, report = fine_tune(pretrained, text, HYPERPARAMETERS)
    tk.register_output("fine_tuning/model", model)
    tk.register_output("fine_tuning/report.txt", report)
