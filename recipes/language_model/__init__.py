"""A byte-level language model: split a text, train on several nodes, evaluate, and write a report."""

from .pipeline import Hyperparameters, language_model, learning_report
from .text import python_manual, text_file

__all__ = ["Hyperparameters", "language_model", "learning_report", "python_manual", "text_file"]
