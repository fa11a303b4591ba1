"""A researcher's week, with scripts that know nothing of Uphill: sweep, watch, stop a bad run, continue the best."""

import json

import pytest
from support.harness import wait_until

# The run with the highest rate stays in its sixth step until the test lets it go on.
HOLD = """
import os, time

def hold(rate, steps_done):
    while rate >= 1 and steps_done == 5 and "go" not in os.listdir(os.path.dirname(os.path.abspath(__file__))):
        time.sleep(0.05)
"""

HF = """
import torch
from transformers import GPT2Config, GPT2LMHeadModel, HfArgumentParser, Trainer, TrainingArguments, set_seed

class Held(Trainer):
    def training_step(self, *arguments, **options):
        hold(args.learning_rate, self.state.global_step)
        return super().training_step(*arguments, **options)

(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
set_seed(0)
config = GPT2Config(vocab_size=64, n_positions=16, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
data = [{"input_ids": row, "labels": row} for row in (torch.arange(64)[:, None] + torch.arange(16)) % 64]
trainer = Held(GPT2LMHeadModel(config), args, train_dataset=data[8:], eval_dataset=data[:8])
trainer.train()
trainer.save_model()
"""
HF_ARGS = "--eval_strategy steps --logging_steps 5 --lr_scheduler_type constant --use_cpu"

LIGHTNING = """
import argparse
import lightning as L
import torch
from lightning.pytorch.callbacks import LearningRateMonitor
from torch.utils.data import DataLoader

class Regression(L.LightningModule):
    def __init__(self, rate):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(8, 1)

    def forward(self, batch):
        return (self.layer(batch) - batch.sum(1, keepdim=True)).square().mean()

    def training_step(self, batch, index):
        hold(self.hparams.rate, self.global_step)
        loss = self(batch)
        self.log_dict({"loss": loss, "learning_rate": self.optimizers().param_groups[0]["lr"]})
        return loss

    def validation_step(self, batch, index):
        self.log("eval_loss", self(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.rate)

parser = argparse.ArgumentParser()
parser.add_argument("--output_dir")
parser.add_argument("--learning_rate", type=float)
parser.add_argument("--max_steps", type=int)
args = parser.parse_args()
L.seed_everything(0)
trainer = L.Trainer(
    default_root_dir=args.output_dir, max_steps=args.max_steps, log_every_n_steps=5, callbacks=[LearningRateMonitor()]
)
trainer.fit(Regression(args.learning_rate), *(DataLoader(torch.randn(size, 8), batch_size=8) for size in (40, 16)))
"""

CONFIG = """
from sisyphus import tk
from sisyphus.jobs import Recovery, Sweep, TrainingJob

def train(name, rate, steps=20, **more):
    args = ["--output_dir", TrainingJob.OUT_DIR, "--learning_rate", rate, "--max_steps", steps, *{args!r}.split()]
    script = tk.hashed_file("train.py")
    job = TrainingJob(script, args, framework={framework!r}, rqmt={{"mem": 2}}, recover=Recovery(), **more)
    return job.add_alias(name)

def py():
    runs = {{name: train(f"sweep/{{name}}", rate) for name, rate in dict(slow=0.001, good=0.02, bad=10).items()}}
    sweep = Sweep(runs, metric="eval_loss", rungs=[10])
    tk.register_output("best", sweep.out_name)
"""
CONTINUATIONS = """
    for name, steps, roles in ("tuned", 10, ["model"]), ("resumed", 30, None):
        job = train(f"later/{name}", 0.002, steps, init_from=sweep.out_checkpoint, init_roles=roles)
        tk.register_output(name, job.out_dir)
"""


def table(place, pattern):
    metrics = ("--metric", "eval_loss", "--metric", "learning_rate")
    output = place.sis("table", pattern, *metrics, "--json")
    rows = json.JSONDecoder().raw_decode(output, output.index("{"))[0]["rows"]
    return {row["name"].rpartition("/")[2]: row for row in rows}


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("where", ["setup", "site"], ids=["local", "slurm"])
@pytest.mark.parametrize(
    ("framework", "script", "args"), [("hf", HF, HF_ARGS), ("lightning", LIGHTNING, "")], ids=["hf", "lightning"]
)
def test_a_script_is_swept_its_bad_run_stopped_and_its_best_continued(request, where, framework, script, args):
    place = request.getfixturevalue(where)
    config = CONFIG.format(framework=framework, args=args)
    place.write("train.py", HOLD + script)
    place.write("config.py", config)
    manager = place.start_manager()

    metrics = place / "alias/sweep/bad/output/metrics.jsonl"
    wait_until(lambda: metrics.exists() and "eval_loss" in metrics.read_text(), 360)
    live = wait_until(lambda: (row := table(place, "sweep/*")["bad"])["metrics"]["eval_loss"] and row)
    assert (live["state"], live["metric_steps"]["eval_loss"]) == ("running", 5)

    stop = place.start("stop", "sweep/bad", "--accept")
    wait_until(lambda: "asked to save and stop" in (place / "alias/sweep/bad/log.run.1").read_text())
    place.write("go")
    assert "Accepted sweep/bad as finished at step" in stop.wait()
    manager.wait()
    runs = table(place, "sweep/*")
    assert (place / "output/best").read_text().strip() == "'good'"
    assert [runs[name]["state"] for name in ("slow", "good", "bad")] == ["paused", "finished", "finished"]
    assert (runs["slow"]["paused_at"], runs["good"]["metric_steps"]["eval_loss"]) == (10, 20)
    assert 5 <= runs["bad"]["cut_short_at"] <= 10

    place.write("config.py", config + CONTINUATIONS)
    warning = "is 0.02, and not 0.002"
    assert warning in place.manager()
    assert warning in place.sis("why", "later/resumed")
    assert "overrides" not in place.sis("why", "later/tuned")
    later = table(place, "later/*")
    for name, step, rate in ("tuned", 10, 0.002), ("resumed", 30, 0.02):
        assert later[name]["metric_steps"]["eval_loss"] == step
        assert later[name]["metrics"]["learning_rate"] == pytest.approx(rate)
        assert later[name]["metrics"]["eval_loss"] < runs["good"]["metrics"]["eval_loss"]
