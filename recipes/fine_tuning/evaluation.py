"""What the fine-tuning has gained."""

import json
import math
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from sisyphus import Job, Task, tk


class ScoreModel(Job):
    """Scores held-out tokens, and continues the first of them."""

    def __init__(self, script: tk.Path, model: tk.Path, tokens: tk.Path) -> None:
        self.script = script
        self.model = model
        self.tokens = tokens
        self.rqmt = {"cpu": 1, "mem": 2, "time": 1}
        self.out_loss = self.output_var("loss")
        self.out_sample = self.output_var("sample")

    def tasks(self) -> Iterator[Task]:
        yield Task("run", resume="run", rqmt=self.rqmt)

    def run(self) -> None:
        result_file = Path("result.json")  # a task runs in its job's own work folder
        arguments = ["--model", str(self.model), "--tokens", str(self.tokens), "--out", str(result_file)]
        subprocess.run([sys.executable, str(self.script), *arguments], check=True)
        result = json.loads(result_file.read_text())
        self.out_loss.set(result["loss"])
        self.out_sample.set(result["sample"])


class CompareModels(Job):
    """`losses` and `samples` have the keys "untuned" and "tuned"."""

    def __init__(
        self, table: tk.Path, winner: tk.Variable, losses: dict[str, tk.Variable], samples: dict[str, tk.Variable]
    ) -> None:
        self.table = table
        self.winner = winner
        self.losses = losses
        self.samples = samples
        self.out = self.output_path("report.txt")

    def tasks(self) -> Iterator[Task]:
        yield Task("run", mini_task=True)

    def run(self) -> None:
        lines = [
            f"The sweep picked {self.winner.get()}, by its loss on held-out text:\n",
            Path(self.table).read_text(encoding="utf-8"),
            "On other held-out text (lower is better):",
        ]
        for name, loss in self.losses.items():
            lines.append(f"  {name + ':':<12}loss {loss.get():.3f}, perplexity {math.exp(loss.get()):.1f}")
        if not self.losses["tuned"].get() < self.losses["untuned"].get():
            lines.append("The tuning has not helped. Try lower rates, fewer steps or a longer text.")
        for name, sample in self.samples.items():
            lines.append(f"\nSample, {name}:\n{sample.get()}")
        Path(self.out).write_text("\n".join(lines) + "\n", encoding="utf-8")
