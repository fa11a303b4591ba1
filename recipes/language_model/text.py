"""The text to learn from."""

import importlib.util
import os
import runpy
from collections.abc import Iterator
from pathlib import Path

from sisyphus import Job, Task, tk

FEWEST_BYTES = 2000


def text_file(name: str) -> tk.Path:
    """Checked here, so that a mistake shows at once and not when a job finally starts."""
    remedy = f"Name a text file of at least {FEWEST_BYTES} bytes, or unset TEXT to use the Python manual."
    if not os.path.isfile(name):
        raise SystemExit(f"The text {name} {'is not a file' if os.path.exists(name) else 'does not exist'}. {remedy}")
    size = os.path.getsize(name)
    if size < FEWEST_BYTES:
        raise SystemExit(f"The text {name} is {f'too short, with {size} bytes' if size else 'empty'}. {remedy}")
    return tk.hashed_file(name)


def python_manual() -> tk.Path:
    """About half a megabyte of English that comes with Python."""
    spec = importlib.util.find_spec("pydoc_data.topics")
    if spec is None or spec.origin is None:
        raise SystemExit("This Python has no pydoc_data.topics. Name a text of your own: TEXT=my.txt make demo")
    job = ExtractTopics(tk.hashed_file(spec.origin))
    job.add_alias("text")
    return job.out


class ExtractTopics(Job):
    """Turns the module behind Python's help() into plain text."""

    def __init__(self, module: tk.Path) -> None:
        self.module = module
        self.out = self.output_path("text.txt")

    def tasks(self) -> Iterator[Task]:
        yield Task("run", mini_task=True)

    def run(self) -> None:
        topics = runpy.run_path(self.module.get_path())["topics"]
        Path(self.out).write_text("\n".join(topics.values()), encoding="utf-8")


class SplitText(Job):
    """Holds out the end of a text."""

    def __init__(self, text: tk.Path, held_out_share: float) -> None:
        self.text = text
        self.held_out_share = held_out_share
        self.out_train = self.output_path("train.txt")
        self.out_held_out = self.output_path("held_out.txt")

    def tasks(self) -> Iterator[Task]:
        yield Task("run", mini_task=True)

    def run(self) -> None:
        text = Path(self.text).read_bytes()
        cut = round(len(text) * (1 - self.held_out_share))
        Path(self.out_train).write_bytes(text[:cut])
        Path(self.out_held_out).write_bytes(text[cut:])
