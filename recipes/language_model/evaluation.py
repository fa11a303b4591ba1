"""How good the model is."""

import json
import math
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from sisyphus import Job, Task, tk


class EvaluateModel(Job):
    """Scores the held-out text and draws a sample. Only the script imports torch, so the manager starts fast."""

    def __init__(self, script: tk.Path, imports: list[tk.Path], model: tk.Path, text: tk.Path) -> None:
        self.script = script
        self.imports = imports  # code that the script imports decides the result too, so it is an input
        self.model = model
        self.text = text
        self.rqmt = {"cpu": 1, "mem": 2, "time": 1}
        self.out_bits_per_byte = self.output_var("bits_per_byte")
        self.out_sample = self.output_var("sample")

    def tasks(self) -> Iterator[Task]:
        yield Task("run", resume="run", rqmt=self.rqmt)

    def run(self) -> None:
        result_file = Path("result.json")  # a task runs in its job's own work folder
        arguments = ["--model", str(self.model), "--text", str(self.text), "--out", str(result_file)]
        subprocess.run([sys.executable, str(self.script), *arguments], check=True)
        result = json.loads(result_file.read_text())
        self.out_bits_per_byte.set(result["bits_per_byte"])
        self.out_sample.set(result["sample"])


class UnigramBaseline(Job):
    """Predicts each byte by its frequency in the training text, with add-one smoothing."""

    def __init__(self, train: tk.Path, held_out: tk.Path) -> None:
        self.train = train
        self.held_out = held_out
        self.out_bits_per_byte = self.output_var("bits_per_byte")

    def tasks(self) -> Iterator[Task]:
        yield Task("run", mini_task=True)

    def run(self) -> None:
        seen = Counter(Path(self.train).read_bytes())
        scored = Counter(Path(self.held_out).read_bytes())
        bits = sum(-count * math.log2((seen[byte] + 1) / (seen.total() + 256)) for byte, count in scored.items())
        self.out_bits_per_byte.set(bits / scored.total())


class WriteReport(Job):
    def __init__(self, model_score: tk.Variable, baseline_score: tk.Variable, sample: tk.Variable) -> None:
        self.model_score = model_score
        self.baseline_score = baseline_score
        self.sample = sample
        self.out = self.output_path("report.txt")

    def tasks(self) -> Iterator[Task]:
        yield Task("run", mini_task=True)

    def run(self) -> None:
        Path(self.out).write_text(
            "On held-out text (lower is better):\n"
            f"  model:            {self.model_score.get():.3f} bits per byte\n"
            f"  unigram baseline: {self.baseline_score.get():.3f} bits per byte\n"
            f"\nSample:\n{self.sample.get()}\n",
            encoding="utf-8",
        )
