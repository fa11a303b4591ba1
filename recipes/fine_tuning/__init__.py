"""Fine-tunes a pretrained language model with an ordinary Trainer script: tokenise, sweep, pick, evaluate, report."""

from .pipeline import Hyperparameters, fine_tune
from .pretrained import pretrained_model
from .tokens import utf8_file

__all__ = ["Hyperparameters", "fine_tune", "pretrained_model", "utf8_file"]
